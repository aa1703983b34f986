"""What systemd, or the foreground runner in its place, says of one model's unit."""

from dataclasses import dataclass
from enum import Enum, auto


class Phase(Enum):
    STOPPED = auto()
    STARTING = auto()
    RUNNING = auto()
    STOPPING = auto()
    FAILED = auto()


@dataclass(frozen=True)
class Unit:
    phase: Phase = Phase.STOPPED
    invocation: str = ""  # differs for each start
    pid: int = 0
    restarts: int = 0  # automatic ones since the last deliberate start
    status: int | None = None  # how the server ended: its exit code, or minus a signal
    result: str = "success"  # in systemd's words
    status_line: str = ""
    job: int = 0  # the id of its queued or running job
    will_restart: bool = False  # it has crashed, and systemd is about to queue its next start

    @property
    def is_alive(self) -> bool:
        return self.phase not in (Phase.STOPPED, Phase.FAILED)

    @property
    def queued(self) -> bool:
        return bool(self.job) or self.will_restart
