"""Which models start, stop and take requests next. A pure function of the models, the memory and the time.

It keeps five promises:

1. A loaded model serves its requests until it is really about to leave.
2. A request waits only for models that are in its way, and of those, the ones that can leave soonest are drained.
3. A model's wait is counted from the first request for it, across a client's timeouts and retries.
4. Every request ends: with a reply, or with the reason why none can come.
5. Nothing leaves for a start that will be refused, or for a request that cannot succeed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol, Self

from llamad.control.leases import DRAIN, OPEN, RECALL
from llamad.policy.states import Why


class Stage(Enum):
    LOADING = auto()  # or restarting
    SERVING = auto()
    LEAVING = auto()


@dataclass(frozen=True)
class Holder:
    """A model that holds memory."""

    name: str
    stage: Stage = Stage.SERVING
    pinned: bool = False
    counts: bool = True  # towards max-loaded
    busy_since: float | None = None  # when the oldest of its running requests began
    has_waiting: bool = False
    is_leased: bool = False  # a gateway may forward to it at any moment
    is_draining: bool = False  # the last plan held back its new requests
    is_busy_directly: bool = False  # with requests that do not pass the gateway
    loaded_at: float = 0
    last_used: float = 0
    min_stay: float = 0
    idle_stop: float | None = None
    drain_seconds: float = 600
    stop_problem: str | None = None


@dataclass(frozen=True)
class Want:
    """A model that needs a place."""

    name: str
    since: float
    is_request: bool = True  # otherwise systemd has begun the start, for an administrator or after an edit or a crash
    is_present: bool = True  # otherwise its client has just timed out, and is expected back
    pinned: bool = False
    counts: bool = True


@dataclass(frozen=True)
class Rules:
    max_loaded: int | None = None
    max_wait: float = 30
    changed_at: float = 0  # when max-loaded last did


class Memory(Protocol):
    def obstacle(self, name: str) -> str | None:
        """Return what would stand in its way even with every on-demand model gone."""

    def is_hopeless(self, name: str) -> bool:
        """Whether the ledger would refuse it even then."""

    def is_enough(self, name: str, gone: frozenset[str]) -> bool:
        """Whether it does as well with these gone as with all of them gone."""

    def with_started(self, name: str) -> Self:
        """Return the memory as it would be with this model loaded too."""


@dataclass
class Plan:
    modes: dict[str, str] = field(default_factory=dict)  # for the leases of serving models; any other is drained
    start: str | None = None
    stop: dict[str, tuple[Why, str | None]] = field(default_factory=dict)  # with the model that it makes room for
    refuse: dict[str, str] = field(default_factory=dict)
    waits: dict[str, str] = field(default_factory=dict)  # what each is waiting for, the longest wait first
    wake_at: float = math.inf


def schedule(holders: Sequence[Holder], wants: Sequence[Want], rules: Rules, memory: Memory, now: float) -> Plan:
    planner = _Planner(holders, rules, memory, now)
    planner.stop_idle_models()
    planner.keep_to_the_limit()
    for want in sorted(wants, key=lambda want: (want.is_request, want.since)):
        planner.consider(want)
    return planner.plan


class _Planner:
    def __init__(self, holders: Sequence[Holder], rules: Rules, memory: Memory, now: float) -> None:
        self._rules, self._memory, self._now = rules, memory, now
        self._movable = [holder for holder in holders if not holder.pinned or holder.stage is Stage.LEAVING]
        self._pinned_loading = [holder.name for holder in holders if holder.pinned and holder.stage is Stage.LOADING]
        self._claimed: dict[str, str] = {}  # each model that is to leave, and for whom
        # No later start may take what these wait for, since models are already draining or leaving for them.
        self._promised: list[tuple[Want, list[Holder]]] = []
        self.plan = Plan({holder.name: OPEN for holder in holders if holder.stage is Stage.SERVING})

    def stop_idle_models(self) -> None:
        for holder in self._movable:
            is_unused = holder.stage is Stage.SERVING and _is_idle(holder)
            if is_unused and holder.idle_stop is not None and self._has_come(holder.last_used + holder.idle_stop):
                self._recall([holder], Why.IDLE, None)

    def keep_to_the_limit(self) -> None:
        limit = self._rules.max_loaded or math.inf
        surplus = Want("", self._rules.changed_at)
        if victims := self._fewest(self._movable, surplus, lambda gone: self._count(gone) <= limit):
            self._clear_the_way(surplus, victims, Why.LIMIT)

    def consider(self, want: Want) -> None:
        plan = self.plan
        # Nothing leaves for a hopeless start. A pinned one still goes on to the ledger, which may know better.
        is_hopeless = not want.is_request and self._memory.is_hopeless(want.name)
        if (want.is_request or (is_hopeless and not want.pinned)) and (obstacle := self._memory.obstacle(want.name)):
            # A pinned model that is still loading may fail, or be smaller after its edit.
            if self._pinned_loading and not self._has_come(want.since + self._rules.max_wait):
                plan.waits[want.name] = f"waiting for {_names(self._pinned_loading)} to load"
            else:
                plan.refuse[want.name] = obstacle
            return
        unclaimed = [holder for holder in self._movable if holder.name not in self._claimed]
        victims = (
            [] if is_hopeless else self._fewest(unclaimed, want, lambda gone: self._fits(want, gone, self._memory))
        )
        if victims is None:
            plan.waits[want.name] = f"waiting for its turn after {_names(self._claimed.values())}"
        elif victims:
            self._claimed |= {victim.name: want.name for victim in victims}
            self._make_room(want, victims)
        elif plan.start:
            plan.waits[want.name] = f"waiting for its turn after {plan.start}"  # which is only until the next plan
        elif harmed := [] if is_hopeless else self._harmed_by(want):
            plan.waits[want.name] = f"waiting for its turn after {_names(harmed)}"
        else:
            plan.start = want.name

    def _make_room(self, want: Want, victims: list[Holder]) -> None:
        plan = self.plan
        deadline = self._deadline(want, victims)
        if deadline <= self._now or any(victim.stage is Stage.LEAVING for victim in victims):
            self._promised.append((want, victims))
        if stuck := next((victim for victim in victims if victim.stop_problem), None):
            plan.refuse[want.name] = f"{stuck.name} is in its way and cannot be stopped: {stuck.stop_problem}"
        elif direct := next((victim for victim in victims if victim.is_busy_directly), None):
            cause = f"{direct.name}, which is busy with requests on its own port"
            plan.waits[want.name] = f"waiting for {cause}"
            if self._has_come(deadline + direct.drain_seconds):
                plan.refuse[want.name] = f"its room is held by {cause}; send those through the gateway"
        else:
            plan.waits[want.name] = f"waiting for {_names(victim.name for victim in victims)} to make room"
            self._clear_the_way(want, victims, Why.ROOM)

    def _clear_the_way(self, want: Want, victims: list[Holder], why: Why) -> None:
        """Until the deadline they leave only if all are idle at once. After it, they get no new requests."""
        if any(victim.stage is Stage.LOADING or victim.is_busy_directly for victim in victims):
            return  # it cannot be hurried, so the others would leave too early
        serving = [victim for victim in victims if victim.stage is Stage.SERVING]
        if self._has_come(self._deadline(want, victims)):
            for victim in serving:
                self.plan.modes[victim.name] = DRAIN
                if want.is_present and victim.busy_since is None and not victim.is_leased:
                    self.plan.stop[victim.name] = (why, want.name or None)
        elif want.is_present and self._has_come(max((_stay_ends(victim, want) for victim in serving), default=0)):
            self._recall(serving, why, want.name or None)

    def _recall(self, holders: list[Holder], why: Why, successor: str | None) -> None:
        """Only a gateway knows for sure that it has no request, so a model stops once its leases have come back."""
        all_idle = all(_is_idle(holder) and not holder.is_leased for holder in holders)
        for holder in holders:
            if all_idle:
                self.plan.modes[holder.name], self.plan.stop[holder.name] = DRAIN, (why, successor)
            elif self.plan.modes[holder.name] == OPEN:
                self.plan.modes[holder.name] = RECALL

    def _has_come(self, time: float) -> bool:
        """If it has not, the next plan is due by then."""
        if time > self._now:
            self.plan.wake_at = min(self.plan.wake_at, time)
        return time <= self._now

    def _deadline(self, want: Want, victims: Sequence[Holder]) -> float:
        """Requests that come after the wait began cannot prolong a model's stay for ever."""
        stays = (max(want.since, victim.loaded_at) + victim.min_stay for victim in victims if want.is_request)
        return max([want.since + self._rules.max_wait, *stays])

    def _count(self, gone: Sequence[Holder]) -> int:
        return sum(holder.counts and not holder.pinned for holder in self._movable if holder not in gone)

    def _fits(self, want: Want, gone: Sequence[Holder], memory: Memory, others: int = 0) -> bool:
        limit = self._rules.max_loaded
        if limit and _counts(want) and self._count(gone) + others >= limit:
            return False
        return memory.is_enough(want.name, frozenset(holder.name for holder in gone))

    def _harmed_by(self, want: Want) -> list[str]:
        if not self._promised:
            return []
        memory, others = self._memory.with_started(want.name), int(_counts(want))
        return [earlier.name for earlier, victims in self._promised if not self._fits(earlier, victims, memory, others)]

    def _fewest(
        self, candidates: list[Holder], want: Want, is_enough: Callable[[list[Holder]], bool]
    ) -> list[Holder] | None:
        """Return as few of the candidates as will do, preferring those that can leave soonest. None if none do."""
        chosen: list[Holder] = []
        for holder in sorted(candidates, key=lambda holder: self._reluctance(holder, want)):
            if is_enough(chosen):
                break
            chosen.append(holder)
        if not is_enough(chosen):
            return None
        for holder in reversed(chosen[:-1]):  # one that was passed on the way may hold none of what is needed
            if is_enough(fewer := [other for other in chosen if other is not holder]):
                chosen = fewer
        return chosen

    def _reluctance(self, holder: Holder, want: Want) -> tuple[float, ...]:
        """Rank a model by how long it would take to leave.

        Nobody knows how long a request will run, but one that has run for long is likely to go on for long. Those that
        began after the wait became overdue all count the same. The choice then stays with the model that is draining
        already, so two busy models cannot hand it back and forth for ever.
        """
        overdue_at = want.since + self._rules.max_wait
        work = 0 if holder.busy_since is None else self._now - min(holder.busy_since, overdue_at)
        stay = min(_stay_ends(holder, want), self._deadline(want, [holder])) - self._now
        return (
            holder.stage is not Stage.LEAVING,
            bool(holder.is_busy_directly or holder.stop_problem),
            holder.stage is Stage.LOADING,
            max(work, stay),
            holder.busy_since is not None,
            not holder.is_draining,
            holder.last_used,
        )


def _is_idle(holder: Holder) -> bool:
    return holder.busy_since is None and not (holder.has_waiting or holder.is_busy_directly)


def _stay_ends(holder: Holder, want: Want) -> float:
    return holder.last_used + holder.min_stay if want.is_request else 0


def _counts(want: Want) -> bool:
    return want.counts and not want.pinned


def _names(names: Iterable[str]) -> str:
    return " and ".join(dict.fromkeys(names))
