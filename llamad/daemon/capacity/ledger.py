"""Says who holds what memory, gives each start its place, and learns what a load really took.

It keeps no reservations of its own. A model's place is a part of its state, and is free once it leaves that state.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from llamad.daemon.conversations.store import ConversationStore
from llamad.daemon.models.registry import Models
from llamad.daemon.sources.host import HostSettings
from llamad.generated import Learned, Store
from llamad.hardware.machine import MACHINE
from llamad.hardware.pools import Resident, read_pools
from llamad.layout import Layout
from llamad.llamacpp.demand import MIB
from llamad.memory import ledger
from llamad.memory.cards import Card, rank
from llamad.memory.ledger import Pools
from llamad.memory.placement import HOST, Need, Placement, cards_of
from llamad.memory.room import Room, within_limit
from llamad.policy.states import Admitting, Draining, Model, Progress, Run, Starting, Stopping
from llamad.problems import Invalid
from llamad.tasks import first_of, in_thread, now

log = logging.getLogger(__name__)

# A driver gives memory back some time after its process has ended.
_RELEASE_SECONDS = 5
_NOISE = 128 * MIB
_SMALL = 1536 * MIB


class Ledger:
    def __init__(
        self, layout: Layout, models: Models, host: HostSettings, saved: ConversationStore, started_with: Sequence[str]
    ) -> None:
        self._layout, self._models, self._host, self._saved = layout, models, host, saved
        self._store, self._started_with = Store(layout), set(started_with)
        self._left_at: dict[str, float] = {}  # when a process last ended on each card
        self._others: dict[str, int] = {}  # what other programs held on each card when no model had just left it
        models.observers.append(self._observe)

    def _observe(self, before: Model, after: Model) -> None:
        if before.unit.pid != after.unit.pid:
            MACHINE.forget_readings()
            if before.unit.pid and before.run:
                self._left_at |= dict.fromkeys(before.run.launch.gpus, now())

    def enabled(self) -> list[Model]:
        """Return the models that start at boot, or under `llamad run` those that it was given."""
        models = (self._models[name] for name in sorted(self._layout.enabled() | self._started_with))
        return [model for model in models if model.versions.file and not model.versions.is_deleted]

    def _planned(self) -> list[Need]:
        """Return the needs that a model with no `ctx-size` leaves room for.

        Small embedders are among them, so that an embedder and a chat model never evict each other.
        """
        enabled = {model.name for model in self.enabled()}
        needs = [(model, need) for model in self._models if not model.hold and (need := model.versions.need)]
        return [need for model, need in needs if model.name in enabled or _is_small_embedder(model, need)]

    def _coming(self) -> set[str]:
        return {model.name for model in self.enabled() if model.expects_start}

    def _movable(self) -> set[str]:
        enabled = {model.name for model in self.enabled()}
        return {
            model.name for model in self._models if model.is_leaving or (model.on_demand and model.name not in enabled)
        }

    def _as_seen_by(self, model: Model, pools: Pools) -> Pools:
        is_pinned = isinstance(model.state, Admitting) and not model.on_demand
        pinned = {other.name for other in self._models} - self._movable()
        return within_limit(
            ledger.without(pools, [model.name]), pinned, None if is_pinned else self._host.config["ram"]
        )

    async def room(self, names: Sequence[str]) -> Room:
        """Return the memory as these models see it. What a driver has yet to give back counts as free."""
        if not names:
            return Room({}, [], {}, [])
        while True:
            cards = cards_of([*(self._models[name].versions.need for name in names), *self._planned()])
            pools = self._once_released(await self.pools(cards))
            needs, planned = {name: self._models[name].versions.need for name in names}, self._planned()
            if all(card.id in pools for card in cards_of([*needs.values(), *planned])):  # else an edit came meanwhile
                seen = {name: self._as_seen_by(self._models[name], pools) for name in names}
                return Room(needs, planned, seen, self._movable(), self._coming())

    def residents(self) -> list[Resident]:
        return [
            Resident(model.name, model.unit.pid, ledger.holdings(place, model.run.measured if model.run else {}))
            for model in self._models
            if (place := model.place)
        ]

    async def cards(self) -> list[Card]:
        """Return the cards, with what only a binary could tell: an Intel card's size, and devices on no bus."""
        asked = {card.id: card for card in cards_of(model.versions.need for model in self._models)}
        on_bus = await in_thread(MACHINE.cards)
        found = [replace(card, total=card.total or asked.get(card.id, card).total) for card in on_bus]
        return found + [card for card in asked.values() if not card.address]

    async def pools(self, cards: Sequence[Card]) -> Pools:
        """Read the cards and the RAM. The models' places are as they stand when this returns."""
        pids = [resident.pid for resident in self.residents() if resident.pid]
        readings = await in_thread(lambda: MACHINE.read(list(cards), pids, sensors=False)) if cards else {}
        pools = read_pools(cards, readings, self.residents())
        # Saved conversations give way to a model.
        pools[HOST] = replace(pools[HOST], others=max(pools[HOST].others - self._saved.ram_bytes(), 0))
        self._others |= {card.id: pools[card.id].others for card in cards if card.id not in self._just_left()}
        return pools

    def _just_left(self) -> set[str]:
        return {card for card, left_at in self._left_at.items() if now() < left_at + _RELEASE_SECONDS}

    def _once_released(self, pools: Pools) -> Pools:
        released = dict(pools)
        for key in self._just_left() & pools.keys():
            if pools[key].others > (usual := self._others.get(key, 0)) + _NOISE:
                released[key] = replace(pools[key], others=usual)
        return released

    def _loading_on(self, cards: list[str]) -> Model | None:
        for model in self._models:
            state, place = model.state, model.place
            is_placed = isinstance(state, Admitting) and state.progress is Progress.PLACED
            is_loading = is_placed or (isinstance(state, Starting) and not state.run.loaded_at)
            if is_loading and place and place.uses and set(place.cards) & set(cards):
                return model
        return None

    async def place(self, name: str) -> Placement | None:
        """Wait for the model's turn, since a card takes one load at a time. Raises Invalid if it surely cannot fit."""
        said = None
        while need := self._models[name].versions.need:
            changed, planned, model = self._models.changed.next(), self._planned(), self._models[name]
            pools = self._as_seen_by(model, await self.pools(cards_of([need, *planned])))
            coming = self._coming()
            placement = ledger.decide(need, planned, pools, coming)
            # A pinned model stays as it is placed now, so it also waits for models that an edit may make smaller.
            ending = [other.name for other in self._models if isinstance(other.state, Draining | Stopping)]
            settled = ledger.without(self._once_released(pools), [] if model.on_demand else ending)
            if (loading := self._loading_on(placement.cards)) and loading.name != name:
                reason = f"{loading.name} has loaded"
            elif settled != pools and (
                not placement.fits or ledger.decide(need, planned, settled, coming).outline != placement.outline
            ):
                reason = "memory has been released"
            elif refusal := ledger.refusal(need, placement, pools):
                raise Invalid(refusal)
            else:
                return placement
            if reason != said:
                log.info("%s: waiting until %s", name, said := reason)
            await first_of(changed, timeout=0.05 if self._just_left() else 1)
        return None

    async def measure(self, model: Model) -> tuple[str | None, str | None, dict[str, int]]:
        """Return a warning of paging, one of layers on the CPU, and what a model that has just loaded holds."""
        assert model.run
        placement, need, pid = model.run.launch.placement, _need_of(model, model.run), model.unit.pid
        if not (placement and need):
            return None, None, {}
        paging = ledger.paging(need, placement, ledger.without(await self.pools([]), [model.name]))
        if not placement.cards:
            return paging, None, {}
        cards = [card for card in need.cards if card.id in placement.cards]
        # With a mask of the user's own, it may be on other cards than llamad took it to be.
        read = cards if need.sure else await self.cards()
        readings = await in_thread(lambda: MACHINE.read(read, [pid], sensors=False))
        measured = {card: found.by_process[pid] for card, found in readings.items() if pid in found.by_process}
        uses = {card: use for card, use in placement.uses.items() if card in measured}
        if measured and not need.sure:
            measured = dict.fromkeys(placement.cards, 0) | measured
        spill, demand, warning = placement.spill, need.demand, None
        if demand and demand.gpu_layers is None and not need.sure:
            expected = sum(use.weights + (use.kv if demand.shape.known else 0) for use in uses.values())
            if sum(measured.values()) < expected:
                spill = spill or "some of its layers"  # llama.cpp's own fitting moved them
        if spill:
            pools = ledger.without(await self.pools(cards), [model.name])
            warning = (
                f"{spill} are on the CPU, because {ledger.crowding(pools[card.id] for card in cards)}; "
                f"see `llamad fit {model.name}`, or set n-gpu-layers or n-cpu-moe to accept that"
            )
        learned = self._store.learned(model.name, need.files)
        if spill == placement.spill and (need.sure or not spill):  # else the layers are not where the sums put them
            learned.overheads.update({card: measured[card] - use.total + use.overhead for card, use in uses.items()})
        self._remember(model, learned._replace(ran_on=rank(cards)))
        return paging, warning, measured

    def distrust(self, model: Model, run: Run) -> bool:
        """Note that a load ran out of memory. Returns whether it was llamad that had put its layers on the cards."""
        placement, need = run.launch.placement, _need_of(model, run)
        if not (placement and need and placement.fits and {"n-gpu-layers", "fit"} <= placement.options.keys()):
            return False
        self._remember(model, self._store.learned(model.name, need.files)._replace(too_low=True))
        return True

    def _remember(self, model: Model, learned: Learned) -> None:
        try:
            self._store.set_learned(model.name, learned)
        except OSError as error:
            log.warning("%s: cannot record the memory that it took: %s", model.name, error)


def _need_of(model: Model, run: Run) -> Need | None:
    return model.versions.compiled.need(run.launch) if model.versions.compiled else None


def _is_small_embedder(model: Model, need: Need) -> bool:
    serving = model.versions.installed.serving if model.versions.installed else None
    return bool(
        serving and serving.embeds and serving.on_demand and need.demand and need.demand.shape.weights <= _SMALL
    )
