"""make soak: runs the driver beside the installed package on a throw-away host. The argument is its minutes."""

import subprocess
import sys
from pathlib import Path

from tests.support import hosts

if reason := hosts.why_not_bootable():
    sys.exit(reason)
hosts.make_repository()
with hosts.Host("forky", {Path(__file__).parent: "/srv/soak"}) as host:
    command = host.install().command(f"python3 -B /srv/soak/driver.py {hosts.MODEL} {sys.argv[1]}")
    sys.exit(subprocess.run(command, env=hosts.ENV).returncode)
