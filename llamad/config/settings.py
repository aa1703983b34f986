"""Every setting, declared once. Validation, docs/settings.md and the JSON Schemas come from here."""

from dataclasses import dataclass
from typing import Any

from llamad.config import kinds


@dataclass(frozen=True)
class Setting:
    name: str
    kind: kinds.Kind
    doc: str
    default: Any = None
    # llama-server's own names for the same thing. They are accepted under [server].
    server_names: tuple[str, ...] = ()


def _table(*settings: Setting) -> dict[str, Setting]:
    return {setting.name: setting for setting in settings}


MODEL = _table(
    Setting(
        "model",
        kinds.PATH,
        "The GGUF file; for a model in shards, the first shard. With `url`, the model's name on that server.",
        server_names=("model", "m"),
    ),
    Setting(
        "hf",
        kinds.REPOSITORY,
        "A Hugging Face repository. It is downloaded at the first start, into a cache that all models share.",
        server_names=("hf", "hfr", "hf-repo"),
    ),
    Setting(
        "binary",
        kinds.COMMAND,
        "The llama-server to run; by default the one on the system's PATH. "
        "A program named `llama` is run as `llama server`.",
    ),
    Setting(
        "port",
        kinds.integer(1, 65535),
        "The model's own TCP port. The gateway serves it with or without one.",
        server_names=("port",),
    ),
    Setting("host", kinds.HOST, "The address that `port` listens on.", "127.0.0.1", server_names=("host",)),
    Setting(
        "gpu",
        kinds.GPU,
        'The cards for the model, in the order of its split. "auto" takes the fastest that has room.',
        "auto",
    ),
    Setting("mlock", kinds.BOOLEAN, "Lock the weights that are in host memory, so they are never paged out.", False),
    Setting(
        "user",
        kinds.TEXT,
        "Run in the same sandbox under this account, for files that others cannot read. `~` then means its home.",
    ),
    Setting(
        "api-key-file",
        kinds.PATH,
        "A file of API keys, one per line. Beyond loopback, this or `allow-anonymous` is required. "
        "With `url`, the key to send there.",
        server_names=("api-key-file",),
    ),
    Setting("allow-anonymous", kinds.BOOLEAN, "Serve beyond loopback with no key.", False),
    Setting(
        "drain-timeout",
        kinds.DURATION,
        "How long a stop or a restart waits for requests in flight.",
        "10m",
    ),
    Setting("aliases", kinds.TEXTS, "More names for the model. No two models may share one.", []),
    Setting("on-demand", kinds.BOOLEAN, "A request may start the model.", True),
    Setting("idle-stop", kinds.DURATION, "Stop an on-demand model after this long unused."),
    Setting("min-stay", kinds.DURATION, "Do not evict the model this soon after a request.", 0),
    Setting("listed", kinds.BOOLEAN, "Show the model in the list of all models.", True),
    Setting("drop-params", kinds.TEXTS, "Request fields to remove.", []),
    Setting("keep-context", kinds.BOOLEAN, "Keep conversations across a swap. On unless the model has a `port`."),
    Setting("rpc", kinds.WORKERS, "RPC workers that each take a part of the model.", [], server_names=("rpc",)),
    Setting("role", kinds.choice("model", "rpc-worker"), "A worker lends its cards to another machine.", "model"),
    Setting("allow-from", kinds.NETWORKS, "Who may reach a worker. Required beyond loopback.", []),
    Setting("url", kinds.URL, "The base URL of a server on another machine, which the gateway forwards to."),
)

# Tables of a model whose keys are not llamad's.
OPEN_TABLES = {
    "server": "Any option that the binary lists in `--help`, under any of its names.",
    "env": "Environment variables for llama-server.",
    "service": "Any systemd `[Service]` directive, in systemd's own syntax. A list repeats the directive.",
    "variants": "More names for the same loaded model, each a table of request defaults.",
}

# Tables of llamad.toml, beside [defaults].
HOST_TABLES = {
    "limits": _table(
        Setting(
            "max-loaded", kinds.integer(1, 1000), "On-demand models loaded at once, embedders and rerankers aside."
        ),
        Setting("ram", kinds.SIZE, "Host memory that on-demand models may hold."),
    ),
    "contexts": _table(
        Setting("max-size", kinds.SIZE, "The most that all kept conversations may take together.", "16G"),
        Setting("max-age", kinds.DURATION, "How long one is kept after its last use.", "24h"),
        Setting("disk-writes", kinds.SIZE, "The most that keeping them writes to disk in a day.", "46G"),
    ),
    "gateway": _table(
        Setting(
            "listen", kinds.ADDRESSES, "Addresses to listen on. An empty list turns the gateway off.", "127.0.0.1:9930"
        ),
        Setting(
            "max-wait", kinds.DURATION, "How long a request waits before the model in its way gets no new ones.", "30s"
        ),
        Setting("api-key-file", kinds.PATH, "A file of API keys, one per line."),
        Setting("allow-anonymous", kinds.BOOLEAN, "Serve beyond loopback with no key.", False),
        Setting("allow-origins", kinds.ORIGINS, "Web origins that may call it with no key, or `*`.", []),
        Setting("allow-changes", kinds.BOOLEAN, "Also open routes that are unknown or change a server.", False),
    ),
}

BY_SERVER_NAME = {name: setting for setting in MODEL.values() for name in setting.server_names}
