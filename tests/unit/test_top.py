"""The dashboard, driven by its keys. UPDATE_SNAPSHOTS=1 writes the screens in snapshots/ again."""

import asyncio
import contextlib
import os
import queue
import re
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from llamad.control.types import GpuStatus, ModelStatus, SlotStatus, Status
from llamad_top import drawing, summary, table
from llamad_top.app import Top
from llamad_top.board import Board
from llamad_top.feeds import in_background
from llamad_top.link import Link, Update, follow
from tests.support import scenes
from tests.support.hosts import CHECKOUT

SMALL, LARGE = (80, 24), (200, 60)


@pytest.fixture(autouse=True)
def utc(monkeypatch):
    monkeypatch.setattr(time, "localtime", time.gmtime)


class Driver:
    def __init__(self, links):
        self.updates = queue.SimpleQueue()
        self.app = Top(links, self.updates)

    def deliver(self, update):
        self.updates.put(update)
        self.app.wake()

    def screen(self):
        return "".join(f"{strip.text.rstrip()}\n" for strip in self.app.screen._compositor.render_strips())

    async def shows(self, text):
        for _ in range(200):
            await self.pilot.pause(0.02)
            if text in self.screen():
                return self.screen()
        raise AssertionError(self.screen())

    async def press(self, *keys):
        await self.pilot.press(*keys)
        return await self.shows("")


@contextlib.asynccontextmanager
async def dashboard(scene, size=SMALL, links=None, may_control=True):
    links = links or [scenes.Stage()]
    driver = Driver(links)
    for tick in range(60) if scene else []:
        for link in links:
            driver.app.board.take(Update(link, scene(tick), may_control), tick * 1.5 - 1000)
    async with driver.app.run_test(size=size) as driver.pilot:
        await driver.shows("")
        yield driver


def run(test):
    def wrapper(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    wrapper.__wrapped__ = test
    return wrapper


def test_the_scenes_have_the_fields_of_a_real_status():
    found = scenes.two_cards(0)
    parts = [found, found["models"][0], found["models"][0]["slots"][0], found["gpus"][0]]
    assert [part.keys() for part in parts] == [
        kind.__annotations__.keys() for kind in (Status, ModelStatus, SlotStatus, GpuStatus)
    ]


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "200x60"])
@pytest.mark.parametrize(
    ("scene", "steps"),
    [
        (scenes.idle, [("c", "config.ini"), ("question_mark", "This help")]),
        (scenes.busy, [("down", "9120"), ("t", "qwen-fast"), ("x", "is busy")]),
        (scenes.failed, [("e", "big: failed")]),
        (scenes.two_cards, [("j", "9120"), ("l", "model loaded")]),
    ],
    ids=["idle", "busy", "failed", "two-cards"],
)
@run
async def test_snapshots(scene, steps, size, request):
    async with dashboard(scene, size) as top:
        screens = await top.shows("model loaded" if size == LARGE else "")
        for key, text in steps:
            await top.press(key)
            await top.shows("model loaded" if size == LARGE and key in ("down", "j") else "")
            screens += f"\nAfter the key {key}:\n\n{await top.shows(text)}"
    path = Path(__file__).with_name("snapshots") / f"{request.node.callspec.id}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(screens)
    assert screens == path.read_text()


@run
async def test_a_busy_model_is_stopped_only_after_a_yes():
    stage = scenes.Stage()
    async with dashboard(scenes.two_cards, links=[stage]) as top:
        await top.press("r")
        await top.shows("embed: restart done.")
        await top.press("down", "x", "n", "r", "y")
        await top.shows("qwen: restart done.")
        await top.press("end", "s")
        await top.shows("gemma: start done.")
    assert stage.calls == [("Restart", "embed"), ("Restart", "qwen"), ("Start", "gemma")]


@run
async def test_a_user_without_the_right_has_no_such_keys():
    stage = scenes.Stage()
    async with dashboard(scenes.idle, LARGE, [stage], may_control=False) as top:
        screen = await top.press("s", "x", "r", "l")
        assert "The log is for root" in screen and not re.search("stop|restart", screen.splitlines()[-1])
        assert "Start the model" not in await top.press("question_mark")
    assert not stage.calls


@run
async def test_filter_sort_pause_and_the_mouse():
    def names(screen):
        return re.findall(r"(?m)^│(>?) +\S? +([a-z]+) +(?:idle|busy|stopped)", screen)

    stage = scenes.Stage()
    async with dashboard(scenes.two_cards, (120, 24), [stage]) as top:
        assert names(await top.press("o", "o")) == [("", "qwen"), (">", "embed"), ("", "gemma")]
        await top.pilot.click("#models", offset=(10, 4))
        assert names(await top.shows("> "))[2] == (">", "gemma")
        assert names(await top.press("slash", "q", "x", "backspace", "w", "enter")) == [(">", "qwen")]
        assert len(names(await top.press("escape"))) == 3
        await top.pilot.click("#keys", offset=(top.screen().splitlines()[-1].index("pause"), 0))
        top.deliver(Update(stage, scenes.failed(0), True))
        assert "all is well" in await top.shows("FROZEN")
        assert "2 problems" in await top.press("p")
        await top.press("home", "s")
        await top.shows("big: start failed: it ran out of memory")
    assert stage.calls == [("Start", "big")]


@run
async def test_names_and_log_lines_stay_text():
    nasty = "[red]x[/] \x1b]0;title\x07\x9b2J"
    found = scenes.status([scenes.model(nasty, problem=nasty, url=nasty)], [scenes.gpu(0, nasty, 1 << 30, {nasty: 9})])
    found |= {"host": nasty, "events": [{"time": 0, "level": "info", "text": nasty}]}
    async with dashboard(lambda _: found, LARGE, [scenes.Stage(log=[f"log: {nasty}"])]) as top:
        screens = await top.shows("log: [red]x[/] \\x1b") + await top.press("c", "s")
    assert screens.count("[red]x[/]") > 10 and not re.search("[\x1b\x07\x9b]", screens)


@run
async def test_many_models_several_hosts_and_a_small_terminal():
    def many(_):
        return scenes.status([scenes.model(f"m{number:03}", "stopped") for number in range(200)])

    links = [scenes.Stage("attic"), scenes.Stage("cellar")]
    async with dashboard(many, links=links) as top:
        assert re.search(r"HOST +MODEL(.|\n)*> +cellar +m199", await top.press("end"))
        top.deliver(Update(links[0], None, lost="no route"))
        assert "attic: no route. Reconnecting" in await top.shows("connection lost")
        await top.pilot.resize_terminal(40, 10)
        await top.shows("llamad-top needs 60x16.")


@run
async def test_the_dashboard_follows_a_real_daemon(pit, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(pit.root))
    link = Link()
    async with dashboard(None, (100, 30), [link]) as top:
        in_background(lambda: follow(link, top.deliver))
        await top.shows("llamad is not running")
        pit.serve()
        assert "not running" not in await top.shows("No models yet")
        pit.write(
            "b",
            '[server]\napi-key = [\n  "first-secret",\n  "second"\n]\nseed = 1\n[env]\nproxy = "http://me:secret@proxy"\n',
        )
        await top.press("c")
        screen = await top.shows("seed = 1")
        assert "api-key = (hidden)" in screen and "config.ini" in screen and "sec" not in screen.replace("secrets", "")
        pit.daemon.terminate()
        await top.shows("Reconnecting")
        pit.daemon.wait()
        pit.serve()
        await top.shows("again.")
        await top.press("q")
    assert top.app.return_code == 0


@given(st.integers(60, 250), st.sampled_from([scenes.idle, scenes.busy, scenes.failed, scenes.two_cards]))
def test_the_table_and_the_notices_fit_any_width(width, scene):
    board = Board([link := Link()])
    board.take(Update(link, scene(5)), 0)
    lines = table.models(board, width - 2) + summary.notices(board, width, 4) + summary.headline(board, width)
    assert max(cell_len(line.plain.rstrip()) for line in lines) <= width


@given(st.lists(st.floats(0, 1e12), max_size=8), st.none() | st.floats(1, 1e12), st.integers(1, 80))
def test_a_bar_is_as_wide_as_it_was_asked_to_be(sizes, total, width):
    assert len(drawing.line(*drawing.bar([(size, drawing.OTHERS) for size in sizes], total, width))) == width


def test_a_graph_tells_unknown_from_zero():
    assert drawing.graph([None, 0, 4, 8], 5, 1) == ["  ▁▅█"]


def test_it_knows_llamad_only_through_the_socket():
    for folder in ("tui/llamad_top", "llamad/control"):
        text = "".join(path.read_text() for path in (CHECKOUT / folder).glob("*.py"))
        assert set(re.findall(r"(?:from|import) llamad\.(\w+)", text)) == {"control"}
