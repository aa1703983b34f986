"""Where a model goes and with what context, given the room that there is."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from llamad.llamacpp.demand import ALL_LAYERS, MIB, Demand
from llamad.llamacpp.estimate import cells_per_stream, estimate, layers_on_gpu
from llamad.memory.cards import Card
from llamad.memory.growth import plan_growth

HOST = "host"
MAX_CONTEXT = 32_768
MIN_CONTEXT = 4096  # below this, layers go to the CPU first
_STEP = 1024
# Left free on a card, which a server fills a little more as it works.
MARGIN = 256 * MIB
# Where llama.cpp does the fitting itself, it leaves 1 GiB free.
_UNSURE_MARGIN = MARGIN + 1024 * MIB
_HOST_MARGIN = 512 * MIB
_HOST_OVERHEAD = 128 * MIB
FreeBytes = Mapping[str, int]  # free bytes, by card and for the host


class Use(NamedTuple):
    """The bytes that a model uses on one card, or on the host."""

    weights: int = 0
    kv: int = 0
    compute: int = 0
    overhead: int = 0
    prompt_cache: int = 0
    shared: int = 0  # what it holds on cards that have no memory of their own
    pageable: int = 0  # the part of the weights that the kernel may drop and read again
    checkpoints: int = 0  # what is reserved for its checkpoints

    @property
    def growth(self) -> int:
        """Return the memory that the model takes only as it works."""
        return self.prompt_cache + self.checkpoints

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.compute + self.overhead + self.shared + self.growth

    @property
    def firm(self) -> int:
        """Return the memory without which the model does not load."""
        return self.total - self.growth - self.pageable

    @property
    def floor(self) -> int:
        """Return the part of the firm memory that is known to the byte."""
        return self.weights - self.pageable + self.kv


@dataclass(frozen=True)
class Need:
    """What one model asks of the ledger: its demand for memory, and the cards that it may use."""

    name: str
    demand: Demand | None  # None for a model whose header is not here, or does not give its shape
    cards: tuple[Card, ...] = ()
    overheads: tuple[int, ...] = ()  # what the driver takes on each card
    may_choose: bool = False  # it may use only some of the cards; otherwise it uses them all, in this order
    may_spill: bool = True
    may_page: bool = False
    sure: bool = True
    basis: str = ""  # a digest; a placement holds for as long as this stays the same
    files: str = ""  # a digest; what was learned from a launch holds for as long as this stays the same


def cards_of(needs: Iterable[Need | None]) -> list[Card]:
    return list({card.id: card for need in needs if need for card in need.cards}.values())


@dataclass(frozen=True)
class Placement:
    """Where a model goes, with what context, and what it uses there."""

    basis: str
    cards: list[str]
    options: dict[str, str] = field(default_factory=dict)  # the options that it adds to the user's
    uses: dict[str, Use] = field(default_factory=dict)
    context: int | None = None  # for one request
    gpu_layers: int | None = None
    layers: int | None = None
    spill: str = ""  # what is on the CPU that the user did not put there
    fits: bool = True
    checkpoint_bytes: int = 0  # if every slot had its most checkpoints

    @property
    def outline(self) -> object:
        """Return the parts of the placement in which a user would notice a change."""
        return self.cards, self.context, self.spill, self.fits


class Candidate(NamedTuple):
    demand: Demand
    cards: tuple[Card, ...]
    uses: dict[str, Use]


def last_true(values: Sequence[int], holds: Callable[[int], object]) -> int | None:
    """Return the last value for which `holds` is true. It must be true up to some value, and for none after that."""
    if values and holds(values[-1]):
        return values[-1]
    count = bisect.bisect_left(values, True, key=lambda value: not holds(value))
    return values[count - 1] if count else None


class Search:
    """Searches for ways to fit one model into the given free memory."""

    def __init__(self, need: Need, room: FreeBytes) -> None:
        self._need, self._room = need, room
        self._overheads = {card.id: size for card, size in zip(need.cards, need.overheads, strict=True)}
        self._margin = MARGIN if need.sure else _UNSURE_MARGIN
        self.choices = [need.cards]
        if need.may_choose and need.cards:
            ranked = by_speed(need.cards)
            roomy = [card for card in ranked if room[card.id] > self._overheads[card.id] + 2 * self._margin]
            roomy = roomy or [max(ranked, key=lambda card: room[card.id])]
            self.choices = [(card,) for card in ranked] + [tuple(roomy[:end]) for end in range(1, len(roomy) + 1)]

    def candidate(self, demand: Demand, cards: tuple[Card, ...]) -> Candidate:
        *on_cards, host = estimate(demand, len(cards))
        uses = {card.id: Use(*part, self._overheads[card.id]) for card, part in zip(cards, on_cards, strict=True)}
        shared = sum(uses[card.id].total for card in cards if card.shared)
        pageable = host.weights if demand.pageable else 0
        uses[HOST] = Use(*host, _HOST_OVERHEAD, demand.prompt_cache or 0, shared, pageable)
        return Candidate(demand, cards, uses)

    def slack(self, candidate: Candidate) -> list[int]:
        """Return the bytes that would be left on each card after its margin.

        A negative number means too little room.
        """
        on_host = self._room[HOST] - candidate.uses[HOST].firm
        slack = [(self._room[card.id] - candidate.uses[card.id].total, card.shared) for card in candidate.cards]
        left = [(min(size, on_host) if shared else size) - self._margin for size, shared in slack]
        if self._need.demand and self._need.demand.split:  # the user's split may give a card nothing
            return [size for size, card in zip(left, candidate.cards, strict=True) if candidate.uses[card.id].floor]
        return left

    def host_has_room(self, candidate: Candidate) -> bool:
        """Return whether the host has room for its part of the model.

        Weights that could never all be in memory are not counted: they are read from disk whatever the context.
        """
        use, room = candidate.uses[HOST], self._room[HOST] - _HOST_MARGIN
        resident = use.pageable if use.pageable < room else 0
        return use.firm + resident <= room

    def balanced(self, demand: Demand, cards: tuple[Card, ...]) -> Candidate:
        """Spread a model over cards with the user's split, or else by moving layers until all cards have room."""
        if len(cards) < 2 or demand.split:
            return self.candidate(demand, cards)
        layers, free = layers_on_gpu(demand), [max(self._room[card.id], 1) for card in cards]
        counts = [layers * size // sum(free) for size in free]
        counts[free.index(max(free))] += layers - sum(counts)
        seen = set()
        while True:
            candidate = self.candidate(replace(demand, split=tuple(counts)), cards)
            slack = self.slack(candidate)
            fullest = slack.index(min(slack))
            if min(slack) >= 0 or sum(slack) < 0 or not counts[fullest] or candidate.demand.split in seen:
                return candidate
            seen.add(candidate.demand.split)
            counts[fullest] -= 1
            counts[slack.index(max(slack))] += 1

    def on_cards(self, demand: Demand) -> Candidate | None:
        """Return the model on the first choice of cards that has room, or None if none has."""
        candidates = (self.balanced(demand, cards) for cards in self.choices)
        return next((candidate for candidate in candidates if min(self.slack(candidate), default=0) >= 0), None)

    def fits(self, demand: Demand) -> bool:
        return bool((candidate := self.on_cards(demand)) and self.host_has_room(candidate))

    def context_fits(self, demand: Demand) -> bool:
        """Return whether the context fits. The host counts only if it holds some cache, or a card shares its memory.

        Where the cache is on cards, a smaller one would not help a host that is short of memory.
        """
        candidate = self.on_cards(demand)
        return bool(
            candidate
            and (not (candidate.uses[HOST].kv or candidate.uses[HOST].shared) or self.host_has_room(candidate))
        )

    def largest_context(self, demand: Demand, low: int, high: int) -> int | None:
        """Return the largest context for one request, from `low` to `high`, that fits."""
        sizes = [*range(min(low, high), high, min(low, _STEP)), high]
        return last_true(sizes, lambda size: self.context_fits(at_context(demand, size)))

    def fewest_cpu_experts(self, demand: Demand) -> int | None:
        counts = range(len(demand.shape.layers), 0, -1) if demand.shape.has_experts else []
        return last_true(counts, lambda count: self.on_cards(replace(demand, cpu_experts=count)))

    def most_layers(self, demand: Demand) -> int | None:
        counts = range(1, layers_on_gpu(demand))
        return last_true(counts, lambda count: self.on_cards(replace(demand, gpu_layers=count)))


def by_speed(cards: Sequence[Card]) -> list[Card]:
    """Return the cards, the fastest first. An integrated card is included only if there is no other."""
    discrete = [card for card in cards if not card.integrated]
    return sorted(discrete or cards, key=lambda card: (-card.bandwidth, -(card.total or 0), card.address))


def at_context(demand: Demand, per_request: int) -> Demand:
    return replace(demand, context=per_request * demand.streams)


def place(need: Need, room: FreeBytes, limit: int = MAX_CONTEXT, sharers: int = 1) -> Placement:
    """Return the best placement of a model in this free memory.

    `limit` bounds a context that the user left open. `sharers` is how many models share the host's spare memory.
    """
    if not (asked := need.demand):
        cards = by_speed(need.cards) if need.may_choose else need.cards
        return Placement(need.basis, [card.id for card in cards])
    search = Search(need, room)
    high = min(limit, asked.shape.trained)

    def widest(demand: Demand, low: int = MIN_CONTEXT) -> Demand:
        if asked.context:
            return demand
        return at_context(demand, search.largest_context(demand, low, high) or min(MIN_CONTEXT, high))

    demand, spill = widest(asked), ""
    if not search.on_cards(demand):
        if asked.gpu_layers is None and need.may_spill:
            demand, spill = _spilled(search, asked, demand, widest)
        else:
            demand = widest(asked, 512)
    candidate = search.on_cards(demand)
    fits = bool(candidate and candidate.uses[HOST].firm <= room[HOST])
    candidate = candidate or search.balanced(demand, search.choices[-1])
    growth = plan_growth(candidate.demand, room[HOST] - _HOST_MARGIN - candidate.uses[HOST].total, sharers)
    candidate.uses[HOST] = candidate.uses[HOST]._replace(prompt_cache=growth.prompt_cache, checkpoints=growth.reserved)
    return Placement(
        need.basis,
        [card.id for card in candidate.cards],
        _options(need, asked, candidate) | growth.options,
        candidate.uses,
        context=demand.for_one_request(min(cells_per_stream(demand), demand.context or 0)),
        gpu_layers=layers_on_gpu(demand) if candidate.cards else 0,
        layers=len(asked.shape.layers) + 1,
        spill=spill,
        fits=fits,
        checkpoint_bytes=growth.checkpoints,
    )


def _spilled(search: Search, asked: Demand, narrow: Demand, widest: Callable[[Demand], Demand]) -> tuple[Demand, str]:
    """Move enough of a model to the CPU for the rest to fit, and say what was moved.

    Experts go first, since a token uses only a few of them.
    """
    count, experts = len(asked.shape.layers), ""
    if asked.shape.has_experts and not (asked.overrides or asked.cpu_experts):
        wide = widest(replace(asked, cpu_experts=count))
        if fewest := search.fewest_cpu_experts(wide):
            return replace(wide, cpu_experts=fewest), f"the experts of {fewest} of its {count} layers"
        narrow, experts = wide, "its experts and "
    if layers := search.most_layers(narrow):
        return replace(narrow, gpu_layers=layers), f"{experts}{count + 1 - layers} of its {count + 1} layers"
    return replace(narrow, cpu_experts=asked.cpu_experts), ""


def _options(need: Need, asked: Demand, candidate: Candidate) -> dict[str, str]:
    """Return the options that carry out a placement.

    Where the estimate is not sure, llama.cpp's own fitting has the last word on layers.
    """
    demand = candidate.demand
    options = {} if asked.context else {"ctx-size": str(demand.context)}
    if need.sure:
        options["fit"] = "off"  # it would load the header and the vocabulary a second time, for nothing
    if need.sure and candidate.cards:
        if asked.gpu_layers is None:
            options["n-gpu-layers"] = str(demand.gpu_layers or ALL_LAYERS)
        if demand.cpu_experts != asked.cpu_experts:
            options["n-cpu-moe"] = str(demand.cpu_experts)
        if demand.split != asked.split and any(demand.split):
            options["tensor-split"] = ",".join(map(str, demand.split))
    return options
