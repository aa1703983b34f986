"""One model's settings in; its launch, or every problem with it, out."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from llamad.compiler import gpu, listener, options
from llamad.compiler.access import READ, SEARCH, WRITE, Account, Missing, group_ids, other_writer
from llamad.compiler.files import Files, mount_points
from llamad.compiler.probes import Inconclusive, Probes, Target
from llamad.compiler.secrets import plain_env, take_secrets
from llamad.config.model import ModelConfig, stray_problem
from llamad.config.source import Entry
from llamad.engine import drift
from llamad.engine.arguments import Argument, carry, combination_problems, in_order, spell_all
from llamad.engine.build import Build
from llamad.engine.program import SYSTEM_PATH, Stamp, command_words, find_libraries, stamp, stamp_if_any
from llamad.engine.wishes import Wishes, read_wishes
from llamad.layout import Layout
from llamad.plan import pinning
from llamad.plan.launch import API_KEYS, TLS_KEY, Launch, Process, Sandbox
from llamad.plan.mounts import Route, plan_mounts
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


def compile_model(config: ModelConfig, layout: Layout, probes: Probes) -> Compiled:
    """Blocks on the disk and on the binary. It goes on past a problem wherever there is more to find."""
    compilation = _Compilation(config, layout, probes)
    launch = None
    with compilation.blaming(config.entry("model")):
        launch = compilation.run()
    problems = list(dict.fromkeys(compilation.problems))
    problems.sort(key=lambda problem: (problem.file != config.source.path, problem.line or 0))
    return Compiled(launch, problems, compilation.files.missing, compilation.files.inputs, compilation.inconclusive)


class _Compilation:
    def __init__(self, config: ModelConfig, layout: Layout, probes: Probes) -> None:
        self.config, self.layout, self.probes = config, layout, probes
        self.problems = list(config.problems)
        self.env = plain_env(config)
        self.service = [(name, value) for name, entry in config.service.items() for value in entry.value]
        self.program_routes: list[Route] = []
        self.draft_is_head = self.inconclusive = False
        account = Account() if layout.systemd else Account.of(os.geteuid())
        self.user: Account | None = None
        with self.blaming(config.entry("user")):
            account = self._account(account)
        extra = [group for name, value in self.service if name == "SupplementaryGroups" for group in value.split()]
        account = replace(account, gids=account.gids.union(group_ids(extra).values()))
        self.files = Files(account, self.user.home if self.user else None, sandboxed=layout.systemd)

    @contextlib.contextmanager
    def blaming(self, entry: Entry) -> Iterator[None]:
        """Record a fault as a problem of this entry, and carry on after the block."""
        try:
            yield
        except Invalid as fault:
            self.problems.append(entry.blame(fault))
            self.inconclusive |= isinstance(fault, Inconclusive)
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
        pin, build, program = pinning.NONE, None, None
        with self.blaming(config.entry("gpu")):
            pin = gpu.resolve(config)
        if "binary" not in config.refused and config.source.text.strip():
            with self.blaming(config.entry("binary")):
                program = self._program()
                build = self.probes.build(program)
        self.problems += [stray_problem(entry, build.names() if build else []) for entry in config.strays]
        wishes = read_wishes(config, build or Build([], reads_ini=False), self.problems)
        self.problems += combination_problems(wishes)
        endpoint = listener.endpoint(config, wishes, self.layout, self.problems)
        secrets = take_secrets(config, wishes, self.files, self.problems)
        if not (build and program):
            self._model()
            return None
        digest = options.digest(config, wishes, secrets)
        mlock = drift.locks_memory(wishes)
        drift.translate(wishes, build, self.problems)
        arguments = self._user_arguments(wishes, build, program, pin)
        # The model comes after the dry run, whose answer then holds for every model with these options.
        own = self._model() | options.listening(endpoint) | self._devices(wishes, build, program, pin)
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
        process = Process(
            [*program.command, *words], ini, self._final_sandbox(pin), mlock, secrets.credentials, secrets.env
        )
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
            needs_network=bool(config["hf"]) or on_one_address or "rpc" in wishes,
            shares_port="reuse-port" not in build,
            mounts=mount_points(self.files.routes),
            gpus=[card.uuid for card in pin.cards],
        )

    def _program(self) -> Target:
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
        if os.geteuid() == 0 and not self.layout.systemd and self.files.account.uid == 0:
            for route in self.files.routes:
                if writer := other_writer(route.real):
                    message = f"with no sandbox, root does not run {route.real}, which {writer} could replace"
                    raise Invalid(message, "set `user`, or run llamad as an ordinary user")
        self.program_routes = list(self.files.routes)
        return self._target([real, *words], self.program_routes, pinning.NONE)

    def _model(self) -> dict[str, str]:
        config = self.config
        if config["model"] and config["hf"]:
            self.problems.append(config.entry("hf").problem("both `model` and `hf` are set", "keep one of them"))
        elif config["hf"]:
            return {"hf-repo": config["hf"]}
        elif config["model"]:
            with self.blaming(config.entry("model")):
                path = self.files.absolute(config["model"], config.entry("model"))
                if _LIKE_A_REPOSITORY.fullmatch(config["model"]) and not os.path.lexists(path):
                    raise Invalid(f"{path} does not exist", "give a Hugging Face repository as `hf`, not `model`")
                self.files.need_gguf(path, "a model")
                return {"model": path}
        elif not config.source.syntax_errors and not config.refused & {"model", "hf"}:
            self.problems.append(config.entry("model").problem("no model is set", 'add model = "/path/to/file.gguf"'))
        return {}

    def _place_path(self, key: str, entry: Entry, written: str) -> str:
        path = self.files.absolute(written, entry)
        if key in _GGUF_OPTIONS:
            header = self.files.need_gguf(path, _GGUF_OPTIONS[key])
            self.draft_is_head |= key == "model-draft" and header.is_draft_head
        elif key in _WRITTEN_OPTIONS:
            try:
                self.files.need(path, READ | WRITE, folder_ok=True)
            except Missing as fault:
                raise Invalid(fault.message, "create it, owned by the account in `user`") from None
        else:
            self.files.need(path, folder_ok=True)
        return path

    def _user_arguments(self, wishes: Wishes, build: Build, program: Target, pin: pinning.Pin) -> list[Argument]:
        kind = {key: wishes.pop(key) for key in ("spec-type",) if key in wishes}
        arguments = spell_all(wishes, build, self._place_path, self.problems)
        # The draft model's header has been read by now, and it decides the type of speculation.
        wishes.update(kind)
        options.turn_on_draft(wishes, build, is_head=self.draft_is_head)
        kind = {key: wishes[key] for key in ("spec-type",) if key in wishes}
        arguments += spell_all(kind, build, self._place_path, self.problems)
        tried = [argument for argument in arguments if argument.key not in _WRITTEN_OPTIONS]
        # Waking a card takes far longer than the rest, so only arguments that name one get to see it.
        names_devices = any("device" in item.key or "override-tensor" in item.key for item in tried)
        target = self._target(program.command, self.files.routes, pin if names_devices else pinning.NONE)
        with self.blaming(Entry(self.config.source, ("server",), None)):
            self.problems += self.probes.dry_run(target, build, tried)
        self.problems += options.environment_problems(self.config, wishes, build)
        defaults = options.defaults(self.config, wishes, build)
        unset = {key: wish for key, wish in defaults.items() if build.options[key].env not in self.env}
        return arguments + spell_all(unset, build, self._place_path, self.problems)

    def _devices(self, wishes: Wishes, build: Build, program: Target, pin: pinning.Pin) -> dict[str, str]:
        """With --device a missing card is an error. Without it, the model would run on the CPU in silence."""
        if self.config["gpu"] == "none":
            return {"device": "none"} if "device" in build and "device" not in wishes else {}
        if not pin.cards or "device" in wishes or "device" not in build:
            return {}
        with self.blaming(self.config.entry("gpu")):
            listing = self.probes.devices(self._target(program.command, self.program_routes, pin))
            return {"device": ",".join(pinning.device_names(listing, len(pin.cards)))}
        return {}

    def _sandbox(self, routes: list[Route], pin: pinning.Pin) -> Sandbox:
        private = [os.path.realpath("/home")]
        home = os.path.realpath(self.user.home) if self.user and self.user.home else "/"
        if self.user and home != "/" and os.path.isdir(home) and os.stat(home).st_uid == self.user.uid:
            private.append(home)  # a home outside /home
        masks, binds = plan_mounts(routes, private)
        for source, target, _ in binds if self.layout.systemd else []:
            if '"' in source + target:  # newer systemd has no way to write it
                raise Invalid(f"systemd cannot bind {source} into a sandbox", 'take the " out of its path')
        groups = list(group_ids(["render", "video"])) if pin.devices else []
        user = self.user.name if self.user else None
        return Sandbox(user, self.env | pin.env, masks, binds, pin.devices, groups, self.service)

    def _target(self, command: list[str], routes: list[Route], pin: pinning.Pin) -> Target:
        routes = [route for route in routes if not route.writable]
        return Target(command, self._sandbox(routes, pin), [stamp(route.real) for route in routes])

    def _final_sandbox(self, pin: pinning.Pin) -> Sandbox:
        sandbox = self._sandbox(self.files.routes, pin)
        cache = str(self.layout.cache / self.config.name)
        env = {"HOME": cache, "XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": f"{cache}/cuda", **sandbox.env}
        env["XDG_CONFIG_HOME"] = str(self.layout.model_state(self.config.name))
        service = sorted(sandbox.service, key=lambda directive: directive[0])
        return replace(sandbox, env=dict(sorted(env.items())), service=service)
