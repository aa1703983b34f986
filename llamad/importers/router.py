"""llama-server as a router: its preset file, and its folder of models."""

import configparser
import os
import re
from dataclasses import replace
from pathlib import Path

from llamad.config.kinds import truth
from llamad.importers import flags
from llamad.importers.found import Found, Manager, Options, Server
from llamad.problems import Invalid


def is_router(server: Server) -> bool:
    return not {"models-dir", "models-preset"}.isdisjoint(server.options)


def _key(written: str) -> str:
    """Return the long name of a preset's key. Case matters only in one-letter options."""
    return flags.long_name(written if len(written) < 3 or written.startswith("LLAMA_") else written.lower())


def _unquoted(value: str) -> str:
    return match[2] if (match := re.fullmatch(r"""(["'])([^"']*)\1""", value)) else value


def _sections(text: str) -> dict[str, Options]:
    parser = configparser.ConfigParser(
        delimiters="=", inline_comment_prefixes=(";", "#"), strict=False, interpolation=None, default_section="\0"
    )
    parser.optionxform = _key  # type: ignore[assignment, method-assign]
    try:
        parser.read_string("[*]\n" + "\n".join(line.strip() for line in text.splitlines()))
    except configparser.Error as error:
        lines = [f"line {number - 1}" for number, _ in getattr(error, "errors", [])]
        raise Invalid(f"this preset cannot be read ({', '.join(lines[:3])})", "each line is `key = value`") from None
    return {
        name: {key: flags.typed(key, _unquoted(value)) for key, value in parser[name].items()}
        for name in parser.sections()
    }


def _in_folder(folder: Path) -> dict[str, Options]:
    """Return the models in a router's folder. A file is a model, and so is a folder with its shards and projector."""
    found: dict[str, Options] = {path.stem: {"model": str(path)} for path in sorted(folder.glob("*.gguf"))}
    for path in sorted(folder.glob("*/*.gguf"), reverse=True):
        found.setdefault(path.parent.name, {})["mmproj" if "mmproj" in path.name else "model"] = str(path)
    return {name: options for name, options in found.items() if "model" in options and "mmproj" not in name}


def _manager(tables: list[Options], *, has_command: bool, found: Found) -> Manager:
    """Return the router's address and keys, and remove the keys from its preset's [*], variables and options."""
    preset, from_env, given = tables
    # The address in a preset is not the router's. With the preset alone it is our only hint, and says nothing of keys.
    own = from_env | given if has_command else preset
    found.may_lack_keys |= not has_command
    manager = Manager(str(own.get("host") or "127.0.0.1"), own.get("port") or 8080, has_tls="ssl-key-file" in own)
    for table in tables:
        manager.keys += flags.keys_in(table.pop("api-key", []))
        manager.key_file = table.pop("api-key-file", manager.key_file)
    return manager


def models_of(router: Server, preset: str | None, found: Found) -> list[Server]:
    """Return a server for each model of a router. Its own options outrank a model's section, which outranks [*]."""
    from_env, env = flags.from_environment(router.env)
    given = dict(router.options)
    folder, path = given.pop("models-dir", None), given.pop("models-preset", None)
    if path and (preset := found.companion(os.path.join(router.folder or found.folder, str(path)))) is None:
        found.skip(f"the preset {path}", "it cannot be read here; import that file too")
    sections = _sections(preset or "")
    shared = {key: value for key, value in sections.pop("*").items() if key != "version"}
    for name, options in _in_folder(Path(router.folder or found.folder, str(folder))).items() if folder else []:
        sections[name] = options | sections.get(name, {})
    if not sections:
        found.notes.append(
            "none of the router's models is here, so MODEL.gguf stands for each; make a file for each one"
        )
        sections["model"] = {"model": os.path.join(str(folder or "/path/to"), "MODEL.gguf")}
    for table in (shared, given):
        if "models-max" in table and (most := table.pop("models-max")):
            found.limits["max-loaded"] = most
    manager = _manager([shared, from_env, given], has_command=bool(router.options), found=found)
    shared = from_env | shared
    servers = []
    for name, section in sections.items():
        found.spend(16 * len(options := shared | section | given))
        if not {"model", "hf-repo"} & options.keys() and "/" in name:
            options["hf-repo"] = name
        top = dict(router.top)
        if options.pop("no-models-autoload", False) or truth(options.pop("models-autoload", True)) is False:
            top["on-demand"] = False
        if "stop-timeout" in options:
            top["drain-timeout"] = options.pop("stop-timeout")
        at_boot = bool(truth(options.pop("load-on-startup", False)))
        server = replace(router, options=options, name=name, env=env, top=top, manager=manager, at_boot=at_boot)
        servers.append(server)
    return servers
