import contextlib

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demo import downloads
from llamad.llamacpp.gguf import _BLOCKS, read_header
from llamad.problems import Invalid
from tests.support import models


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return models.header_only(tmp_path_factory.mktemp("gguf") / "whole.gguf")


def test_block_sizes_agree_with_the_gguf_package():
    known = {kind: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind.name != "Q8_1"}  # no file has that
    newer = {42: (64, 18), 43: (1, 1)}  # from ggml-common.h; the package lacks them
    assert known | newer == _BLOCKS


def test_a_real_model_and_a_vocabulary_larger_than_the_buffer(tmp_path):
    assert read_header(str(downloads.small_model())).architecture == "llama"
    large = models.header_only(tmp_path / "large.gguf", "qwen3", (f"token{n}" for n in range(150_000)))
    assert read_header(str(large)).architecture == "qwen3"


def test_every_cut_is_noticed(whole, tmp_path):
    data, cut = whole.read_bytes(), tmp_path / "cut.gguf"
    for length in range(4, len(data)):
        cut.write_bytes(data[:length])
        with pytest.raises(Invalid, match="cut short"):
            read_header(str(cut))


@given(st.lists(st.tuples(st.integers(4, 250), st.integers(0, 255)), min_size=1, max_size=4))
def test_damage_is_refused_or_harmless(whole, changes):
    data = bytearray(whole.read_bytes())
    for position, byte in changes:
        data[position] = byte
    damaged = whole.with_name("damaged.gguf")
    damaged.write_bytes(data)
    with contextlib.suppress(Invalid):
        assert read_header(str(damaged)).shards == 1
