"""Ports and names, which only one model can have."""

from collections import defaultdict
from dataclasses import dataclass

from llamad.llamacpp.endpoint import Endpoint


@dataclass(frozen=True)
class Claim:
    endpoint: Endpoint
    names: list[str]


@dataclass(frozen=True)
class Clash:
    holder: str
    name: str | None  # the name that both want, or None when it is the port


class _Register:
    def __init__(self, models: list[str]) -> None:
        self._names = {model: model for model in models}  # a file's own name is never in dispute
        self._ports: dict[int, list[tuple[str, str]]] = defaultdict(list)

    def clashes(self, model: str, claim: Claim) -> list[Clash]:
        host, port = claim.endpoint.host, claim.endpoint.port
        holders = [holder for holder, other in self._ports[port or 0] if holder != model and _overlap(host, other)]
        found = [Clash(holder, None) for holder in holders[:1]]
        return found + [Clash(self._names[name], name) for name in claim.names if self._names.get(name, model) != model]

    def take(self, model: str, claim: Claim) -> None:
        if claim.endpoint.port:
            self._ports[claim.endpoint.port].append((model, claim.endpoint.host))
        for name in claim.names:
            self._names.setdefault(name, model)


def _overlap(one: str, other: str) -> bool:
    hosts = (one, other)
    return one == other or "::" in hosts or ("0.0.0.0" in hosts and ":" not in one + other)


def settle(wanted: dict[str, Claim], held: dict[str, Claim]) -> dict[str, list[Clash]]:
    """Return the clashes of each model that cannot have what it wants. Holders keep a thing; then earlier ones win.

    A model that is refused, or that wants nothing because its file is bad, goes on with what it holds.
    """
    refused: dict[str, list[Clash]] = {}
    while True:
        register = _Register([*wanted, *held])
        for model, old in held.items():
            new = old if model in refused else wanted.get(model, old)
            same_port = (new.endpoint.host, new.endpoint.port) == (old.endpoint.host, old.endpoint.port)
            kept_names = [name for name in old.names if name in new.names]
            register.take(model, Claim(old.endpoint if same_port else Endpoint("", None), kept_names))
        for model, claim in wanted.items():
            if model in refused:
                continue
            if clashes := register.clashes(model, claim):
                refused[model] = clashes
                if model in held:
                    break  # it keeps what it was about to give up, which another may have been promised
            else:
                register.take(model, claim)
        else:
            return refused
