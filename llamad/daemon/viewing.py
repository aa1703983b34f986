"""A model's files and its log, as one user may see them on a screen that stays open."""

import contextlib
import os
import re
import time
from collections.abc import AsyncGenerator

from llamad.compiler.access import READ, SEARCH, Account, trace
from llamad.config.source import SECRET_ENDINGS
from llamad.control.types import File
from llamad.daemon.runner import Runner
from llamad.daemon.state import Model
from llamad.daemon.varlink import Peer
from llamad.generated import texts
from llamad.layout import Layout
from llamad.llamacpp.log import without_prompts
from llamad.problems import Invalid, without_passwords

_TAIL_LINES = 200
_HIDDEN = "(hidden)"
# Up to the next key or table, since a list or a string may run over several lines.
_SECRET = re.compile(
    rf"""(?imsx) ( (?:{SECRET_ENDINGS}) ["']? [ \t]* = [ \t]* )
    .*? (?= \n [ \t]* (?: \[\w | [\w"'.-]+ [ \t]* = [^=\n] ) | \s*\Z )"""
)
_WITHHELD = "Its verbose log holds prompts, so it is not shown here. Use `llamad logs`."


def files(model: Model, layout: Layout, peer: Peer) -> list[File]:
    """Blocks on the disk."""
    found = []
    if model.config:
        source = model.config.source
        text = _masked(source.text, model) if _may_read(str(source.path), peer) else None
        found.append(File(path=str(source.path), text=text))
    generated = texts(model.launch, layout) if model.launch else {}
    return found + [File(path=str(path), text=_masked(text, model)) for path, text in generated.items()]


def _may_read(path: str, peer: Peer) -> bool:
    account = Account(uid=peer.uid, gids=peer.gids)
    with contextlib.suppress(Invalid, OSError):
        route, status = trace(path)
        on_the_way = all(account.may(folder, os.stat(folder), SEARCH) for folder in route.closed)
        return on_the_way and account.may(route.real, status, READ)
    return False


def _masked(text: str, model: Model) -> str:
    process = model.launch.process if model.launch else None
    for secret in [*process.secret_env.values(), *"\n".join(process.credentials.values()).split()] if process else []:
        text = text.replace(secret, _HIDDEN) if len(secret) >= 6 else text
    return _SECRET.sub(rf"\1{_HIDDEN}", without_passwords(text))


async def tail(model: Model, runner: Runner) -> AsyncGenerator[str, None]:
    """From the latest start on: what came before may have been verbose."""
    since = model.run.began if model.run else time.time()
    said = None
    async with contextlib.aclosing(runner.messages(model.name, since, _TAIL_LINES)) as lines:
        async for line in lines:
            run = model.run
            launch = run.launch if run else model.launch
            if run and not (run.loaded_at or run.fallback):  # it has never had a request
                yield line
            elif launch and launch.logs_prompts:
                if said != _WITHHELD:
                    yield (said := _WITHHELD)
            elif shown := without_prompts(line):
                yield (said := shown)
