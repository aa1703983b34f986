"""Turns what an importer has found into the files of a config folder."""

import contextlib
import itertools
import os
import pwd
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from llamad.config.folder import name_from
from llamad.config.kinds import truth
from llamad.config.saving import mode_for
from llamad.importers import exposure, flags
from llamad.importers.found import Found, Manager, Server

GATEWAY_KEYS = "gateway.key"
_PATH = re.compile(r".*\.(gguf|jinja|json|txt|gbnf|pem|key|crt)|\.{1,2}/.*", re.IGNORECASE)
_PATH_OPTION = re.compile(r"(?!hf-).*-(file|path|dir)|path|lora|mmproj|model-draft")
# llamad sets these itself.
_DROPPED_VARIABLES = ("PATH", "HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "LLAMA_CACHE", "HF_HOME")


@dataclass
class Folder:
    """The contents of the config folder that an import would write."""

    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    host: dict[str, dict[str, Any]] = field(default_factory=dict)
    keys: dict[str, list[str]] = field(default_factory=dict)  # by the name of their file
    at_boot: list[str] = field(default_factory=list)
    ports: dict[int, str] = field(default_factory=dict)

    def files(self, into: Path) -> dict[Path, tuple[str, int]]:
        """Return each file's text and mode.

        Key files come first, so that the daemon never sees a model without its own.
        """
        files = {into / name: ("".join(f"{key}\n" for key in keys), 0o600) for name, keys in self.keys.items()}
        texts = {into / f"{name}.toml": tomli_w.dumps(table) for name, table in self.models.items()}
        return files | {path: (text, mode_for(text)) for path, text in texts.items()}


def render(found: Found, destination: exposure.Destination) -> Folder:
    folder = Folder(ports=dict(destination.ports))
    at_gateway = exposure.manager_for_gateway_keys(found, destination)
    gateway: dict[str, Any] = {}
    for server in found.servers:
        base = name_from(server.name or _name_of(server))
        numbered = (f"{base[:58]}-{number}" for number in itertools.count(len(folder.models) + 1))
        name = next(
            name for name in itertools.chain([base], numbered) if name != "llamad" and name not in folder.models
        )
        table = folder.models[name] = model_table(name, server, found, folder)
        starts_at_boot = server.at_boot if server.manager else "port" in table
        if starts_at_boot:
            folder.at_boot.append(name)
        if "user" not in table and (owner := _only_reader(table)):
            table["user"] = owner
        if server.manager and server.manager is at_gateway:
            gateway = gateway or {"api-key-file": _managers_keys(GATEWAY_KEYS, at_gateway, server, found, folder)}
        elif server.manager and server.manager.has_keys and "api-key-file" not in table:
            table["api-key-file"] = _managers_keys(f"{name}.key", server.manager, server, found, folder)
    if gateway:
        found.notes.append("the gateway now wants these keys for every model, also for those that it had before")
    gateway |= exposure.gateway_listening(found, folder.models, destination, has_keys=bool(gateway))
    folder.host = {key: table for key, table in (("limits", found.limits), ("gateway", gateway)) if table}
    return folder


def _only_reader(table: dict[str, Any]) -> str | None:
    with contextlib.suppress(OSError, KeyError, ValueError):
        status = os.stat(str(table["model"]))
        return pwd.getpwuid(status.st_uid).pw_name if status.st_uid and not status.st_mode & stat.S_IROTH else None
    return None


def _managers_keys(name: str, manager: Manager, server: Server, found: Found, folder: Folder) -> str:
    """Return the value of `api-key-file` that lets in the clients of a router or a llama-swap."""
    if not manager.keys:
        return str(_anchored(manager.key_file, server, found, is_path=True))
    if manager.key_file:
        found.skip(f"the keys in {manager.key_file}", f"add them to {name}")
    return _key_file(name, manager.keys, found, folder)


def _key_file(name: str, keys: list[str], found: Found, folder: Folder) -> str:
    """Add a key file to the folder, and return the value for `api-key-file`.

    A variable's name must not become a key, so it is left out. A file with no key fails the check until it is filled
    in.
    """
    if len(keys) == 1 and (read := re.fullmatch(r"\$\(cat (.+)\)", keys[0])):
        return read[1]
    folder.keys[name] = [key for key in keys if not re.search(r"^\$\w|\$[({]", key)]
    if len(folder.keys[name]) < len(keys):
        found.notes.append(f"a key comes from a variable that is not known here; put it into {name}")
    return name


def _name_of(server: Server) -> str:
    options = server.options
    file = re.split(r"[/\\]", str(options.get("model") or options.get("hf-repo") or "model"))[-1]
    stem = re.split(r"(?i)[-.:](?:UD-)?(?:I?Q\d|B?F16|MXFP4)|[-.]GGUF|-\d{5}-of-\d{5}", file, maxsplit=1)[0]
    return str(options.get("alias") or stem).partition(",")[0].lower()


def model_table(name: str, server: Server, found: Found, folder: Folder, *, keeps_port: bool = True) -> dict[str, Any]:
    from_env, env = flags.from_environment(server.env)
    options = {
        key: _anchored(value, server, found, is_path=bool(_PATH_OPTION.fullmatch(key)))
        for key, value in (from_env | server.options).items()
    }
    top = {ours: options.pop(key) for key, ours in (("model", "model"), ("hf-repo", "hf")) if key in options}
    if "hf" in top:
        top.pop("model", None)  # llama-server ignores it then
    elif not top:
        found.notes.append(f"{name} names no model; add `model`")
    if binary := _binary(server, env, found):
        top["binary"] = binary
    host, port = options.pop("host", None), options.pop("port", None)
    if keys := flags.keys_in(options.pop("api-key", [])):
        top["api-key-file"] = _key_file(f"{name}.key", keys, found, folder)
    top |= {"api-key-file": options.pop("api-key-file")} if "api-key-file" in options and not keys else {}
    if server.manager:
        if (seconds := options.pop("sleep-idle-seconds", -1)) != -1:
            top["idle-stop"] = f"{seconds}s"
    elif keeps_port and (holder := folder.ports.setdefault(port if isinstance(port, int) else 8080, name)) != name:
        found.notes.append(
            f"{name} has no port, since {holder} has {port or 8080}; clients reach it through the gateway"
        )
    elif port or host or keeps_port:
        top |= {"port": port or 8080} | ({"host": host} if host not in (None, "127.0.0.1") else {})
        if "api-key-file" not in top:
            top |= exposure.anonymous_setting(name, str(host or "localhost"), found)
        guessed = "" if port else " (8080 was assumed; the newest builds use 9931)"
        found.advice.append(f"{name} keeps port {top['port']}{guessed}, so clients keep their base URL.")
    if truth(options.pop("mlock", False)):
        top["mlock"] = True
    top |= _cards(name, env, found) | server.top
    if server.manager and server.name != name:
        top["aliases"] = [server.name, *top.get("aliases", [])]
    for variable in (variable for variable in _DROPPED_VARIABLES if env.pop(variable, None) and variable != "PATH"):
        found.skip(f"the variable {variable}", "llamad gives each model folders of its own")
    env = {key: value.strip(":") if key.endswith("PATH") else value for key, value in env.items()}
    tables = {"server": options, "env": env, "service": server.service, "variants": server.variants}
    return top | {key: table for key, table in tables.items() if table}


def _binary(server: Server, env: dict[str, str], found: Found) -> str | list[str] | None:
    program, *words = server.program or ["llama-server"]
    if program.lower().endswith(".exe"):
        found.skip(f"the Windows program {program}", "this machine's llama-server is used")
        return None
    if "/" not in program:
        folders = [folder for folder in env.get("PATH", "").split(":") if folder.startswith("/")]
        there = [folder for folder in folders if os.path.exists(f"{folder}/{program}")]
        program = next((f"{folder}/{program}" for folder in there or [f for f in folders if "llama" in f]), program)
    program = _anchored(program, server, found, is_path="/" in program)
    return None if program == "llama-server" else [program, *words] if words else program


def _anchored(value: Any, server: Server, found: Found, *, is_path: bool = False) -> Any:
    """Make a relative path absolute, because in a TOML file it would start beside that file."""
    if isinstance(value, list):
        return [_anchored(item, server, found) for item in value]
    if not isinstance(value, str) or value.startswith(("/", "$")) or not (is_path or _PATH.fullmatch(value)):
        return value
    if re.match(r"[A-Za-z]:[\\/]|\.\\", value):
        found.notes.append(f"{value} is a Windows path; replace it with the file's path on this machine")
        return value
    if value.startswith("~/"):
        return found.home + value[1:]
    places = [os.path.normpath(os.path.join(start, value)) for start in (server.folder or ".", found.folder)]
    if place := places[0] if server.folder else next(filter(os.path.exists, places), None):
        return os.path.abspath(place)
    if "/" in value or not value.endswith(".gguf") or "hf-repo" not in server.options:
        found.notes.append(f"{value} is a relative path that is not here; give its whole path")
    return value


def _cards(name: str, env: dict[str, str], found: Found) -> dict[str, Any]:
    cards = [card.strip() for card in env.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if "CUDA_VISIBLE_DEVICES" not in env:
        return {}
    is_ordered = env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" and all(card.isdecimal() for card in cards)
    if not (is_ordered or cards in ([""], ["-1"]) or all(card.startswith("GPU-") for card in cards)):
        order = "counts the fastest card first, and `gpu` counts as nvidia-smi does"
        found.notes.append(f"{name} keeps CUDA_VISIBLE_DEVICES under [env]: it {order}; see `llamad gpus` to change it")
        return {}
    del env["CUDA_VISIBLE_DEVICES"]
    env.pop("CUDA_DEVICE_ORDER", None)
    return {"gpu": "none" if cards in ([""], ["-1"]) else [flags.typed("gpu", card) for card in cards]}
