"""Which saved conversations a server also has in its own prompt cache, where that serves better than a restore."""

from collections.abc import Sequence

from llamad.control.conversations import Chain, Conversation, shared_digests
from llamad.policy.keeping import best_for


class OwnCache:
    def __init__(self) -> None:
        self._last_digests: set[str] = set()

    def has(self, conversation: Conversation) -> bool:
        return _last_digest(conversation) in self._last_digests

    def add(self, conversation: Conversation) -> None:
        self._last_digests.add(_last_digest(conversation))

    def discard(self, conversation: Conversation) -> None:
        self._last_digests.discard(_last_digest(conversation))

    def note_request(self, request: Chain, saved: Sequence[Conversation]) -> None:
        """The server takes the closest conversation out of its cache, and cuts off what the request does not share."""
        cached = list(filter(self.has, saved))
        closest = best_for(request, cached)
        most = shared_digests(request, closest["chain"]) if closest else None
        self._last_digests = {_last_digest(each) for each in cached if shared_digests(request, each["chain"]) != most}


def _last_digest(conversation: Conversation) -> str:
    return "".join(conversation["chain"]["digests"][-1:])
