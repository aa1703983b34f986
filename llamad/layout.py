"""Where llamad keeps things, under systemd and under `llamad run`."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path

from llamad.control import address

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def unit_name(model: str) -> str:
    return f"llamad@{model}.service"


def _short_name(folder: Path) -> str:
    return f"{zlib.crc32(bytes(folder)):08x}"


@dataclass(frozen=True)
class Layout:
    """The folders of one daemon, and the path of each file in them."""

    config: Path
    state: Path
    units: Path
    runtime: Path
    cache: Path
    systemd: bool

    @classmethod
    def system(cls, config: Path = Path("/etc/llamad")) -> "Layout":
        return cls(
            config=config,
            state=Path("/var/lib/llamad"),
            units=Path("/etc/systemd/system"),
            runtime=Path(address.SYSTEM_RUNTIME),
            cache=Path("/var/cache/llamad-models"),
            systemd=True,
        )

    @classmethod
    def foreground(cls, config: Path) -> "Layout":
        """Return the layout for `llamad run`.

        Each config folder has state of its own, so running one never touches another's last good versions.
        """
        home, runtime = Path(address.user_state()), Path(address.user_runtime())
        own = home / "folders" / _short_name(config)
        return cls(config, own / "models", own / "units", runtime, home / "cache", systemd=False)

    @property
    def socket(self) -> Path:
        return self.runtime / address.SOCKET

    # These files hold what the next daemon of this boot takes over.
    @property
    def records(self) -> Path:
        return self.runtime / "runs"

    @property
    def pauses(self) -> Path:
        return self.runtime / "paused.json"

    @property
    def counters(self) -> Path:
        return self.runtime / "counters"

    @property
    def conversation_records(self) -> Path:
        return self.runtime / "conversations"

    @property
    def trial_mark(self) -> Path:
        return self.runtime / "trials.json"

    @property
    def search_path(self) -> str:
        """Return the PATH on which a binary that is named without a folder is looked for."""
        return _SYSTEM_PATH if self.systemd else os.environ.get("PATH", _SYSTEM_PATH)

    @property
    def hub(self) -> Path:
        """Return the folder of downloads, which all models share."""
        return self.cache.with_name("llamad-hub" if self.systemd else "hub")

    # A model's name never starts with a dot, so these cannot be a model's folder.
    @property
    def probe_cache(self) -> Path:
        return self.state / ".probes"

    @property
    def disk_writes(self) -> Path:
        return self.state / ".written.json"

    def worker_record(self, worker: str) -> Path:
        return self.state / ".workers" / f"{worker}.json"

    @property
    def last_good_host_file(self) -> Path:
        return self.state / ".defaults" / f"{_short_name(self.config)}.toml"

    def enabled(self) -> set[str]:
        """Return the names of the models that start at boot."""
        links = self.units.glob(f"*.target.*/{unit_name('*')}") if self.systemd else []
        return {link.name.removeprefix("llamad@").removesuffix(".service") for link in links}

    def model_state(self, name: str) -> Path:
        return self.state / name

    def ini(self, name: str) -> Path:
        return self.model_state(name) / "llama.cpp" / "config.ini"

    def contexts(self, name: str) -> Path:
        """Return the folder on disk for a model's saved conversations."""
        return self.model_state(name) / "contexts"

    def ram_contexts(self, name: str) -> Path:
        """Return the folder in RAM for a model's saved conversations."""
        return self.runtime / "contexts" / name

    def drop_in(self, name: str) -> Path:
        return self.units / f"{unit_name(name)}.d" / "50-llamad.conf"

    def refusal(self, name: str) -> Path:
        """Return the path of the drop-in that makes a model's starts fail."""
        units = Path("/run/systemd/system") if self.systemd else self.units
        return units / f"{unit_name(name)}.d" / "60-llamad-refused.conf"

    def model_socket(self, name: str) -> Path:
        return self.runtime / "models" / name / "server.sock"

    def secret(self, name: str, secret: str) -> Path:
        return self.model_state(name) / "secrets" / secret

    def credential(self, name: str, secret: str) -> Path:
        """Return the path at which the server finds a secret."""
        if self.systemd:
            return Path("/run/credentials") / unit_name(name) / secret
        return self.secret(name, secret)
