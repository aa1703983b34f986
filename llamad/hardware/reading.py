"""What a card of any maker says at one moment."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Reading:
    """One card's figures at one moment. None means that a figure is not known."""

    used: int | None = None
    load: int | None = None
    watts: float | None = None
    watts_cap: float | None = None
    celsius: float | None = None
    by_process: dict[int, int] = field(default_factory=dict)
    asleep: bool = False
