"""llama-server in a container: `docker run`, and the services of a compose file."""

import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from llamad.importers import flags
from llamad.importers.found import Found, Server

_RUN_SWITCHES = re.compile(r"-[dit]+|--(rm|init|detach|interactive|tty|privileged|read-only)")
# These say how the container runs, which llamad's own unit now does.
_OWN_BUSINESS = ("name", "container_name", "restart", "runtime", "rm", "healthcheck", "deploy", "gpus", "entrypoint")
_MAY_HOLD_KEYS = ("secret", "secrets", "extends", "env-host")


@dataclass
class _Container:
    image: str = ""
    name: str = ""
    words: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    volumes: list[str] = field(default_factory=list)
    ports: list[str] = field(default_factory=list)
    cards: list[str] = field(default_factory=list)
    on_host_network: bool = False

    def read_variables(self, path: str, found: Found) -> None:
        if (variables := found.variables_of(path)) is None:
            found.skip_variables(f"the container's file {path}")
        self.env = (variables or {}) | self.env


def of_run(words: list[str], found: Found) -> list[Server]:
    """Return the server that `docker run` starts with these arguments, if it is a llama-server."""
    container, rest = _Container(), iter(words)
    for word in rest:
        if not word.startswith("-"):
            container.image, container.words = word, list(rest)
        elif not _RUN_SWITCHES.fullmatch(word):
            flag, equals, value = word.lstrip("-").partition("=")
            value = value if equals else next(rest, "")
            if flag in ("e", "env"):
                name, equals, given = value.partition("=")
                container.env[name] = given if equals else f"${name}"
            elif flag == "env-file":
                container.read_variables(value, found)
            elif flag in ("network", "net") and value == "host":
                container.on_host_network = True
            elif flag in ("v", "volume", "p", "publish"):
                (container.volumes if flag[0] == "v" else container.ports).append(value)
            elif flag == "gpus" and "device=" in value:
                container.cards = value.strip("'\"").partition("device=")[2].split(",")
            elif flag == "name":
                container.name = value
            elif flag in _MAY_HOLD_KEYS:
                found.skip_variables(f"the container's --{flag} {value}")
            elif flag not in _OWN_BUSINESS:
                found.skip(f"the container's --{flag} {value}")
    return _server(container, found)


def of_compose(services: dict[str, Any], variables: dict[str, str], found: Found) -> list[Server]:
    def filled(value: object) -> str:
        def known(match: re.Match[str]) -> str:
            if (name := match[1] or match[3]) not in variables and match[2] is None and name:
                found.notes.append(f"${name} is not set in a .env file; fill it in by hand")
            found.spend(len(variables.get(name, "")))
            return variables.get(name) or (match[2] if match[2] is not None else f"${name or ''}")

        found.spend(len(text := scalar(value)))
        return re.sub(r"\$\$|\$\{(\w+)(?::?-([^}]{0,500})|:?\?[^}]{0,500})?\}|\$(\w+)", known, text)

    servers = []
    for name, service in services.items():
        command, env = service.get("command") or [], service.get("environment") or {}
        container = _Container(filled(service.get("image", "")), str(name))
        container.words = shlex.split(filled(command)) if isinstance(command, str) else [*map(filled, command)]
        pairs = env.items() if isinstance(env, dict) else ([*scalar(item).split("=", 1), None][:2] for item in env)
        container.env = {str(key): filled(f"${key}" if value is None else value) for key, value in pairs}
        files = service.get("env_file") or []
        for item in reversed(files if isinstance(files, list) else [files]):
            container.read_variables(filled(item["path"] if isinstance(item, dict) else item), found)
        container.on_host_network = service.get("network_mode") == "host"
        for item in service.get("volumes") or []:
            container.volumes.append(filled(f"{item['source']}:{item['target']}" if isinstance(item, dict) else item))
        for item in service.get("ports") or []:
            long = isinstance(item, dict) and f"{item.get('host_ip', '')}:{item['published']}:{item['target']}"
            container.ports.append(filled(long or item))
        devices = service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", [])
        container.cards = [scalar(card) for device in devices for card in device.get("device_ids", [])]
        for server in _server(container, found):
            server.at_boot = service.get("restart") in ("always", "unless-stopped")
            servers.append(server)
            found.may_lack_keys |= any(key in service for key in _MAY_HOLD_KEYS) or "api-key" in _entrypoint(service)
            for key in service.keys() - {
                "image",
                "command",
                "environment",
                "volumes",
                "ports",
                "env_file",
                "network_mode",
                *_OWN_BUSINESS,
            }:
                found.skip(f"`{key}` of the service {name}")
    return servers


def _entrypoint(service: dict[str, Any]) -> str:
    words = service.get("entrypoint") or []
    return " ".join(map(scalar, words if isinstance(words, list) else [words]))


def scalar(value: object) -> str:
    """Return a YAML scalar as text. Lists and tables are refused: references can make one too large to print."""
    if isinstance(value, dict | list):
        raise TypeError("a list or a table stands where text belongs")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _server(container: _Container, found: Found) -> list[Server]:
    if not re.search(r"llama[.\-_]?(cpp|server)", container.image):
        found.skip(f"the container {container.name or container.image}", "its image is not llama.cpp's")
        return []
    from_env, env = flags.from_environment(container.env)
    options = from_env | flags.parse([word for word in container.words if word not in ("--server", "-s")])[0]
    mounts = sorted(
        (volume.split(":")[:2] for volume in container.volumes if ":" in volume), key=lambda pair: -len(pair[1])
    )

    def on_host(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(on_host, value)]
        for source, target in mounts if isinstance(value, str) else []:
            if f"{value}/".startswith(f"{target.rstrip('/')}/"):
                if not source.startswith(("/", ".", "~")):
                    found.notes.append(f"{value} is in the volume {source}; give its path on the host by hand")
                    return value
                source = os.path.join(found.folder, re.sub("^~", lambda _: found.home, source))
                return os.path.normpath(f"{source}/{value[len(target) :]}")
        return value

    found.may_lack_keys |= any(word.startswith("$") for word in container.words)
    options = {name: on_host(value) for name, value in options.items()}
    for mapping in container.ports:
        *outside, inside = mapping.partition("/")[0].split(":")
        if outside and inside == str(options.get("port", 8080)):
            host = ":".join(outside[:-1]).strip("[]") or "0.0.0.0"
            options |= {"port": flags.typed("port", outside[-1]), "host": host}
            break
    else:
        if not container.on_host_network:  # only other containers could reach it
            options["host"] = "127.0.0.1"
    found.notes.append(f"the image {container.image.partition('@')[0]} is replaced by this machine's llama-server")
    cards = container.cards or [
        card for card in env.pop("NVIDIA_VISIBLE_DEVICES", "").split(",") if card not in ("", "all")
    ]
    top = {"gpu": [flags.typed("gpu", card) for card in cards]} if cards else {}  # counted as nvidia-smi does
    return [Server(options, container.name, env=env, top=top)]
