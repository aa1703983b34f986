"""What `llamad run` of the last release has stored."""

import subprocess

from demo import downloads
from tests.support.hosts import CHECKOUT, RELEASE, SMALL
from tests.support.waiting import free_port


def test_its_last_good_settings_and_defaults_still_start(lab):
    (release := lab.root / "release").mkdir()
    subprocess.run(f"git -C {CHECKOUT} archive {RELEASE} llamad | tar -x", shell=True, cwd=release, check=True)
    port, today = free_port(), lab.env["PYTHONPATH"]
    (lab.folder / "a.key").write_text("secret\n")
    lab.write("a", f'port = {port}\napi-key-file = "a.key"\n{SMALL}', downloads.small_model())
    lab.host("[defaults.server]\ntemp = 0.25\n")
    lab.env["PYTHONPATH"] = str(release)
    lab.serve("a")
    assert lab.call("/props?model=a", headers={"x-api-key": "secret"})[0] == 200
    lab.quit()
    assert (lab.root / "llamad/models/a/launch.json").exists()

    lab.env["PYTHONPATH"] = today
    lab.write("a", "broken =")
    lab.host("[defaults.server\n")
    lab.serve()
    assert f"127.0.0.1:{port}" in lab.llamad("start", "a").stdout
    assert '"temperature":0.25' in lab.call("/props?model=a", headers={"x-api-key": "secret"})[1]
    assert lab.status("a")["counters"]["starts"] == 2 and "cannot" not in (lab.root / "daemon.log").read_text()
