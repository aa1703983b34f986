"""Downloads, against a stand-in for the hub."""

import shutil
import socket
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from demo import downloads
from llamad.hub import choose, transfer
from llamad.launch.wanted import Wanted
from llamad.problems import Invalid
from tests.support import models
from tests.support.hosts import CHECKOUT, SMALL
from tests.support.waiting import free_port, wait_for

FILES = """
    BF16/m-BF16-00002-of-00002.gguf BF16/m-BF16-00001-of-00002.gguf BF16/mmproj-F32.gguf README.md imatrix-Q4_K_M.gguf
    m-F16.gguf m-Q8_0.gguf m-UD-Q4_K_M.gguf m-q4_k_s.gguf mmproj-F16.gguf mmproj-Q8_0.gguf mtp-m-Q8_0.gguf
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("part", "shards", "projector"),
    [
        ("", ["m-UD-Q4_K_M.gguf"], "mmproj-Q8_0.gguf"),
        ("F16", ["m-F16.gguf"], "mmproj-F16.gguf"),
        ("Q4_K_S", ["m-q4_k_s.gguf"], "mmproj-Q8_0.gguf"),
        ("BF16", [FILES[1], FILES[0]], "BF16/mmproj-F32.gguf"),
        ("m-Q8_0.gguf", ["m-Q8_0.gguf"], "mmproj-Q8_0.gguf"),
    ],
)
def test_the_choice_of_files(part, shards, projector):
    assert choose.model_files(FILES, part) == shards
    assert choose.companion(FILES, shards[0], "mmproj") == projector


def test_a_missing_quant_lists_those_that_there_are():
    with pytest.raises(Invalid, match="no Q2_K file; it has BF16, F16, Q8_0, UD-Q4_K_M, q4_k_s"):
        choose.model_files(FILES, "Q2_K")


@pytest.fixture
def hub(lab):
    folder, port = lab.root / "hub-files", free_port()
    folder.mkdir()
    server = subprocess.Popen([sys.executable, CHECKOUT / "tests/support/hub.py", folder, str(port)])
    wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
    url = f"http://127.0.0.1:{port}"
    lab.env |= {"HF_ENDPOINT": url, "HOME": str(lab.root), "HF_TOKEN": ""}
    yield types.SimpleNamespace(folder=folder, url=url, stop=server.kill, log=(folder / ".log").read_text)
    server.kill()
    server.wait()


def test_pull_resumes_checks_lists_and_removes(lab, hub):
    for quant in ("Q8_0", "Q4_0"):
        models.header_only(hub.folder / f"m-{quant}.gguf")
    models.projector(hub.folder / "mmproj-F16.gguf")
    lab.serve()
    assert "needs a token" in lab.llamad("pull", "org/gated").stderr
    assert "does not exist" in lab.llamad("pull", "org/other").stderr
    assert "org/repo:QUANT" in lab.llamad("pull", "../../etc").stderr
    (hub.folder / ".damage").touch()
    assert "m-Q8_0.gguf arrived damaged" in lab.llamad("pull", "org/repo:q8_0").stderr
    (hub.folder / ".damage").unlink()
    (hub.folder / ".cut").write_text("100000")
    assert lab.llamad("pull", "org/repo:q8_0", "org/repo:Q4_0").returncode == 0
    assert "mmproj-F16.gguf 200000" in hub.log() and hub.log().count("mmproj-F16.gguf 0") == 1
    here = lab.root / "llamad/hub/models/org/repo"
    assert {path.name: path.read_bytes() for path in here.iterdir()} == {
        path.name: path.read_bytes() for path in hub.folder.glob("*.gguf")
    }
    (token := lab.root / ".cache/huggingface/token").parent.mkdir(parents=True)
    token.write_text("hf_right\n")
    del lab.env["HF_TOKEN"]
    assert lab.llamad("pull", "org/gated").returncode == 0
    assert lab.llamad("pull", "--remove", "org/repo:Q8_0", "org/gated").returncode == 0
    assert sorted(path.name for path in here.iterdir()) == ["m-Q4_0.gguf", "mmproj-F16.gguf"]
    assert [line.split()[0] for line in lab.llamad("pull", "--list").stdout.splitlines()] == ["MODEL", "org/repo:Q4_0"]


def test_a_download_that_would_fill_the_disk_does_not_begin(tmp_path):
    files = {"m.gguf": (shutil.disk_usage(tmp_path).free, "")}
    with pytest.raises(Invalid, match=r"it needs .* more, and the disk of"):
        transfer._Transfer(Wanted("org/repo"), tmp_path, None, files, print).run()


def test_a_request_downloads_its_model_and_evicts_nothing_until_it_is_here(lab, hub):
    (hub.folder / "m-Q8_0.gguf").symlink_to(downloads.small_model())
    (hub.folder / ".cut").write_text("100000000")
    (hub.folder / ".hold").touch()
    lab.host("[limits]\nmax-loaded = 1\n")
    lab.model("old")
    for name, repository in (("new", "org/repo"), ("typo", "org/rpeo")):
        lab.write(name, f'hf = "{repository}"\naliases = ["{name}:1"]\n{SMALL}[env]\nHF_ENDPOINT = "{hub.url}"\n', "")
    assert "downloaded at its first start" in lab.check().stdout
    lab.serve()
    assert lab.complete("old")[0] == 200
    pid = lab.status("old")["pid"]
    status, text = lab.complete("typo:1")
    assert status == 503 and "org/rpeo does not exist" in text
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lab.complete, "new:1")
        wait_for(lambda: "org/repo: [" in lab.llamad("status").stdout)
        assert lab.complete("old")[0] == 200 and lab.status("old")["pid"] == pid
        (hub.folder / ".hold").unlink()
        assert waiting.result()[0] == 200
    assert "new is running on it" in lab.llamad("pull", "--remove", "org/repo").stderr
    hub.stop()
    assert lab.llamad("restart", "new").returncode == 0


def test_a_running_model_serves_on_until_its_new_download_is_here(lab, hub):
    (hub.folder / "m-Q8_0.gguf").symlink_to(downloads.small_model())
    lab.model("m")
    lab.serve("m")
    pid = wait_for(lambda: lab.status("m")["state"] == "idle" and lab.status("m")["pid"])
    lab.write("m", f'hf = "org/repo:Q2_K"\n{SMALL}[env]\nHF_ENDPOINT = "{hub.url}"\n', "")
    wait_for(lambda: "it has Q8_0" in (lab.status("m")["problem"] or ""))
    assert lab.status("m")["pid"] == pid
    lab.write("m", f'hf = "org/repo:Q8_0"\n{SMALL}[env]\nHF_ENDPOINT = "{hub.url}"\n', "")
    assert lab.llamad("pull", "m").returncode == 0
    wait_for(lambda: "/hub/models/org/repo/m-Q8_0.gguf" in lab.call("/props?model=m")[1])
    assert lab.status("m")["problem"] is None
