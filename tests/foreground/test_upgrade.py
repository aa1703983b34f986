"""What an earlier release stored."""

import json

from demo import downloads
from tests.support.hosts import SMALL
from tests.support.waiting import free_port


def test_the_last_good_settings_of_0_1_still_start(pit):
    port, model = free_port(), downloads.small_model()
    text = f'model = "{model}"\nport = {port}\n{SMALL}'
    sandbox = {"user": None, "env": {}, "masks": [], "binds": [], "devices": [], "groups": [], "service": []}
    process = {"argv": ["gone"], "ini": [], "sandbox": sandbox, "mlock": False, "credentials": {}, "secret_env": {}}
    record = {
        "name": "a",
        "source": str(pit.folder / "a.toml"),
        "texts": [text, ""],
        "stamps": {},
        "digest": "0" * 64,
        "process": process,
        "endpoint": ["127.0.0.1", port, "", False, False],
        "served_as": "a",
        "names": ["a"],
        "drain_seconds": 60,
        "reads_ini": False,
        "needs_network": False,
        "shares_port": False,
        "mounts": [],
        "gpus": [],
    }
    (state := pit.root / "llamad/models/a").mkdir(parents=True)
    (state / "launch.json").write_text(json.dumps(record))
    pit.write("a", "broken =", model)
    pit.serve()
    done = pit.llamad("start", "a")
    assert done.returncode == 0 and f"127.0.0.1:{port}" in done.stdout, done.stderr
