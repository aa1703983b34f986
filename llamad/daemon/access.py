"""What the control socket's methods share: who may change things, and the model behind a name."""

import os

from llamad.compiler.access import group_ids
from llamad.config.folder import NAME
from llamad.control.client import INTERFACE, CallError
from llamad.daemon.state import Model, State
from llamad.daemon.sync import Sync
from llamad.daemon.varlink import Peer, standard_error

ADMIN_GROUP = "llamad"


def failed(name: str, reason: str) -> CallError:
    return CallError(f"{INTERFACE}.Failed", {"name": name, "reason": reason})


class Access:
    def __init__(self, state: State, sync: Sync) -> None:
        self._state, self._sync = state, sync

    def may_control(self, peer: Peer) -> bool:
        return peer.uid in (0, os.geteuid()) or not peer.gids.isdisjoint(group_ids([ADMIN_GROUP]).values())

    def authorize(self, peer: Peer) -> None:
        if not self.may_control(peer):
            raise standard_error("PermissionDenied")

    async def model(self, name: str) -> Model:
        if NAME.fullmatch(name) and name not in (model.name for model in self._state.listed()):
            await self._sync.refresh(name)  # its file may be newer than the last scan
        return self.listed(name)

    def listed(self, name: str) -> Model:
        listed = {model.name: model for model in self._state.listed()}
        if name not in listed:
            raise CallError(f"{INTERFACE}.NoSuchModel", {"name": name, "known": list(listed)})
        return listed[name]
