"""Which slot holds which conversation, and which conversation and slot a request gets."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from llamad.control.conversations import (
    DONE,
    DUE,
    LEAST_TOKENS,
    Chain,
    Conversation,
    Occupant,
    goes_on_from,
    reusable_tokens,
    shared_digests,
    tokens_in,
)
from llamad.llamacpp.server import Slot

# A card reads a prompt not much slower than it restores one, so there a restore has to spare this share of its tokens.
_LEAST_SHARE_ON_A_CARD = 1 / 16
# A slot's tokens differ from those of its request by the last one, and by a few that were drafted.
_TOLERANCE_TOKENS = 32
C = TypeVar("C", bound=Conversation)


class Found(NamedTuple):
    """Where a gateway's occupants really are. Each list has the least recently used first."""

    idle: dict[int, Occupant]  # by slot
    running: list[Occupant]  # their clients have left, but the server has not noticed yet


def locate(
    occupants: Sequence[Occupant], slots: Sequence[Slot], busy: Collection[int], empty: Collection[int]
) -> Found:
    """Match the occupants with the slots. One that has been displaced is left out."""
    at_hand = {slot.id: slot for slot in slots if slot.id not in busy and slot.id not in empty}
    places: dict[int, int] = {}  # by the occupant's index
    latest_first = sorted(enumerate(occupants), key=lambda item: item[1]["began_at"], reverse=True)
    for index, occupant in latest_first:
        slot = at_hand.get(occupant["slot"]) if occupant["slot"] is not None else None
        if slot and (occupant["saving"] == DUE or occupant["task"] == slot.task):
            places[index] = at_hand.pop(slot.id).id
    # The server chose the slot of these, or its build ignores `id_slot` on their route. Tasks are numbered in the order
    # in which they begin. An older build tells a slot's tokens only when it saves them, so they are checked again then.
    rest = sorted((slot for slot in at_hand.values() if slot.phase == "idle"), key=lambda slot: slot.task or 0)
    for index, occupant in latest_first:
        fitting = [slot for slot in rest if slot.filled is None or has_length(occupant, slot.filled)]
        if fitting and index not in places and occupant["saving"] == DUE and occupant["is_counted"]:
            places[index] = fitting[-1].id
            rest.remove(fitting[-1])
    found, running = Found({}, []), {slot.id for slot in slots if slot.phase != "idle"}
    for index, place in sorted(places.items()):
        if place not in running:
            found.idle[place] = occupants[index] | {"slot": place}
        elif not occupants[index]["is_counted"]:
            found.running.append(occupants[index])
    return found


def has_length(conversation: Conversation, tokens: int) -> bool:
    """Return whether a slot with this many tokens could hold the conversation."""
    return abs(tokens - tokens_in(conversation)) <= _TOLERANCE_TOKENS


def best_for(request: Chain, conversations: Iterable[C]) -> C | None:
    """Return the conversation that has the most for this request, unless none has enough to matter."""
    useful = [each for each in conversations if reusable_tokens(each, request) >= LEAST_TOKENS]
    return max(useful, key=lambda each: (*_closeness(each, request), -tokens_in(each)), default=None)


def _closeness(conversation: Conversation, request: Chain) -> tuple[int, bool]:
    return shared_digests(request, conversation["chain"]), goes_on_from(request, conversation["chain"])


def is_worth_restoring(saved: Conversation, in_slot: Conversation | None, request: Chain, *, on_a_card: bool) -> bool:
    """Return whether a saved conversation has clearly more for this request than the best one in a slot."""
    if in_slot and _closeness(saved, request) <= _closeness(in_slot, request):
        return False
    gain = reusable_tokens(saved, request) - (reusable_tokens(in_slot, request) if in_slot else 0)
    return gain >= max(LEAST_TOKENS, tokens_in(saved) * _LEAST_SHARE_ON_A_CARD if on_a_card else 0)


def is_dispensable(occupant: Occupant) -> bool:
    return occupant["saving"] == DONE or tokens_in(occupant) < LEAST_TOKENS


def cheapest_slot(
    free: Sequence[int], empty: Collection[int], idle: dict[int, Occupant], *, is_shared: bool
) -> int | None:
    """Return the free slot whose contents would be missed least. Those that the gateway does not know come last.

    A used slot is better than an empty one, since it has at least the start of the chat template. In a cache that all
    slots share, a saved conversation would be erased anyway.
    """
    spare = [
        slot for slot, each in idle.items() if tokens_in(each) < LEAST_TOKENS or (is_shared and is_dispensable(each))
    ]
    return next((slot for slot in [*spare, *sorted(empty), *idle, *free] if slot in free), None)
