"""llamad add"""

import argparse
import contextlib
import difflib
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from llamad.cli import caller, fit, pull
from llamad.cli.review import Review, print_problems, review
from llamad.cli.setup import find_layout
from llamad.config.folder import NAME, NAME_RULE, HostConfig
from llamad.config.kinds import REPOSITORY_NAME
from llamad.config.source import Source
from llamad.control.client import CallError, Client, Unreachable
from llamad.control.text import printable
from llamad.hub import cache
from llamad.importers import flags
from llamad.importers.found import Found, Options, Server
from llamad.importers.render import Folder, model_table
from llamad.launch.wanted import Wanted
from llamad.layout import Layout
from llamad.llamacpp import gguf
from llamad.llamacpp.endpoint import Endpoint
from llamad.problems import Invalid, errors


def run(arguments: argparse.Namespace) -> int:
    name, layout = arguments.name, find_layout(arguments.config_dir)
    path = layout.config / f"{name}.toml"
    if name == "llamad":
        raise Invalid(f"{path} holds the machine's own settings", "choose another name")
    if not NAME.fullmatch(name):
        raise Invalid(f"{name} cannot be a model's name", f"use {NAME_RULE}")
    if os.path.lexists(path):
        raise Invalid(f"{path} exists already", f"choose another name, or run `llamad edit {name}`")
    if os.path.isdir(layout.config) and not os.access(layout.config, os.W_OK):
        raise Invalid(f"you may not write to {layout.config}", "run the command with sudo")
    options, strays = flags.parse(arguments.flags)
    if strays:
        raise Invalid(f"{strays[0]!r} follows no option", "put llama-server's flags after --")
    host, found, folder = HostConfig.read(layout.config), Found(Path.cwd(), caller.home()), Folder()
    binary = arguments.binary or ("binary" not in host.defaults.settings and caller.own_server())
    server = Server(_about(arguments.model, layout, options) | options, program=[binary] if binary else [], folder=".")
    table = folder.models[name] = model_table(name, server, found, folder, keeps_port=False)
    if table.pop("allow-anonymous", False):
        raise Invalid(f"on {table['host']} anyone could use it with no key", "add --api-key KEY, or leave out --host")
    if not all(folder.keys.values()):
        raise Invalid("--api-key holds the name of a variable", "give the key itself, or use --api-key-file")
    checked = _checked(table, path, layout)
    print_problems(checked.problems)
    if errors(checked.problems):
        raise Invalid("nothing was written")
    caller.create(folder.files(layout.config))
    print(*map(printable, f"# {path}\n{tomli_w.dumps(table)}".splitlines()), "", sep="\n")
    with contextlib.suppress(Unreachable, CallError), Client(timeout=30) as client:
        client.call("Reload", name=name)  # so that the next command finds it
    need = checked.needs[name]
    fits = not need.demand or fit.show(layout, need) == 0
    print(f"\n{'Next' if fits else f'Change it with `llamad edit {name}`, or try it as it is'}:")
    print(*(f"  {command}" for command in _next_commands(name, server.options, host, layout)), sep="\n")
    return 0


def _next_commands(name: str, options: Options, host: HostConfig, layout: Layout) -> list[str]:
    route, body = "chat/completions", '"messages": [{"role": "user", "content": "Hi"}]'
    if options.keys() & {"rerank", "reranking"}:
        route, body = "rerank", '"query": "Hi", "documents": ["Hello"]'
    elif "embeddings" in options:
        route, body = "embeddings", '"input": "Hi"'
    needs_key = host["api-key-file"] or options.keys() & {"api-key", "api-key-file"}
    key = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
    urls = [Endpoint(*place).url for place in host["listen"][:1]]
    asks = [f"""curl {url}/{route}{key} -d '{{"model": "{name}", {body}}}'""" for url in urls]
    if layout.systemd:
        return [*asks, f"sudo systemctl enable --now llamad@{name}   # to keep it loaded"]
    return [f"llamad run --config-dir {shlex.quote(str(layout.config))}   # unless that is running", *asks]


def _about(written: str, layout: Layout, given: Options) -> Options:
    """Return the options that the model itself calls for. A repository is downloaded first, if a daemon is running."""
    path = os.path.abspath(re.sub(r"^~(?=/)", lambda _: caller.home(), written))
    options: Options = {"model": path}
    if REPOSITORY_NAME.fullmatch(written) and not written.endswith(".gguf") and not os.path.lexists(path):
        wanted, options = Wanted.of(written, ()), {"hf-repo": written}
        if not cache.lookup(wanted, layout.hub) and "hf-file" not in given:
            with contextlib.suppress(Unreachable):  # with no daemon, the model's first start downloads it
                pull.download(written)
        if not (cached := cache.lookup(wanted, layout.hub)):
            return options
        path = str(wanted.folder(layout.hub) / cached.model)
    if re.match(r"https?://", written):
        raise Invalid("a model is not given as a URL", "write its repository as org/repo:QUANT")
    if not os.path.isfile(path):
        raise Invalid(f"{path} is not a file", "name a GGUF file, or a repository as org/repo:QUANT")
    header = _header(path)
    if header.purpose and not given.keys() & {"embeddings", "rerank", "reranking"}:
        return options | {header.purpose: True}
    projector = "model" in options and "no-mmproj" not in given and _projector(Path(path), header)
    return options | ({"mmproj": str(projector)} if projector else {})


def _header(path: str) -> gguf.Header:
    try:
        return gguf.read_header(path)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}", "use sudo") from None


def _projector(model: Path, header: gguf.Header) -> Path | None:
    """Return the projector beside a model that belongs to it, if there is one.

    A folder may hold several models, so it must fit this model's width, and be named for this model or for none.
    """

    def is_its_own(path: Path) -> bool:
        stem = re.sub(r"(?i)mmproj|model|b?f16|f32|q\d\w*|\.gguf|[-_.]", "", path.name).lower()
        try:
            widths = [value for key, value in _header(str(path)).values.items() if key.endswith("projection_dim")]
        except Invalid:
            return False
        return header.values.get("embedding_length") in widths and stem in re.sub("[-_.]", "", model.name).lower()

    found = [path for path in sorted(model.parent.glob("*mmproj*.gguf")) if path.is_file() and is_its_own(path)]
    return max(found, key=lambda path: difflib.SequenceMatcher(a=path.name, b=model.name).ratio(), default=None)


def _checked(table: dict[str, Any], path: Path, layout: Layout) -> Review:
    """Check the new model's table, and add `user` to it only if it needs that.

    Its key file has not been written yet, so the check leaves that out.
    """

    def tried(more: dict[str, Any]) -> Review:
        kept = {key: value for key, value in table.items() if key != "api-key-file" or os.path.isabs(value)}
        found = review(layout, [Source.parse(path, tomli_w.dumps({"allow-anonymous": True} | kept | more))])
        found.problems = [replace(each, line=None, text="") if each.file == path else each for each in found.problems]
        return found

    with caller.writing():
        path.parent.mkdir(parents=True, exist_ok=True)
    found, user = tried({}), caller.caller()
    if errors(found.problems) and user.uid and layout.systemd:
        as_user = tried({"user": user.name})
        if len(errors(as_user.problems)) < len(errors(found.problems)):
            table["user"], found = user.name, as_user
    return found
