"""Rewrites what earlier releases stored, once, when the daemon starts. No other code knows their formats.

1.0.0 wrote plain JSON with no version, and its digests hashed Python's repr of the values. Each file says by itself
whether it is done, and a model's launch.json comes last, so a daemon that is killed on the way loses nothing.
"""

import asyncio
import contextlib
import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamad import stored
from llamad.compiler.compiled import Compiled
from llamad.compiler.memory import files_digest
from llamad.compiler.options import settings_digest
from llamad.compiler.probes import Probes
from llamad.compiler.secrets import plain_env
from llamad.config.folder import HostConfig
from llamad.config.model import ModelConfig
from llamad.config.source import Source
from llamad.control import address
from llamad.control.conversations import Conversation, empty_chain
from llamad.daemon.conversations.mover import settings_key
from llamad.daemon.conversations.store import Saved
from llamad.daemon.observe.tally import Tally
from llamad.daemon.sources.compiling import config_of
from llamad.generated import Learned, Rejection
from llamad.launch.launch import Launch
from llamad.launch.pinning import MASKS
from llamad.layout import Layout
from llamad.llamacpp.identity import Identity, stamps_under
from llamad.memory.placement import Placement
from llamad.policy.record import Record
from llamad.policy.states import Run
from llamad.servers.kinds import compile_model
from llamad.tasks import in_thread
from llamad.writing import write

log = logging.getLogger(__name__)

# A compile blocks on a dead mount. Without one, a model only loses its saved conversations and looks outdated.
_COMPILE_SECONDS = 10
_RUN_FIELDS = ("stamps", "began", "invocation", "restarts", "loaded_at", "warning", "spill", "measured")


async def migrate(layout: Layout, probes: Probes) -> None:
    if not layout.systemd:
        _split_user_state()
        shutil.rmtree(layout.records, ignore_errors=True)  # their processes ended with the daemon that wrote them
    migration = _Migration(layout, probes)
    launches = {}
    for path, data in _unversioned(*layout.state.glob("*/launch.json")):
        with _forgiving(path):
            launches[path.parent.name] = stored.decode(data, Launch)
            migration.learned(launches[path.parent.name])
    await migration.conversations(launches)
    await migration.runs()
    for name, launch in launches.items():
        with _forgiving(layout.model_state(name)):
            await migration.model(launch)
    simple: dict[Path, Any] = dict.fromkeys(layout.counters.glob("*.json"), Tally)
    for path, data in _unversioned(*(simple := simple | {layout.disk_writes: list[tuple[float, int]]})):
        with _forgiving(path):
            _store(path, stored.decode(data, simple[path]))


class _Migration:
    def __init__(self, layout: Layout, probes: Probes) -> None:
        self._layout, self._probes = layout, probes
        self._running = {path.stem for path in layout.records.glob("*.json")}
        self._in_use = set(self._running)  # and the models that have saved conversations

    async def _compile(self, config: ModelConfig, *placements: Placement) -> Compiled | None:
        with contextlib.suppress(TimeoutError):
            work = in_thread(compile_model, config, self._layout, self._probes, placements)
            return await asyncio.wait_for(work, _COMPILE_SECONDS)
        return None

    async def _launch(self, old: Launch) -> Launch:
        """Give a launch today's digests. Two of them take a compile, which a stopped model gets at its start anyway."""
        config = config_of(old)
        launch = replace(old, digest=settings_digest(config, old.process.credentials))
        first = await self._compile(config) if old.name in self._in_use and old.placement else None
        if not (
            old.placement and first and first.launch and first.launch.placement and first.launch.stamps == old.stamps
        ):
            return launch
        placement = replace(old.placement, basis=first.launch.placement.basis)
        placed = await self._compile(config, placement)
        key = placed.launch.serving.context_key if placed and placed.launch else old.serving.context_key
        return replace(launch, placement=placement, serving=replace(old.serving, context_key=key))

    def learned(self, old: Launch) -> None:
        for path, data in _unversioned(self._layout.model_state(old.name) / "learned.json"):
            learned, env = stored.decode(data, Learned), plain_env(config_of(old))
            if learned.files == _old_digest(old.stamps, [env.get(mask) for mask in MASKS] + old.workers):
                learned = learned._replace(files=files_digest(old.stamps, env, old.workers))
            _store(path, learned, 0o644)

    async def conversations(self, launches: dict[str, Launch]) -> None:
        """1.0.0 did not record what a process had really loaded. So one is kept only if nothing can have differed."""
        records = self._layout.conversation_records
        for path, rows in _unversioned(self._layout.runtime / "contexts.json"):
            with _forgiving(path):
                records.mkdir(mode=0o700, exist_ok=True)
                for row in rows:
                    old = launches.get(row["model"])
                    if not old or row["key"] != _old_digest(old.serving.context_key, old.stamps):
                        continue
                    identity = Identity(stamps_under("", old.stamps), [], {})
                    if not (identity.has_changed_since(row["at"]) or self._has_overrides(old.name)):
                        self._in_use.add(old.name)
                        key = settings_key(await self._launch(old)) or ""
                        _store(records / f"{row['name']}.json", _saved(row, key, stored.digest(identity)))
            path.unlink(missing_ok=True)
        # An attempt that was interrupted may have migrated them already.
        for path in records.glob("*.json") if launches else []:
            if saved := stored.load(path, Saved):
                self._in_use.add(saved.model)

    def _has_overrides(self, name: str) -> bool:
        ours = self._layout.drop_in(name)
        others = [path for path in ours.parent.glob("*.conf") if path != ours]
        return any(word in path.read_text(errors="replace") for path in others for word in ("Env", "Exec", "Bind"))

    async def runs(self) -> None:
        """A model's record now also says whether it is on demand, and whether it resumes after a pause or a trial."""
        layout = self._layout
        pauses, trials = list(_unversioned(layout.pauses)), list(_unversioned(layout.trial_mark))
        resuming: set[str] = set()
        with _forgiving(layout.pauses):
            resuming |= {name for _, (_, pinned) in pauses for name in pinned}
            resuming |= {name for _, (name, was_pinned) in trials if was_pinned}
        for path, data in _unversioned(*layout.records.glob("*.json")):
            with _forgiving(path):
                name = path.stem
                launch = await self._launch(stored.decode(data["launch"], Launch))
                rollback = data["fallback"] and await self._launch(stored.decode(data["fallback"], Launch))
                run = Run(launch, **{field: data[field] for field in _RUN_FIELDS})
                is_stopping = data["stopped_on_purpose"] or name in resuming
                on_demand = (layout.runtime / "on-demand" / name).exists()
                _store(path, Record(run, None, rollback, on_demand, is_stopping, resumes=name in resuming))
        with _forgiving(layout.pauses):
            for name in resuming if layout.systemd else []:
                if not (path := layout.records / f"{name}.json").exists():
                    _store(path, Record(resumes=True))
            for path, (first, _) in pauses + trials:  # the reasons of the pause, or the name of the measured model
                _store(path, first)
        shutil.rmtree(layout.runtime / "on-demand", ignore_errors=True)

    async def model(self, old: Launch) -> None:
        folder, source = self._layout.model_state(old.name), Path(old.source)
        for path, (_, cause) in _unversioned(folder / "rejected.json"):
            # The digest of what was rejected cannot be translated. 1.0.0 deleted it at any real edit, so it is what
            # the file says, unless that may have been edited while no daemon ran.
            is_unedited = source.exists() and source.stat().st_mtime <= path.stat().st_mtime
            config = ModelConfig.read(old.name, Source.read(source), HostConfig.read(source.parent).defaults)
            compiled = await self._compile(config) if is_unedited or old.name in self._running else None
            _store(path, Rejection([compiled.launch.version] if compiled and compiled.launch else [], str(cause)))
        launch = await self._launch(old)
        _store(folder / "placement.json", launch.placement, 0o644)
        _store(folder / "launch.json", launch)


def _split_user_state() -> None:
    """Under `llamad run`, 1.0.0 kept the models of every config folder in one state folder."""
    home = Path(address.user_state())
    for path, data in _unversioned(*home.glob("models/*/launch.json")):
        with _forgiving(path):
            target = Layout.foreground(Path(data["source"]).parent).model_state(path.parent.name)
            target.parent.mkdir(parents=True, exist_ok=True)
            old, new = (json.dumps(str(folder)).strip('"') for folder in (path.parent, target))
            write({path: (json.dumps(data).replace(old, new), 0o600)})
            path.parent.rename(target)
    for defaults in home.glob("models/.defaults/*.toml"):  # each is named for its config folder already
        with _forgiving(defaults):
            target = home / "folders" / defaults.stem / defaults.relative_to(home)
            target.parent.mkdir(parents=True, exist_ok=True)
            defaults.rename(target)
    shutil.rmtree(home / "units", ignore_errors=True)  # it is generated again


def _unversioned(*paths: Path) -> Iterator[tuple[Path, Any]]:
    """Yield those of the files that 1.0.0 wrote, with their contents."""
    for path in paths:
        try:
            data = json.loads(path.read_bytes())
        except (OSError, ValueError):
            continue
        if not (isinstance(data, dict) and "version" in data):
            yield path, data


@contextlib.contextmanager
def _forgiving(path: Path) -> Iterator[None]:
    """A damaged file must not keep the daemon from starting."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        log.warning("cannot take over %s from the earlier release: %r", path, error)


def _store(path: Path, value: object, mode: int = 0o600) -> None:
    write({path: (stored.encode(value), mode)})


def _old_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _saved(row: dict[str, Any], key: str, identity: str) -> Saved:
    """1.0.0 did not know what a conversation said, so it has no digests, and its model's next start restores it."""
    conversation = Conversation(chain=empty_chain(""), prompt_tokens=row["tokens"], reply_tokens=0)
    return Saved(
        row["model"], key, row["in_ram"], conversation, row["name"], row["build"], identity, row["size"], row["at"]
    )
