"""A launch: everything that is needed to start one model, whoever starts it."""

import json
from dataclasses import asdict, dataclass, field

from llamad.engine.server import Endpoint

API_KEYS = "api-keys"
TLS_KEY = "tls-key"


@dataclass(frozen=True)
class Sandbox:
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
class Launch:
    name: str
    source: str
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

    @property
    def api_key(self) -> str | None:
        return self.process.credentials.get(API_KEYS, "").partition("\n")[0] or None

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @classmethod
    def from_json(cls, text: str) -> "Launch":
        """Raises ValueError for anything but the output of to_json."""
        try:
            data = json.loads(text)
            process, sandbox = data["process"], data["process"]["sandbox"]
            for rows in ("binds", "service"):
                sandbox[rows] = [tuple(row) for row in sandbox[rows]]
            data["process"] = Process(**process | {"sandbox": Sandbox(**sandbox)})
            return cls(**data | {"endpoint": Endpoint(*data["endpoint"])})
        except (LookupError, TypeError) as error:
            raise ValueError(f"not a launch: {error}") from error
