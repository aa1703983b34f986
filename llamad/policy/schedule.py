"""Which models start, stop and take requests next. A function of the models, the memory and the time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from llamad.control.leases import DRAIN, OPEN, RECALL


class Stage(Enum):
    STOPPED = auto()
    ADMITTING = auto()  # told to start, and not yet in the ledger
    STARTING = auto()  # or restarting
    RUNNING = auto()
    STOPPING = auto()
    CLOSING = auto()  # its process is gone, and its unit is not yet


@dataclass(frozen=True)
class Seat:
    name: str
    stage: Stage = Stage.STOPPED
    pinned: bool = False
    counts: bool = True  # towards max-loaded
    busy: bool = False
    leased: bool = False  # a gateway may forward to it at any moment
    waiting_since: float | None = None  # of its oldest request that has no lease
    asking_since: float | None = None  # of a start by systemd that waits for room
    last_used: float = 0
    min_stay: float = 0
    idle_stop: float | None = None
    trouble: str | None = None  # why no request can start it


@dataclass(frozen=True)
class Rules:
    max_loaded: int | None = None
    max_wait: float = 30


class Memory(Protocol):
    def obstacle(self, name: str) -> str | None:
        """What would stand in its way even with every on-demand model gone."""

    def is_hopeless(self, name: str) -> bool:
        """The ledger would refuse it even then."""

    def is_enough(self, name: str, gone: frozenset[str]) -> bool:
        """With these gone, it does as well as with all of them gone."""


@dataclass
class Plan:
    modes: dict[str, str] = field(default_factory=dict)  # for the leases of running models; any other is drained
    start: str | None = None
    stop: dict[str, str | None] = field(default_factory=dict)  # and for whom
    refuse: dict[str, str] = field(default_factory=dict)
    next_up: str | None = None  # waits for room
    wake_at: float = math.inf


def schedule(seats: Sequence[Seat], rules: Rules, memory: Memory, now: float) -> Plan:
    plan = Plan({seat.name: OPEN for seat in seats if seat.stage is Stage.RUNNING})
    for seat in seats:
        if seat.stage is Stage.RUNNING and not seat.pinned and seat.idle_stop is not None and _is_idle(seat):
            _make_leave(seat, seat.last_used + seat.idle_stop, None, plan, now)
    wants = [seat for seat in seats if seat.stage is Stage.STOPPED and _since(seat) < math.inf]
    # A start that is not in the ledger yet would be overlooked.
    may_start = not any(seat.stage is Stage.ADMITTING for seat in seats)
    is_urgent = False
    for want in sorted(wants, key=lambda seat: (seat.asking_since is None, _since(seat))):
        is_asked = want.asking_since is not None
        if not is_asked and (reason := want.trouble or memory.obstacle(want.name)):
            plan.refuse[want.name] = reason
        elif may_start and not is_urgent:
            victims = [] if is_asked and memory.is_hopeless(want.name) else _victims(want, seats, rules, memory, now)
            if not victims:
                plan.start, may_start = want.name, False
            elif not plan.next_up:  # later ones may pass it if they need no room, until it is overdue
                plan.next_up, is_urgent = want.name, now >= _since(want) + rules.max_wait
                plan.wake_at = plan.wake_at if is_urgent else min(plan.wake_at, _since(want) + rules.max_wait)
                for seat in (seat for seat in victims if seat.stage is Stage.RUNNING):
                    plan.modes[seat.name] = DRAIN if is_urgent else plan.modes[seat.name]
                    _make_leave(seat, seat.last_used + seat.min_stay * (not is_asked), want.name, plan, now)
    return plan


def _since(seat: Seat) -> float:
    return min(math.inf if since is None else since for since in (seat.waiting_since, seat.asking_since))


def _is_idle(seat: Seat) -> bool:
    return not seat.busy and seat.waiting_since is None


def _make_leave(seat: Seat, earliest: float, for_whom: str | None, plan: Plan, now: float) -> None:
    """Only a gateway knows for sure that it has no request, so a model stops once its leases have come back."""
    if now < earliest:
        plan.wake_at = min(plan.wake_at, earliest)
        return
    if plan.modes[seat.name] == OPEN:
        plan.modes[seat.name] = RECALL
    is_unwanted = seat.waiting_since is None or plan.modes[seat.name] == DRAIN
    if is_unwanted and not (seat.leased or seat.busy):
        plan.stop[seat.name], plan.modes[seat.name] = for_whom, DRAIN


def _victims(want: Seat, seats: Sequence[Seat], rules: Rules, memory: Memory, now: float) -> list[Seat]:
    """As few as will do: first those that are leaving anyway, then the idle ones, the least recently used first."""
    holding = (Stage.STARTING, Stage.RUNNING, Stage.STOPPING)
    loaded = [seat for seat in seats if seat.stage in holding and (not seat.pinned or seat.stage is Stage.STOPPING)]
    limit = rules.max_loaded if rules.max_loaded and want.counts and not want.pinned else math.inf

    def is_enough(gone: list[Seat]) -> bool:
        staying = sum(seat.counts and not seat.pinned for seat in loaded if seat not in gone)
        return staying < limit and memory.is_enough(want.name, frozenset(seat.name for seat in gone))

    def reluctance(seat: Seat) -> tuple[bool, bool, float]:
        is_free = seat.stage is Stage.RUNNING and _is_idle(seat) and now >= seat.last_used + seat.min_stay
        return seat.stage is not Stage.STOPPING, not is_free, seat.last_used

    chosen: list[Seat] = []
    for seat in sorted(loaded, key=reluctance):
        if is_enough(chosen):
            break
        chosen.append(seat)
    for seat in reversed(chosen[:-1]):  # one that was passed on the way may hold none of what is needed
        if is_enough(fewer := [other for other in chosen if other is not seat]):
            chosen = fewer
    return chosen
