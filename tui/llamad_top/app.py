"""The live screen."""

import threading
import time
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.message import Message
from textual.widgets import DataTable, Footer, Static

from llamad.control import text
from llamad.control.client import CallError, Client, Unreachable
from llamad.control.types import Status
from llamad_top import views


class Arrived(Message):
    def __init__(self, status: Status) -> None:
        super().__init__()
        self.status = status


class Lost(Message):
    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


class Top(App[None]):
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._status: Status | None = None
        self._models: DataTable[Text] = DataTable(
            id="models", cursor_type="row", cursor_foreground_priority="renderable"
        )

    def compose(self) -> ComposeResult:
        yield Static(id="lost", markup=False)
        yield Static(id="memory")
        yield Static(id="problems")
        yield Static(id="empty", markup=False)
        yield self._models
        with VerticalScroll(id="detail"):
            yield Static(id="slots")
        yield Footer()

    def on_mount(self) -> None:
        for column in views.MODEL_COLUMNS:
            self._models.add_column(column, key=column)
        self._models.border_title = "Models"
        self._models.focus()
        # A daemon thread, so that quitting never waits for a quiet socket.
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        while self.is_running:
            try:
                with Client(timeout=15) as client:
                    for status in client.stream("Watch"):
                        if not self.post_message(Arrived(status)):
                            return
            except (Unreachable, CallError) as error:
                self.post_message(Lost(str(error)))
            time.sleep(1)

    def _show(self, selector: str, content: Text | str) -> None:
        """A part with nothing to say takes no room."""
        widget = self.query_one(selector, Static)
        widget.display = bool(content)
        widget.update(content)

    def on_lost(self, message: Lost) -> None:
        self._show("#lost", f"{message.reason}. Reconnecting…")
        self.screen.add_class("stale")

    def on_arrived(self, message: Arrived) -> None:
        status = self._status = message.status
        self.screen.remove_class("stale")
        self._show("#lost", "")
        self._show("#problems", views.problems(status))
        self._show("#empty", "" if status["models"] else text.first_steps(status))
        self.query_one("#memory", Static).update(views.memory(status))
        self._models.display = self.query_one("#detail").display = bool(status["models"])
        self._update_rows({model["name"]: views.model_cells(model, status) for model in status["models"]})
        self._update_slots()

    def _selected(self) -> str | None:
        table = self._models
        return table.ordered_rows[table.cursor_row].key.value if table.row_count else None

    def _update_rows(self, rows: dict[str, list[Text]]) -> None:
        table = self._models
        if [key.value for key in table.rows] != list(rows):
            selected = self._selected()
            table.clear()
            for name, cells in rows.items():
                table.add_row(*cells, key=name)
            if selected in rows:  # the cursor follows the model, not the row
                table.move_cursor(row=table.get_row_index(selected))
            table.focus()
        for name, cells in rows.items():
            for column, old, new in zip(views.MODEL_COLUMNS, table.get_row(name), cells, strict=True):
                if old != new:
                    table.update_cell(name, column, new, update_width=len(new) > len(old))

    def on_data_table_row_highlighted(self) -> None:
        self._update_slots()

    def _update_slots(self) -> None:
        selected = self._selected()
        for model in self._status["models"] if self._status else []:
            if model["name"] == selected:
                self.query_one("#detail").border_title = Text(f"Slots of {selected}")
                self.query_one("#slots", Static).update(views.slots(model))
