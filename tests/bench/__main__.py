"""make bench: times the installed package on a throw-away Debian testing host. Arguments choose the parts."""

import subprocess
import sys
from pathlib import Path

from demo import downloads
from tests.support import hosts

WITH_PEERS = ("gateway", "household")  # the rows of one table

if reason := hosts.why_not_bootable():
    sys.exit(reason)
hosts.make_repository()
binds = {Path(__file__).parent: "/srv/bench", downloads.conda_package("ollama ==0.24.0 cpu*", "ollama"): "/opt/ollama"}
with hosts.Host("forky", binds) as host:
    host.install()
    parts = sys.argv[1:] or ["commands", "tune", *WITH_PEERS, "keeping"]
    for part in parts:
        if part == next((part for part in parts if part in WITH_PEERS), None):
            print("\n| | llamad | Router b11669 | Ollama 0.24 | Bare llama-server |\n|---|---|---|---|---|", flush=True)
        subprocess.run(host.command(f"python3 -B /srv/bench/{part}.py"), env=hosts.ENV, check=True)
        host.reset()
