"""The formats of stored records, and the tasks that must outlast an error."""

import asyncio
import dataclasses
import json
import typing
from pathlib import Path

from llamad import stored, tasks
from llamad.daemon.conversations.store import Saved
from llamad.daemon.observe.tally import Tally
from llamad.generated import Learned, Rejection
from llamad.policy.record import Record
from tests.support.simulated.clock import Loop

FIELDS = Path(__file__).with_name("snapshots") / f"stored-{stored.VERSION}.json"


def fields_of(kind, found):
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or typing.is_typeddict(kind):
        hints = typing.get_type_hints(kind)
        found[kind.__name__] = list(hints)
        kinds = hints.values()
    else:
        kinds = typing.get_args(kind)
    for inner in kinds:
        fields_of(inner, found)
    return found


def test_no_stored_field_is_renamed_or_removed_without_a_new_version():
    today = fields_of(Record | Saved | Tally | Learned | Rejection, {})
    for name, fields in json.loads(FIELDS.read_text()).items():
        assert today[name][: len(fields)] == fields, "raise stored.VERSION, and add a step to daemon/migrations.py"


def test_a_record_that_cannot_be_used_is_named_in_the_log(tmp_path, caplog):
    (path := tmp_path / "record").write_text(stored.encode(Tally({"starts": 2})))
    assert stored.load(path, Tally) == Tally({"starts": 2}) and not caplog.text
    path.write_text(path.read_text().replace("earlier", "renamed"))
    assert stored.load(path, Tally) is None and f"cannot use {path}" in caplog.text


def test_a_digest_does_not_depend_on_names():
    one, other = dataclasses.make_dataclass("One", ["a"]), dataclasses.make_dataclass("Other", ["b"])
    assert stored.digest(one({"x": 1, "y": 2})) == stored.digest(other({"y": 2, "x": 1})) != stored.digest(one({}))


def test_a_background_job_goes_on_after_an_error():
    rounds = []

    async def failing_round():
        rounds.append(tasks.now())
        raise OSError

    async def main():
        tasks.keep_running(failing_round)
        await asyncio.sleep(4.5)

    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(main())
    assert len(rounds) == 5
