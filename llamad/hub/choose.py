"""Which files of a repository make a model, by llama.cpp's own rule."""

import posixpath
import re

from llamad.llamacpp.gguf import SHARD
from llamad.problems import Invalid

# By spec-type, the word in the name of the file that drafts that way.
DRAFT_HEADS = {"draft-mtp": "mtp-", "draft-dflash": "dflash-", "draft-eagle3": "eagle3-", "draft-dspark": "dspark-"}
DRAFT_HEADS["draft-lilicorr"] = "dflash-"
_NO_MODEL = re.compile("|".join(["mmproj", "imatrix", *DRAFT_HEADS.values()]))
_QUANT = re.compile(r"(?i)[-./]((?:UD-)?(?:[IT]?Q|B?F|MXFP)(\d+)\w*)(?:-\d{5}-of-\d{5})?\.gguf")


def model_files(paths: list[str], part: str) -> list[str]:
    """Return the shards of the model that `part` names, in order. `part` is a quant, a file's path, or empty."""
    models = [path for path in _first_shards(paths) if not _NO_MODEL.search(posixpath.basename(path))]
    if part.endswith(".gguf"):
        found = [path for path in paths if path == part]
    else:
        patterns = [rf"(?i)(^|[-./]){re.escape(tag)}[.-]" for tag in ([part] if part else ["Q4_K_M", "Q8_0"])]
        found = [path for pattern in patterns for path in models if re.search(pattern, path)]
        if not found and not part:
            found = models
    if not found:
        quants = sorted({match[1] for path in models if (match := _QUANT.search(f"/{path}"))})
        fix = f"it has {', '.join(quants or models[:20])}" if models else "choose one whose name ends in -GGUF"
        raise Invalid(f"the repository has no {part or 'GGUF'} file", fix)
    return shards_of(paths, found[0])


def _first_shards(paths: list[str]) -> list[str]:
    ggufs = (path for path in paths if path.endswith(".gguf"))
    return [path for path in ggufs if not (shard := SHARD.fullmatch(path)) or int(shard[2]) == 1]


def shards_of(paths: list[str], one: str) -> list[str]:
    if not (shard := SHARD.fullmatch(one)):
        return [one]
    return sorted(path for path in paths if (other := SHARD.fullmatch(path)) and other.group(1, 3) == shard.group(1, 3))


def companion(paths: list[str], model: str, word: str) -> str | None:
    """Return the model's companion file that has `word` in its path, such as its projector.

    It takes the nearest in the model's folder or those above it, and among those the closest in quant.
    """

    def quant(path: str) -> tuple[str, int]:
        return (match[1].upper(), int(match[2])) if (match := _QUANT.search(f"/{path}")) else ("", 0)

    def distance(path: str) -> tuple[int, int, bool]:
        (name, bits), (own_name, own_bits) = quant(path), quant(model)
        return -path.count("/"), abs(bits - own_bits), name != own_name

    above = (path for path in _first_shards(paths) if model.startswith(path[: path.rfind("/") + 1]))
    return min((path for path in above if word in path and path != model), key=distance, default=None)
