"""Decides whether a model may start now, and gets it a place in memory."""

import asyncio
import contextlib
import time

from llamad.daemon.capacity.ledger import Ledger
from llamad.daemon.jobs.downloads import Downloads
from llamad.daemon.models import preflight
from llamad.daemon.models.registry import Models
from llamad.daemon.models.workers import Workers
from llamad.daemon.sources.sources import Sources
from llamad.launch.launch import Launch
from llamad.policy import events
from llamad.policy.blockers import start_blocker
from llamad.policy.faults import Fault, FaultKind
from llamad.policy.states import UNSIZED, Admitting, Draining, Model, Progress, Starter, Stopping
from llamad.problems import Invalid
from llamad.tasks import in_thread

_LOOK_AGAIN_SECONDS = 0.5
# A driver can come up well after the first services do.
_LATE_CARD_SECONDS = 60


class Admission:
    def __init__(
        self, models: Models, sources: Sources, ledger: Ledger, downloads: Downloads, workers: Workers
    ) -> None:
        self._models, self._sources, self._ledger = models, sources, ledger
        self._downloads, self._workers = downloads, workers
        self._first_start()

    def _first_start(self) -> float:
        """Return when the first daemon of this boot started."""
        mark = self._sources.layout.runtime / "first-start"
        with contextlib.suppress(OSError):
            mark.touch(exist_ok=False)
        return mark.stat().st_mtime if mark.exists() else 0

    def blocker(self, model: Model) -> Fault | None:
        return start_blocker(
            model, self._sources.layout.config, (other.name for other in self._models if other.is_listed)
        )

    async def look(self, name: str, *, in_full: bool = True) -> Fault | None:
        """Compile the model afresh, and return whatever would keep it from starting, apart from memory.

        Nothing leaves for a model before this has passed. A full look also downloads it, and asks its workers.
        """
        await self._sources.refresh_mounted(name)
        if self._models[name].versions.write_problem:  # the earlier version starts, so its need has to be known
            await self._sources.compile_again(name)
        if in_full and not self._models[name].hold:
            await self._downloads.before_start(name)
            if fault := await self._workers.look(name):
                return fault
        model = self._models[name]
        fault, compiled = self.blocker(model), model.versions.compiled
        may_come = compiled and compiled.card_late and time.time() < self._first_start() + _LATE_CARD_SECONDS
        if may_come and not model.hold:
            return Fault(FaultKind.CARD, "waiting up to a minute for the driver of a card", may_pass=True)
        return fault or await self._preflight(model)

    async def _preflight(self, model: Model) -> Fault | None:
        launch = model.versions.installed
        assert launch
        port = launch.endpoint.port
        for other in self._models:
            is_going = isinstance(other.state, Draining | Stopping) and other.name != model.name
            if port and is_going and other.run and other.run.launch.endpoint.port == port:
                return Fault(FaultKind.PORT, f"waiting for {other.name} to give up port {port}", may_pass=True)
        is_sandboxed = self._sources.layout.systemd
        return await in_thread(lambda: (is_sandboxed and preflight.moved_file(launch)) or preflight.port_fault(launch))

    async def admit(self, name: str) -> events.Admitted | events.Refused:
        """Carry out the state Admitting. It begins again after a wait, and if an edit came in between."""
        in_full = self._state(name).by is not Starter.REQUEST  # the scheduler has just had a full look
        while True:
            fault = await self.look(name, in_full=in_full)
            model, state = self._models[name], self._state(name)
            if fault and not _is_worth_waiting_for(fault, model, state):
                return events.Refused(fault)
            if fault:
                self._models.post(name, events.AdmissionMoved(Progress.CHECKING, blocker=fault))
                await asyncio.sleep(_LOOK_AGAIN_SECONDS)
                continue
            need = model.versions.need
            if state.progress < Progress.HAS_ROOM or (
                need and state.place and state.place.basis not in ("", need.basis)
            ):
                self._models.post(name, events.AdmissionMoved(Progress.WANTS_ROOM))
                await self._models.until(name, _has_room)
            try:
                launch = await self._place(name)
            except Invalid as refusal:
                return events.Refused(Fault(FaultKind.NO_ROOM, str(refusal)))
            model = self._models[name]
            if fault := self.blocker(model) or self._workers.taken(model) or await self._preflight(model):
                if not fault.may_pass:
                    return events.Refused(fault)
            elif launch and launch == self._models[name].versions.installed and self._models[name].is_settled:
                return events.Admitted(launch)
            in_full = False

    def _state(self, name: str) -> Admitting:
        state = self._models[name].state
        assert isinstance(state, Admitting)  # leaving it cancels the admission
        return state

    async def _place(self, name: str) -> Launch | None:
        """Return the launch that has the ledger's placement, or None if an edit came first. Raises Invalid."""
        for peer in self._ledger.enabled():
            if peer.name != name and peer.versions.compiled and peer.versions.compiled.card_late:
                await self._sources.compile_again(peer.name)  # its card may have come with ours
        launch, granted = self._models[name].versions.installed, self._state(name).place
        placement = await self._ledger.place(name)
        if granted and placement and granted.basis not in ("", placement.basis):
            return None  # the room was made for other settings
        self._models.post(name, events.AdmissionMoved(Progress.PLACED, placement or UNSIZED))
        if not (launch and placement) or placement == launch.placement:
            return launch
        await self._sources.compile_again(name, placement)
        # Where its files cannot be written, the earlier ones start, and it is their placement that it holds.
        placed = self._models[name].versions.installed
        return placed if placed and placed.placement and placed.placement.basis == placement.basis else None


def _has_room(model: Model) -> bool:
    return not isinstance(model.state, Admitting) or model.state.progress >= Progress.HAS_ROOM


def _is_worth_waiting_for(fault: Fault, model: Model, state: Admitting) -> bool:
    """A pinned model waits for its workers however long that takes. For any other, the next request tries again."""
    return fault.may_pass or (fault.kind is FaultKind.WORKER and not model.on_demand and state.by is not Starter.TRIAL)
