"""The live screen."""

import asyncio
import functools
import queue
import signal
import time
from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.message import Message

from llamad.control.client import CallError, Unreachable
from llamad.control.text import printable
from llamad_top import detail, summary, table
from llamad_top.board import SORTS, Board, Row
from llamad_top.drawing import line
from llamad_top.feeds import FileFeed, LogFeed, in_background
from llamad_top.keys import KEYS, key_line
from llamad_top.link import Link, Update
from llamad_top.pane import Draw, Pane

_LEAST_WIDTH, _LEAST_HEIGHT = 60, 16
_TALL = 40  # from here on, the log and the events have room beside the rest
_VIEWS = {
    "slots": ["slots"],
    "log": ["log"],
    "config": ["toml", "generated"],
    "events": ["events"],
    "requests": ["requests"],
}


class Changed(Message):
    """A message that asks for a redraw. Several that are waiting are merged into one."""

    def can_replace(self, message: Message) -> bool:
        return isinstance(message, Changed)


class Top(App[None]):
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding(key.keys, key.action) for key in KEYS]

    def __init__(self, links: list[Link], updates: queue.SimpleQueue[Update]) -> None:
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"  # it paints nothing, so the terminal's own light or dark look shows
        self.board, self._updates = Board(links), updates
        self._view, self._typing, self._message = "slots", False, line()
        self._held: dict[Link, Update] = {}
        self._revealed: object = None
        self._fed: dict[str, object] = {}
        self._log_feed: LogFeed | None = None
        self._file_feed: FileFeed | None = None
        board, of_row = self.board, self._of_row
        self._panes = {
            pane.id: pane
            for pane in [
                Pane("headline", lambda width, _: summary.headline(board, width)),
                Pane("hardware", lambda width, _: summary.hardware(board, width)),
                Pane("notices", lambda width, _: summary.notices(board, width, max(self.size.height // 6, 3))),
                Pane("models", lambda width, _: table.models(board, width), heading=1),
                Pane("slots", of_row(lambda row, width, _: detail.overview(row, width))),
                Pane("graphs", of_row(detail.graphs)),
                Pane(
                    "toml", lambda width, _: detail.files(self._file_feed.files[:1] if self._file_feed else [], width)
                ),
                Pane(
                    "generated",
                    lambda width, _: detail.files(self._file_feed.files[1:] if self._file_feed else [], width),
                ),
                Pane("log", self._draw_log, follows=True),
                Pane("requests", lambda width, _: detail.requests(board, width), heading=1, follows=True),
                Pane("events", self._draw_events, follows=True),
                Pane("keys", self._draw_keys),
                Pane("small", lambda *_: [line(f"llamad-top needs {_LEAST_WIDTH}x{_LEAST_HEIGHT}.")]),
            ]
        }

    def _of_row(self, draw: Callable[[Row, int, int], list[Text]]) -> Draw:
        return lambda width, height: draw(row, width, height) if (row := self.board.selected) else []

    def _draw_log(self, width: int, _: int) -> list[Text]:
        if not self._may_control:
            return [line(("The log is for root and the group llamad.", "dim"))]
        return detail.log(self._log_feed.lines.copy() if self._log_feed else (), width)

    def _draw_events(self, width: int, _: int) -> list[Text]:
        return detail.events(self.board, width) + (summary.notices(self.board, width) if self._view == "events" else [])

    def _draw_keys(self, width: int, _: int) -> list[Text]:
        if self._typing:
            return [
                line(
                    (" filter: ", "bold"),
                    self.board.filter,
                    (" ", "reverse"),
                    ("  Enter keeps it, Esc clears it", "dim"),
                )
            ]
        keys = [key for key in KEYS if key.label and (self._may_control or not key.controls)]
        for label in ("pause", "sort", "filter", "events", "traffic", "config"):
            if len(key_line(keys, tight=True)) > width:
                keys = [key for key in keys if key.label != label]
        bottom = key_line(keys, tight=len(key_line(keys)) > width)
        return [self._message, bottom] if self._message else [bottom]

    @property
    def _may_control(self) -> bool:
        return bool(self.board.selected and self.board.selected.machine.may_control)

    def compose(self) -> ComposeResult:
        panes = self._panes
        yield from (panes[name] for name in ("small", "headline", "hardware", "notices", "models"))
        yield Horizontal(panes["slots"], panes["graphs"], id="overview")
        yield Horizontal(panes["toml"], panes["generated"], id="config")
        yield Horizontal(panes["log"], Vertical(panes["requests"], panes["events"], id="side"), id="journal")
        yield panes["keys"]

    def on_mount(self) -> None:
        for number in (signal.SIGTERM, signal.SIGHUP):  # else the terminal would stay as the dashboard had set it
            asyncio.get_running_loop().add_signal_handler(number, self.exit)
        self.on_changed()

    def on_resize(self) -> None:
        self.wake()

    def wake(self) -> None:
        """Ask for a redraw. Any thread may call this."""
        self.post_message(Changed())

    def on_changed(self) -> None:
        while not self._updates.empty():
            update = self._updates.get()
            self._held[update.link] = update
        if self.board.paused:
            return
        for update in self._held.values():
            was_lost = any(
                machine.lost and machine.status for machine in self.board.machines if machine.link is update.link
            )
            machine = self.board.take(update, time.monotonic())
            if was_lost and not machine.lost:
                self._say(f"Connected to {machine.name} again.", "green")
        self._held = {}
        self._redraw()

    def _redraw(self) -> None:
        board, panes, (width, height) = self.board, self._panes, self.size
        row, is_tall = board.selected, height >= _TALL
        classes = {self._view if row or self._view == "events" else "empty", "tall" if is_tall else "short"}
        classes = {"small"} if width < _LEAST_WIDTH or height < _LEAST_HEIGHT else classes
        if self.screen_stack[0].classes != classes:
            self.screen_stack[0].set_classes(classes)
        self._feed(row, "log" in classes or classes == {"slots", "tall"})
        name = printable(board.prefix(row.machine) + row.model["name"]) if row else ""
        titles = {"slots": name, "graphs": "History", "toml": name, "generated": "Generated", "log": f"Log of {name}"}
        chosen = f", matching “{printable(board.filter)}”" if board.filter else ""
        for key, title in (
            titles | {"events": "Events", "requests": "Requests", "models": f"Models by {board.sort}{chosen}"}
        ).items():
            panes[key].entitle(title)
        for pane in panes.values():
            pane.redraw()
        if self._revealed != (board.index, self.size):  # and only then, so that the wheel can scroll away from it
            self._revealed = (board.index, self.size)
            self.call_after_refresh(panes["models"].reveal, board.index + 1)

    def _feed(self, row: Row | None, shows_log: bool) -> None:
        """Open or close the feeds of the log and the files, to match what is on the screen.

        A feed ends with its connection, so a daemon that is back gets new ones.
        """
        key = row.key if row and not row.machine.lost else None
        wanted: dict[str, object] = {
            "log": shows_log and self._may_control and key,
            "files": self._view == "config" and key,
        }
        if wanted["log"] != self._fed.get("log"):
            if self._log_feed:
                self._log_feed.close()
            self._log_feed = LogFeed(row.machine.link, row.model["name"], self.wake) if row and wanted["log"] else None
        if wanted["files"] != self._fed.get("files"):
            if self._file_feed:
                self._file_feed.close()
            self._file_feed = (
                FileFeed(row.machine.link, row.model["name"], self.wake) if row and wanted["files"] else None
            )
        self._fed = wanted

    def _say(self, sentence: str, style: str = "") -> None:
        self._message = said = line((f" {sentence}", style))

        def clear() -> None:
            if self._message is said:
                self._message = line()
                self._redraw()

        self.set_timer(6, clear)
        self._redraw()

    def _rearrange(self) -> None:
        self.board.arrange()
        self.action_move(0)

    def on_key(self, event: events.Key) -> None:
        if not self._typing or event.key in ("up", "down", "ctrl+c"):
            return
        event.prevent_default()
        if event.key in ("enter", "escape"):
            self._typing = False
            if event.key == "escape":
                self.board.filter = ""
        elif event.key == "backspace":
            self.board.filter = self.board.filter[:-1]
        elif event.is_printable:
            self.board.filter = f"{self.board.filter}{event.character}"[:64]
        self._rearrange()

    def on_click(self, event: events.Click) -> None:
        pane = self._panes["models"]
        if event.widget is pane and pane.content_region.contains_point(event.screen_offset):
            index = pane.index_at(event.screen_y - pane.content_region.y) - 1
            if 0 <= index < len(self.board.rows):
                self.action_move(index - self.board.index)

    def action_move(self, rows: int) -> None:
        self.board.select(self.board.index + rows)
        self._panes["models"].reveal(self.board.index + 1)
        self._redraw()

    def action_page(self, direction: int) -> None:
        if self._view == "slots":
            self.action_move(direction * max(self._panes["models"].size.height - 1, 1))
        for pane in (self._panes[name] for name in _VIEWS[self._view]):
            pane.scroll_relative(y=direction * max(pane.size.height - 1, 1), animate=False)

    def action_view(self, view: str) -> None:
        self._view = "slots" if view == self._view or (view == "log" and not self._may_control) else view
        self._redraw()

    def action_leave(self) -> None:
        if self._view == "slots":
            self.board.filter = ""
        self._view = "slots"
        self._rearrange()

    def action_filter(self) -> None:
        self._typing = True
        self._redraw()

    def action_sort(self) -> None:
        self.board.sort = [*SORTS, *SORTS][list(SORTS).index(self.board.sort) + 1]
        self._rearrange()

    def action_pause(self) -> None:
        self.board.paused = not self.board.paused
        self.on_changed()
        self._redraw()

    def action_help(self) -> None:
        from llamad_top.dialogs import Help

        self.push_screen(Help(self._may_control))

    def action_command(self, verb: str) -> None:
        if not (row := self.board.selected) or not self._may_control:
            return
        name = row.model["name"]
        # What is on the screen may be old, while it is paused.
        status = self._held[row.machine.link].status if row.machine.link in self._held else row.machine.status
        is_busy = any(
            model["name"] == name and model["state"] == "busy" for model in (status["models"] if status else [])
        )
        if verb == "Start" or not is_busy:
            self._send(row, verb, True)
        else:
            from llamad_top.dialogs import Confirm

            question = f"{name} is busy. {verb} it once its requests have finished?"
            self.push_screen(Confirm(question), functools.partial(self._send, row, verb))

    def _send(self, row: Row, verb: str, confirmed: bool | None) -> None:
        name = row.model["name"]

        def call() -> None:
            try:
                with row.machine.link.client() as client:
                    client.call(verb, name=name)
                self.call_later(self._say, f"{name}: {verb.lower()} done.", "green")
            except (Unreachable, CallError) as error:
                reason = error.parameters.get("reason", error.name) if isinstance(error, CallError) else error
                self.call_later(self._say, f"{name}: {verb.lower()} failed: {reason}", "red")

        if confirmed:
            self._say(f"{name}: {verb.lower()} under way…")
            in_background(call)
