"""A real llama-server and a real model, fetched once into the user's cache."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from demo.convert import convert

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "llamad-dev")
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def alone(task: str) -> Iterator[None]:
    """Tests run side by side, and each may be the first to need a thing."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f".{task}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def conda_server(build: int) -> Path:
    """conda-forge's CPU build with this number."""
    return conda_package(f"llama.cpp =={build} cpu*", f"b{build}") / "bin/llama-server"


@alone("conda")
def conda_package(spec: str, folder: str) -> Path:
    import rattler

    prefix = CACHE / folder
    done = prefix / ".complete"

    async def install() -> None:
        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, cache_dir=CACHE / "conda")

    if not done.exists():
        print(f"Getting {spec} from conda-forge", flush=True)
        asyncio.run(install())
        done.touch()
    return prefix


@alone("model")
def small_model() -> Path:
    import huggingface_hub

    path = CACHE / "models/smollm2-135m-instruct-q8_0.gguf"
    if not path.exists():
        print(f"Getting {REPOSITORY} (270 MB) and converting it to GGUF", flush=True)
        wanted = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
        source = huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=wanted)
        path.parent.mkdir(parents=True, exist_ok=True)
        convert(Path(source), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path
