"""Keeps the ledger: gives each start its place, one load at a time on a card, and learns what it really took."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from llamad.daemon.context_store import ContextStore
from llamad.daemon.runner import Phase
from llamad.daemon.state import Model, Run, State
from llamad.generated import Learned, Store
from llamad.hardware.machine import MACHINE
from llamad.hardware.pools import Resident, read_pools
from llamad.llamacpp.demand import MIB
from llamad.memory import ledger
from llamad.memory.cards import Card, rank
from llamad.memory.ledger import Pools
from llamad.memory.placement import HOST, Need, Placement, cards_of
from llamad.memory.room import Room, within_limit
from llamad.problems import Invalid
from llamad.tasks import in_thread

log = logging.getLogger(__name__)

# A driver gives memory back some time after its process has ended.
_RELEASE_SECONDS = 5
_NOISE = 128 * MIB
_SMALL = 1536 * MIB


def _is_small_embedder(model: Model, request: Need) -> bool:
    serving = model.launch.serving if model.launch else None
    return bool(
        serving and serving.embeds and serving.on_demand and request.demand and request.demand.shape.weights <= _SMALL
    )


class Ledger:
    def __init__(self, state: State, started_with: Sequence[str], contexts: ContextStore) -> None:
        self._contexts = contexts
        self._state, self._started_with = state, set(started_with)
        self._store = Store(state.layout)
        self._others: dict[str, int] = {}  # what other programs held on each card when no model had just left it

    def enabled(self) -> list[Model]:
        """Under `llamad run`, those that it was given."""
        names = self._state.layout.enabled() | self._started_with
        return [model for name, model in self._state.models.items() if name in names and model.config]

    def _planned(self) -> list[Need]:
        """Those that an open context leaves room for. An embedder and a chat model then never evict each other."""
        enabled = self.enabled()
        return [
            request
            for model in self._state.models.values()
            if (request := model.request)
            and not model.is_tuned
            and (model in enabled or _is_small_embedder(model, request))
        ]

    def _movable(self) -> set[str]:
        enabled = self.enabled()
        return {
            name
            for name, model in self._state.models.items()
            if (model.on_demand and model not in enabled)
            or (model.unit.phase is Phase.STOPPING and not model.acting_on)
        }

    def _as_seen_by(self, model: Model, pools: Pools, *, on_demand: bool) -> Pools:
        pinned = self._state.models.keys() - self._movable()
        return within_limit(ledger.without(pools, [model.name]), pinned, self._state.host["ram"] if on_demand else None)

    async def room(self, wants: Sequence[Model]) -> Room:
        """For the scheduler. Memory that a driver has yet to give back is no reason to evict another model."""
        if not wants:
            return Room({}, [], {}, [])
        planned, requests = self._planned(), {model.name: model.request for model in wants}
        pools = self._once_released(await self.pools(cards_of([*requests.values(), *planned])))
        seen = {
            model.name: self._as_seen_by(model, pools, on_demand=model.on_demand or not model.unit.queued)
            for model in wants
        }
        return Room(requests, planned, seen, self._movable())

    def _placement(self, model: Model) -> Placement | None:
        """Of a model that holds memory, or is about to."""
        if model.current and (model.unit.pid or not (model.refusal or model.current.loaded_at)):
            return model.current.launch.placement or Placement("", [])
        return model.placement if time.monotonic() < model.claimed_until else None

    def residents(self) -> list[Resident]:
        return [
            Resident(name, model.unit.pid, ledger.holdings(placement, model.current.measured if model.current else {}))
            for name, model in self._state.models.items()
            if (placement := self._placement(model))
        ]

    async def cards(self) -> list[Card]:
        """With what only a binary could tell: the size of an Intel card, and devices that are on no bus."""
        asked = {card.id: card for card in cards_of(model.request for model in self._state.models.values())}
        found = [
            replace(card, total=card.total or asked.get(card.id, card).total) for card in await in_thread(MACHINE.cards)
        ]
        return found + [card for card in asked.values() if not card.address]

    async def pools(self, cards: Sequence[Card]) -> Pools:
        """The reservations are as they stand when this returns."""
        pids = [resident.pid for resident in self.residents() if resident.pid]
        readings = await in_thread(lambda: MACHINE.read(list(cards), pids, sensors=False)) if cards else {}
        pools = read_pools(cards, readings, self.residents())
        # Saved contexts give way to a model.
        pools[HOST] = replace(pools[HOST], others=max(pools[HOST].others - self._contexts.ram_bytes(), 0))
        self._others |= {card.id: pools[card.id].others for card in cards if card.id not in self._just_left()}
        return pools

    def process_changed(self, model: Model, *, ended: bool) -> None:
        MACHINE.forget_readings()
        if ended and model.run:
            model.left = (time.monotonic(), model.run.launch.gpus)

    def _just_left(self) -> set[str]:
        since = time.monotonic() - _RELEASE_SECONDS
        return {card for model in self._state.models.values() if model.left[0] > since for card in model.left[1]}

    def _once_released(self, pools: Pools) -> Pools:
        released = dict(pools)
        for key in self._just_left() & pools.keys():
            if pools[key].others > (usual := self._others.get(key, 0)) + _NOISE:
                released[key] = replace(pools[key], others=usual)
        return released

    def _once_settled(self, pools: Pools) -> Pools:
        """As they will be when the models that are stopping have gone, and their memory is back."""
        leaving = {name for name, model in self._state.models.items() if model.unit.phase is Phase.STOPPING}
        return ledger.without(self._once_released(pools), leaving)

    def _loading_on(self, cards: list[str], model: Model) -> Model | None:
        for other in self._state.models.values():
            placement = self._placement(other) if other is not model else None
            is_loaded = other.current and other.current.loaded_at
            if placement and placement.uses and not is_loaded and set(placement.cards) & set(cards):
                return other
        return None

    async def reserve(self, model: Model) -> Placement | None:
        """Waits for its turn. Raises Invalid for a model that surely cannot fit."""
        model.claimed_until, said = 0, None
        while request := model.request:
            changed = self._state.next_change()
            enabled = self._planned()
            pools = self._as_seen_by(model, await self.pools(cards_of([request, *enabled])), on_demand=model.on_demand)
            coming = {other.name for other in self.enabled() if other.unit.queued}
            placement = ledger.decide(request, enabled, pools, coming)
            settled = self._once_settled(pools)
            if loading := self._loading_on(placement.cards, model):
                reason = f"{loading.name} has loaded"
            elif settled != pools and (
                not placement.fits or ledger.decide(request, enabled, settled, coming).outline != placement.outline
            ):
                reason = "memory has been released"
            elif refusal := ledger.refusal(request, placement, pools):
                raise Invalid(refusal)
            else:
                model.placement, model.claimed_until = placement, math.inf
                return placement
            if reason != said:
                log.info("%s: waiting until %s", model.name, said := reason)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), 0.05 if self._just_left() else 1)
        return None

    async def measure(self, model: Model, run: Run) -> None:
        """Of a model that has just loaded."""
        placement, request, pid = run.launch.placement, self._request(model, run), model.unit.pid
        if not (placement and request):
            return
        run.warning = run.warning or ledger.paging(
            request, placement, ledger.without(await self.pools([]), [model.name])
        )
        if not placement.cards:
            return
        cards = [card for card in request.cards if card.id in placement.cards]
        # With a mask of the user's own, it may be on other cards than llamad took it to be.
        read = cards if request.sure else await self.cards()
        readings = await in_thread(lambda: MACHINE.read(read, [pid], sensors=False))
        run.measured = {card: found.by_process[pid] for card, found in readings.items() if pid in found.by_process}
        uses = {card: use for card, use in placement.uses.items() if card in run.measured}
        if run.measured and not request.sure:
            run.measured = dict.fromkeys(placement.cards, 0) | run.measured
        spill, demand = placement.spill, request.demand
        if demand and demand.gpu_layers is None and not request.sure:
            expected = sum(use.weights + use.kv * demand.shape.known for use in uses.values())
            if sum(run.measured.values()) < expected:
                spill = spill or "some of its layers"  # llama.cpp's own fitting moved them
        if spill:
            pools = ledger.without(await self.pools(cards), [model.name])
            run.spill = (
                f"{spill} are on the CPU, because {ledger.crowding(pools[card.id] for card in cards)}; "
                f"see `llamad fit {model.name}`, or set n-gpu-layers or n-cpu-moe to accept that"
            )
        learned = self._store.learned(model.name, request.files)
        if spill == placement.spill and (request.sure or not spill):  # else the layers are not where the sums put them
            learned.overheads.update(
                {card: run.measured[card] - use.total + use.overhead for card, use in uses.items()}
            )
        self._remember(model, learned._replace(ran_on=rank(cards)))

    def distrust(self, model: Model, run: Run) -> bool:
        """Of a load that ran out of memory. Says whether it was llamad that had put its layers on the cards."""
        placement, request = run.launch.placement, self._request(model, run)
        if not (placement and request and placement.fits and {"n-gpu-layers", "fit"} <= placement.options.keys()):
            return False
        self._remember(model, self._store.learned(model.name, request.files)._replace(too_low=True))
        return True

    def _request(self, model: Model, run: Run) -> Need | None:
        return model.compiled.need(run.launch) if model.compiled else None

    def _remember(self, model: Model, learned: Learned) -> None:
        try:
            self._store.set_learned(model.name, learned)
        except OSError as error:
            log.warning("%s: cannot record the memory that it took: %s", model.name, error)
