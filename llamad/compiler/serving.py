"""What the gateway and the scheduler need to know of a model, and the gateway's own settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from llamad.compiler.access import Account
from llamad.compiler.files import Files
from llamad.compiler.secrets import keys_in_file
from llamad.config.folder import HostConfig
from llamad.config.kinds import truth
from llamad.config.model import ModelConfig, parse_setting, plain_name
from llamad.config.settings import MODEL
from llamad.config.source import Entry
from llamad.control.leases import Route, key_digest
from llamad.launch.launch import API_KEYS, Launch, Serving
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.program import Stamp
from llamad.problems import Problem

_OWN_KEYS = ("listed", "drop-params")


def serving(config: ModelConfig, options: Mapping[str, str], problems: list[Problem]) -> Serving:
    return Serving(
        on_demand=config["on-demand"],
        idle_stop=config["idle-stop"],
        min_stay=config["min-stay"],
        listed=config["listed"],
        drop=config["drop-params"],
        variants={entry.key: _variant(entry, config, problems) for entry in config.variants},
        has_adapters="lora" in options or "lora-scaled" in options,
        embeds=any(truth(options.get(key)) for key in ("embeddings", "reranking")),
    )


def routes_of(launch: Launch) -> list[Route]:
    """Return a route for the model's name, and one for each alias and variant."""
    keys = launch.process.credentials.get(API_KEYS, "").splitlines()
    base = Route(
        name=launch.name,
        model=launch.name,
        listed=launch.serving.listed,
        defaults={},
        drop=launch.serving.drop,
        keys=[key_digest(key.encode()) for key in keys],
        context=launch.placement.context if launch.placement else None,
        remote=launch.remote,
    )
    names = dict.fromkeys([launch.name, *launch.names])
    return [cast(Route, {**base, "name": name, **launch.serving.variants.get(name, {})}) for name in names]


def _variant(table: Entry, config: ModelConfig, problems: list[Problem]) -> dict[str, Any]:
    found = {"listed": config["listed"], "drop": config["drop-params"], "defaults": {}}
    for entry in table.children():
        if plain_name(entry.key) not in _OWN_KEYS:
            try:
                found["defaults"][entry.key] = json.loads(json.dumps(entry.value, allow_nan=False))
            except (TypeError, ValueError):
                problems.append(entry.problem(f"`{entry.key}` cannot be sent as JSON", "put it in quotes"))
            if "-" in entry.key:
                fix = f"write {entry.key.replace('-', '_')}; an option of the server goes under [server]"
                problems.append(entry.problem(f"`{entry.key[:100]}` is not a field of a request", fix))
        elif parsed := parse_setting(MODEL[plain_name(entry.key)], entry, problems):
            found |= (
                {"listed": parsed.value}
                if plain_name(entry.key) == "listed"
                else {"drop": found["drop"] + parsed.value}
            )
    return found


@dataclass(frozen=True)
class GatewaySettings:
    listen: list[Endpoint]
    keys: list[str] = field(default_factory=list)  # digests of the keys, not the keys themselves
    allow_anonymous: bool = False
    allow_origins: list[str] = field(default_factory=list)
    allow_changes: bool = False
    inputs: dict[str, Stamp | None] = field(default_factory=dict)


def required_keys(keys: list[str]) -> list[str]:
    """Return the digests for the gateway. With no key it gets one that nothing matches, so that nobody is let in."""
    return [key_digest(key.encode()) for key in keys] or ["none"]


def gateway_settings(host: HostConfig, problems: list[Problem]) -> GatewaySettings:
    """Return the gateway's settings. This blocks on the disk."""
    files, keys = Files(Account(), None, sandboxed=False), []
    listen = [Endpoint(address, port) for address, port in host["listen"]]
    if entry := host.settings.get("api-key-file"):
        keys = required_keys(keys_in_file(entry, files, problems))
    return GatewaySettings(
        listen, keys, host["allow-anonymous"], host["allow-origins"], host["allow-changes"], files.inputs
    )
