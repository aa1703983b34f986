"""Gives each request a slot of its model's server, and has a conversation saved before anything displaces it.

Only a gateway sees when requests begin and end, so it keeps the list of what the slots hold. The files are root's, so
the daemon saves and restores. A request that simply goes on in its slot asks the daemon nothing.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llamad.control.conversations import (
    DUE,
    LEAST_TOKENS,
    Arrangement,
    Chain,
    Occupant,
    empty_chain,
    estimated_tokens,
    goes_on_from,
    needs_saving,
    tokens_in,
)
from llamad.gateway.leases import HeldLeases
from llamad.gateway.link import SlotLink
from llamad.gateway.relay import Reply

_CHECK_SECONDS = 0.2
_MAX_OCCUPANTS = 256
_TOKENIZING_SECONDS = 2  # by then the server has put a request into a slot
# A client can send its next request before the gateway has seen the end of the last, or retry before it is known to
# have left. These are how long such a request waits for the slot to come free.
_NEXT_TURN_SECONDS, _RETRY_SECONDS = 0.05, 0.5
# A server notices that a request was given up only after a whole second in which nobody asks it anything.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 1.6
# A request that comes during a save has to wait for it, so a longer conversation needs a longer quiet.
_QUIET_SECONDS, _QUIET_SECONDS_PER_TOKEN = 1, 0.001


@dataclass(eq=False)
class Claim:
    """One request's use of a slot."""

    chain: Chain
    takes_many: bool
    reply: Reply
    slot: int | None = None  # None leaves the choice to the server
    began_at: float = 0
    displaced: Occupant | None = None  # what the slot still holds if the server refuses the request
    restored_from: str | None = None
    is_longest: bool = False

    def left_behind(self, tokens: tuple[int, int] | None, *, was_refused: bool) -> Occupant | None:
        if was_refused and self.displaced:
            return self.displaced | {"saving": DUE}
        if self.slot is None and not tokens:  # nothing could tell which slot it is in
            return None
        chain = empty_chain(self.chain["owner"]) if was_refused else self.chain
        prompt_tokens, reply_tokens = tokens or (estimated_tokens(chain), 0)
        return Occupant(
            chain=chain,
            prompt_tokens=prompt_tokens,
            reply_tokens=reply_tokens,
            slot=self.slot,
            began_at=self.began_at,
            ended_at=time.monotonic(),
            is_counted=bool(tokens),
            saving=DUE,
            task=None,
            is_longest=self.is_longest,
        )


class Slots:
    """The slots of one running server."""

    def __init__(self, model: str, invocation: str, leases: HeldLeases, link: SlotLink) -> None:
        self._model, self.invocation, self._leases, self._link = model, invocation, leases, link
        self._changed = threading.Condition()
        self._line: deque[object] = deque()  # only the first in line asks the daemon, or takes an occupant away
        self._claims: list[Claim] = []
        self._occupants: list[Occupant] = []  # the least recently used first
        self._slot_count: int | None = None
        self._most_trusted_occupants = 0
        self._used_at = time.monotonic()
        self._saver: threading.Thread | None = None
        self._wanted_back = threading.Event()
        self._is_closing = False

    def claim(self, claim: Claim, while_waiting: Callable[[], None]) -> None:
        """Wait for a slot, with the conversation in it if there is one to be had. Every claim must be released."""
        with self._first_in_line(while_waiting):
            self._wait_for_those_that_are_ending(claim.chain)
            pause = _SHORTEST_PAUSE_SECONDS
            while True:
                self._wait_until(self._has_free_slot, while_waiting)
                running = list(self._claims)
                if self._go_on_in_place(claim) or self._ask_daemon(claim, while_waiting):
                    return
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                self._wait_for_end_of_any(running, pause)
                while_waiting()

    def release(self, claim: Claim, tokens: tuple[int, int] | None, *, was_refused: bool) -> None:
        """Record what a request has left in its slot. `tokens` are those of its prompt and its reply, if known."""
        with self._changed:
            self._claims.remove(claim)
            self._used_at = time.monotonic()
            if occupant := claim.left_behind(tokens, was_refused=was_refused):
                self._occupants.append(occupant)
            if claim.takes_many:
                self._most_trusted_occupants = 0
            self._changed.notify_all()
            if occupant and needs_saving(occupant) and not self._saver:
                with contextlib.suppress(RuntimeError):  # no more threads
                    (saver := threading.Thread(target=self._save_when_due, daemon=True)).start()
                    self._saver = saver
                    self._leases.put_off_return(self._model, self._wanted_back)

    def save_now(self) -> None:
        self._wanted_back.set()

    def close(self) -> None:
        """From now on, save each conversation as soon as its request ends."""
        self._is_closing = True
        self.save_now()

    def wait_until_saved(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._saver)

    @contextlib.contextmanager
    def _first_in_line(self, while_waiting: Callable[[], None]) -> Iterator[None]:
        with self._changed:
            self._line.append(place := object())
        try:
            self._wait_until(lambda: self._line[0] is place, while_waiting)
            yield
        finally:
            with self._changed:
                self._line.remove(place)
                self._changed.notify_all()

    def _wait_until(self, condition: Callable[[], bool], while_waiting: Callable[[], None]) -> None:
        while True:
            with self._changed:
                if self._changed.wait_for(condition, _CHECK_SECONDS):
                    return
            while_waiting()

    def _has_free_slot(self) -> bool:
        """In the server's own queue, a request would take the next free slot before that could be saved."""
        return self._slot_count is None or len(self._claims) < self._slot_count

    def _wait_for_end_of_any(self, claims: list[Claim], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: any(claim not in self._claims for claim in claims), seconds)

    def _wait_for_those_that_are_ending(self, chain: Chain) -> None:
        for other in list(self._claims):
            goes_on = goes_on_from(chain, other.chain)
            if goes_on and other.reply.wire.has_client_left():
                self._wait_for_end_of_any([other], _RETRY_SECONDS)
            elif other.reply.is_ending() or (goes_on and chain != other.chain):
                self._wait_for_end_of_any([other], _NEXT_TURN_SECONDS)

    def _go_on_in_place(self, claim: Claim) -> bool:
        """Take an occupant's slot if that loses nothing, and no saved conversation could serve better."""
        with self._changed:
            chain = claim.chain
            # Once this gateway is closing, another may have used any slot.
            if claim.takes_many or self._is_closing or len(self._occupants) > self._most_trusted_occupants:
                return False
            for occupant in (each for each in reversed(self._occupants) if each["is_counted"]):
                goes_on = occupant["is_longest"] and goes_on_from(chain, occupant["chain"])
                are_short = max(estimated_tokens(chain), tokens_in(occupant)) < LEAST_TOKENS
                if goes_on or (are_short and chain["owner"] == occupant["chain"]["owner"]):
                    claim.is_longest = goes_on
                    self._take(claim, occupant["slot"], occupant)
                    return True
            return False

    def _ask_daemon(self, claim: Claim, while_waiting: Callable[[], None]) -> bool:
        """Have a slot made ready, and return whether there was one."""
        answer = self._call(claim, while_waiting)
        with self._changed:
            if not answer:
                self._go_on_without_daemon(claim)
            elif answer["is_ready"]:
                claim.restored_from, claim.is_longest = answer["restored_from"], answer["is_longest"]
                in_slot = (each for each in answer["occupants"] if each["slot"] == answer["slot"])
                self._take(claim, answer["slot"], next(in_slot, None))
            return not answer or answer["is_ready"]

    def _go_on_without_daemon(self, claim: Claim) -> None:
        own = [each for each in self._occupants if goes_on_from(claim.chain, each["chain"])]
        if own:
            return self._take(claim, own[-1]["slot"], own[-1])
        # The server may now put it in any slot. Only an occupant's number of tokens can show that it is still there.
        self._occupants = [each for each in self._occupants[-_MAX_OCCUPANTS:] if each["is_counted"]]
        return self._take(claim, None, None)

    def _take(self, claim: Claim, slot: int | None, occupant: Occupant | None) -> None:
        claim.slot, claim.displaced, claim.began_at = slot, occupant, time.monotonic()
        self._occupants = [each for each in self._occupants if each is not occupant]
        self._claims.append(claim)

    def _call(self, claim: Claim | None, while_waiting: Callable[[], None]) -> Arrangement | None:
        with self._changed:
            sent, busy = list(self._occupants), [each.slot for each in self._claims if each.slot is not None]
            ages = [time.monotonic() - each.began_at for each in self._claims if each.slot is None]
        answer = self._link.arrange(
            while_waiting,
            model=self._model,
            invocation=self.invocation,
            occupants=sent,
            busy=busy,
            on_their_way=len(ages) if ages and min(ages) < _TOKENIZING_SECONDS else 0,
            request=claim.chain if claim else None,
            takes_many=bool(claim and claim.takes_many),
        )
        with self._changed:
            # A daemon that has not answered may have moved some all the same.
            self._most_trusted_occupants = answer["most_trusted_occupants"] if answer else 0
            if answer:
                self._occupants[: len(sent)] = answer["occupants"]  # any others have finished meanwhile
                self._slot_count = answer["slot_count"]
        return answer

    def _save_when_due(self) -> None:
        """Save the occupants once the model has been quiet for a while, or as soon as its lease is wanted back."""
        try:
            while not self._end_saver_if_done():
                is_urgent = self._is_closing or self._wanted_back.wait(max(self._seconds_until_quiet(), 0))
                if is_urgent or self._seconds_until_quiet() <= 0:
                    self._save(is_urgent=is_urgent)
        except Exception:  # whatever went wrong, the lease must go back
            with self._changed:
                self._occupants.clear()
                self._end_saver_if_done()
            raise

    def _save(self, *, is_urgent: bool) -> None:
        with self._first_in_line(lambda: None):
            answer = self._call(None, lambda: None)
            if is_urgent and not answer:  # neither the lease nor an exit can wait for a daemon that is not there
                self._occupants.clear()
        self._used_at = time.monotonic()
        # These are of clients that have left, and the server has not noticed yet.
        if answer and (ends := [each["ended_at"] for each in answer["occupants"] if needs_saving(each)]):
            time.sleep(min(_SHORTEST_PAUSE_SECONDS + time.monotonic() - max(ends), _LONGEST_PAUSE_SECONDS))

    def _end_saver_if_done(self) -> bool:
        with self._changed:
            if any(map(needs_saving, self._occupants)):
                return False
            self._saver = None
            self._leases.allow_return(self._model, self._wanted_back)
            self._wanted_back.clear()
            self._changed.notify_all()
            return True

    def _seconds_until_quiet(self) -> float:
        with self._changed:
            tokens = sum(tokens_in(each) for each in self._occupants if needs_saving(each))
            quiet_for = 0 if self._claims else time.monotonic() - self._used_at
        return _QUIET_SECONDS + _QUIET_SECONDS_PER_TOKEN * tokens - quiet_for


class AllSlots:
    """The slots of every server that keeps conversations."""

    def __init__(self, leases: HeldLeases, link: SlotLink) -> None:
        self._leases, self._link = leases, link
        self._lock = threading.Lock()
        self._by_model: dict[str, Slots] = {}
        self._is_closing = False

    def of(self, model: str, invocation: str) -> Slots:
        with self._lock:
            if model not in self._by_model or self._by_model[model].invocation != invocation:
                self._by_model = {name: slots for name, slots in self._by_model.items() if self._leases.state(name)}
                self._by_model[model] = Slots(model, invocation, self._leases, self._link)
            if self._is_closing:
                self._by_model[model].close()
            return self._by_model[model]

    def save_now(self) -> None:
        for slots in list(self._by_model.values()):
            slots.save_now()

    def close(self) -> None:
        with self._lock:
            self._is_closing = True
            for slots in self._by_model.values():
                slots.close()

    def wait_until_saved(self) -> None:
        for slots in list(self._by_model.values()):
            slots.wait_until_saved()
