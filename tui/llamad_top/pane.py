"""The one kind of widget here: lines of text, of which only those that changed are drawn again."""

from collections.abc import Callable

from rich.text import Text
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

Draw = Callable[[int, int], list[Text]]  # from a width and a height


class Pane(ScrollView, can_focus=False):
    ALLOW_SELECT = False

    def __init__(self, name: str, draw: Draw, *, heading: int = 0, follows: bool = False) -> None:
        """Create a pane whose first `heading` lines do not scroll.

        With `follows`, it stays at its end unless the user has scrolled up.
        """
        super().__init__(id=name)
        self._draw, self._heading, self._follows = draw, heading, follows
        self._lines: list[Text] = []
        self._title = ""

    def entitle(self, title: str) -> None:
        if title != self._title:
            self._title, self.border_title = title, Text(title)

    def redraw(self) -> None:
        width, height = self.scrollable_content_region.size
        if not (width or (self.styles.height and self.styles.height.is_auto)):
            return  # it is hidden, or has not been laid out yet
        before, self._lines = self._lines, self._draw(width or self.app.size.width, height)
        at_end = self.scroll_offset.y >= self.max_scroll_y
        if len(before) != len(self._lines):
            self.virtual_size = Size(0, len(self._lines))
            self.refresh(layout=True)
            if self._follows and at_end:
                self.scroll_end(animate=False)
            return
        for y in range(height):
            if (index := self.index_at(y)) < len(before) and before[index] != self._lines[index]:
                self.refresh_line(y + self.scroll_offset.y)

    def on_resize(self) -> None:
        self.redraw()

    def index_at(self, y: int) -> int:
        return y if y < self._heading else y + self.scroll_offset.y

    def reveal(self, index: int) -> None:
        top = min(max(self.scroll_offset.y, index + 1 - self.size.height), index - self._heading)
        if self.size.height and top != self.scroll_offset.y:
            self.scroll_to(y=top, animate=False, immediate=True)

    def render_line(self, y: int) -> Strip:
        index, style = self.index_at(y), self.rich_style
        segments = self._lines[index].render(self.app.console) if index < len(self._lines) else []
        return Strip(segments).apply_style(style).adjust_cell_length(self.size.width, style)
