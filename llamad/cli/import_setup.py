"""llamad import"""

import argparse
import sys
from pathlib import Path
from typing import Any

import tomli_w
import tomlkit

from llamad.cli import caller
from llamad.cli.setup import model_files
from llamad.compiler.secrets import names_keys
from llamad.config.folder import HOST_FILE, HostConfig
from llamad.config.model import ModelConfig
from llamad.config.saving import save
from llamad.config.source import Source, read_text, text_in
from llamad.control.text import printable
from llamad.importers.exposure import GATEWAY, Destination, is_local
from llamad.importers.found import Found
from llamad.importers.read import read_setup
from llamad.importers.render import Folder, render
from llamad.problems import Invalid, summary


def run(arguments: argparse.Namespace) -> int:
    path = None if arguments.file == "-" else Path(arguments.file)
    text = read_text(path) if path else text_in(sys.stdin.buffer, "the input")
    try:
        found = read_setup(text, path, caller.home())
    except Invalid as fault:
        raise Invalid(f"{arguments.file}: {fault.message}", fault.fix) from None
    folder = render(found, _destination(Path(arguments.out)) if arguments.out else Destination())
    if arguments.out:
        _write(folder, Path(arguments.out), found)
    else:
        tables = folder.models | ({"llamad": folder.host} if folder.host else {})
        for name, table in tables.items():
            print(*map(printable, f"# {name}.toml\n{tomli_w.dumps(table)}".splitlines()), "", sep="\n")
        found.advice += [f"{name} would hold its keys." for name in folder.keys]
        found.advice.append("Nothing was written; --out /etc/llamad does that.")
    if listen := folder.host.get("gateway", {}).get("listen"):
        found.advice.append(f"The gateway also listens on {listen[-1]}, so clients keep their base URL.")
    if folder.at_boot:
        found.advice.append(
            f"To run at boot: sudo systemctl enable --now {' '.join(f'llamad@{name}' for name in folder.at_boot)}"
        )
    if len(folder.at_boot) < len(folder.models):
        found.advice.append(f"Requests to http://{GATEWAY}/v1 start the models, under the names that they had.")
    for line in dict.fromkeys([*(f"note: {note}" for note in found.notes), *found.advice]):
        print(printable(line), file=sys.stderr)
    return 0


def _destination(folder: Path) -> Destination:
    paths, host = model_files(folder)[0] if folder.is_dir() else {}, HostConfig.read(folder)
    configs = [ModelConfig.read(name, Source.read(path), host.defaults) for name, path in paths.items()]
    return Destination(
        ports={config["port"]: config.name for config in configs if config["port"]},
        models_without_keys=[config.name for config in configs if not names_keys(config)],
        has_gateway_keys=bool(host["api-key-file"]),
        allows_anonymous=host["allow-anonymous"],
        is_on_the_network=not all(is_local(address) for address, _ in host["listen"]),
    )


def _write(folder: Folder, into: Path, found: Found) -> None:
    files, host_file = folder.files(into), into / HOST_FILE
    if folder.host and not host_file.exists():
        files[host_file] = (tomli_w.dumps(folder.host), 0o644)
    merged = _merged(host_file, folder.host, found) if folder.host and host_file.exists() else None
    caller.create(files)
    if merged:
        try:
            save(host_file, merged.encode())
        except OSError as error:
            for path in files:  # the models may count on the gateway's keys
                path.unlink()
            raise Invalid(f"cannot write {host_file}: {error.strerror}", "mend that; nothing was written") from None
    written = [*files, host_file] if merged else list(files)
    print(*(printable(f"Wrote {path}") for path in written), sep="\n")
    found.advice.append(f"See what this machine makes of them: llamad check {into}")


def _merged(path: Path, tables: dict[str, dict[str, Any]], found: Found) -> str:
    """Return the text of llamad.toml with these tables added. It keeps its comments and every setting that it has."""
    if problem := summary(HostConfig.read(path.parent).source.syntax_errors):
        raise Invalid(problem, "mend that first; nothing was written")
    document = tomlkit.parse(read_text(path))
    for name, settings in tables.items():
        table = document.setdefault(name, tomlkit.table())
        if "listen" in table and settings.pop("allow-anonymous", None):
            found.skip("gateway.allow-anonymous", f"it would open what {path} has closed")
        for key, value in list(settings.items()):
            if key not in table:
                table[key] = value
            elif table[key] != value:
                found.skip(f"{name}.{key} = {settings.pop(key)}", f"{path} has its own")
    return tomlkit.dumps(document)
