"""A llama-swap configuration."""

import re
from typing import Any

from llamad.importers.command import servers_in
from llamad.importers.containers import scalar
from llamad.importers.found import Found, Manager, Server
from llamad.importers.shell import Shell
from llamad.problems import Invalid, shown

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_MAX_VALUES = 1000  # in one filter


def of_swap(config: dict[str, Any], found: Found) -> list[Server]:
    preloaded = ((config.get("hooks") or {}).get("on_startup") or {}).get("preload") or []
    groups = config.get("groups") or {}
    kept = [name for group in groups.values() if group.get("persistent") for name in group.get("members") or []]
    manager = Manager(keys=[_filled(scalar(key), {}, found) for key in _list(config, "apiKeys", "the file")])
    servers = []
    for name, model in config["models"].items():
        for server in _model(str(name), model or {}, config, found):
            server.manager, server.at_boot = manager, name in preloaded or name in kept
            servers.append(server)
    if sharing := [key for key in ("groups", "matrix") if config.get(key)]:
        found.skip(f"`{sharing[0]}`", "models stay loaded side by side for as long as their memory fits")
    else:
        found.limits["max-loaded"] = 1
    for key in config.keys() - {"models", "macros", "apiKeys", "groups", "matrix", "hooks", "globalTTL", "startPort"}:
        found.skip(f"`{key}`")
    found.advice.append(
        'If clients call llama-swap on its port 8080, add "127.0.0.1:8080" to `listen` under [gateway].'
    )
    return servers


def _list(table: dict[str, Any], key: str, owner: str) -> list[Any]:
    if not isinstance(items := table.get(key) or [], list):
        raise Invalid(f"`{key}` of {owner} is no list", "write each item on a line that starts with -")
    return items


def _filled(text: str, macros: dict[str, Any], found: Found) -> str:
    def known(match: re.Match[str]) -> str:
        found.spend(len(value := scalar(macros[match[1]]).strip() if match[1] in macros else match[0]))
        return value

    for _ in range(10):  # a macro may hold others
        if text == (text := _MACRO.sub(known, text)):
            break
    for name in _MACRO.findall(text):
        found.notes.append(f"${{{name}}} is not known here; fill it in by hand")
    return text


def _model(name: str, model: dict[str, Any], config: dict[str, Any], found: Found) -> list[Server]:
    macros = (config.get("macros") or {}) | (model.get("macros") or {}) | {"PORT": 8080, "MODEL_ID": name}

    def filled(value: object) -> str:
        return _filled(scalar(value), macros, found)

    # It is one command however its lines end, and no shell reads it.
    lines = [line.strip().removesuffix("\\") for line in filled(model.get("cmd", "")).splitlines()]
    command = " ".join(line for line in lines if not line.startswith("#"))
    env = dict(filled(item).partition("=")[::2] for item in _list(model, "env", name))
    servers = servers_in(command, Shell(found, env))[:1]
    if not servers:
        found.skip(f"the model {name}", "its command runs no llama-server")
    for server in servers:
        server.name = name
        ttl = config.get("globalTTL") if model.get("ttl", -1) == -1 else model["ttl"]
        server.top |= {"idle-stop": f"{ttl}s" if isinstance(ttl, int) else scalar(ttl)} if ttl else {}
        server.top |= {"aliases": [*map(filled, _list(model, "aliases", name))]} if model.get("aliases") else {}
        server.top |= {"listed": False} if model.get("unlisted") else {}
        filters = {key.replace("_", "").lower(): value for key, value in (model.get("filters") or {}).items()}
        if dropped := [
            part.strip() for part in filled(filters.pop("stripparams", None) or "").split(",") if part.strip()
        ]:
            server.top["drop-params"] = dropped
        forced, by_name = filters.pop("setparams", None) or {}, filters.pop("setparamsbyid", None) or {}
        named = {filled(alias): fields for alias, fields in by_name.items()}
        forced_names = [name, *server.top.get("aliases", [])] if forced else []
        for alias in dict.fromkeys([*forced_names, *named]):
            fields = _plain(forced | named.get(alias, {}), [_MAX_VALUES])
            server.variants[alias] = fields | {"drop-params": list(fields)}  # so that they are forced, as they were
        for key in [
            *filters,
            *model.keys() - {"cmd", "env", "ttl", "aliases", "unlisted", "filters", "macros", "proxy"},
        ]:
            found.skip(f"`{key}` of {name}")
    return servers


def _plain(value: Any, budget: list[int]) -> Any:
    """Return a filter's value as plain data, within a budget: YAML's references can make a small file endless."""
    budget[0] -= 1
    if budget[0] < 0:
        raise Invalid(f"a filter has more than {_MAX_VALUES} values")
    if isinstance(value, dict):
        return {str(key): _plain(item, budget) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item, budget) for item in value]
    if not isinstance(value, str | int | float):
        raise Invalid(f"a filter holds {shown(value)}, which TOML cannot", "remove it, or put it in quotes")
    return value
