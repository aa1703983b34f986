"""A model's files and its log, as one user may see them on a screen that stays open."""

import contextlib
import os
import re
import time
from collections.abc import AsyncGenerator

from llamad.compiler.access import READ, SEARCH, Account, trace
from llamad.config.model import ModelConfig
from llamad.config.source import SECRET_ENDINGS
from llamad.control.types import File
from llamad.daemon.models.registry import Models
from llamad.generated import texts
from llamad.layout import Layout
from llamad.llamacpp.log import without_prompts
from llamad.policy.states import Model, Run
from llamad.problems import Invalid, without_passwords
from llamad.runners.base import Runner

_TAIL_LINES = 200
_HIDDEN = "(hidden)"
# Up to the next key or table, since a list or a string may run over several lines.
_SECRET = re.compile(
    rf"""(?imsx) ( (?:{SECRET_ENDINGS}) ["']? [ \t]* = [ \t]* )
    .*? (?= \n [ \t]* (?: \[\w | [\w"'.-]+ [ \t]* = [^=\n] ) | \s*\Z )"""
)
_WITHHELD = "Its verbose log holds prompts, so it is not shown here. Use `llamad logs`."


def files(model: Model, config: ModelConfig | None, layout: Layout, reader: Account) -> list[File]:
    """Return its TOML and what is generated from it. This blocks on the disk."""
    found, installed = [], model.versions.installed
    if config:
        source = config.source
        text = _masked(source.text, model) if _may_read(str(source.path), reader) else None
        found.append(File(path=str(source.path), text=text))
    generated = texts(installed, layout) if installed else {}
    return found + [File(path=str(path), text=_masked(text, model)) for path, text in generated.items()]


def _may_read(path: str, account: Account) -> bool:
    with contextlib.suppress(Invalid, OSError):
        route, status = trace(path)
        on_the_way = all(account.may(folder, os.stat(folder), SEARCH) for folder in route.closed)
        return on_the_way and account.may(route.real, status, READ)
    return False


def _masked(text: str, model: Model) -> str:
    process = model.versions.installed.process if model.versions.installed else None
    for secret in [*process.secret_env.values(), *"\n".join(process.credentials.values()).split()] if process else []:
        text = text.replace(secret, _HIDDEN) if len(secret) >= 6 else text
    return _SECRET.sub(rf"\1{_HIDDEN}", without_passwords(text))


async def tail(name: str, models: Models, runner: Runner) -> AsyncGenerator[str, None]:
    """Yield the log from the latest start on, since what came before may have been verbose."""
    latest = _latest_run(models[name])
    said = None
    async with contextlib.aclosing(
        runner.messages(name, latest.began if latest else time.time(), _TAIL_LINES)
    ) as lines:
        async for line in lines:
            run, versions = _latest_run(models[name]), models[name].versions
            launch = run.launch if run else versions.installed
            if run and not (run.loaded_at or versions.rollback):  # it has never had a request
                yield line
            elif launch and launch.logs_prompts:
                if said != _WITHHELD:
                    yield (said := _WITHHELD)
            elif shown := without_prompts(line):
                yield (said := shown)


def _latest_run(model: Model) -> Run | None:
    return model.failure.run if model.failure else model.run
