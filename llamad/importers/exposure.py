"""Decides who can reach an imported model. The result is never more open than the setup that was imported.

This takes care because the gateway serves every model: what one import does to it also holds for the others.
"""

import ipaddress
from dataclasses import dataclass, field
from typing import Any

from llamad.config.settings import HOST_TABLES
from llamad.importers.found import Found, Manager, Server
from llamad.problems import Invalid

GATEWAY: str = HOST_TABLES["gateway"]["listen"].default


@dataclass(frozen=True)
class Destination:
    """The ports, keys and gateway settings that the destination folder of an import already has."""

    ports: dict[int, str] = field(default_factory=dict)  # the name of the model that has each port
    models_without_keys: list[str] = field(default_factory=list)
    has_gateway_keys: bool = False
    allows_anonymous: bool = False
    is_on_the_network: bool = False


def is_local(host: str) -> bool:
    try:
        return host == "localhost" or host.endswith(".sock") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def anonymous_setting(what: str, host: str, found: Found) -> dict[str, bool]:
    """Return `allow-anonymous` for something with no key, if it was surely open to the network before."""
    if found.may_lack_keys:
        fix = "if so, add api-key-file" if is_local(host) else "add api-key-file or allow-anonymous"
        found.notes.append(f"{what} may have had a key that could not be read; {fix}")
    if found.may_lack_keys or is_local(host):
        return {}
    found.notes.append(f"{what} is open on {host} with no key, as before; `api-key-file` would close it")
    return {"allow-anonymous": True}


def manager_for_gateway_keys(found: Found, destination: Destination) -> Manager | None:
    """Return the manager whose keys the gateway can take over. Otherwise each model gets its manager's keys."""
    managers = _managers(found)
    is_decided = destination.has_gateway_keys or destination.allows_anonymous
    return managers[0] if len(managers) == 1 and managers[0].has_keys and not is_decided else None


def _managers(found: Found) -> list[Manager]:
    return list(dict.fromkeys(server.manager for server in found.servers if server.manager))


def _was_open_to_the_network(server: Server, table: dict[str, Any], found: Found) -> bool:
    manager = server.manager
    if manager:
        return manager.host is not None and not is_local(manager.host) and not found.may_lack_keys
    return bool(table.get("allow-anonymous"))


def gateway_listening(
    found: Found, tables: dict[str, dict[str, Any]], destination: Destination, *, has_keys: bool
) -> dict[str, Any]:
    """Return the gateway's `listen` and `allow-anonymous`, so that a router's clients keep their base URL."""
    private = [
        name
        for server, (name, table) in zip(found.servers, tables.items(), strict=True)
        if "api-key-file" not in table and not _was_open_to_the_network(server, table, found)
    ]
    if private and destination.allows_anonymous and destination.is_on_the_network:
        message = f"the gateway there lets anyone on the network in, which {private[0]} did not before"
        fix = "set `api-key-file` in place of `allow-anonymous` in llamad.toml, or leave out --out and save it yourself"
        raise Invalid(f"{message}, so nothing was written", fix)
    if private and destination.is_on_the_network:
        found.notes.append(f"anyone on the network who has a key of the gateway can use {private[0]} too")
    manager = next((manager for manager in reversed(_managers(found)) if manager.host), None)
    if not (manager and manager.host) or manager.address == GATEWAY:
        return {}
    takes_our_port = manager.address == GATEWAY.replace("127.0.0.1", "0.0.0.0")
    listen = {"listen": [manager.address] if takes_our_port else [GATEWAY, manager.address]}
    try:
        HOST_TABLES["gateway"]["listen"].kind.parse(listen["listen"])
    except ValueError:
        found.skip(f"the address {manager.address}", "add it to `listen` under [gateway], as an IP address and a port")
        return {}
    if is_local(manager.host):
        return listen
    exposed = private + destination.models_without_keys
    if manager.has_tls:
        why_not = "the router had TLS, and the gateway has none; put a proxy with TLS in front of it"
    elif has_keys:
        return listen
    elif destination.has_gateway_keys:
        found.skip("gateway.allow-anonymous", "it would open what llamad.toml has closed")
        return listen
    elif manager.has_keys or found.may_lack_keys:
        why_not = "the gateway needs keys of its own for that; add `listen` and `api-key-file` under [gateway]"
    elif exposed:
        why_not = f"it would open {exposed[0]} to the network too"
    else:
        return listen | anonymous_setting("the gateway", manager.host, found)
    found.skip(f"the address {manager.address}", why_not)
    return {}
