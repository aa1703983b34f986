"""What the control socket's methods share: who may change things, and the model behind a name."""

import os

from llamad.compiler.access import group_ids
from llamad.config.folder import NAME
from llamad.control.client import INTERFACE, CallError
from llamad.daemon.api.varlink import Peer, standard_error
from llamad.daemon.models.registry import Models
from llamad.daemon.sources.sources import Sources
from llamad.policy.states import Model

ADMIN_GROUP = "llamad"


def failed(name: str, reason: str) -> CallError:
    return CallError(f"{INTERFACE}.Failed", {"name": name, "reason": reason})


class Access:
    def __init__(self, models: Models, sources: Sources) -> None:
        self._models, self._sources = models, sources

    def may_control(self, peer: Peer) -> bool:
        return peer.uid in (0, os.geteuid()) or not peer.gids.isdisjoint(group_ids([ADMIN_GROUP]).values())

    def authorize(self, peer: Peer) -> None:
        if not self.may_control(peer):
            raise standard_error("PermissionDenied")

    async def model(self, name: str) -> Model:
        if NAME.fullmatch(name) and not self._models[name].is_listed:
            await self._sources.refresh(name)  # its file may be newer than the last scan
        return self.listed(name)

    def listed(self, name: str) -> Model:
        if not self._models[name].is_listed:
            known = [model.name for model in self._models.listed()]
            raise CallError(f"{INTERFACE}.NoSuchModel", {"name": name, "known": known})
        return self._models[name]
