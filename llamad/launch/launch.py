"""A launch: everything that is needed to start one model, whoever starts it."""

import functools
import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from llamad import stored
from llamad.control.leases import Remote
from llamad.launch.claims import Claim
from llamad.launch.wanted import Wanted
from llamad.llamacpp.endpoint import Endpoint
from llamad.memory.placement import Placement

API_KEYS = "api-keys"
TLS_KEY = "tls-key"
# A server with no keys would let everyone in, so one that must let nobody in gets this key.
_NOBODYS_KEY = secrets.token_hex(24)


@dataclass(frozen=True)
class Sandbox:
    """What a process runs with: its user, its variables, and the files and devices that it may see."""

    user: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    masks: list[str] = field(default_factory=list)
    binds: list[tuple[str, str, bool]] = field(default_factory=list)  # source, target, writable
    devices: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    service: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Process:
    """The part of a launch that a running server cannot take on without a restart."""

    argv: list[str]
    ini: list[str]
    sandbox: Sandbox
    mlock: bool
    credentials: dict[str, str]
    secret_env: dict[str, str]


@dataclass(frozen=True)
class Serving:
    """The settings for how the gateway treats a model. Changing them restarts nothing."""

    on_demand: bool = True
    idle_stop: float | None = None
    min_stay: float = 0
    listed: bool = True
    drop: list[str] = field(default_factory=list)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)  # what each variant changes in its route
    embeds: bool = False
    has_adapters: bool = False
    context_key: str = ""  # a digest of the options that a saved conversation depends on; empty if it keeps none
    why_not_kept: str | None = None
    # Its build cannot use all that it restores, so the server's own prompt cache stays on and serves first.
    prefers_own_cache: bool = True
    slots_share_cache: bool = True


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    # Its TOML and llamad.toml. While those files are bad, this is what gets translated for a new build.
    texts: list[str]
    stamps: dict[str, list[int]]  # of the binary, its libraries and the model's files
    digest: str  # of the settings, so that an edit can be told from an upgrade
    process: Process
    endpoint: Endpoint
    served_as: str
    names: list[str]  # every name that it claims
    drain_seconds: float
    reads_ini: bool
    needs_network: bool
    shares_port: bool  # older builds bind with SO_REUSEPORT alone
    mounts: list[str]
    gpus: list[str]
    placement: Placement | None = None
    why_cpu: str | None = None  # why it runs on the CPU, on a machine that has a card
    logs_prompts: bool = True
    serving: Serving = field(default_factory=Serving)
    origin: Wanted | None = None  # the download that an `hf` model comes from
    needs_download: bool = False  # it cannot start until `origin` is downloaded and it has been compiled again
    workers: list[str] = field(default_factory=list)
    allow_from: list[str] = field(default_factory=list)  # for a worker, the only networks that may reach it
    remote: Remote | None = None  # set if another machine serves the model, and nothing runs here

    @property
    def download(self) -> Wanted | None:
        return self.origin if self.needs_download else None

    @property
    def env(self) -> dict[str, str]:
        return self.process.sandbox.env | self.process.secret_env

    @property
    def api_key(self) -> str | None:
        return self.process.credentials.get(API_KEYS, "").partition("\n")[0] or None

    def with_keys(self, keys: list[str] | None) -> "Launch":
        """Return an earlier launch with the keys that are valid now, so that going back to it revives none."""
        if keys is None or not self.api_key:
            return self
        credentials = self.process.credentials | {API_KEYS: "".join(f"{key}\n" for key in keys or [_NOBODYS_KEY])}
        if credentials == self.process.credentials:
            return self
        digest = stored.digest(self.texts, credentials)
        return replace(self, digest=digest, process=replace(self.process, credentials=credentials))

    @property
    def claim(self) -> Claim:
        return Claim(self.endpoint, self.names)

    @functools.cached_property
    def version(self) -> str:
        """Return a digest that differs between two launches if one could work where the other has failed."""
        return stored.digest(self.digest, self.stamps)

    def calls_for_restart(self, running: "Launch") -> bool:
        """Return whether the running server must restart to become this launch.

        An edit calls for a restart. An upgrade of llamad or llama.cpp leaves the settings alone, and can wait.
        """
        differs = (self.process, self.allow_from) != (running.process, running.allow_from)
        return differs and self.digest != running.digest

    def disturbs(self, running: "Launch") -> bool:
        """Return whether installing this launch's unit text could harm the running process.

        Limits apply at once, and the drain hook runs under the new text.
        """
        new, old = self.process.sandbox, running.process.sandbox
        return (
            bool(self.remote)
            or self.allow_from != running.allow_from
            or (new.user, new.service) != (old.user, old.service)
        )
