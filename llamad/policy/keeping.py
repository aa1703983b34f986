"""Whether saving or restoring a conversation pays, from what has been measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# Reading less than this again is no wait that anyone notices.
_LEAST_TOKENS, _LEAST_SECONDS = 128, 0.05
_MAX_MISSES = 3
_REST_SECONDS = 3600
# Smaller transfers measure the request, not the bytes.
_TELLING_BYTES = 8 << 20


@dataclass
class Experience:
    """What has been measured about saving and restoring the conversations of one model on one build."""

    # Bytes a second. They start high, since a save that is never tried is never measured.
    save_to_ram: float = 3e9
    save_to_disk: float = 1.5e9
    restore: float = 3e9
    extra_bytes: int = 0  # what its last file held beyond the cache: the checkpoints of a window or hybrid model
    chance: float = 0.85  # how likely a restored conversation is to be used
    misses: int = 0  # restores in a row that were not used
    rests_until: float = 0
    rests_below: float = 0  # tokens; a much longer conversation than those that missed gets its own try

    def measured(self, name: str, size: int, seconds: float) -> None:
        """Fold one transfer into the speed that `name` names, unless it was too small to tell."""
        if size >= _TELLING_BYTES:
            setattr(self, name, (getattr(self, name) + 3 * size / max(seconds, 1e-6)) / 4)

    def judged(self, tokens: int, *, was_reused: bool, now: float) -> None:
        """Record whether a restored conversation was used, and stop saving for a while after several misses.

        Misses mean that the build cannot use what it restores, or that conversations do not come back. Either can
        change.
        """
        self.misses = 0 if was_reused else self.misses + 1
        self.chance = max((3 * self.chance + (1 if was_reused else 0)) / 4, 0.25)
        if self.misses >= _MAX_MISSES:
            current = self.rests_below if now < self.rests_until else 0
            self.rest(now, max(2 * tokens, current))

    def rest(self, now: float, below: float = math.inf) -> None:
        """Stop saving conversations of fewer than `below` tokens for a while."""
        self.rests_until, self.rests_below = now + _REST_SECONDS, below

    def save_seconds(self, size: int, *, in_ram: bool) -> float:
        return size / (self.save_to_ram if in_ram else self.save_to_disk)

    def pays_to_restore(self, prefill_seconds: float, size: int, rank: int = 0) -> bool:
        """Return whether a restore is likely to save time.

        Rank 0 is the newest conversation, the likeliest to go on.
        """
        return self.chance / (rank + 1) * prefill_seconds > size / self.restore

    def pays_to_save(
        self, tokens: int, prefill_seconds: float, size: int, now: float, *, in_ram: bool, is_awaited: bool
    ) -> bool:
        """Return whether saving a conversation is likely to save time.

        A save that no request waits for costs nothing.
        """
        is_resting = now < self.rests_until and tokens < self.rests_below
        if is_resting or tokens < _LEAST_TOKENS or prefill_seconds < _LEAST_SECONDS:
            return False
        wait = self.save_seconds(size, in_ram=in_ram) if is_awaited else 0
        return self.chance * prefill_seconds > size / self.restore + wait


def reused(lengths: Sequence[int], cached: int) -> int | None:
    """Return the index of the restored conversation that a request continued, judging by its cached tokens.

    A template may cut the last reply, but not half of the whole conversation.
    """
    fitting = [index for index, length in enumerate(lengths) if length / 2 <= cached <= length]
    return min(fitting, key=lambda index: lengths[index], default=None)
