"""The tree is as ARCHITECTURE.md says."""

import ast
import re
from typing import get_args

import pytest

from llamad.daemon.models.supervisor import Supervisor
from llamad.policy.states import Model, Run, State
from llamad.policy.unit import Unit
from llamad.policy.versions import Versions
from tests.support.hosts import CHECKOUT
from tools.reference import state_diagram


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


SOURCES = {
    path.relative_to(CHECKOUT / "llamad").as_posix(): path.read_text() for path in CHECKOUT.glob("llamad/**/*.py")
}
SUPERVISOR = "daemon/models/supervisor.py"


def files_where(matches):
    return {name for name, text in SOURCES.items() if any(map(matches, ast.walk(ast.parse(text))))}


def calls(*names):
    def matches(node):
        return isinstance(node, ast.Call) and re.search(rf"(^|\.)({'|'.join(names)})$", ast.unparse(node.func))

    return files_where(matches)


def test_only_the_supervisor_writes_a_models_state():
    for kind in (Model, Versions, Run, Unit, *get_args(State)):
        assert kind.__dataclass_params__.frozen
    assert not [name for name, text in SOURCES.items() if "__setattr__" in text]
    # A new value comes only from step(), and it counts only once the supervisor has kept it.
    assert {name for name, text in SOURCES.items() if "policy.lifecycle import" in text} == {SUPERVISOR}
    assert files_where(lambda node: isinstance(node, ast.Attribute) and node.attr == "_supervisors") == {
        "daemon/models/registry.py"
    }
    keeps = files_where(lambda node: isinstance(node, ast.Attribute) and node.attr == "_model")
    assert {name for name in keeps if name.startswith(("daemon/", "runners/"))} == {SUPERVISOR}
    assert Supervisor.model.fset is None


def test_only_the_supervisor_starts_stops_and_kills():
    assert calls("carry_out", "forget_failure", r"runner\.kill") == {SUPERVISOR}
    in_daemon = {name: text for name, text in SOURCES.items() if name.startswith("daemon/")}
    other_ways = r"os\.kill|pidfd_send_signal|\.terminate\(|process\.(end|drain_and_end)\b|\.(queue_)?job\(|systemctl\""
    assert not [name for name, text in in_daemon.items() if re.search(other_ways, text)]


@pytest.mark.parametrize("title", ["One edit", "One swap"])
def test_a_walk_through_the_daemon_takes_at_most_six_files(title):
    section = (CHECKOUT / "ARCHITECTURE.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    named = set(re.findall(r"`([\w/]+\.py)`", section))
    assert named <= SOURCES.keys() and 0 < sum(name.startswith("daemon/") for name in named) <= 6


def test_the_state_diagram_is_the_codes_own_table():
    assert state_diagram() in (CHECKOUT / "ARCHITECTURE.md").read_text()
