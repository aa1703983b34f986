"""How a gateway and the daemon speak of conversations: by digests of what they say, never by their text."""

import bisect
from typing import TypedDict

# Reading fewer tokens than this again is no wait that anyone notices, so they are neither saved nor restored.
LEAST_TOKENS = 64
BYTES_PER_TOKEN = 4  # roughly
DUE, DONE, FAILED = "due", "done", "failed"


class Chain(TypedDict):
    """Digests of a request's prompt. Each covers the prompt from its start, so two chains agree up to some point."""

    owner: str  # the digest of the API key that sent it, or "" if it needed none
    digests: list[str]
    sizes: list[int]  # how many bytes each digest covers


class Conversation(TypedDict):
    """A request's prompt and its reply, which a slot or a file holds."""

    chain: Chain
    prompt_tokens: int
    reply_tokens: int


class Occupant(Conversation):
    """The conversation that a finished request has left in its slot."""

    slot: int | None  # None if the server chose it
    began_at: float  # its request, on the monotonic clock
    ended_at: float
    is_counted: bool  # the reply was whole, and the numbers of tokens are the server's own
    saving: str  # DUE, DONE or FAILED
    task: int | None  # the slot's last task when the daemon tried to save it
    is_longest: bool  # no saved conversation goes on from it


class Arrangement(TypedDict):
    """What the daemon has made of a server's slots. io.llamad.leases.varlink explains the fields."""

    occupants: list[Occupant]
    is_ready: bool
    slot: int | None
    restored_from: str | None
    is_longest: bool
    slot_count: int | None
    most_trusted_occupants: int


def empty_chain(owner: str) -> Chain:
    return Chain(owner=owner, digests=[], sizes=[])


def shared_digests(one: Chain, other: Chain) -> int:
    """Return how many digests two chains have in common. Chains of different owners have none."""
    ours, theirs = one["digests"], other["digests"]
    if one["owner"] != other["owner"] or ours[:1] != theirs[:1]:
        return 0
    return bisect.bisect_left(range(min(len(ours), len(theirs))), True, key=lambda index: ours[index] != theirs[index])


def goes_on_from(chain: Chain, earlier: Chain) -> bool:
    """Return whether a prompt begins with the whole of an earlier one."""
    return 0 < len(earlier["digests"]) == shared_digests(chain, earlier)


def tokens_in(conversation: Conversation) -> int:
    return conversation["prompt_tokens"] + conversation["reply_tokens"]


def estimated_tokens(chain: Chain) -> int:
    return chain["sizes"][-1] // BYTES_PER_TOKEN if chain["sizes"] else 0


def reusable_tokens(conversation: Conversation, chain: Chain) -> int:
    """Estimate how many of a conversation's tokens a request with this chain need not read."""
    shared, sizes = shared_digests(chain, conversation["chain"]), conversation["chain"]["sizes"]
    if not shared:
        return 0
    if shared == len(sizes):
        return tokens_in(conversation)
    return conversation["prompt_tokens"] * sizes[shared - 1] // sizes[-1]


def is_replaced_by(conversation: Conversation, chain: Chain) -> bool:
    """Return whether a request with this chain leaves nothing of the conversation that is worth keeping apart."""
    return tokens_in(conversation) - reusable_tokens(conversation, chain) < LEAST_TOKENS


def needs_saving(occupant: Occupant) -> bool:
    return occupant["saving"] == DUE and tokens_in(occupant) >= LEAST_TOKENS and bool(occupant["chain"]["digests"])
