"""make bench: times the installed package on a throw-away Debian testing host. Arguments choose the parts."""

import subprocess
import sys
from pathlib import Path

from demo import downloads
from tests.support import hosts

if reason := hosts.why_not_bootable():
    sys.exit(reason)
hosts.make_repository()
binds = {Path(__file__).parent: "/srv/bench", downloads.conda_package("ollama ==0.24.0 cpu*", "ollama"): "/opt/ollama"}
with hosts.Host("forky", binds) as host:
    host.install()
    for part in sys.argv[1:] or ["commands", "gateway", "swaps", "tune"]:
        subprocess.run(host.command(f"python3 -B /srv/bench/{part}.py"), env=hosts.ENV, check=True)
        host.reset()
