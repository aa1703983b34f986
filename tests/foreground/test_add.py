"""llamad add, and the defaults of an embedder."""

import json
import tomllib

import gguf
import pytest

from demo import downloads
from tests.support import models, shapes
from tests.support.hosts import CHECKOUT


def added(pit, *words):
    done = pit.llamad("add", "--config-dir", pit.folder, *words)
    assert done.returncode == 0, done.stdout + done.stderr
    return tomllib.loads((pit.folder / f"{words[0]}.toml").read_text()), done.stdout


def test_it_takes_flags_a_home_path_and_the_models_own_projector(pit):
    pit.env["HOME"] = str(pit.root)
    (pit.root / "smol-Q8_0.gguf").symlink_to(downloads.small_model())
    for name in ("mmproj-smol-F16.gguf", "mmproj-other-F16.gguf"):
        models.projector(pit.root / name)
    table, said = added(pit, "m", "~/smol-Q8_0.gguf", "--", "-c", "600", "--no-webui", "--api-key", "secret")
    assert table == {
        "model": f"{pit.root}/smol-Q8_0.gguf",
        "binary": str(downloads.conda_server(9222)),
        "api-key-file": "m.key",
        "server": {"mmproj": f"{pit.root}/mmproj-smol-F16.gguf", "ctx-size": 600, "no-webui": True},
    }
    assert "It fits." in said and "curl http://127.0.0.1:9930/v1/chat/completions" in said and "secret" not in said
    assert (pit.folder / "m.key").stat().st_mode & 0o777 == 0o600 and pit.check().returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a/b", "FILE"], "cannot be a model's name"),
        (["taken", "FILE"], "exists already"),
        (["m", "/nowhere.gguf"], "is not a file"),
        (["m", __file__], "is not a GGUF file"),
        (["m", "FILE", "--", "--ctx-sise", "1"], "did you mean `ctx-size`"),
        (["m", "FILE", "--", "--host", "0.0.0.0"], "with no key"),
    ],
)
def test_it_writes_nothing_for_bad_input(pit, words, message):
    pit.write("taken", "")
    done = pit.llamad("add", "--config-dir", pit.folder, *(str(pit.tiny) if word == "FILE" else word for word in words))
    assert done.returncode == 1 and message in done.stdout + done.stderr
    assert [path.name for path in pit.folder.iterdir()] == ["taken.toml"]


@pytest.mark.parametrize(
    ("pooling", "option"), [(gguf.PoolingType.MEAN, "embeddings"), (gguf.PoolingType.RANK, "reranking")]
)
def test_embedders_and_rerankers_are_known_by_their_header(pit, pooling, option):
    writer = gguf.GGUFWriter(pit.root / "e.gguf", "bert")
    writer.add_pooling_type(pooling)
    writer.add_causal_attention(False)
    models.write(writer, {"one": (4, 32)})
    assert added(pit, "e", str(pit.root / "e.gguf"))[0]["server"] == {option: True}
    pit.write("by-hand", "", pit.root / "e.gguf")
    shown = pit.llamad("show", "by-hand", "--config-dir", pit.folder).stdout
    assert all(line in shown for line in (f"{option} = true", "ubatch-size = 2048", "cache-ram = 0"))


def test_an_embedder_takes_long_chunks_in_a_batch_of_64(lab):
    """With mean pooling any model needs a chunk in one micro-batch, as BERT does."""
    model = shapes.with_weights(shapes.dense(lab.root / "e.gguf", layers=1))
    lab.write("e", '[server]\npooling = "mean"\n[env]\nLLAMA_ARG_EMBEDDINGS = 1\n', model)
    lab.serve()
    status, text = lab.call("/v1/embeddings", {"model": "e", "input": [[100] * 2000] * 2 + [[100]] * 62})
    assert status == 200 and len(json.loads(text)["data"]) == 64


def test_each_example_passes_check(pit):
    """With this machine's files in place of theirs. Those that name cards are checked on a test host too."""
    models.projector(pit.root / "mmproj.gguf")
    for name in ("model", "draft"):
        (pit.root / f"{name}.gguf").symlink_to(downloads.small_model())
    for example in (CHECKOUT / "etc/examples").iterdir():
        lines = example.read_text().replace("/srv/models", str(pit.root)).splitlines(keepends=True)
        pit.write(example.stem, "".join(line for line in lines if not line.startswith(("gpu", "binary"))), "")
    assert pit.check().stdout.count(": ok") == 7
