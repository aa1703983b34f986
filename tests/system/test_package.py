import subprocess

import pytest

from llamad import __version__
from tests.support.hosts import CHECKOUT, MODEL, SMALL
from tests.support.waiting import wait_for


def test_lintian_finds_no_error(package):
    (deb,) = (CHECKOUT / "dist").glob("llamad_*.deb")
    assert deb.name.startswith(f"llamad_{__version__}_")
    found = subprocess.run(["lintian", "--fail-on", "error", deb], capture_output=True, text=True)
    assert found.returncode == 0, found.stdout


@pytest.mark.parametrize("suite", ["bookworm", "trixie", "forky"])
def test_install_boot_upgrade_remove_purge(fresh, suite):
    host = fresh(suite).install()
    assert host.show("llamad", "ActiveState") == "active"
    assert "No models yet" in host.sh("llamad-top")
    host.sh("cd /usr/share/man; ls man1/llamad.1.gz man1/llamad-top.1.gz man5/llamad.toml.5.gz")

    # A path that some versions of systemd cannot bind is refused on those.
    host.sh(f"""ln -s {MODEL} "/home/alice/bob's.gguf" """)
    added = host.run("""llamad add bob "/home/alice/bob's.gguf" -- -c 512""")
    assert ("take the ' out of its path" in added.stdout) == (suite == "trixie") == bool(added.returncode)
    host.sh("if rm /etc/llamad/bob.toml; then systemctl reload llamad; fi")

    # A disk that nothing but the model asks for.
    host.sh(f"mkdir -p /var/disk /mnt/disk; cp {MODEL} /var/disk/m.gguf")
    host.sh("echo '/var/disk /mnt/disk none bind,noauto' >>/etc/fstab; systemctl daemon-reload")
    host.configure("qwen", "port = 8080\n" + SMALL, "/mnt/disk/m.gguf")
    host.sh("systemctl enable --now llamad@qwen")
    host.reboot()
    assert "Paris" in host.chat(8080)
    assert host.status("qwen")["problem"] is None
    complete = "COMP_WORDS=(llamad start q); COMP_CWORD=2; _shtab_llamad; echo ${COMPREPLY[@]}"
    assert host.sh(f"bash -c '. /usr/share/bash-completion/completions/llamad; {complete}'") == "qwen\n"

    # A later version that generates other text, as one may.
    model, daemon = host.pid_of("qwen"), host.show("llamad", "MainPID")
    host.sh(
        """
        dpkg-deb -R /srv/dist/llamad_*.deb /tmp/next
        sed -i 's/^Version: .*/&+next/' /tmp/next/DEBIAN/control
        sed -i 's/"threads-http": 32/"threads-http": 33/' /tmp/next/usr/lib/llamad/llamad/compiler/options.py
        dpkg-deb -Znone -b /tmp/next /tmp/next.deb
        """
    )
    stream = host.stream(8080, 200)
    host.sh("apt-get install -y /tmp/next.deb")
    assert stream.finish()["predicted_n"] == 200
    wait_for(lambda: "threads-http = 33" in host.sh("cat /var/lib/llamad/qwen/llama.cpp/config.ini"))
    assert host.pid_of("qwen") == model and host.show("llamad", "MainPID") != daemon

    host.sh("echo '# mine' >>/etc/llamad/llamad.toml; echo >/etc/systemd/system/llamad@qwen.service.d/override.conf")
    host.sh("apt-get remove -y llamad")
    assert host.run("pgrep llama").returncode == 1
    host.sh("apt-get purge -y llamad")
    left = host.sh(
        "find /etc /usr /var/lib /var/cache /run -path '*llamad*' ! -type d ! -path '*apt*' ! -path '/run/sys*'"
    )
    assert sorted(left.split()) == [
        "/etc/llamad/llamad.toml",
        "/etc/llamad/qwen.toml",
        "/etc/systemd/system/llamad@qwen.service.d/override.conf",
    ]
    host.sh("test -s /var/disk/m.gguf")
