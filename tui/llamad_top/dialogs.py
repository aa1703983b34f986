"""The help, and the question before a busy model is stopped."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Static

from llamad_top.drawing import line
from llamad_top.keys import KEYS, Key, key_line

_LEGEND = [
    "SLOTS is busy/all, then + the requests that wait. A - is not known.",
    "In a card's bar, █ and ▓ are models and ▒ is other programs.",
    "Figures turn yellow at 75% of their limit, and red at 90%.",
]


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,enter", "dismiss"), Binding("q", "app.quit")]

    def __init__(self, may_control: bool) -> None:
        super().__init__()
        self._keys = [key for key in KEYS if key.help and (may_control or not key.controls)]

    def compose(self) -> ComposeResult:
        lines = [line((f"{key.shown:<11}", "bold"), key.help) for key in self._keys]
        lines += [line((row, "dim")) for row in _LEGEND]
        with VerticalScroll(id="dialog"):
            yield Static(Text("\n").join(lines))

    def on_click(self) -> None:
        self.dismiss()


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "answer(True)"), Binding("n,escape,q", "answer(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        choices = key_line([Key("y", "y", "answer(True)", "Yes"), Key("n", "n", "answer(False)", "No")], "screen")
        yield Static(Text("\n\n").join([line(self._question), choices]), id="dialog")

    def action_answer(self, yes: bool) -> None:
        self.dismiss(yes)
