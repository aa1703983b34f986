"""One model's settings in; its launch, or every problem with it, out."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from llamad.compiler import hub, keeping, listener, memory, options
from llamad.compiler.access import READ, SEARCH, WRITE, Account, Missing, group_ids, other_writer, trace
from llamad.compiler.files import Files, mount_points
from llamad.compiler.gpu import Gpus
from llamad.compiler.probes import Inconclusive, Probes, Target
from llamad.compiler.sandbox import Sandboxes
from llamad.compiler.secrets import plain_env, take_secrets
from llamad.compiler.serving import serving
from llamad.config.model import ModelConfig, stray_problem
from llamad.config.source import Entry
from llamad.engine import drift
from llamad.engine.arguments import Argument, carry, combination_problems, in_order, spell_all
from llamad.engine.build import Build
from llamad.engine.demand import names_devices, option_values, read_demand
from llamad.engine.gguf import Header
from llamad.engine.log import logs_prompts
from llamad.engine.program import SYSTEM_PATH, Stamp, command_words, find_libraries, stamp_if_any
from llamad.engine.wishes import Wishes, read_wishes
from llamad.generated import Store
from llamad.hardware import host
from llamad.hub.cache import Wanted
from llamad.layout import Layout
from llamad.plan import pinning
from llamad.plan.cards import CardMissing
from llamad.plan.launch import API_KEYS, TLS_KEY, Launch, Process
from llamad.plan.ledger import decide, empty_pools
from llamad.plan.mounts import Route
from llamad.plan.placement import Placement, Request
from llamad.problems import Invalid, Problem, errors
from llamad.systemd.directives import directive_problems

_GGUF_OPTIONS = {"mmproj": "a projector", "model-draft": "a model", "lora": "an adapter", "lora-scaled": "an adapter"}
# The server writes to these. A dry run would already empty a log, so it leaves them out.
_WRITTEN_OPTIONS = ("log-file", "slot-save-path", "log-prompts-dir", "lookup-cache-dynamic")
_LIKE_A_REPOSITORY = re.compile(r"[\w-]+/[\w.-]+(:\w+)?(?<!\.gguf)")
_CREDENTIAL_OPTIONS = {API_KEYS: "api-key-file", TLS_KEY: "ssl-key-file"}


@dataclass(frozen=True)
class Compiled:
    launch: Launch | None
    problems: list[Problem]
    missing: list[str] = field(default_factory=list)  # paths that a mount might bring
    inputs: dict[str, Stamp | None] = field(default_factory=dict)  # every path that was looked at
    inconclusive: bool = False
    requests: dict[str, Request] = field(default_factory=dict)  # by their basis
    card_fault: str | None = None
    card_late: bool = False
    why_cpu: str | None = None

    def request(self, launch: Launch | None) -> Request | None:
        return self.requests.get(launch.placement.basis) if launch and launch.placement else None


def compile_model(
    config: ModelConfig, layout: Layout, probes: Probes, placements: Sequence[Placement] = ()
) -> Compiled:
    """Blocks on the disk and on the binary. It goes on past a problem wherever there is more to find.

    It keeps the first of the placements that still holds, and otherwise places the model on an empty machine.
    """
    work = _Compilation(config, layout, probes, placements)
    launch = None
    with work.blaming(config.entry("model")):
        launch = work.run()
    problems = list(dict.fromkeys(work.problems))
    problems.sort(key=lambda problem: (problem.file != config.source.path, problem.line or 0))
    return Compiled(
        launch,
        problems,
        work.files.missing,
        work.files.inputs,
        work.inconclusive or work.gpus.late,
        {work.request.basis: work.request} if work.request else {},
        work.card_fault,
        work.gpus.late or bool(work.card_fault),
        work.gpus.why_cpu,
    )


class _Compilation:
    def __init__(self, config: ModelConfig, layout: Layout, probes: Probes, placements: Sequence[Placement]) -> None:
        self.config, self.layout, self.probes, self.placements = config, layout, probes, placements
        self.problems = list(config.problems)
        self.env = plain_env(config)
        service = [(name, value) for name, entry in config.service.items() for value in entry.value]
        self.command: list[str] = []
        self.program_routes: list[Route] = []
        self.headers: dict[str, list[tuple[Header, ...]]] = {}  # by option
        self.request: Request | None = None
        self.card_fault: str | None = None
        self.inconclusive = False
        self.origin: Wanted | None = None
        self.downloaded: str | None = None
        account = Account() if layout.systemd else Account.of(os.geteuid())
        self.user: Account | None = None
        with self.blaming(config.entry("user")):
            account = self._account(account)
        extra = [group for name, value in service if name == "SupplementaryGroups" for group in value.split()]
        account = replace(account, gids=account.gids.union(group_ids(extra).values()))
        self.files = Files(account, self.user.home if self.user else None, sandboxed=layout.systemd)
        self.sandboxes = Sandboxes(layout, self.user, self.env, service)
        self.gpus = Gpus(config, probes, self._program_under, sandboxed=layout.systemd)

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
        config = self.config
        self.problems += directive_problems(config.service, sandboxed=self.layout.systemd)
        build = None
        if "binary" not in config.refused and config.source.text.strip():
            with self.blaming(config.entry("binary")):
                self._find_program()
                build = self.probes.build(self._program_under(pinning.NONE))
        if build:
            with self.blaming(config.entry("gpu")):
                self.gpus.resolve()
        self.problems += [stray_problem(entry, build.names() if build else []) for entry in config.strays]
        wishes = read_wishes(config, build or Build([], reads_ini=False), self.problems)
        self.problems += combination_problems(wishes)
        endpoint = listener.endpoint(config, wishes, self.layout, self.problems)
        secrets = take_secrets(config, wishes, self.files, self.problems)
        if not build:
            self._model()
            return None
        digest = options.digest(config, wishes, secrets)
        if config["hf"]:
            self.origin, self.downloaded = hub.resolve(config.entry("hf"), wishes, self.files, self.layout.hub)
        mlock = drift.locks_memory(wishes)
        drift.translate(wishes, build, self.problems)
        arguments = self._user_arguments(wishes, build)
        # The model comes after the dry run, whose answer then holds for every model with these options.
        own = self._model() | options.listening(endpoint)
        arguments += self._default_arguments(wishes, build)
        pin, placement, given = pinning.NONE, None, option_values(arguments, build, self.env)
        served = serving(config, given, self.problems)
        if not errors(self.problems):
            with self.blaming(config.entry("gpu")):
                pin, placement, chosen = self._place(given, build, own.get("model"))
                arguments, own = [item for item in arguments if item.key not in chosen], own | chosen
        shared = []
        if keeping.keeps_contexts(config, given, build, served, self.problems):
            key = keeping.context_key(
                config, given | own, self.env, build, self.request.demand if self.request else None
            )
            served, own["slot-save-path"] = replace(served, context_key=key), str(self.layout.contexts(config.name))
            shared = [
                Route(str(folder(config.name)), writable=True)
                for folder in (self.layout.contexts, self.layout.ram_contexts)
            ]
        for secret in secrets.credentials:
            own[_CREDENTIAL_OPTIONS[secret]] = str(self.layout.credential(config.name, secret))
        for key, value in own.items():
            if key in build:
                arguments.append(Argument(key, (build.options[key].on[-1], value), config.entry(key)))
            else:
                self.problems.append(config.entry(key).problem(f"this build of llama-server has no --{key}"))
        if errors(self.problems):
            return None
        ini, words = carry(in_order(arguments), build)
        sandbox = self.sandboxes.server(config.name, self.files.routes + shared, pin)
        process = Process([*self.command, *words], ini, sandbox, mlock, secrets.credentials, secrets.env)
        on_one_address = bool(endpoint.port) and endpoint.address not in ("127.0.0.1", "::1")
        return Launch(
            name=config.name,
            source=str(config.source.path),
            texts=[config.source.text, config.defaults_text],
            stamps=self.files.stamps,
            digest=digest,
            process=process,
            endpoint=endpoint,
            served_as=listener.served_as(config),
            names=listener.claim(config).names,
            drain_seconds=config["drain-timeout"],
            reads_ini=build.reads_ini,
            needs_network=on_one_address or not wishes.keys().isdisjoint(["rpc", "hf-repo-draft", "mmproj-url"]),
            shares_port="reuse-port" not in build,
            mounts=mount_points(self.files.routes),
            gpus=placement.cards if placement else [],
            placement=placement,
            why_cpu=self.gpus.why_cpu,
            serving=served,
            logs_prompts=logs_prompts(given, self.env, build),
            origin=self.origin,
            needs_download=bool(self.origin and not self.downloaded),
        )

    def _find_program(self) -> None:
        search_path = SYSTEM_PATH if self.layout.systemd else os.environ.get("PATH", SYSTEM_PATH)
        try:
            path, *words = command_words(self.config["binary"], search_path)
        except Invalid:  # so that installing one is noticed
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
        self._refuse_if_replaceable(self.files.routes)
        self.command, self.program_routes = [real, *words], list(self.files.routes)

    def _refuse_if_replaceable(self, routes: list[Route]) -> None:
        if os.geteuid() == 0 and not self.layout.systemd and self.files.account.uid == 0:
            for route in routes:
                if writer := other_writer(route.real):
                    message = f"with no sandbox, root does not run {route.real}, which {writer} could replace"
                    raise Invalid(message, "set `user`, or run llamad as an ordinary user")

    def _program_under(self, pin: pinning.Pin) -> Target:
        return self.sandboxes.probe(self.command, self.program_routes, pin)

    def _model(self) -> dict[str, str]:
        config = self.config
        if config["model"] and config["hf"]:
            self.problems.append(config.entry("hf").problem("both `model` and `hf` are set", "keep one of them"))
        elif config["hf"]:
            if self.downloaded:
                with self.blaming(config.entry("hf")):
                    self.headers["model"] = [self.files.need_gguf(self.downloaded, "a model")]
            return {"model": self.downloaded or "(not downloaded yet)"}
        elif config["model"]:
            with self.blaming(config.entry("model")):
                path = self.files.absolute(config["model"], config.entry("model"))
                if _LIKE_A_REPOSITORY.fullmatch(config["model"]) and not os.path.lexists(path):
                    raise Invalid(f"{path} does not exist", "give a Hugging Face repository as `hf`, not `model`")
                self.headers["model"] = [self.files.need_gguf(path, "a model")]
                return {"model": path}
        elif not config.source.syntax_errors and not config.refused & {"model", "hf"}:
            self.problems.append(config.entry("model").problem("no model is set", 'add model = "/path/to/file.gguf"'))
        return {}

    def _place_path(self, key: str, entry: Entry, written: str) -> str:
        path = self.files.absolute(written, entry)
        if key in _GGUF_OPTIONS:
            self.headers.setdefault(key, []).append(self.files.need_gguf(path, _GGUF_OPTIONS[key]))
        elif key in _WRITTEN_OPTIONS:
            try:
                self.files.need(path, READ | WRITE, folder_ok=True)
            except Missing as fault:
                raise Invalid(fault.message, "create it, owned by the account in `user`") from None
        else:
            self.files.need(path, folder_ok=True)
        return path

    def _user_arguments(self, wishes: Wishes, build: Build) -> list[Argument]:
        kind = {key: wishes.pop(key) for key in ("spec-type",) if key in wishes}
        arguments = spell_all(wishes, build, self._place_path, self.problems)
        # The draft model's header has been read by now, and it decides the type of speculation.
        wishes.update(kind)
        is_head = any(shards[0].is_draft_head for shards in self.headers.get("model-draft", []))
        options.turn_on_draft(wishes, build, is_head=is_head)
        kind = {key: wishes[key] for key in ("spec-type",) if key in wishes}
        arguments += spell_all(kind, build, self._place_path, self.problems)
        tried = [argument for argument in arguments if argument.key not in _WRITTEN_OPTIONS]
        # Waking a card takes far longer than the rest, so only arguments that name one get to see it.
        needs_cards = names_devices(option_values(tried, build, {}))
        if not (needs_cards and self.card_fault):
            target = self.sandboxes.probe(
                self.command, self.files.routes, self.gpus.pin if needs_cards else pinning.NONE
            )
            with self.blaming(Entry(self.config.source, ("server",), None)):
                self.problems += self.probes.dry_run(target, build, tried)
        self.problems += options.environment_problems(self.config, wishes, build)
        return arguments

    def _default_arguments(self, wishes: Wishes, build: Build) -> list[Argument]:
        header = self.headers["model"][0][0] if "model" in self.headers else None
        defaults = options.defaults(self.config, wishes, build, header)
        unset = {key: wish for key, wish in defaults.items() if build.options[key].env not in self.env}
        return spell_all(unset, build, self._place_path, self.problems)

    def _place(
        self, given: dict[str, str], build: Build, path: str | None
    ) -> tuple[pinning.Pin, Placement, dict[str, str]]:
        """Also the options that llamad adds for it."""
        gpus, name = self.gpus, self.config.name
        masks = [self.env.get(mask) for mask in pinning.MASKS]
        learned = Store(self.layout).learned(name, memory.digest(self.files.stamps, masks))
        gpus.narrow(given, learned.ran_on)
        demand = read_demand(given, self.headers, build)
        if demand and path and not demand.shape.known:
            demand = memory.with_measured_cache(demand, path, self._fit_params)
        trusted = gpus.mapped and "GGML_CUDA_ENABLE_UNIFIED_MEMORY" not in self.env
        request = self.request = memory.request_for(
            name, demand, given, gpus.offers, learned, may_choose=gpus.may_choose, trusted=trusted
        )
        placement = next((known for known in self.placements if known.basis == request.basis), None)
        placement = placement or decide(request, [], empty_pools(request.cards, host.memory().total))
        pin = gpus.pin_for(placement.cards)
        chosen = dict(placement.options)
        # With --device a missing card is an error. Without it, the model would run on the CPU in silence.
        if (pin.names and "rpc" not in given) or self.config["gpu"] == "none":
            chosen["device"] = ",".join(pin.names) or "none"
        if "kv-unified-per-slot" in given or "fit-ctx" in given:
            chosen.pop("ctx-size", None)
        open_keys = {key for key in chosen if key not in given or key == "n-gpu-layers"}
        return pin, placement, {key: value for key, value in chosen.items() if key in open_keys and key in build}

    def _fit_params(self, words: list[str]) -> str:
        """Its output, or nothing where it does not come with the binary."""
        tool = os.path.join(os.path.dirname(self.command[0]), "llama-fit-params")
        try:
            routes = [
                trace(path)[0] for path in (tool, *find_libraries(tool, self.env.get("LD_LIBRARY_PATH", "")).files)
            ]
            self._refuse_if_replaceable(routes)
            return self.probes.output(self.sandboxes.probe([tool], self.files.routes + routes, pinning.NONE), words)
        except Invalid:
            return ""
