"""Where a model goes and with what context, given the room that there is."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from llamad.engine.demand import ALL_LAYERS, MIB, Demand
from llamad.engine.estimate import cells_per_stream, estimate, layers_on_gpu
from llamad.plan.cards import Card
from llamad.plan.growth import plan_growth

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
Room = Mapping[str, int]  # free bytes, by card and for the host


class Use(NamedTuple):
    """Of one card, or of the host."""

    weights: int = 0
    kv: int = 0
    compute: int = 0
    overhead: int = 0
    prompt_cache: int = 0
    shared: int = 0  # what it holds on cards that have no memory of their own
    pageable: int = 0  # the part of the weights that the kernel may drop and read again
    checkpoints: int = 0  # what is reserved for them

    @property
    def growth(self) -> int:
        """What it takes only as it works."""
        return self.prompt_cache + self.checkpoints

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.compute + self.overhead + self.shared + self.growth

    @property
    def firm(self) -> int:
        """Without it, the model does not load."""
        return self.total - self.growth - self.pageable

    @property
    def floor(self) -> int:
        """The part that is known to the byte."""
        return self.weights - self.pageable + self.kv


@dataclass(frozen=True)
class Request:
    name: str
    demand: Demand | None  # None for a model whose header is not here, or does not give its shape
    cards: tuple[Card, ...] = ()
    overheads: tuple[int, ...] = ()  # of the driver, for each card
    may_choose: bool = False  # among the cards; else it uses them all, in this order
    may_spill: bool = True
    may_page: bool = False
    sure: bool = True
    basis: str = ""  # a placement holds for as long as this stays the same
    files: str = ""  # and what a launch taught, for as long as this does


def cards_of(requests: Iterable[Request | None]) -> list[Card]:
    return list({card.id: card for request in requests if request for card in request.cards}.values())


@dataclass(frozen=True)
class Placement:
    basis: str
    cards: list[str]
    options: dict[str, str] = field(default_factory=dict)  # what it adds to the user's
    uses: dict[str, Use] = field(default_factory=dict)
    context: int | None = None  # for one request
    gpu_layers: int | None = None
    layers: int | None = None
    spill: str = ""  # what is on the CPU that the user did not put there
    fits: bool = True
    checkpoint_bytes: int = 0  # if every slot had its most

    @property
    def outline(self) -> object:
        """What a user would notice."""
        return self.cards, self.context, self.spill, self.fits

    @classmethod
    def from_data(cls, data: Any) -> "Placement":
        return cls(**data | {"uses": {pool: Use(*use) for pool, use in data["uses"].items()}})


class Trial(NamedTuple):
    demand: Demand
    cards: tuple[Card, ...]
    uses: dict[str, Use]


def last_true(values: Sequence[int], holds: Callable[[int], object]) -> int | None:
    """It holds up to some value, and for none after that."""
    if values and holds(values[-1]):
        return values[-1]
    count = bisect.bisect_left(values, True, key=lambda value: not holds(value))
    return values[count - 1] if count else None


class Search:
    """Questions about one model in one room."""

    def __init__(self, request: Request, room: Room) -> None:
        self._request, self._room = request, room
        self._overheads = {card.id: size for card, size in zip(request.cards, request.overheads, strict=True)}
        self._margin = MARGIN if request.sure else _UNSURE_MARGIN
        self.choices = [request.cards]
        if request.may_choose and request.cards:
            ranked = by_speed(request.cards)
            roomy = [card for card in ranked if room[card.id] > self._overheads[card.id] + 2 * self._margin]
            roomy = roomy or [max(ranked, key=lambda card: room[card.id])]
            self.choices = [(card,) for card in ranked] + [tuple(roomy[:end]) for end in range(1, len(roomy) + 1)]

    def trial(self, demand: Demand, cards: tuple[Card, ...]) -> Trial:
        *on_cards, host = estimate(demand, len(cards))
        uses = {card.id: Use(*part, self._overheads[card.id]) for card, part in zip(cards, on_cards, strict=True)}
        shared = sum(uses[card.id].total for card in cards if card.shared)
        pageable = host.weights * demand.pageable
        uses[HOST] = Use(*host, _HOST_OVERHEAD, demand.prompt_cache or 0, shared, pageable)
        return Trial(demand, cards, uses)

    def slack(self, trial: Trial) -> list[int]:
        """For each card."""
        on_host = self._room[HOST] - trial.uses[HOST].firm
        slack = [(self._room[card.id] - trial.uses[card.id].total, card.shared) for card in trial.cards]
        left = [(min(size, on_host) if shared else size) - self._margin for size, shared in slack]
        if self._request.demand and self._request.demand.split:  # the user's split may give a card nothing
            return [size for size, card in zip(left, trial.cards, strict=True) if trial.uses[card.id].floor]
        return left

    def host_has_room(self, trial: Trial) -> bool:
        """Weights that could never all be in memory are read from disk as needed, whatever the context."""
        use, room = trial.uses[HOST], self._room[HOST] - _HOST_MARGIN
        return use.firm + use.pageable * (use.pageable < room) <= room

    def balanced(self, demand: Demand, cards: tuple[Card, ...]) -> Trial:
        """With the user's split, or else with layers moved from card to card until all have room."""
        if len(cards) < 2 or demand.split:
            return self.trial(demand, cards)
        layers, free = layers_on_gpu(demand), [max(self._room[card.id], 1) for card in cards]
        counts = [layers * size // sum(free) for size in free]
        counts[free.index(max(free))] += layers - sum(counts)
        seen = set()
        while True:
            trial = self.trial(replace(demand, split=tuple(counts)), cards)
            slack = self.slack(trial)
            fullest = slack.index(min(slack))
            if min(slack) >= 0 or sum(slack) < 0 or not counts[fullest] or trial.demand.split in seen:
                return trial
            seen.add(trial.demand.split)
            counts[fullest] -= 1
            counts[slack.index(max(slack))] += 1

    def on_cards(self, demand: Demand) -> Trial | None:
        """On the first choice of cards that has room."""
        trials = (self.balanced(demand, cards) for cards in self.choices)
        return next((trial for trial in trials if min(self.slack(trial), default=0) >= 0), None)

    def fits(self, demand: Demand) -> bool:
        return bool((trial := self.on_cards(demand)) and self.host_has_room(trial))

    def context_fits(self, demand: Demand) -> bool:
        """Where the cache is on cards, a smaller one would not help a host that is short of memory."""
        trial = self.on_cards(demand)
        return bool(trial and (not (trial.uses[HOST].kv or trial.uses[HOST].shared) or self.host_has_room(trial)))

    def largest_context(self, demand: Demand, low: int, high: int) -> int | None:
        """For one request."""
        sizes = [*range(min(low, high), high, min(low, _STEP)), high]
        return last_true(sizes, lambda size: self.context_fits(at_context(demand, size)))

    def fewest_cpu_experts(self, demand: Demand) -> int | None:
        counts = range(len(demand.shape.layers), 0, -1) if demand.shape.has_experts else []
        return last_true(counts, lambda count: self.on_cards(replace(demand, cpu_experts=count)))

    def most_layers(self, demand: Demand) -> int | None:
        counts = range(1, layers_on_gpu(demand))
        return last_true(counts, lambda count: self.on_cards(replace(demand, gpu_layers=count)))


def by_speed(cards: Sequence[Card]) -> list[Card]:
    """An integrated card counts only when there is no other."""
    discrete = [card for card in cards if not card.integrated]
    return sorted(discrete or cards, key=lambda card: (-card.bandwidth, -(card.total or 0), card.address))


def at_context(demand: Demand, per_request: int) -> Demand:
    return replace(demand, context=per_request * demand.streams)


def place(request: Request, room: Room, limit: int = MAX_CONTEXT, sharers: int = 1) -> Placement:
    """`limit` bounds a context that the user left open. `sharers` models share the host's spare memory."""
    if not (asked := request.demand):
        cards = by_speed(request.cards) if request.may_choose else request.cards
        return Placement(request.basis, [card.id for card in cards])
    search = Search(request, room)
    high = min(limit, asked.shape.trained)

    def widest(demand: Demand, low: int = MIN_CONTEXT) -> Demand:
        if asked.context:
            return demand
        return at_context(demand, search.largest_context(demand, low, high) or min(MIN_CONTEXT, high))

    demand, spill = widest(asked), ""
    if not search.on_cards(demand):
        if asked.gpu_layers is None and request.may_spill:
            demand, spill = _spilled(search, asked, demand, widest)
        else:
            demand = widest(asked, 512)
    trial = search.on_cards(demand)
    fits = bool(trial and trial.uses[HOST].firm <= room[HOST])
    trial = trial or search.balanced(demand, search.choices[-1])
    growth = plan_growth(trial.demand, room[HOST] - _HOST_MARGIN - trial.uses[HOST].total, sharers)
    trial.uses[HOST] = trial.uses[HOST]._replace(prompt_cache=growth.prompt_cache, checkpoints=growth.reserved)
    return Placement(
        request.basis,
        [card.id for card in trial.cards],
        _options(request, asked, trial) | growth.options,
        trial.uses,
        context=demand.for_one_request(min(cells_per_stream(demand), demand.context or 0)),
        gpu_layers=layers_on_gpu(demand) if trial.cards else 0,
        layers=len(asked.shape.layers) + 1,
        spill=spill,
        fits=fits,
        checkpoint_bytes=growth.checkpoints,
    )


def _spilled(search: Search, asked: Demand, narrow: Demand, widest: Callable[[Demand], Demand]) -> tuple[Demand, str]:
    """Experts go first, since a token uses only a few of them."""
    count, experts = len(asked.shape.layers), ""
    if asked.shape.has_experts and not (asked.overrides or asked.cpu_experts):
        wide = widest(replace(asked, cpu_experts=count))
        if fewest := search.fewest_cpu_experts(wide):
            return replace(wide, cpu_experts=fewest), f"the experts of {fewest} of its {count} layers"
        narrow, experts = wide, "its experts and "
    if layers := search.most_layers(narrow):
        return replace(narrow, gpu_layers=layers), f"{experts}{count + 1 - layers} of its {count + 1} layers"
    return replace(narrow, cpu_experts=asked.cpu_experts), ""


def _options(request: Request, asked: Demand, trial: Trial) -> dict[str, str]:
    """Where the sums are not sure, llama.cpp's own fitting has the last word on layers."""
    demand = trial.demand
    options = {} if asked.context else {"ctx-size": str(demand.context)}
    if request.sure:
        options["fit"] = "off"  # it would load the header and the vocabulary a second time, for nothing
    if request.sure and trial.cards:
        if asked.gpu_layers is None:
            options["n-gpu-layers"] = str(demand.gpu_layers or ALL_LAYERS)
        if demand.cpu_experts != asked.cpu_experts:
            options["n-cpu-moe"] = str(demand.cpu_experts)
        if demand.split != asked.split and any(demand.split):
            options["tensor-split"] = ",".join(map(str, demand.split))
    return options
