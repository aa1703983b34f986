"""Runs each download in a process of its own, which under systemd is unprivileged and sandboxed."""

import asyncio
import contextlib
import json
import logging
import subprocess
from collections.abc import Mapping

from llamad.control.types import Download
from llamad.daemon.state import Model, State
from llamad.daemon.sync import Sync
from llamad.launch.wanted import Wanted
from llamad.systemd import transient
from llamad.tasks import die_with_parent, python_command, spawn

log = logging.getLogger(__name__)

_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE")


class Downloads:
    def __init__(self, state: State, sync: Sync) -> None:
        self._state, self._sync = state, sync
        self._jobs: dict[Wanted, asyncio.Task[str | None]] = {}

    async def fetch(self, wanted: Wanted, env: Mapping[str, str]) -> str | None:
        """Says why it failed. It joins a download that is under way, and leaves that running when it is cancelled."""
        if wanted not in self._jobs:
            self._jobs[wanted] = spawn(self._fetch(wanted, env))
        error = await asyncio.shield(self._jobs[wanted])
        for model in list(self._state.models.values()):
            lacking = model.undownloaded.download if model.undownloaded else None
            if lacking and lacking.repository == wanted.repository:
                await self._sync.compile_again(model)
        return error

    async def provide(self, model: Model) -> None:
        """What its file names, if that is not here yet. A failure becomes the model's problem."""
        while (launch := model.undownloaded) and launch.download:
            model.download_fault = None
            error = await self.fetch(launch.download, launch.env)
            if model.undownloaded and model.undownloaded.digest == launch.digest:  # else it was edited meanwhile
                model.download_fault = (launch.digest, f"cannot download {launch.download}: {error or 'try again'}")
                return self._state.notify()
        return None

    async def before_start(self, model: Model) -> None:
        """A start waits only if it has no earlier version to run meanwhile."""
        if model.launch and model.launch.download:
            await self.provide(model)
        else:
            self.provide_meanwhile(model)

    def provide_meanwhile(self, model: Model) -> None:
        if model.undownloaded and model.undownloaded.download not in self._jobs:
            spawn(self.provide(model))

    async def remove(self, wanted: Wanted, *, whole: bool) -> str | None:
        """One download, or the whole repository. Says why it failed."""
        for model in self._state.models.values():
            origin = model.current.launch.origin if model.current else None
            if origin and origin.repository == wanted.repository and (whole or wanted.part == origin.part):
                return f"{model.name} is running on it; stop that first"
        return await self._work("remove all" if whole else "remove", wanted, {})

    async def _fetch(self, wanted: Wanted, env: Mapping[str, str]) -> str | None:
        log.info("downloading %s", wanted)
        self._state.downloads[wanted] = Download(name=str(wanted), done_bytes=0, total_bytes=None)
        self._state.notify()
        try:
            error = await self._work("pull", wanted, env)
        finally:
            del self._jobs[wanted], self._state.downloads[wanted]
            self._state.notify()
        if error:
            log.error("cannot download %s: %s", wanted, error)
        else:
            log.info("downloaded %s", wanted)
        return error

    async def _work(self, task: str, wanted: Wanted, env: Mapping[str, str]) -> str | None:
        layout = self._state.layout
        passed = {name.upper(): value for name, value in env.items() if name.upper() in _VARIABLES}
        if "MODEL_ENDPOINT" in env:  # llama.cpp's name for it
            passed["HF_ENDPOINT"] = env["MODEL_ENDPOINT"]
        job = {"wanted": wanted, "cache": str(layout.hub), "task": task, "env": passed}
        command = python_command("llamad.hub.downloader")
        news: dict[str, object] = {}
        worker = await asyncio.create_subprocess_exec(
            *(transient.as_downloader(command, layout.hub) if layout.systemd else command),
            stdin=subprocess.PIPE,  # since it holds the token
            stdout=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        assert worker.stdin and worker.stdout
        worker.stdin.write(json.dumps(job).encode())
        worker.stdin.close()
        async for line in worker.stdout:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                news = dict(json.loads(line))
                done, total = int(str(news["done"])), int(str(news["total"]))
                self._state.downloads[wanted] = Download(name=str(wanted), done_bytes=done, total_bytes=total)
        await worker.wait()
        return None if news.get("finished") else str(news.get("error", "the downloader ended; see the daemon's log"))
