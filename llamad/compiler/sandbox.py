"""The sandbox of one model, for its server and for each probe of its binary."""

import grp
import os
from dataclasses import dataclass, replace

from llamad.compiler.access import Account, group_ids
from llamad.compiler.probes import Probes, Target
from llamad.launch.launch import Sandbox
from llamad.launch.mounts import FilePath, plan_mounts
from llamad.launch.pinning import Pin
from llamad.layout import Layout
from llamad.llamacpp.program import stamp
from llamad.problems import Invalid
from llamad.systemd.text import without_specifiers


@dataclass(frozen=True)
class Sandboxes:
    name: str
    layout: Layout
    probes: Probes
    user: Account | None
    env: dict[str, str]
    service: list[tuple[str, str]]

    def _sandbox(self, routes: list[FilePath], pin: Pin) -> Sandbox:
        private = [os.path.realpath("/home")]
        home = os.path.realpath(self.user.home) if self.user and self.user.home else "/"
        if self.user and home != "/" and os.path.isdir(home) and os.stat(home).st_uid == self.user.uid:
            private.append(home)  # a home outside /home
        masks, binds = plan_mounts(routes, private)
        for source, target, _ in binds if self.layout.systemd else []:
            if '"' in source + target:  # newer systemd has no way to write it
                raise Invalid(f"this systemd cannot bind {source} into a sandbox", 'take the " out of its path')
            if "'" in source + target and self._loses_apostrophes():
                raise Invalid(f"this systemd cannot bind {source} into a sandbox", "take the ' out of its path")
        user = self.user.name if self.user else None
        return Sandbox(user, self.env | pin.env, masks, binds, pin.devices, _groups(pin.devices), self.service)

    def _loses_apostrophes(self) -> bool:
        """Return whether systemd silently drops a ' from a bound path, as 257 does. Only root can test that."""
        trial = Target(["/bin/ls"], Sandbox(binds=[("/bin/sh", "/tmp/it's", False)]), [])
        return os.geteuid() == 0 and not self.probes.output(trial, ["/tmp/it's"])

    def probe(self, command: list[str], routes: list[FilePath], pin: Pin) -> Target:
        routes = [route for route in routes if not route.writable]
        sandbox = replace(self._sandbox(routes, pin), service=without_specifiers(self.service, self.name))
        return Target(command, sandbox, [stamp(route.real) for route in routes])

    def server(self, routes: list[FilePath], pin: Pin) -> Sandbox:
        sandbox = self._sandbox(routes, pin)
        cache = str(self.layout.cache / self.name)
        env = {"HOME": cache, "XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": f"{cache}/cuda", **sandbox.env}
        env["XDG_CONFIG_HOME"] = str(self.layout.model_state(self.name))
        service = sorted(sandbox.service, key=lambda directive: directive[0])
        return replace(sandbox, env=dict(sorted(env.items())), service=service)


def _groups(devices: list[str]) -> list[str]:
    """Return the groups that a service needs to open these device nodes. A desktop login has an ACL instead."""
    if not devices:
        return []
    owners = {os.stat(node).st_gid for node in devices if node.startswith("/") and os.path.exists(node)} - {0}
    names = [group.gr_name for group in grp.getgrall() if group.gr_gid in owners] if owners else []
    return list(group_ids(["render", "video", *names]))
