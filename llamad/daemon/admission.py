"""Whether a model may start now, and with what."""

import asyncio
import logging
import time

from llamad.daemon import preflight
from llamad.daemon.downloads import Downloads
from llamad.daemon.generator import Generator
from llamad.daemon.ledger import Ledger
from llamad.daemon.lifecycle import Lifecycle
from llamad.daemon.runner import Phase, Runner
from llamad.daemon.scheduler import Scheduler
from llamad.daemon.state import BEING_TUNED, Model, State
from llamad.daemon.sync import Sync
from llamad.daemon.workers import Workers
from llamad.launch.launch import Launch
from llamad.problems import Invalid, did_you_mean, summary

log = logging.getLogger(__name__)

# A server that ran this long before it crashed starts again at once.
_STABLE_SECONDS = 60
_MAX_BACKOFF_SECONDS = 30
_MAX_CRASHED_LOADS = 3
_LATE_CARD_SECONDS = 60
# For a start that is admitted and then cancelled.
_CLAIM_SECONDS = 10


class Admission:
    def __init__(
        self,
        state: State,
        runner: Runner,
        generator: Generator,
        sync: Sync,
        lifecycle: Lifecycle,
        ledger: Ledger,
        scheduler: Scheduler,
        downloads: Downloads,
        workers: Workers,
    ) -> None:
        self._workers = workers
        self._state, self._runner, self._generator, self._downloads = state, runner, generator, downloads
        self._sync, self._lifecycle, self._ledger, self._scheduler = sync, lifecycle, ledger, scheduler

    async def admit(self, name: str) -> Launch | None:
        """None when it is refused, or is running already."""
        model = self._state.model(name)
        if not (model.own_start or model.acting_on or self._is_automatic(model)):
            self._state.set_kind(model, on_demand=False)
        try:
            return await self._admit(model)
        finally:
            model.own_start = False

    async def _admit(self, model: Model) -> Launch | None:
        await self._sync.refresh_mounted(model, self._runner)
        if self._is_ending(model):  # this start follows a stop that has not finished
            while self._is_ending(model):
                await self._state.next_change().wait()
            await self._sync.refresh_mounted(model, self._runner)
        if model.alive:
            return None
        if not (model.own_start or self._is_automatic(model)):  # those have had their try, or use the earlier version
            await self._downloads.before_start(model)
        try:
            await self._judge(model)
        finally:
            model.claimed_until = 0 if model.refusal else min(model.claimed_until, time.monotonic() + _CLAIM_SECONDS)
            self._state.notify()
        self._lifecycle.begin_run(model)
        if not model.refusal:
            log.info("%s: starting%s", model.name, " for a request" * model.own_start)
        return None if model.refusal else model.launch

    async def _judge(self, model: Model) -> None:
        while True:
            judged = model.launch
            try:
                await self._workers.wait_for(model)
                await self._back_off(model)
                await self._wait_for_cards(model)
                judged = model.launch
                await self._check(model)
                judged = await self._place(model) if model.launch == judged else None
                self._workers.refuse_if_taken(model)
                model.refusal = None
            except Invalid as refusal:
                model.refusal = str(refusal)
            await self._generator.set_refusal(model)
            if model.launch == judged:  # else an edit or a rollback came in between
                return

    async def _wait_for_cards(self, model: Model) -> None:
        """A driver can come up well after the first services do."""
        deadline = self._state.first_started() + _LATE_CARD_SECONDS
        if model.compiled and model.compiled.card_late and time.time() < deadline:
            log.info("%s: waiting up to %d s for a card", model.name, deadline - time.time())
            while model.config and model.compiled and model.compiled.card_late and time.time() < deadline:
                await asyncio.sleep(0.5)
                await self._sync.compile_again(model)

    async def _place(self, model: Model) -> Launch | None:
        """The launch that has the ledger's placement, or None if an edit came first."""
        for peer in self._ledger.enabled():
            if peer is not model and peer.compiled and peer.compiled.card_late:
                await self._sync.compile_again(peer)  # its card may have come with ours
        await self._scheduler.make_room(model)
        if reason := self._state.why_nothing_starts():
            raise Invalid(reason)
        launch = model.launch
        placement = await self._ledger.reserve(model)
        if not launch or model.launch != launch or not placement or placement == launch.placement:
            return launch
        await self._sync.compile_again(model)
        if model.compiled and model.compiled.card_fault:
            raise Invalid(model.compiled.card_fault)
        placed = model.launch
        if placed and placed.placement and placed.placement.basis != placement.basis:
            return None
        # Where its files cannot be written, the earlier ones start, and it is their placement that it holds.
        model.placement = placed.placement if placed else None
        return placed

    def _is_ending(self, model: Model) -> bool:
        return model.unit.phase is Phase.STOPPING or (model.current is not None and model.acting_on is model.current)

    async def _check(self, model: Model) -> None:
        if not model.config and (model.removing or not model.launch):
            path = self._state.layout.config / f"{model.name}.toml"
            known = [other.name for other in self._state.listed() if other is not model]
            raise Invalid(f"there is no {path}", did_you_mean(model.name, known) or 'create it, with model = "FILE"')
        if not model.launch or model.stuck:
            raise Invalid(summary(model.problems) or model.problem() or "its file is still being written")
        if model.launch.remote:
            raise Invalid(f"{model.launch.remote['url']} serves it, so there is nothing to start")
        if model.is_tuned:
            raise Invalid(BEING_TUNED)
        if model.launch.download:
            raise Invalid(model.download_problem() or f"it is not downloaded; run `llamad pull {model.name}`")
        if model.compiled and model.compiled.card_fault:  # the generated files may name another card by now
            raise Invalid(model.compiled.card_fault)
        while self._port_is_being_left(model):
            await self._state.next_change().wait()
        await preflight.check(model.launch, sandboxed=self._state.layout.systemd)

    def _port_is_being_left(self, model: Model) -> bool:
        """By another model, which is draining."""
        port = model.launch.endpoint.port if model.launch else None
        return bool(port) and any(
            other.current.launch.endpoint.port == port and (other.restart_pending or other.unit.phase is Phase.STOPPING)
            for other in self._state.models.values()
            if other is not model and other.current
        )

    def _is_automatic(self, model: Model) -> bool:
        last = model.latest  # none if this start was admitted already: a manual and an automatic one can merge
        return bool(last and model.unit.restarts > last.restarts and not last.stopped_on_purpose)

    async def _back_off(self, model: Model) -> None:
        last = model.latest
        if not (last and self._is_automatic(model) and model.launch and model.launch.version == last.launch.version):
            model.crashes = 0
            return
        cause = await model.cause() or "it crashed"
        is_stable = last.loaded_at and time.monotonic() - last.loaded_at > _STABLE_SECONDS
        model.crashes = 1 if is_stable else model.crashes + 1
        if not last.loaded_at and (last.would_fail_again or model.crashes >= _MAX_CRASHED_LOADS):
            raise Invalid(cause)
        if model.crashes > 1:
            wait = min(2 ** min(model.crashes - 2, 10), _MAX_BACKOFF_SECONDS)
            log.warning("%s: crash %d in a row; starting it again in %d s", model.name, model.crashes, wait)
            await asyncio.sleep(wait)
