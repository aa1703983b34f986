"""From [server] to the words that a build gets."""

import itertools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamad.compiler.options import turn_on_draft
from llamad.config.folder import HostConfig
from llamad.config.source import Source
from llamad.llamacpp import drift
from llamad.llamacpp.arguments import Argument, carry, spell_all
from llamad.llamacpp.help import parse_help
from llamad.llamacpp.requested import read_requested
from tests.support.fixtures import build_of, config_of

COMMON = [
    "-c,    --ctx-size N | (default: 0, 0 = from the model) (env: LLAMA_ARG_CTX_SIZE)",
    "--host HOST",
    "--metrics",
    "-cmoe, --cpu-moe",
    "-ot,   --override-tensor <tensor name pattern>=<buffer type>,...",
    "--chat-template-kwargs STRING",
    "--reasoning-budget N",
    "--samplers SAMPLERS",
    "--cpu-strict <0|1>",
    "--cpu-mask M",
    "-ts,   --tensor-split N0,N1,N2,...",
    "--chat-template JINJA_TEMPLATE | built-in templates: chatml, llama3",
    "--control-vector-layer-range START END",
    "-fa,   --flash-attn [on|off|auto]",
    "-md,   --model-draft FNAME",
]
OLD = build_of(
    *COMMON,
    "--mlock",
    "--no-mmap",
    "--slots",
    "--no-slots",
    "--no-mmproj",
    "-nkvo, --no-kv-offload",
    "-ngl,  --n-gpu-layers N",
    "--draft-max, --draft N",
    "--lora FNAME | can be repeated",
    "--lora-scaled FNAME SCALE",
    "--override-kv KEY=TYPE:VALUE | may be given multiple times",
    "--spec-type [none|ngram-simple]",
    "--spec-ngram-size-n N",
)
NEW = build_of(
    *COMMON,
    "-lm,   --load-mode MODE",
    "--slots, --no-slots",
    "--no-host",
    "--jinja, --no-jinja",
    "--mmproj-auto, --no-mmproj, --no-mmproj-auto",
    "-kvo,  --kv-offload, -nkvo, --no-kv-offload",
    "-ngl,  --n-gpu-layers N | a number, 'auto', or 'all'",
    "--draft-max N | the argument has been removed",
    "--spec-draft-n-max N",
    "--lora FNAME | comma-separated",
    "--lora-scaled FNAME:SCALE,...",
    "--override-kv KEY=TYPE:VALUE,...",
    "--reasoning [on|off|auto]",
    "--spec-type none,draft-simple,draft-mtp,ngram-simple",
    "--spec-ngram-simple-size-n N",
    "--fit [on|off]",
    reads_ini=True,
)


def fit(text, build, defaults="", draft_type="draft-simple"):
    host = HostConfig.of(Source.parse(Path("/etc/llamad/llamad.toml"), defaults))
    problems = []
    requested = read_requested(config_of(f"[server]\n{text}", host.defaults), build, problems)
    drift.translate(requested, build, problems)
    turn_on_draft(requested, build, draft_type)
    return spell_all(requested, build, lambda key, entry, path: path, problems), problems


def words(text, build, **options):
    arguments, problems = fit(text, build, **options)
    return problems[0].sentence() if problems else " ".join(word for item in arguments for word in item.words)


@pytest.mark.parametrize(
    ("spellings", "old", "new"),
    [
        (["c = 8", "ctx_size = 8", '"--ctx-size" = "8"', "LLAMA_ARG_CTX_SIZE = 8"], "--ctx-size 8", "--ctx-size 8"),
        (["mlock = true", 'load-mode = "mmap+mlock"'], "--mlock", "--load-mode mmap+mlock"),
        (["mmap = false", "no-mmap = true", 'lm = "none"'], "--no-mmap", "--load-mode none"),
        (["mlock = true\nmmap = false", 'load-mode = "mlock"'], "--mlock --no-mmap", "--load-mode mlock"),
        (["mlock = false", "metrics = false", "dio = false", "no-metrics = true"], "", ""),
        (["nkvo = true", "kvo = false", "kv_offload = false"], "--no-kv-offload", "--no-kv-offload"),
        (["kv-offload = true", "no-kv-offload = false"], "", "--kv-offload"),
        (["slots = false", "no-slots = true"], "--no-slots", "--no-slots"),
        (["no-mmproj = true", "mmproj-auto = false", "mmproj = false"], "--no-mmproj", "--no-mmproj-auto"),
        (['ngl = "all"'], "--n-gpu-layers 999", "--n-gpu-layers all"),
        (["fa = true", 'flash-attn = "on"'], "--flash-attn on", "--flash-attn on"),
        (["draft = 4", "spec-draft-n-max = 4"], "--draft 4", "--spec-draft-n-max 4"),
        (["fit = false", 'fit = "off"'], "", "--fit off"),
        (
            ['md = "/d"', 'spec-draft-model = "/d"\nspec-type = "draft-simple"'],
            "--model-draft /d",
            "--model-draft /d --spec-type draft-simple",
        ),
        (
            [f'spec-type = "ngram-simple"\n{key} = 3' for key in ("spec-ngram-size-n", "spec-ngram-simple-size-n")],
            "--spec-ngram-size-n 3 --spec-type ngram-simple",
            "--spec-ngram-simple-size-n 3 --spec-type ngram-simple",
        ),
        (['lora = ["/a", "/b"]', 'lora = "/a,/b"'], "--lora /a --lora /b", "--lora /a,/b"),
        (['lora = "/a,b"'], "--lora /a,b", '--lora "/a,b"'),
        (
            [f"lora-scaled = {value}" for value in ('["/a", 0.5]', '[["/a", 0.5]]', '"/a:0.5"', '{"/a" = 0.5}')],
            "--lora-scaled /a 0.5",
            "--lora-scaled /a:0.5",
        ),
        (
            ['override-kv = "a.b=int:1,c=bool:false"', "override-kv = {a.b = 1, c = false}"],
            "--override-kv a.b=int:1 --override-kv c=bool:false",
            "--override-kv a.b=int:1,c=bool:false",
        ),
        (
            ["reasoning = false", 'rea = "off"'],
            '--chat-template-kwargs {"enable_thinking":false} --reasoning-budget 0',
            "--reasoning off",
        ),
    ],
)
def test_each_spelling_gives_what_the_build_takes(spellings, old, new):
    for text in spellings:
        assert (words(text, OLD), words(text, NEW)) == (old, new), text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('samplers = ["top_k", "min_p"]', "--samplers top_k;min_p"),
        ('ot = ["a=CPU", "b=CUDA0"]', "--override-tensor a=CPU,b=CUDA0"),
        ('samplers = "top_k, min_p"', "--samplers top_k;min_p"),
        ('ts = "3/1"', "--tensor-split 3,1"),
        ('chat-template = "llama3"', "--chat-template llama3 --no-jinja"),
        ("cpu-strict = true", "--cpu-strict 1"),
        ("no-host = true", "--no-host"),
        ("control-vector-layer-range = [1, 9]", "--control-vector-layer-range 1 9"),
        ('chat-template-kwargs = {a = "é"}', '--chat-template-kwargs {"a":"é"}'),
        ('md = "/d"\nspec-type = "draft-mtp"', "--model-draft /d --spec-type draft-mtp"),
    ],
)
def test_natural_values(text, expected):
    assert words(text, NEW) == expected


@pytest.mark.parametrize(
    ("text", "build", "said"),
    [
        ('c = "32k"', NEW, "would read '32k' as 32; write 32768"),
        ("c = -5", NEW, "negative"),
        ('ts = "3:1"', NEW, "plain number"),
        ("cpu-mask = 0xF0", NEW, "in quotes"),
        ('samplers = ["minp"]', NEW, "did you mean"),
        ('chat-template = "llama-3"', NEW, "did you mean `llama3`?"),
        ('chat-template = "llama3"\njinja = true', NEW, "only without jinja"),
        ("spec-ngram-size-n = 3", NEW, "such as spec-type"),
        ("c = 2.5", NEW, "not a whole number"),
        ("c = true", NEW, "no switch"),
        ("c = [1, 2]", NEW, "one value"),
        ("c = 1\nctx-size = 2", NEW, "the same option"),
        ("ctx-sise = 1", NEW, "did you mean `ctx-size`?"),
        ('metrics = "maybe"', NEW, "true or false"),
        ('gpu = "none"', NEW, "above the first [table]"),
        ("version = true", NEW, "exit"),
        ("mlock = true\ndio = true", NEW, "cannot lock"),
        ('mlock = false\nload-mode = "mlock"', NEW, "contradicts"),
        ("fit = true", OLD, "has no option `fit`"),
        ('load-mode = "dio"', OLD, "has no option"),
        ("no-host = true", OLD, "has no option `no-host`"),
    ],
)
def test_mistakes(text, build, said):
    assert said in words(text, build)


def test_a_draft_head_keeps_its_own_type():
    assert words('md = "/d"', NEW, draft_type="draft-mtp") == "--model-draft /d --spec-type draft-mtp"


def test_the_model_overrides_defaults_under_any_name():
    defaults = '[defaults.server]\nc = 1\nload-mode = "mlock"'
    assert words("ctx-size = 2\nmlock = false", NEW, defaults=defaults) == "--ctx-size 2 --load-mode none"


def test_order_matters_only_where_it_does_for_the_server():
    lines = ["c = 1", "metrics = true", "fa = false"]
    assert len({words("\n".join(order), NEW) for order in itertools.permutations(lines)}) == 1
    assert carry(fit('ot = "a=CUDA0"\ncmoe = true', NEW)[0], NEW) == ([], ["--override-tensor", "a=CUDA0", "--cpu-moe"])


@given(st.text(' \t\n\r;#="aé', max_size=6))
def test_a_value_goes_in_the_ini_only_if_it_survives_there(value):
    ini, argv = carry([Argument("samplers", ("--samplers", value), None)], NEW)
    read_back = [line.splitlines()[0].split("=", 1)[1].split(";")[0].split("#")[0].strip(" \t") for line in ini]
    assert read_back + argv[1:] == [value]


def test_help_in_the_indented_style_of_forks():
    text = (
        "general:\n\n  -fmoe, --fused-moe              fuse\n         --amb N                  batch\n"
        + " " * 34
        + "- x"
    )
    assert [(option.on, option.arity) for option in parse_help(text)] == [
        (("-fmoe", "--fused-moe"), 0),
        (("--amb",), 1),
    ]
