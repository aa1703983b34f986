"""`llamad check` against a real build."""

import os
import re
import shutil

import pytest

from demo import downloads
from llamad.llamacpp.program import MAX_LIBRARIES
from tests.support import models


def test_every_problem_at_once_with_line_text_and_fix(pit):
    text = """prot = 8080
ctx-size = 4096
host = 0.0.0.0
[server]
threads = "many"
cache-type-k = "q8"
cache-type-v = "q8_0"
flash-attn = false
n-gpu-layer = 9
mmproj = "~/proj.gguf"
"""
    pit.write("bad", text, pit.root / "tiny.ggfu")
    pit.write("good", "port = 8080\n")
    done = pit.check()
    found = {int(line): said for line, said in re.findall(r"bad.toml:(\d+): error: (.*\n.*\n.*)", done.stdout)}
    expected = {
        1: "did you mean `tiny.gguf`?",
        2: "did you mean `port`?",
        3: "this key goes under [server]",
        4: "in quotes",
        6: "not a number",
        7: "did you mean `q8_0`?",
        8: "needs flash attention",
        10: "did you mean `n-gpu-layers`?",
        11: "no `user` is set",
    }
    assert found.keys() == expected.keys()
    lines = (pit.folder / "bad.toml").read_text().splitlines()
    for line, said in expected.items():
        assert said in found[line] and lines[line - 1] in found[line]
    assert (done.returncode, "good.toml: ok" in done.stdout) == (1, True)
    assert pit.llamad("check", pit.folder / "good.toml").returncode == 0


def test_model_files(pit):
    (pit.root / "page.gguf").write_text("<!DOCTYPE html>")
    (pit.root / "cut.gguf").write_bytes(pit.tiny.read_bytes()[:-9])
    os.mkfifo(pit.root / "pipe.gguf")
    (pit.root / "gone.gguf").symlink_to("nowhere")
    for name in ("s", "t"):
        models.header_only(pit.root / f"{name}.gguf", split_max_tensors=1)
    (pit.root / "s-00002-of-00002.gguf").unlink()
    cases = {
        "page.gguf": "is a web page, not a GGUF file",
        "cut.gguf": "is cut short",
        "pipe.gguf": "not a regular file",
        "gone.gguf": "a link leads to",
        "etc": "is a folder",
        "s-00001-of-00002.gguf": "shard 2 of 2 is missing",
        "t-00002-of-00002.gguf": "not the first shard",
    }
    for file in [*cases, "t-00001-of-00002.gguf"]:
        pit.write(file, "", f"../{file}")
    report = pit.check().stdout
    for file, said in cases.items():
        assert re.search(rf"{file}.toml:1: error: .*{said}", report)
    assert "t-00001-of-00002.gguf.toml: ok" in report


def test_two_models_on_one_port_or_name(pit):
    pit.write("first", 'port = 8080\naliases = ["coder"]\n')
    os.utime(pit.folder / "first.toml", (1, 1))
    pit.write("another", 'port = 8080\naliases = ["coder", "first"]\n')
    report = pit.check().stdout
    assert "another.toml:2: error: port 8080 is already the port of first" in report
    assert "`coder` already belongs to first" in report and "`first` already belongs to first" in report
    assert "first.toml: ok" in report


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('port = 1\nhost = "0.0.0.0"', "anyone could use this model"),
        ('port = 1\napi-key-file = "/dev/null"', "not a regular file"),
        ('[server]\napi-key = ""', "holds no key"),
        ('host = "127.0.0.1"', "needs `port`"),
        ('[server]\nmmproj = "../tiny.gguf"', "is a model, not a projector"),
        ('hf = "a/b"', "both `model` and `hf`"),
        ('user = "nobody-here"', "there is no user"),
        ('binary = "/bin/true"', "is no llama-server"),
        ('binary = "llama-servre"', "on the PATH"),
        ("[env]\nLLAMA_ARG_PORT = 1", "behind llamad's back"),
        ('[server]\nssl-cert-file = "m.toml"', "plain HTTP"),
        ('[server]\nlog-file = "/nowhere/log"', "create it"),
    ],
)
def test_unsafe_or_impossible_settings(pit, text, said):
    pit.write("m", text)
    done = pit.check()
    assert (done.returncode, said in done.stdout) == (1, True), done.stdout


def test_a_dry_run_leaves_the_log_alone(pit):
    (pit.root / "server.log").write_text("kept")
    pit.write("m", '[server]\nlog-file = "../server.log"')
    assert (pit.check().returncode, (pit.root / "server.log").read_text()) == (0, "kept")


def test_a_missing_library_is_named(pit):
    copy = pit.root / "llama-server"
    copy.write_bytes(downloads.conda_server(9222).read_bytes().replace(b"libllama-common", b"libllama-absent"))
    copy.chmod(0o755)
    pit.write("m", f'binary = "{copy}"')
    assert re.search(r"the library libllama-absent\S+ is missing", pit.check().stdout)


def test_escape_codes_in_a_file_do_not_reach_the_terminal(pit):
    pit.write("m", '"\\u001b[2J" = 1\n')
    assert "\\x1b[2J" in (report := pit.check().stdout) and "\x1b" not in report


def test_exit_status(pit):
    assert pit.llamad("frobnicate").returncode == 2
    done = pit.llamad("check", "--config-dir", pit.root / "absent")
    assert (done.returncode, "cannot read" in done.stderr) == (1, True)


def test_too_many_libraries_are_refused(pit):
    (pit.root / "bin").mkdir()
    program = shutil.copy(shutil.which("true"), pit.root / "bin/llama-server")
    for number in range(MAX_LIBRARIES + 1):
        os.link(program, pit.root / f"bin/libggml-{number}.so")
    pit.write("crowded", f'binary = "{program}"\n')
    assert "more libraries than the limit of 500" in pit.check().stdout
