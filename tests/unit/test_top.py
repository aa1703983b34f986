import asyncio
import re

from llamad_top.app import Top
from tests.support.hosts import CHECKOUT


async def screen_shows(app, pilot, text):
    for _ in range(200):
        await pilot.pause(0.05)
        screen = "\n".join(strip.text for strip in app.screen._compositor.render_strips())
        if text in screen:
            return screen
    raise AssertionError(screen)


def test_the_dashboard_follows_the_daemon(pit, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(pit.root))

    async def drive():
        app = Top()
        async with app.run_test(size=(100, 24)) as pilot:
            await screen_shows(app, pilot, "llamad is not running")
            pit.serve()
            assert "not running" not in await screen_shows(app, pilot, "No models yet")
            pit.write("b", "")
            pit.write("c", '"[red]x[/]" = 1')
            assert re.search(r"c +invalid", await screen_shows(app, pilot, "unknown key `[red]x[/]`"))
            await pilot.press("down")
            await screen_shows(app, pilot, "Slots of c")
            pit.write("a", "")
            assert "Slots of c" in await screen_shows(app, pilot, "│ a ")
            pit.daemon.terminate()
            await screen_shows(app, pilot, "Reconnecting")
            await pilot.press("q")
        return app.return_code

    assert asyncio.run(drive()) == 0


def test_it_knows_llamad_only_through_the_socket():
    for folder in ("tui/llamad_top", "llamad/control"):
        text = "".join(path.read_text() for path in (CHECKOUT / folder).glob("*.py"))
        assert set(re.findall(r"(?:from|import) llamad\.(\w+)", text)) == {"control"}
