"""The methods of the control socket that `llamad pull` uses."""

import asyncio
import os
from collections.abc import AsyncGenerator
from typing import Any

from llamad.config.kinds import REPOSITORY_NAME
from llamad.daemon.api.access import Access, failed
from llamad.daemon.api.varlink import Peer
from llamad.daemon.jobs.downloads import Downloads
from llamad.daemon.sources.sources import Sources
from llamad.launch.wanted import Wanted
from llamad.policy.wording import problem
from llamad.tasks import spawn

Reply = dict[str, Any]


class DownloadApi:
    def __init__(self, access: Access, sources: Sources, downloads: Downloads) -> None:
        self._access, self._sources, self._downloads = access, sources, downloads
        self.methods = [self.pull, self.remove_download]

    async def pull(self, peer: Peer, name: str, env: dict[str, Any]) -> AsyncGenerator[tuple[Reply, bool], None]:
        self._access.authorize(peer)
        wanted, own_env = await self._download_named(name)
        if peer.uid not in (0, os.geteuid()):  # another hub could take a model's token, or swap its weights
            if "HF_ENDPOINT" in env:
                raise failed(name, "only root may set HF_ENDPOINT; use sudo, or set it under [env] in a model's file")
            env = {key: value for key, value in env.items() if key.upper() in ("HF_TOKEN", "HTTPS_PROXY")}
        job = spawn(self._downloads.fetch(wanted, {key: str(value) for key, value in env.items()} | own_env))
        while not (await asyncio.wait([job], timeout=0.2))[0]:
            yield {"download": self._downloads.under_way.get(wanted)}, True
        if error := job.result():
            raise failed(name, error)
        yield {}, False

    async def remove_download(self, peer: Peer, name: str) -> Reply:
        self._access.authorize(peer)
        wanted, _ = await self._download_named(name)
        if error := await self._downloads.remove(wanted, whole="/" in name and not wanted.part):
            raise failed(name, error)
        return {}

    async def _download_named(self, name: str) -> tuple[Wanted, dict[str, str]]:
        """Return the download that a repository's or a model's name means, with the variables that the model sets."""
        if "/" in name:
            repository, _, file = name.partition(":")
            if not REPOSITORY_NAME.fullmatch(repository if file.endswith(".gguf") else name):
                raise failed(name, "a repository is named org/repo or org/repo:QUANT")
            return Wanted.of(name), {}
        await self._access.model(name)
        await self._sources.refresh(name)
        model = self._access.listed(name)
        launch = model.versions.compiled.launch if model.versions.compiled else None
        if not (launch and launch.origin):
            raise failed(name, problem(model) or "it has no `hf`; give a repository as org/repo:QUANT")
        return launch.origin, launch.env
