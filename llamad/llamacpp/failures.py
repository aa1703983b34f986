"""Why a llama-server ended, as one sentence. It exits 1 for everything, so the cause is in its output."""

import re
import signal
from typing import NamedTuple

_OUT_OF_MEMORY = "it ran out of memory while loading; lower ctx-size or n-gpu-layers, or stop another model"
HOW_TO_GET_RPC = "build llama.cpp with -DGGML_RPC=ON, or on Debian testing install libggml0-backend-rpc"
_LOST_WORKER = "it lost a worker"
# The first that matches wins, so causes stand above their consequences.
_CAUSES = [
    (
        r"error while loading shared libraries: ([^:]+)",
        "the library {0} is missing; install it, or add its folder to LD_LIBRARY_PATH under [env]",
    ),
    (r"version `(\S+)' not found", "the binary needs {0}, which this system lacks; build llama.cpp here"),
    (r"undefined symbol: (\w+)", "its libraries are from another build (no {0}); keep one build's files together"),
    (r"couldn't bind", "its address is in use or not on this machine; change `port` or `host`"),
    (r"invalid argument: (\S+)", "this build has no option {0}; run `llamad check`"),
    (r"invalid device: (\S+)", "the device {0} is not there; check `gpu` and the driver"),
    (r'error while handling argument "(.+?)": (.*)', "{0} was refused ({1}); run `llamad check`"),
    (
        r"out of memory|failed to allocate|unable to allocate|bad_alloc|ErrorOutOfDeviceMemory|insufficient memory",
        _OUT_OF_MEMORY,
    ),
    (r"unknown model architecture: '(.*?)'", "this build does not know the architecture {0}; use a newer llama.cpp"),
    (r"(?i)V cache.*requires flash", 'a quantized V cache needs flash attention; set flash-attn = "on"'),
    (r"(?i)failed to find RPC backend", f"this build has no RPC backend; {HOW_TO_GET_RPC}"),
    (r"Failed to create server socket", "its address is in use or not on this machine; change `port` or `host`"),
    (r"RPC server version mismatch", "its worker runs another version of llama.cpp; use one version on both machines"),
    (r"Remote RPC server crashed", _LOST_WORKER),
    (r"no backends are loaded", "it found none of its libggml backends; keep them beside the binary"),
    (
        r"failed to open GGUF file '(.*)'",
        "it could not open {0}; run `llamad check`",
    ),
    (r"error loading model(?: \w+)?: (.*)", "the model did not load ({0}); check the file, or use a newer llama.cpp"),
    (r"(?i)failed to (?:download|resolve)|GET failed|HTTPS is not supported", "the download failed; check `hf`"),
    (r"(?i)failed to (?:load|apply) ((?:draft|multimodal|lora) \w+)", "the {0} did not load; does it match the model?"),
    (r"(?i)failed to create context", "it could not create its context; check ctx-size and the cache types"),
]
_SIGNALS = {
    signal.SIGILL: "it uses instructions that this CPU lacks (SIGILL); build llama.cpp on this machine",
    signal.SIGKILL: "it was killed (SIGKILL); if nobody did that, look for the OOM killer in `journalctl -k`",
    signal.SIGBUS: "a file that it had mapped was cut short or lost (SIGBUS); replace model files by renaming",
}
LOCK_FAILED = "failed to mlock"


class Failure(NamedTuple):
    cause: str
    is_permanent: bool = True  # another load would fail in the same way
    is_out_of_memory: bool = False


def _first_match(output: list[str]) -> tuple[str, str] | None:
    """Return the entry of the table, and its sentence filled in."""
    for pattern, sentence in _CAUSES:
        for line in output:
            if match := re.search(pattern, line):
                return sentence, sentence.format(*(group[:200] for group in match.groups()))
    return None


def cause_in(output: list[str]) -> str | None:
    return found[1] if (found := _first_match(output)) else None


def explain(name: str, status: int, output: list[str], *, oom_killed: bool = False) -> Failure:
    """Return why a server ended. `status` is an exit code, or a signal's number negated.

    Pass no output once the server has taken requests, because it may hold prompts.
    """
    if oom_killed:
        return Failure("the kernel's OOM killer ended it; lower ctx-size or cache-ram, or stop another model")
    if found := _first_match(output):
        entry, cause = found
        return Failure(cause, is_permanent=entry is not _LOST_WORKER, is_out_of_memory=entry is _OUT_OF_MEMORY)
    see = f"see `llamad logs {name}`"
    if status < 0:
        known = next((item for item in signal.Signals if item == -status), None)
        if known in _SIGNALS:
            return Failure(_SIGNALS[known], known != signal.SIGKILL)
        return Failure(f"it crashed ({known.name if known else f'signal {-status}'}); {see}", False)
    last = next((line for line in reversed(output) if re.search(r"(?i)error|fail| E ", line)), "")
    said = f" after saying: {last.strip()[:200]}" if last else ""
    return Failure(f"it exited with status {status}{said}; {see}")
