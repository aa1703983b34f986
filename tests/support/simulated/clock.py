"""An event loop whose clock jumps to the next timer, so that an hour takes milliseconds."""

import asyncio
import selectors


class _Selector(selectors.SelectSelector):
    now, _second, _rounds = 1000.0, 0, 0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting for another"
        self._second, self._rounds = int(self.now), self._rounds + 1 if int(self.now) == self._second else 0
        if self._rounds == 3000:
            raise AssertionError("a task spins")
        self.now += timeout + 1e-6  # a loop that never waits still lets time pass, as a real one does
        return []


class Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Selector())

    def time(self):
        return self._selector.now


async def without_thread(function, *arguments):
    await asyncio.sleep(0.001)
    return function(*arguments)
