"""The settings of llamad.toml that are in force. While that file is bad, they are its last good ones."""

import logging
from dataclasses import replace

from llamad.compiler.serving import GatewaySettings, gateway_settings
from llamad.config.folder import HOST_FILE, HostConfig
from llamad.config.source import Source
from llamad.daemon.sources.scan import DELETE_GRACE_SECONDS
from llamad.layout import Layout
from llamad.problems import Problem, errors
from llamad.tasks import Signal, in_thread, now
from llamad.writing import write

log = logging.getLogger(__name__)


class HostSettings:
    def __init__(self, layout: Layout) -> None:
        self._copy = layout.last_good_host_file
        self._emptied_at: float | None = None
        self._key_problems: list[Problem] = []
        self.config = HostConfig.parse(layout.config, Source.read(self._copy).text)
        self.on_disk: HostConfig | None = None
        self.gateway = GatewaySettings([])
        self.problems: list[Problem] = []  # of the folder and of llamad.toml
        self.changed = Signal()

    @property
    def is_undecided(self) -> bool:
        """The file is empty or gone, but for no longer than a save can take."""
        return self._emptied_at is not None

    async def update(self, found: HostConfig | None, problems: list[Problem], *, reread_keys: bool = True) -> bool:
        """Take in what a scan of the folder found, and say whether other settings are in force now."""
        self.on_disk, before = found or self.on_disk, (self.gateway, self.problems)
        is_new = bool(found and self._take(found))
        if reread_keys or is_new:
            key_problems: list[Problem] = []
            self.gateway = await in_thread(gateway_settings, self._with_latest_keys(), key_problems)
            self._key_problems = errors(key_problems)
        self.problems = problems + errors(found.problems if found else []) + self._key_problems
        for problem in self.problems if self.problems != before[1] else []:
            log.error("%s", problem.sentence())
        if is_new or (self.gateway, self.problems) != before:
            self.changed.notify()
        return is_new

    def _with_latest_keys(self) -> HostConfig:
        """An error elsewhere in the file must not keep the gateway open, or keep earlier keys valid."""
        entry = self.on_disk and self.on_disk.settings.get("api-key-file")
        return replace(self.config, settings=self.config.settings | {"api-key-file": entry}) if entry else self.config

    def _take(self, found: HostConfig) -> bool:
        text, emptied_at = found.source.text, self._emptied_at or now()
        self._emptied_at = None
        if text == self.config.source.text or errors(found.problems):
            return False
        if not text.strip() and now() < emptied_at + DELETE_GRACE_SECONDS:
            self._emptied_at = emptied_at
            return False
        self.config = found
        try:
            write({self._copy: (text, 0o600)})
        except OSError as error:
            log.warning("cannot keep a copy of %s: %s", HOST_FILE, error)
        return True
