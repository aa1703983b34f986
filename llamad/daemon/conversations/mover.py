"""Moves conversations between the slots of one running server and their files."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import psutil

from llamad.control.conversations import LEAST_TOKENS, Conversation, is_replaced_by, tokens_in
from llamad.daemon.conversations.store import ConversationStore, Saved
from llamad.daemon.observe.tally import Tallies
from llamad.launch.launch import Launch
from llamad.llamacpp.demand import Demand
from llamad.llamacpp.estimate import checkpoint_bytes, context_bytes
from llamad.llamacpp.identity import identity_of
from llamad.llamacpp.server import NoAnswer, Refused, Slot
from llamad.policy.keeping import has_length
from llamad.policy.states import Run
from llamad.servers.kinds import client_of
from llamad.stored import digest
from llamad.tasks import in_thread

log = logging.getLogger(__name__)

_MOVE_SECONDS = 120
_NOT_IMPLEMENTED = 501
_USUAL_CHECKPOINTS = 3
_FULL = "the saved conversations are at their limit, so the oldest are deleted; raise `max-size` under [contexts]"
_FAILURES = (NoAnswer, OSError, psutil.Error)


def settings_key(launch: Launch | None, stamps: dict[str, list[int]] | None = None) -> str | None:
    """Return the digest of the options and files that its conversations depend on, or None if it keeps none."""
    if not (launch and launch.serving.context_key):
        return None
    return digest(launch.serving.context_key, stamps or launch.stamps)


@dataclass
class Mover:
    run: Run
    pid: int
    demand: Demand | None
    store: ConversationStore
    tallies: Tallies
    spare_ram: Callable[[Launch], Awaitable[int]]  # the most that all saved conversations may take there
    note_limit: Callable[[str, str | None], None]  # says why a model loses conversations, or that it no longer does

    def __post_init__(self) -> None:
        self.name, self.key = self.run.launch.name, settings_key(self.run.launch, self.run.stamps) or ""
        self.server = client_of(self.run.launch, self.pid, _MOVE_SECONDS)
        self.can_save = True
        self._build = ""

    def _identity(self) -> tuple[str, object] | None:
        """Return a digest of what the process has loaded, and its adapters' scales. This blocks.

        Returns None if a file has changed since the run began, for then nobody knows which version it loaded.
        """
        launch = self.run.launch
        found = identity_of(self.pid, launch.process.argv, launch.env, self.run.stamps)
        if not found or found.has_changed_since(self.run.began):
            return None
        self._build = self._build or self.server.build()
        scales = self.server.adapters() if launch.serving.has_adapters else []
        return digest(found, scales) if scales else digest(found), scales

    async def save(self, slot: Slot, conversation: Conversation, *, is_counted: bool) -> bool:
        """Save a slot that is believed to hold this conversation, and return whether that worked."""
        saved = Saved(self.name, self.key, in_ram=False, conversation=conversation)
        saved.size = self._expected_size(slot.filled or tokens_in(conversation))
        chain = conversation["chain"]
        earlier = [each for each in self.store.of(self.name) if is_replaced_by(each.conversation, chain)]
        saved.in_ram = await self.store.make_room_in_ram(saved, await self.spare_ram(self.run.launch), earlier)
        if lack := self.store.why_no_room(self.name, saved.size, in_ram=saved.in_ram):
            self.note_limit(self.name, f"conversations are not being saved: {lack}")
            return False
        with self.store.using(saved):
            # The newest builds say beforehand that the slot is the right one, so its earlier turn can go first.
            if earlier and is_counted and slot.filled and has_length(conversation, slot.filled):
                self.store.hand_over(earlier[-1], saved)
            evicted = self.store.make_room(first=earlier if is_counted else [])
            tokens = await self._write(slot, saved)
            if tokens < LEAST_TOKENS or (is_counted and not has_length(conversation, tokens)):
                self.store.drop(saved)
                return False
            if not is_counted:  # its client left, perhaps before the whole prompt was read
                saved.conversation = Conversation(chain=chain, prompt_tokens=tokens, reply_tokens=0)
            for each in earlier:
                if is_counted or tokens >= tokens_in(each.conversation):
                    self.store.drop(each)
            self.store.note_used(saved)
            evicted += self.store.make_room()
        self.note_limit(self.name, None)
        for each in evicted:
            if each not in earlier:
                self.note_limit(each.model, _FULL)
        return True

    def _expected_size(self, tokens: int) -> int:
        if not self.demand:
            return 0
        return context_bytes(self.demand, tokens) + _USUAL_CHECKPOINTS * checkpoint_bytes(self.demand)

    async def _write(self, slot: Slot, saved: Saved) -> int:
        """Have the server write the file. Returns the number of its tokens, or 0 if the file cannot be used."""

        def save(name: str) -> int:
            if not (found := self._identity()):
                raise NoAnswer("one of its files has changed since it started")
            saved.identity, scales = found
            if slot.adapters not in ([], scales):  # its request chose other scales, and the file would not say so
                return 0
            tokens = self.server.move_slot(slot.id, "save", name)
            # The server puts a save off while a request has the slot, and then saves that request's conversation.
            return tokens if any(now[:2] == slot[:2] for now in self.server.slots()) else 0

        try:
            with self.store.lent(saved, psutil.Process(self.pid).uids().effective) as name:
                return await in_thread(save, name)
        except _FAILURES as error:
            self.can_save = not (isinstance(error, Refused) and error.status == _NOT_IMPLEMENTED)
            why = f"the last conversation could not be saved ({error}); see `llamad logs {self.name}`"
            if not self.can_save:
                why = "conversations are not kept, because this build of llama.cpp cannot save a model with a projector"
            self.note_limit(self.name, why)
            return 0
        finally:
            saved.size, saved.build = self.store.size_now(saved), self._build
            self.tallies.count(self.name, "context_bytes_written", saved.size)
            if not saved.in_ram:
                self.store.note_written(saved.size)

    async def restore(self, slot: Slot, saved: Saved) -> bool:
        """Put a conversation into a slot, and return whether that worked.

        Raises Refused if the server refuses the file, which it also does when its other slots leave no room.
        """

        def restore(name: str) -> bool:
            found = self._identity()
            if not found or (saved.identity, saved.build) != (found[0], self._build):
                raise _Stale(saved.identity, saved.build)
            # A request with the slot's scales would otherwise take this cache for its own.
            return slot.adapters in ([], found[1]) and bool(self.server.move_slot(slot.id, "restore", name))

        try:
            if self.store.size_now(saved) != saved.size:
                raise _Stale
            with self.store.lent(saved, psutil.Process(self.pid).uids().effective) as name:
                is_restored = await in_thread(restore, name)
        except _Stale as stale:
            for each in self.store.of(self.name):
                if each is saved or (each.identity, each.build) == stale.args:
                    self.store.drop(each)
            return False
        except Refused:
            raise
        except _FAILURES as error:
            log.info("%s: cannot restore a conversation (%s)", self.name, error)
            return False
        if saved in self.store.saved:
            self.store.note_used(saved)
        return is_restored

    async def erase(self, slot: Slot) -> bool:
        with contextlib.suppress(NoAnswer):
            await in_thread(self.server.move_slot, slot.id, "erase", "")
            return True
        return False


class _Stale(Exception):
    """The file was made by a process that had loaded something else, or it has been damaged.

    In the first case, the arguments are that process's identity and build.
    """
