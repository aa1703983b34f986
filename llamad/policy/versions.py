"""The versions of one model's settings: what its file says, the last good one, and the one to go back to."""

from dataclasses import dataclass, replace

from llamad.compiler.compiled import Compiled
from llamad.generated import Rejection
from llamad.launch.launch import Launch
from llamad.memory.placement import Need
from llamad.problems import Problem


@dataclass(frozen=True)
class File:
    """What a model's file compiles to."""

    compiled: Compiled
    # While the file cannot be used, these are the last good settings, compiled afresh for today's build.
    last_good: Launch | None = None
    clashes: tuple[Problem, ...] = ()  # it wants a port or a name that another model has
    is_trial: bool = False  # `llamad tune` made it up, and there is no file on disk


@dataclass(frozen=True)
class Versions:
    is_found: bool = False  # it has a file, which may not be compiled yet
    file: File | None = None
    is_stuck: bool = False  # reading its files has hung
    is_deleted: bool = False
    installed: Launch | None = None  # the last good version, which a start gets
    pending: Launch | None = None  # it is about to be installed
    rollback: Launch | None = None  # the last version that came up, for as long as the model is meant to run
    rejection: Rejection | None = None
    write_problem: str | None = None  # why the pending version could not be installed
    download_problem: str | None = None

    @property
    def compiled(self) -> Compiled | None:
        return self.file.compiled if self.file else None

    @property
    def problems(self) -> list[Problem]:
        return [*self.file.clashes, *self.file.compiled.problems] if self.file else []

    @property
    def need(self) -> Need | None:
        """What the installed version asks of the ledger."""
        return self.compiled.need(self.installed) if self.compiled else None

    @property
    def undownloaded(self) -> Launch | None:
        """What the file asks for, while that needs a download."""
        launch = self.compiled.launch if self.compiled else None
        return launch if launch and launch.download else None

    def is_rejected(self, launch: Launch | None) -> bool:
        return bool(launch and self.rejection and launch.version in self.rejection.versions)

    def with_file(self, file: File, *, is_running: bool) -> "Versions":
        """Choose what to install for a newly compiled file: its own launch, or else the last good settings."""
        launch, earlier = file.compiled.launch, self.undownloaded
        is_same_download = bool(launch and launch.download and earlier and earlier.digest == launch.digest)
        versions = replace(
            self,
            is_found=True,
            file=file,
            is_stuck=False,
            is_deleted=False,
            download_problem=self.download_problem if is_same_download else None,
        )
        if not launch or file.clashes or self.is_rejected(launch):
            return versions._with_pending(versions._last_good())
        if launch.download and self._serves_during_download(launch, is_running=is_running):
            return versions._with_pending(versions._with_valid_keys(self.installed))
        return replace(versions, rejection=None)._with_pending(launch)

    def rolled_back(self, cause: str) -> "Versions":
        """Reject the installed version, which has failed, and go back to the last one that came up."""
        assert self.installed
        rejected = [*(self.rejection.versions if self.rejection else []), self.installed.version]
        return replace(self, rejection=Rejection(rejected, cause))._with_pending(self._with_valid_keys(self.rollback))

    def with_installed(self, launch: Launch) -> "Versions":
        return replace(
            self, installed=launch, pending=None if self.pending == launch else self.pending, write_problem=None
        )

    def _serves_during_download(self, wanted: Launch, *, is_running: bool) -> bool:
        installed = self.installed
        return bool(installed and not installed.download and (is_running or installed.digest != wanted.digest))

    def _last_good(self) -> Launch | None:
        earlier = self.pending if self.pending and self.is_rejected(self.installed) else self.installed
        afresh = self.file.last_good if self.file else None
        is_usable = afresh and earlier and afresh.texts == earlier.texts and not self.is_rejected(afresh)
        return self._with_valid_keys(afresh if is_usable else earlier)

    def _with_valid_keys(self, launch: Launch | None) -> Launch | None:
        return launch.with_keys(self.compiled.client_keys) if launch and self.compiled else launch

    def _with_pending(self, launch: Launch | None) -> "Versions":
        return replace(self, pending=launch, write_problem=self.write_problem if launch == self.pending else None)
