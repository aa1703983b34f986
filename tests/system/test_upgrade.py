"""From the package of the last release to this one, with everything that it stored."""

import shutil
import subprocess

from demo import downloads
from tests.support.hosts import CHECKOUT, RELEASE, SMALL, Host
from tests.support.waiting import wait_for
from tests.system.test_contexts import PROMPT, go_on
from tests.system.test_reload import TOO_LARGE


@downloads.alone("release")
def released_package():
    """Build it from its commit, with today's build tools and its own locked libraries."""
    folder = downloads.CACHE / f"release-{RELEASE}"
    if not list(folder.glob("dist/*.deb")):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        script = f"""
            git -C {CHECKOUT} archive {RELEASE} | tar -x
            ln -s {CHECKOUT}/.venv .venv
            make --old-file=.venv/.ready deb
        """
        made = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True)
        assert made.returncode == 0, made.stdout[-3000:] + made.stderr[-3000:]
    return folder / "dist"


def test_an_upgrade_under_a_stream_restarts_nothing_and_loses_nothing(package):
    with Host("forky", {released_package(): "/srv/release"}) as host:
        host.sh("rm -f /etc/apt/sources.list; apt-get install -y /srv/release/llamad_*.deb")
        host.write("/etc/llamad/llamad.toml", '[gateway]\nlisten = [9930, "[::1]:9931"]\n[limits]\nmax-loaded = 1\n')
        host.configure("saved", "[server]\nthreads = 1\n")
        host.configure("on-demand", SMALL.replace("512", "2048"))
        host.configure("broken", SMALL)
        host.configure("pinned", "mlock = true\n[server]\nthreads = 1\n")
        host.serve("rolled-back", 8080)
        host.sh("systemctl start llamad@pinned; systemctl reload llamad; echo 'oops =' >>/etc/llamad/broken.toml")
        host.configure("rolled-back", TOO_LARGE)
        wait_for(lambda: "rolled back" in (host.status("rolled-back")["problem"] or "") and host.context_size(8080))
        host.sh("touch /etc/llamad/rolled-back.toml")  # which is no edit
        go_on(host, PROMPT[:200], "saved")
        go_on(host, [5], "on-demand")

        def facts():
            kept = ("pid", "kind", "problem", "context_size", "kept_contexts")
            return {
                each["name"]: [*map(each.get, kept), each["counters"]["starts"]] for each in host.status()["models"]
            }

        wait_for(lambda: {model["state"] for model in host.status()["models"]} == {"idle", "stopped"})
        before, gateway = facts(), host.show("llamad-gateway", "MainPID")
        assert host.status("saved")["kept_contexts"] == 1
        listening = host.show("llamad-gateway.socket", "InvocationID")
        stream, pid = host.stream(9930, 500, "on-demand"), host.pid_of("on-demand")
        # It generates slowly meanwhile, so that the stream outlasts the upgrade.
        brake = host.spawn(f"until [ -e /tmp/done ]; do kill -STOP {pid}; sleep 1; kill -CONT {pid}; sleep 0.02; done")
        host.sh("apt-get install -y /srv/dist/llamad_*.deb")
        assert stream.running
        host.sh("touch /tmp/done")
        brake.communicate()
        assert stream.finish()["predicted_n"] == 500
        assert facts() == before and host.show("llamad-gateway", "MainPID") != gateway
        assert host.show("llamad-gateway.socket", "InvocationID") == listening
        # At its next start, a model that keeps conversations loses the server's own prompt cache.
        assert host.status("pinned")["outdated"] and not host.status("rolled-back")["outdated"]
        host.sh("curl -sf [::1]:9931/health")

        assert go_on(host, [*PROMPT[:200], 7], "saved")[1] == 200 and not host.pid_of("on-demand")
        assert host.http(9930, "/props?model=broken")["default_generation_settings"]["n_ctx"] == 512
        assert [facts()[name] for name in ("pinned", "rolled-back")] == [before["pinned"], before["rolled-back"]]
        assert not host.sh("journalctl -u llamad | grep -e Traceback -e 'cannot use' -e 'cannot take over' || true")
