"""The tree is as ARCHITECTURE.md says."""

import re

from tests.support.hosts import CHECKOUT


def imports_of(folder):
    texts = (path.read_text() for path in ([folder] if folder.is_file() else folder.rglob("*.py")))
    return {name for text in texts for name in re.findall(r"(?m)^ *from llamad\.(\w+)", text)}


def test_imports_point_down_its_table():
    rows = re.findall(r"(?m)^\| (`.*?) \|", (CHECKOUT / "ARCHITECTURE.md").read_text())
    order = [name for row in rows for name in re.findall(r"`(.+?)`", row)]
    assert set(order) == {path.name for path in (CHECKOUT / "llamad").glob("[a-z]*")}
    for index, name in enumerate(order):
        assert imports_of(CHECKOUT / "llamad" / name) <= {lower.removesuffix(".py") for lower in order[index:]}, name
    assert imports_of(CHECKOUT / "tui") == {"control"}
