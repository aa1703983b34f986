"""Tells the gateway which names there are, which keys each takes, and lets it reach a model's socket."""

import os
import stat

from llamad.compiler.serving import required_keys
from llamad.control.leases import Route, Table
from llamad.daemon.models.registry import Models
from llamad.daemon.sources.host import HostSettings
from llamad.policy.states import Model, Running, Starting
from llamad.servers.kinds import kind_of


class Routes:
    def __init__(self, models: Models, host: HostSettings, *, systemd: bool) -> None:
        self._models, self._host, self._systemd = models, host, systemd
        self._made: tuple[object, Table] | None = None
        models.observers.append(self._open_socket)

    def table(self) -> Table:
        """Return the same object for as long as what it is made from stays the same."""
        gateway, models = self._host.gateway, self._models.listed()
        basis = [gateway, *((each.name, each.next_launch, each.launch, _newer_keys(each)) for each in models)]
        if not self._made or self._made[0] != basis:
            routes = {route["name"]: route for model in models for route in _routes(model)}
            table = Table(
                routes=list(routes.values()),
                keys=gateway.keys,
                allow_anonymous=gateway.allow_anonymous,
                allow_origins=gateway.allow_origins,
                allow_changes=gateway.allow_changes,
            )
            self._made = (basis, table)
        return self._made[1]

    def _open_socket(self, before: Model, after: Model) -> None:
        """Only root and the gateway can enter the folder above. The model owns this one, so no link is followed."""
        has_come_up = isinstance(before.state, Starting) and isinstance(after.state, Running)
        if not (self._systemd and has_come_up and after.run) or after.run.launch.endpoint.port:
            return
        path = after.run.launch.endpoint.host
        for place, is_right, mode in ((os.path.dirname(path), stat.S_ISDIR, 0o711), (path, stat.S_ISSOCK, 0o666)):
            try:
                handle = os.open(place, os.O_PATH | os.O_NOFOLLOW)
            except OSError:  # it has just ended
                return
            try:
                if is_right(os.fstat(handle).st_mode):
                    os.chmod(f"/proc/self/fd/{handle}", mode)
            finally:
                os.close(handle)


def _routes(model: Model) -> list[Route]:
    # The launch that waits for a drain counts already, so that a key is revoked at once.
    launch, file, name = model.next_launch, model.versions.file, model.name
    if file and file.is_trial:
        return []
    if not launch:  # it has a route all the same, so that a request learns the cause
        return [Route(name=name, model=name, listed=False, defaults={}, drop=[], keys=[], context=None, remote=None)]
    routes = kind_of(launch).routes(launch)
    if (keys := _newer_keys(model)) is not None:
        routes = [route | {"keys": required_keys(keys)} for route in routes]
    if model.run and model.run.launch.placement and not launch.remote:
        return [route | {"context": model.run.launch.placement.context} for route in routes]
    return routes


def _newer_keys(model: Model) -> list[str] | None:
    """Return the keys that its file asks for, if it runs with earlier settings, as after an error or a full disk."""
    compiled, launch = model.versions.compiled, model.next_launch
    if not (compiled and launch) or (compiled.launch and compiled.launch.digest == launch.digest):
        return None
    return compiled.client_keys
