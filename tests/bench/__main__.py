"""make bench: times the installed package on a throw-away Debian testing host."""

import subprocess
import sys
from pathlib import Path

from tests.support import hosts

if reason := hosts.why_not_bootable():
    sys.exit(reason)
hosts.make_repository()
with hosts.Host("forky") as host:
    host.install().write("/root/bench.py", Path(__file__).with_name("inside.py").read_text())
    sys.exit(subprocess.run(host.command(f"python3 /root/bench.py {hosts.MODEL}"), env=hosts.ENV).returncode)
