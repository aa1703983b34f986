"""Streams, swaps, edits, viewers, clients that vanish and kills, all at once: driver.py MODEL MINUTES

A new process would hide a leak, so the daemon and the gateway are killed only in the first half.
"""

import contextlib
import http.client
import json
import os
import random
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from statistics import median

MODEL, SECONDS = sys.argv[1], float(sys.argv[2]) * 60
CONFIG, CHATS, GATEWAY = Path("/etc/llamad"), ["a", "b", "c"], "llamad-gateway"
WORDS = ["the", "harbour", "pilot", "lost", "a", "map", "of", "an", "old", "orchard", "near", "school", "and", "sang"]
# How much each may grow from the first third of the second half to its last.
SLACK = {"MiB": 2, "descriptors": 8, "threads": 6}
began, counts, kills, failures, samples, kept = time.monotonic(), Counter(), [], [], [], []


def sh(script):
    return subprocess.run(script, shell=True, capture_output=True, text=True).stdout


def main_pid(unit):
    return int(sh(f"systemctl show --value -p MainPID {unit}"))


def elapsed():
    return time.monotonic() - began


def configure(name, context=6144, more=""):
    (CONFIG / f"{name}.toml").write_text(f'model = "{MODEL}"\n[server]\nctx-size = {context}\nthreads = 1\n{more}')


def ask(model, route, body, is_whole):
    start = elapsed()
    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 9930, timeout=300)) as connection:
            connection.request("POST", route, json.dumps(body | {"model": model}))
            reply = connection.getresponse()
            text = reply.read().decode(errors="replace")
        fault = None if reply.status == 200 and is_whole(text) else f"{reply.status} {text[-200:]}"
    except (OSError, http.client.HTTPException) as error:
        fault = repr(error)
    counts["requests"] += 1
    if fault:
        failures.append((model, start, elapsed(), fault))


def converse(chance):
    """Long enough to be kept across a swap."""
    messages, model = [], chance.choice(CHATS)
    for _ in range(4):
        messages.append({"role": "user", "content": " ".join(chance.choices(WORDS, k=300))})
        body = {"messages": messages, "max_tokens": chance.randint(5, 60), "stream": True}
        ask(model, "/v1/chat/completions", body, lambda text: text.rstrip().endswith("[DONE]"))
        messages.append({"role": "assistant", "content": "Yes."})
        time.sleep(chance.uniform(0, 2))


def ask_briefly(chance):
    ask("e", "/v1/embeddings", {"input": chance.choices(WORDS, k=3)}, lambda text: '"embedding"' in text)
    ask(chance.choice(CHATS), "/v1/completions", {"prompt": "Once", "max_tokens": 4}, lambda text: '"timings"' in text)


def vanish(chance):
    body = json.dumps({"model": chance.choice(CHATS), "prompt": "Once", "max_tokens": 1500, "stream": True}).encode()
    message = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", 9930)) as sock:
        sock.sendall(message[: chance.choice([20, -5, None, None])])
        time.sleep(chance.uniform(0, 1.5))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", chance.randrange(2), 0))
    counts["clients that vanished"] += 1


def send_in_vain(_):
    """A large body that waits for its model, and is then refused."""
    connection = http.client.HTTPConnection("127.0.0.1", 9930, timeout=300)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("POST", "/v1/completions", b'{"model": "manual", "prompt": "%s"}' % (b"a" * (40 << 20)))
        counts[f"large bodies that got {connection.getresponse().status}"] += 1


def edit(chance):
    more = chance.choice(["", "", f"# {chance.random()}\n", "no-such-option = 1\n", "not TOML\n"])
    configure(chance.choice(CHATS), chance.choice([6144, 6400, 6656]), more)
    counts["edits"] += 1


def view(chance):
    watch = "timeout 3 varlinkctl call --more /run/llamad/llamad.sock io.llamad.Watch {}"
    sh(chance.choice(["llamad status", "llamad metrics", "llamad-top --once", "timeout 2 llamad logs -f a", watch]))
    counts["viewers"] += 1


def kill(chance):
    units = [f"llamad@{chance.choice([*CHATS, 'e'])}", *["llamad", GATEWAY] * (elapsed() < SECONDS / 2 - 30)]
    if pid := main_pid(unit := chance.choice(units)):
        kills.append((unit, elapsed()))
        counts[f"kills of {unit.partition('@')[0] + '@' * ('@' in unit)}"] += 1
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, 9)


def sample(_):
    kept.append(kept_bytes() / 2**20)
    if elapsed() < SECONDS / 2 or not main_pid(GATEWAY):
        return
    found = {"disk MiB": int(sh("du -sck --exclude=contexts /var/lib/llamad /run/llamad").split()[-2]) / 1024}
    for unit in ("llamad", GATEWAY):
        folder = Path(f"/proc/{main_pid(unit)}")
        found[f"{unit} MiB"] = int((folder / "status").read_text().split("VmRSS:")[1].split()[0]) / 1024
        found[f"{unit} descriptors"] = len(os.listdir(folder / "fd"))
        found[f"{unit} threads"] = len(os.listdir(folder / "task"))
    samples.append(found)


def kept_bytes():
    sizes = sh("find /var/lib/llamad /run/llamad -type f -path '*/contexts/*' ! -name '*.TAG' -printf '%s '")
    return sum(map(int, sizes.split()))


def repeat(seed, action, pause):
    chance = random.Random(seed)
    try:
        while elapsed() < SECONDS:
            action(chance)
            time.sleep(chance.uniform(0.5, 1.5) * pause)
    except Exception as error:
        failures.append(("the driver", -1, -1, repr(error)))


def was_on_a_killed_process(model, start, end, _):
    return any(unit in (GATEWAY, f"llamad@{model}") and start - 0.1 <= at <= end for unit, at in kills)


CONTEXT_LIMIT = 256
(CONFIG / "llamad.toml").write_text(
    f'[limits]\nmax-loaded = 2\n[gateway]\nmax-wait = "5s"\n[contexts]\nmax-size = "{CONTEXT_LIMIT}M"\n'
)
for name in CHATS:
    configure(name)
configure("e", more='embeddings = true\npooling = "mean"\n')
(CONFIG / "manual.toml").write_text(f'model = "{MODEL}"\non-demand = false\n')
sh("systemctl reload llamad; tmux new-session -d -x 160 -y 50 llamad-top")
parts = [(converse, 1), (converse, 1), (ask_briefly, 3), (vanish, 5), (edit, 20), (view, 4), (kill, 25), (sample, 5)]
parts.append((send_in_vain, 30))
threads = [threading.Thread(target=repeat, args=(seed, *part)) for seed, part in enumerate(parts)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()

faults = [failure for failure in failures if not was_on_a_killed_process(*failure)]
counts["starts"] = int(sh("journalctl -q -u llamad | grep -c ': starting'"))
time.sleep(5)  # for a save that is under way
models = json.loads(sh("llamad status --json"))["models"]
counts["contexts reused"] = sum(model["counters"]["contexts_reused"] for model in models)
counts["MiB of contexts written"] = sum(model["counters"]["context_bytes_written"] for model in models) >> 20
print(", ".join(f"{count} {what}" for what, count in counts.items()))
print(f"{len(failures) - len(faults)} requests failed on a killed process, and {len(faults)} otherwise")
third = len(samples) // 3
for what in samples[0]:
    early, late = (median(each[what] for each in part) for part in (samples[:third], samples[-third:]))
    print(f"{what}: {early:.1f}, then {late:.1f}")
    if late > early + SLACK[what.split()[-1]]:
        faults.append(f"{what} grew")
stray = kept_bytes() - sum(model["kept_bytes"] for model in models)
print(f"kept contexts: at most {max(kept):.0f} MiB of {CONTEXT_LIMIT}, and {stray} bytes that the daemon does not know")
if max(kept) > CONTEXT_LIMIT or stray:
    faults.append("the kept contexts are out of bounds")
if "all is well" not in (screen := sh("tmux capture-pane -p")) and "problem" not in screen:
    faults.append(f"the dashboard shows {screen}")
faults += sh("journalctl -q -u llamad -u llamad-gateway | grep -A12 -e Traceback -e 'internal error'").splitlines()
print(*faults, sep="\n")
if faults:
    print(f"Times count from {began:.1f}. Kills: {kills}")
    for _, start, end, _ in [fault for fault in faults if isinstance(fault, tuple)][:3]:
        window = (
            f"--{edge}=@{time.time() - elapsed() + at:.0f}" for edge, at in (("since", start - 3), ("until", end + 1))
        )
        print(sh(f"journalctl -q -o short-monotonic -u llamad -u llamad-gateway {' '.join(window)} | tail -n 30"))
sys.exit(bool(faults))
