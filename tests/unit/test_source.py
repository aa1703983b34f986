import time
import tomllib
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from llamad.config.source import MAX_BYTES, Source

PATH = Path("/etc/llamad/m.toml")
keys = st.text("ab-_ .\"'#[=é", min_size=1, max_size=5)
values = st.recursive(
    st.text("a\"'\\\n#[]{}= ") | st.integers() | st.booleans(), lambda inner: st.lists(inner, max_size=3)
)


@given(st.dictionaries(keys, st.dictionaries(keys, values, min_size=1), max_size=4), st.booleans())
def test_every_key_is_found_on_its_own_line(tables, multiline):
    text = tomli_w.dumps(tables, multiline_strings=multiline)
    source = Source.parse(PATH, text)
    for table, entries in tables.items():
        for key in entries:
            line = source.problem((table, key), "").line
            assert key not in tomllib.loads("\n".join(text.split("\n")[: line - 1]))[table]
            assert text.split("\n")[line - 1].startswith(tomli_w.dumps({key: 0}).removesuffix("0\n"))


@given(st.text("ab=\"'[]{},.#\\\n 1", max_size=40))
def test_text_is_parsed_as_tomllib_does_or_gets_a_located_error(text):
    source = Source.parse(PATH, text)
    try:
        assert (source.data, source.syntax_errors) == (tomllib.loads(text), [])
    except tomllib.TOMLDecodeError:
        assert source.syntax_errors and all(problem.line and problem.fix for problem in source.syntax_errors)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("model = /srv/m.gguf", "in quotes"),
        ("mlock = True", "lower case"),
        ("model = “m.gguf”", "curly"),
        (r'ot = "blk\.1=CPU"', "single quotes"),
        ("--mlock", "key = true"),
        ("; note", "with #"),
        ("port = 2", "only one"),
    ],
)
def test_a_syntax_error_names_its_line_and_a_fix(line, fix):
    (problem,) = Source.parse(PATH, f"port = 1\n{line}\nhost = '::1'\n").syntax_errors
    assert (problem.line, problem.text, fix in problem.fix) == (2, line, True)


def test_the_rest_of_a_broken_file_is_still_read():
    source = Source.parse(PATH, "a = x\nb = 1\n[t]\nc = y\nd = 2\n")
    assert ([problem.line for problem in source.syntax_errors], source.data) == ([1, 4], {"b": 1, "t": {"d": 2}})


def test_bom_and_crlf_change_nothing_and_utf16_is_named(tmp_path):
    file, text = tmp_path / "m.toml", 'a = """\nx\ny"""\n'
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert Source.read(file).data == {"a": "x\ny"}
    file.write_text(text, encoding="utf-16")
    assert Source.read(file).syntax_errors[0].fix == "save it as UTF-8"


def test_a_key_is_not_quoted_back():
    source = Source.parse(PATH, "api-key = hunter2\n")
    assert "hunter2" not in "".join(source.syntax_errors[0].lines())


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 9999, "a" + ".a" * 99999 + " = 1", "a = " + "[" * 40 + "]" * 40, "#" * (MAX_BYTES + 1)],
    ids=["open", "dotted", "nested", "large"],
)
def test_input_past_a_limit_is_refused_quickly(tmp_path, text):
    (tmp_path / "m.toml").write_text(text)
    began = time.process_time()
    assert "limit" in Source.read(tmp_path / "m.toml").syntax_errors[0].message
    assert time.process_time() - began < 5
