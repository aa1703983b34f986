"""One sampler for each running server, shared by viewers and by the scheduler."""

import functools

from llamad.daemon.sampler import Sampler
from llamad.daemon.state import Model, State


class Samplers:
    def __init__(self, state: State) -> None:
        self._state = state
        self._by_invocation: dict[str, Sampler] = {}

    def all(self) -> list[Sampler]:
        self._by_invocation = {
            run.invocation: self._by_invocation.get(run.invocation)
            or Sampler(run.launch, model.unit.pid, functools.partial(self._state.count, model, run.invocation))
            for model in self._state.models.values()
            if (run := model.current) and run.loaded_at and model.unit.pid
        }
        return list(self._by_invocation.values())

    def of(self, model: Model) -> Sampler | None:
        return self._by_invocation.get(model.current.invocation) if model.current and model.unit.pid else None
