"""Options whose shape changed between builds, translated in either direction. Plain renames are in build.py."""

import json
import re
from collections.abc import Callable

from llamad.config.kinds import truth
from llamad.llamacpp.build import Build
from llamad.llamacpp.demand import ALL_LAYERS
from llamad.llamacpp.requested import RequestedOptions
from llamad.problems import Invalid, Problem, did_you_mean, shown

# load-mode as the three switches that it replaced. None leaves the build's default.
_LOAD_SWITCHES = ("mmap", "mlock", "direct-io")
_LOAD_MODES = {
    "auto": (None, None, None),
    "none": (False, None, None),
    "mmap": (True, None, None),
    "mlock": (False, True, None),
    "mmap+mlock": (True, True, None),
    "dio": (None, None, True),
}
# A build that lacks one of these options behaves as if it had this value, so asking for it is no error.
_WHEN_ABSENT = {
    "fit": ("off", "false"),
    "direct-io": ("false",),
    "cache-ram": ("0",),
    "cache-idle-slots": ("false",),
    "sleep-idle-seconds": ("-1",),
    "reasoning": ("auto",),
    "reasoning-effort": ("default",),
    "spec-type": ("none",),
    "log-jsonl": ("false",),
    "cors-origins": ("*",),
    "cache-prompt": ("true",),
}


def translate(requested: RequestedOptions, build: Build, problems: list[Problem]) -> None:
    """Rewrite the requested options in place into options that this build has."""
    for key, option in list(requested.items()):
        if key not in build and str(option.value).lower() in _WHEN_ABSENT.get(key, ()):
            del requested[key]
    for keys, rule in _RULES:
        if involved := [requested[key] for key in keys if key in requested]:
            try:
                rule(requested, build)
            except Invalid as fault:
                problems.append(involved[0].entry.blame(fault))
                for key in keys:
                    requested.pop(key, None)


def locks_memory(requested: RequestedOptions) -> bool:
    if "load-mode" in requested:
        return "mlock" in str(requested["load-mode"].value)
    return "mlock" in requested and bool(truth(requested["mlock"].value))


def _loading(requested: RequestedOptions, build: Build) -> None:
    asked = {key: requested.pop(key) for key in _LOAD_SWITCHES if key in requested}
    for key, option in asked.items():
        if truth(option.value) is None:
            raise Invalid(f"`{key}` is a switch and cannot be {shown(option.value)}", "write true or false")
    if mode := requested.get("load-mode"):
        name = str(mode.value)
        if name not in _LOAD_MODES:
            if "load-mode" in build and not asked:
                return  # perhaps a newer mode: the dry run decides
            raise Invalid(f"`load-mode` cannot be {shown(name)}", f"write one of {', '.join(_LOAD_MODES)}")
        del requested["load-mode"]
        for key, value in zip(_LOAD_SWITCHES, _LOAD_MODES[name], strict=True):
            other = asked.get(key)
            if value is None or (other and other.entry.keys[0] != "defaults" and mode.entry.keys[0] == "defaults"):
                continue
            if other and other.entry.source is mode.entry.source and truth(other.value) != value:
                raise Invalid(f"`load-mode = {name}` contradicts `{other.entry.key}`", "keep only one of the two")
            asked[key] = mode.but(value)
    if "load-mode" not in build:
        requested.update(asked)
        return
    mmap, mlock, direct = (truth(asked[key].value) if key in asked else None for key in _LOAD_SWITCHES)
    if direct and mlock:
        fix = f"drop `{asked['direct-io'].entry.key}` or `{asked['mlock'].entry.key}`"
        raise Invalid("this build cannot lock weights that it reads with direct I/O", fix)
    if mlock:
        requested["load-mode"] = asked["mlock"].but("mlock" if mmap is False else "mmap+mlock")
    elif direct:
        requested["load-mode"] = asked["direct-io"].but("dio")
    elif mmap is not None:
        requested["load-mode"] = asked["mmap"].but("mmap" if mmap else "none")


def _layers(requested: RequestedOptions, build: Build) -> None:
    for key in ("n-gpu-layers", "n-gpu-layers-draft"):
        option = requested.get(key)
        if (
            option
            and option.value in ("all", "auto")
            and key in build
            and "'all'" not in build.options[key].description
        ):
            requested[key] = option.but(ALL_LAYERS)


def _slots(requested: RequestedOptions, build: Build) -> None:
    # Before -1 meant "auto", it was passed on and broke the load.
    if (
        requested["parallel"].value == -1
        and "parallel" in build
        and "auto" not in build.options["parallel"].description
    ):
        del requested["parallel"]


def _template(requested: RequestedOptions, build: Build) -> None:
    """Check `chat-template`, and turn jinja off for the name of a built-in template.

    With jinja on, any text is taken as the template itself: the name "llama3" would be the whole prompt.
    """
    option = requested["chat-template"]
    text = str(option.value)
    listed = build.options["chat-template"].description if "chat-template" in build else ""
    names = re.findall(r"[\w.-]+", listed.partition("built-in templates:")[2].partition("(")[0])
    if not names or text == "chatml" or "{{" in text or "{%" in text:
        return
    if text not in names:
        fix = did_you_mean(text, names) or "give a file as `chat-template-file`"
        raise Invalid(f"{shown(text)} is neither a Jinja template nor the name of a built-in one", fix)
    if "jinja" in build and truth(requested.setdefault("jinja", option.but(False)).value):
        raise Invalid(f"the built-in template {text} works only without jinja", "remove `jinja` or `chat-template`")


def _flash_attention(requested: RequestedOptions, build: Build) -> None:
    # Where it is still a bare switch, "auto" is the build's own default.
    if "flash-attn" in build and not build.options["flash-attn"].arity and requested["flash-attn"].value == "auto":
        del requested["flash-attn"]


def _reasoning(requested: RequestedOptions, build: Build) -> None:
    """Turn `reasoning` and `reasoning-effort` into chat template arguments, for a build that lacks these shorthands."""
    added = {}
    if "reasoning" in requested and "reasoning" not in build:
        option = requested.pop("reasoning")
        if (thinks := truth(option.value)) is None:
            raise Invalid(f"`reasoning` cannot be {shown(option.value)}", 'write "on", "off" or "auto"')
        added["enable_thinking"] = option.but(thinks)
        if not thinks and "reasoning-budget" in build:
            requested.setdefault("reasoning-budget", option.but(0))
    if "reasoning-effort" in requested and "reasoning-effort" not in build:
        added["reasoning_effort"] = requested.pop("reasoning-effort")
    for name, option in added.items():
        kwargs = requested.get("chat-template-kwargs", option.but({}))
        try:
            given = json.loads(kwargs.value) if isinstance(kwargs.value, str) else kwargs.value
            requested["chat-template-kwargs"] = kwargs.but({**given, name: option.value})
        except (ValueError, TypeError):
            raise Invalid("`chat-template-kwargs` is not a JSON object", "write it as a table") from None


def speculation_types(requested: RequestedOptions) -> list[str]:
    value = requested["spec-type"].value if "spec-type" in requested else []
    return [str(item).strip() for item in (value if isinstance(value, list) else str(value).split(","))]


def _speculation(requested: RequestedOptions, build: Build) -> None:
    types = speculation_types(requested)
    if "draft-simple" in types and not names_draft_type(build):
        # Before the type had a name, giving a draft model was enough.
        types.remove("draft-simple")
        option = requested.pop("spec-type")
        if types:
            requested["spec-type"] = option.but(",".join(types))
    # The n-gram sizes were shared, and are now set for each type.
    for kind in (name.removeprefix("ngram-") for name in types if name.startswith("ngram-")):
        for size in ("size-n", "size-m", "min-hits"):
            shared, own = f"spec-ngram-{size}", f"spec-ngram-{kind}-{size}"
            for given, listed in ((shared, own), (own, shared)):
                if given in requested and given not in build and listed in build:
                    requested[listed] = requested.pop(given)
    if any(key.startswith("spec-ngram-size") and key not in build for key in requested) and names_draft_type(build):
        raise Invalid("this build sets n-gram sizes for one type", 'add one, such as spec-type = "ngram-simple"')


def names_draft_type(build: Build) -> bool:
    return "spec-type" in build and "draft-simple" in build.options["spec-type"].hint


_RULES: list[tuple[tuple[str, ...], Callable[[RequestedOptions, Build], None]]] = [
    (("load-mode", "direct-io", "mmap", "mlock"), _loading),
    (("n-gpu-layers", "n-gpu-layers-draft"), _layers),
    (("parallel",), _slots),
    (("chat-template",), _template),
    (("flash-attn",), _flash_attention),
    (("reasoning", "reasoning-effort"), _reasoning),
    (("spec-ngram-size-n", "spec-ngram-size-m", "spec-type"), _speculation),
]
