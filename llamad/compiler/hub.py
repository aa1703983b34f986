"""Resolves the `hf` setting to files in the shared cache, or to the download that would bring them."""

from pathlib import Path

from llamad.compiler.files import Files
from llamad.config.kinds import truth
from llamad.config.source import Entry
from llamad.hub import cache
from llamad.hub.choose import DRAFT_HEADS
from llamad.launch.wanted import PROJECTOR, Wanted
from llamad.llamacpp import drift
from llamad.llamacpp.program import stamp_if_any
from llamad.llamacpp.requested import RequestedOption, RequestedOptions


def resolve(entry: Entry, requested: RequestedOptions, files: Files, hub: Path) -> tuple[Wanted, str | None]:
    """Return the download that `hf` names, and the model's path if it has been downloaded.

    This also adds to `requested` the companion files that llama-server's -hf would add.
    """
    options = {}  # by the word in a companion file's name, the option that takes the file
    is_refused = "mmproj-auto" in requested and not truth(requested["mmproj-auto"].value)
    if not (is_refused or requested.keys() & {"mmproj", "mmproj-url"}):
        options[PROJECTOR] = "mmproj"
    if not requested.keys() & {"model-draft", "hf-repo-draft"}:
        types = drift.speculation_types(requested)
        options |= {word: "model-draft" for kind, word in DRAFT_HEADS.items() if any(t.startswith(kind) for t in types)}
    wanted = Wanted.of(entry.value, tuple(options))
    if file := requested.pop("hf-file", None):
        wanted = wanted._replace(part=str(file.value))
    record, folder = str(wanted.record(hub)), wanted.folder(hub)
    files.inputs[record] = stamp_if_any(record)
    if not (cached := cache.lookup(wanted, hub)):
        return wanted, None
    for word, option in options.items():
        if path := cached.companions[word]:
            requested.setdefault(option, RequestedOption(str(folder / path), entry))
    return wanted, str(folder / cached.model)
