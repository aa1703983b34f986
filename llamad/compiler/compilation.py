"""The steps that every kind of server is compiled with: its account, program, sandbox, cards and problems."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from llamad.compiler import listener
from llamad.compiler.access import READ, SEARCH, Account, group_ids, other_writer
from llamad.compiler.files import Files, mount_points
from llamad.compiler.gpu import Gpus
from llamad.compiler.options import settings_digest
from llamad.compiler.probes import Inconclusive, Probes, Target
from llamad.compiler.sandbox import Sandboxes
from llamad.compiler.secrets import plain_env
from llamad.config.model import ModelConfig, stray_problem
from llamad.config.source import Entry
from llamad.launch import pinning
from llamad.launch.launch import Launch, Process
from llamad.launch.mounts import FilePath
from llamad.layout import Layout
from llamad.llamacpp.build import Build
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.program import command_words, find_libraries, stamp_if_any
from llamad.memory.cards import CardMissing
from llamad.memory.placement import Need, Placement
from llamad.problems import Invalid


@dataclass(frozen=True)
class Facts:
    """The details of a llama-server's launch that are needed to run it in another way, as `llamad tune` does."""

    build: Build
    program: Target
    options: dict[str, str]  # as the server gets them, by key
    written: dict[str, str]  # by key, the name that the model's own file uses for the option


class Compilation:
    """The work of compiling one model's file. Each kind of server has a subclass that implements `run`."""

    def __init__(self, config: ModelConfig, layout: Layout, probes: Probes, placements: Sequence[Placement]) -> None:
        self.config, self.layout, self.probes, self.placements = config, layout, probes, placements
        self.problems = list(config.problems)
        self.env = plain_env(config)
        service = [(name, value) for name, entry in config.service.items() for value in entry.value]
        self.command: list[str] = []
        self.program_routes: list[FilePath] = []
        self.facts: Facts | None = None
        self.need: Need | None = None
        self.card_fault: str | None = None
        self.inconclusive = False
        self.client_keys: list[str] | None = None
        account = Account() if layout.systemd else Account.of(os.geteuid())
        self.user: Account | None = None
        with self.blaming(config.entry("user")):
            account = self._account(account)
        extra = [group for name, value in service if name == "SupplementaryGroups" for group in value.split()]
        account = replace(account, gids=account.gids.union(group_ids(extra).values()))
        self.files = Files(account, self.user.home if self.user else None, sandboxed=layout.systemd)
        self.sandboxes = Sandboxes(config.name, layout, probes, self.user, self.env, service)
        self.gpus = Gpus(config, probes, self.program_under, sandboxed=layout.systemd)

    @contextlib.contextmanager
    def blaming(self, entry: Entry) -> Iterator[None]:
        """Record a fault as a problem of this entry, and carry on after the block."""
        try:
            yield
        except Invalid as fault:
            self.problems.append(entry.blame(fault))
            self.inconclusive |= isinstance(fault, Inconclusive | CardMissing)
            if isinstance(fault, CardMissing):
                self.card_fault = str(fault)
        except OSError as error:  # a file went away between two looks at it
            self.problems.append(entry.problem(f"cannot read {error.filename}: {error.strerror}", "try again"))

    def _account(self, default: Account) -> Account:
        if not self.config["user"]:
            return default
        self.user = Account.of(self.config["user"])
        if self.layout.systemd and self.user.uid == 0:
            raise Invalid("a model does not run as root", "remove `user`, and make its files readable with chmod o+r")
        if not self.layout.systemd and default.uid not in (0, self.user.uid):
            raise Invalid(f"without root, llamad cannot run a model as {self.user.name}", "remove `user`")
        return self.user

    def run(self) -> Launch | None:
        raise NotImplementedError

    def refuse_all_but(self, names: Collection[str], what: str) -> None:
        """Report each setting or table in the model's own file that is not in `names`.

        Those in [defaults] are not reported, because they are meant for ordinary models.
        """
        config = self.config
        own = {name: entry for name, entry in config.settings.items() if entry.source is config.source}
        tables = {"server": config.server, "env": config.env.values(), "service": config.service.values()}
        for name, entries in (tables | {"variants": config.variants}).items():
            if first := next((entry for entry in entries if entry.source is config.source), None):
                own[name] = first
        self.problems += [stray_problem(entry, []) for entry in config.strays]
        for name in own.keys() - set(names):
            self.problems.append(own[name].problem(f"`{name}` does not apply to {what}", "remove it"))

    def launch(self, process: Process, endpoint: Endpoint) -> Launch:
        """Return a launch with the fields that every kind of server has."""
        config = self.config
        on_one_address = bool(endpoint.port) and endpoint.address not in ("127.0.0.1", "::1")
        return Launch(
            name=config.name,
            source=str(config.source.path),
            texts=[config.source.text, config.defaults_text],
            stamps=self.files.stamps,
            digest=settings_digest(config, process.credentials),
            process=process,
            endpoint=endpoint,
            served_as=listener.served_as(config),
            names=listener.claim(config).names,
            drain_seconds=config["drain-timeout"],
            needs_network=on_one_address,
            reads_ini=False,
            shares_port=False,
            gpus=[],
            logs_prompts=False,
            mounts=mount_points(self.files.routes),
            why_cpu=self.gpus.why_cpu,
        )

    def find_program(self, binary: list[str] | None) -> None:
        """Find the binary and its libraries, check that the model may use them, and set `self.command`."""
        search_path = self.layout.search_path
        try:
            path, *words = command_words(binary, search_path)
        except Invalid:  # watch the PATH, so that a binary that is installed later is noticed
            self.files.inputs |= {folder: stamp_if_any(folder) for folder in search_path.split(":")}
            raise
        # By its real path, which is where it looks for its libraries.
        real = self.files.need(self.files.absolute(path, self.config.entry("binary")), READ | SEARCH).real
        self.files.routes[-1] = replace(self.files.routes[-1], links=())
        libraries = find_libraries(real, self.env.get("LD_LIBRARY_PATH", ""))
        for library, asker in libraries.files.items():
            self.files.need(library, folder_ok=True, chosen_by=os.stat(asker).st_uid)
        if libraries.unsearched:
            folders = [self.env.get("LD_LIBRARY_PATH"), *libraries.unsearched]
            self.env["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        self.refuse_if_replaceable(self.files.routes)
        self.command, self.program_routes = [real, *words], list(self.files.routes)

    def refuse_if_replaceable(self, routes: list[FilePath]) -> None:
        if os.geteuid() == 0 and not self.layout.systemd and self.files.account.uid == 0:
            for route in routes:
                if writer := other_writer(route.real):
                    message = f"with no sandbox, root does not run {route.real}, which {writer} could replace"
                    raise Invalid(message, "set `user`, or run llamad as an ordinary user")

    def program_under(self, pin: pinning.Pin) -> Target:
        """Return the program as a probe would run it, with only the cards of this pin."""
        return self.sandboxes.probe(self.command, self.program_routes, pin)
