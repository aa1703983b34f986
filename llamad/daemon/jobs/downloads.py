"""Runs each download in a process of its own, which under systemd is unprivileged and sandboxed."""

import asyncio
import contextlib
import json
import logging
import subprocess
from collections.abc import Mapping

from llamad.control.types import Download
from llamad.daemon.models.registry import Models
from llamad.daemon.sources.sources import Sources
from llamad.launch.wanted import Wanted
from llamad.policy import events
from llamad.policy.states import Model
from llamad.systemd import transient
from llamad.tasks import Signal, die_with_parent, python_command, spawn

log = logging.getLogger(__name__)

_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE")


class Downloads:
    def __init__(self, models: Models, sources: Sources) -> None:
        self._models, self._sources = models, sources
        self._jobs: dict[Wanted, asyncio.Task[str | None]] = {}
        self.under_way: dict[Wanted, Download] = {}
        self.changed = Signal()
        models.observers.append(self._observe)

    def _observe(self, before: Model, after: Model) -> None:
        """A running model goes on serving while the one that its edited file names is downloaded."""
        wanted, earlier = after.versions.undownloaded, before.versions.undownloaded
        if after.run and wanted and not (earlier and earlier.digest == wanted.digest):
            spawn(self._provide(after.name))

    async def fetch(self, wanted: Wanted, env: Mapping[str, str]) -> str | None:
        """Download it, or join the download that is under way. Returns why it failed. Cancelling leaves it running."""
        if wanted not in self._jobs:
            self._jobs[wanted] = spawn(self._fetch(wanted, env))
        return await asyncio.shield(self._jobs[wanted])

    async def before_start(self, name: str) -> None:
        """Download what a model's file names. A start waits only if it has no earlier version to run meanwhile."""
        versions = self._models[name].versions
        if versions.installed and versions.installed.download:
            await self._provide(name)
        elif versions.undownloaded and versions.undownloaded.download not in self._jobs:
            spawn(self._provide(name))

    async def _provide(self, name: str) -> None:
        while (launch := self._models[name].versions.undownloaded) and launch.download:
            self._models.post(name, events.DownloadProblem(None))
            error = await self.fetch(launch.download, launch.env)
            still = self._models[name].versions.undownloaded
            if still and still.digest == launch.digest:  # else it is here, or the file was edited meanwhile
                problem = f"cannot download {launch.download}: {error or 'try again'}"
                return self._models.post(name, events.DownloadProblem(problem))
        return None

    async def remove(self, wanted: Wanted, *, whole: bool) -> str | None:
        """Remove one download, or the whole repository. Returns why it failed."""
        for model in self._models:
            origin = model.run.launch.origin if model.run else None
            if origin and origin.repository == wanted.repository and (whole or wanted.part == origin.part):
                return f"{model.name} is running on it; stop that first"
        return await self._work("remove all" if whole else "remove", wanted, {})

    async def _fetch(self, wanted: Wanted, env: Mapping[str, str]) -> str | None:
        log.info("downloading %s", wanted)
        self.under_way[wanted] = Download(name=str(wanted), done_bytes=0, total_bytes=None)
        self.changed.notify()
        try:
            if error := await self._work("pull", wanted, env):
                log.error("cannot download %s: %s", wanted, error)
            else:
                log.info("downloaded %s", wanted)
            for model in self._models:
                lacking = model.versions.undownloaded.download if model.versions.undownloaded else None
                if lacking and lacking.repository == wanted.repository:
                    await self._sources.compile_again(model.name)
            return error
        finally:
            del self._jobs[wanted], self.under_way[wanted]
            self.changed.notify()

    async def _work(self, task: str, wanted: Wanted, env: Mapping[str, str]) -> str | None:
        layout = self._sources.layout
        passed = {name.upper(): value for name, value in env.items() if name.upper() in _VARIABLES}
        if "MODEL_ENDPOINT" in env:  # llama.cpp's name for it
            passed["HF_ENDPOINT"] = env["MODEL_ENDPOINT"]
        job = {"wanted": wanted, "cache": str(layout.hub), "task": task, "env": passed}
        command = python_command("llamad.hub.downloader")
        news: dict[str, object] = {}
        downloader = await asyncio.create_subprocess_exec(
            *(transient.as_downloader(command, layout.hub) if layout.systemd else command),
            stdin=subprocess.PIPE,  # since it holds the token
            stdout=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        assert downloader.stdin and downloader.stdout
        downloader.stdin.write(json.dumps(job).encode())
        downloader.stdin.close()
        async for line in downloader.stdout:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                news = dict(json.loads(line))
                done, total = int(str(news["done"])), int(str(news["total"]))
                self.under_way[wanted] = Download(name=str(wanted), done_bytes=done, total_bytes=total)
        await downloader.wait()
        return None if news.get("finished") else str(news.get("error", "the downloader ended; see the daemon's log"))
