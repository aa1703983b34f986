"""All the models. Anyone may read their values and post events to them; only a model's supervisor changes it."""

from collections.abc import Callable, Iterator
from typing import Protocol

from llamad.policy.events import Event
from llamad.policy.states import Model
from llamad.tasks import Signal

Observer = Callable[[Model, Model], None]  # gets a model's value before and after each change


class Inbox(Protocol):
    @property
    def model(self) -> Model: ...

    def post(self, event: Event) -> None: ...

    async def until(self, holds: Callable[[Model], object]) -> Model: ...


class Models:
    make_supervisor: Callable[[str], Inbox]

    def __init__(self) -> None:
        self._supervisors: dict[str, Inbox] = {}
        self.observers: list[Observer] = []
        self.changed = Signal()

    def __iter__(self) -> Iterator[Model]:
        return iter([supervisor.model for supervisor in self._supervisors.values()])

    def __getitem__(self, name: str) -> Model:
        """A name that nothing is known of is a stopped model with no file."""
        return self._supervisors[name].model if name in self._supervisors else Model(name)

    def listed(self) -> list[Model]:
        return sorted((model for model in self if model.is_listed), key=lambda model: model.name)

    def add(self, name: str) -> Inbox:
        if name not in self._supervisors:
            self._supervisors[name] = self.make_supervisor(name)
        return self._supervisors[name]

    def post(self, name: str, event: Event) -> None:
        """The model has its new value when this returns. The work that follows from it runs in the background."""
        self.add(name).post(event)

    async def until(self, name: str, holds: Callable[[Model], object]) -> Model:
        """Return the first value of the model for which this holds, even if the model has moved on by then."""
        return model if holds(model := self[name]) else await self.add(name).until(holds)

    def drop(self, name: str) -> None:
        """A supervisor calls this when nothing is left of its model."""
        del self._supervisors[name]
