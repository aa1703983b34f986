"""llama.cpp's llama-server, the usual kind of server."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from llamad.compiler import hub, keeping, listener, memory, options, rpc
from llamad.compiler.access import READ, WRITE, Missing, trace
from llamad.compiler.compilation import Compilation, Facts
from llamad.compiler.probes import Probes
from llamad.compiler.secrets import take_secrets
from llamad.compiler.serving import routes_of, serving
from llamad.config.model import ModelConfig, stray_problem
from llamad.config.source import Entry
from llamad.control.leases import Route
from llamad.generated import Store
from llamad.hardware import host
from llamad.launch import pinning
from llamad.launch.launch import API_KEYS, TLS_KEY, Launch, Process, Serving
from llamad.launch.mounts import FilePath
from llamad.launch.wanted import Wanted
from llamad.layout import Layout
from llamad.llamacpp import drift
from llamad.llamacpp.arguments import Argument, carry, combination_problems, in_order, spell_all
from llamad.llamacpp.build import Build
from llamad.llamacpp.demand import names_devices, option_values, read_demand
from llamad.llamacpp.failures import HOW_TO_GET_RPC
from llamad.llamacpp.gguf import Header
from llamad.llamacpp.log import logs_prompts
from llamad.llamacpp.program import find_libraries
from llamad.llamacpp.requested import RequestedOption, RequestedOptions, read_requested
from llamad.llamacpp.server import Server
from llamad.memory.ledger import decide, empty_pools
from llamad.memory.placement import Placement
from llamad.problems import Invalid, errors
from llamad.systemd.directives import directive_problems

_GGUF_OPTIONS = {"mmproj": "a projector", "model-draft": "a model", "lora": "an adapter", "lora-scaled": "an adapter"}
# The server writes to these. A dry run would already empty a log, so it leaves them out.
_WRITTEN_OPTIONS = ("log-file", "slot-save-path", "log-prompts-dir", "lookup-cache-dynamic")
_LIKE_A_REPOSITORY = re.compile(r"[\w-]+/[\w.-]+(:\w+)?(?<!\.gguf)")
_CREDENTIAL_OPTIONS = {API_KEYS: "api-key-file", TLS_KEY: "ssl-key-file"}


def compilation(config: ModelConfig, layout: Layout, probes: Probes, placements: Sequence[Placement]) -> Compilation:
    return ServerCompilation(config, layout, probes, placements)


def routes(launch: Launch) -> list[Route]:
    return routes_of(launch)


def client(launch: Launch, pid: int, timeout: float) -> Server:
    return Server(launch.endpoint, launch.api_key, timeout)


class ServerCompilation(Compilation):
    origin: Wanted | None = None
    downloaded: str | None = None

    @functools.cached_property
    def headers(self) -> dict[str, list[tuple[Header, ...]]]:
        """Return the headers of the GGUF files that have been read so far, by option."""
        return {}

    def run(self) -> Launch | None:
        config = self.config
        self.problems += directive_problems(config.service, sandboxed=self.layout.systemd)
        build = None
        if "binary" not in config.refused and config.source.text.strip():
            with self.blaming(config.entry("binary")):
                self.find_program(config["binary"])
                build = self.probes.build(self.program_under(pinning.NONE))
        if build:
            with self.blaming(config.entry("gpu")):
                self.gpus.resolve()
        self.problems += [stray_problem(entry, build.names() if build else []) for entry in config.strays]
        requested = read_requested(config, build or Build([], reads_ini=False), self.problems)
        self.problems += combination_problems(requested)
        endpoint = listener.endpoint(config, requested, self.layout, self.problems)
        secrets = take_secrets(config, requested, self.files, self.problems)
        self.client_keys = secrets.client_keys
        if not build:
            self._model()
            return None
        asked = {key: option.entry for key, option in requested.items()}
        if config["rpc"] and "rpc" in build:
            requested["rpc"] = RequestedOption(",".join(config["rpc"]), config.entry("rpc"))
        elif config["rpc"]:
            self.problems.append(config.entry("rpc").problem("this llama-server has no --rpc", HOW_TO_GET_RPC))
        if "allow-from" in config.settings and config.entry("allow-from").source is config.source:
            self.problems.append(
                config.entry("allow-from").problem("`allow-from` is for a worker", "use `api-key-file`")
            )
        if config["hf"]:
            self.origin, self.downloaded = hub.resolve(config.entry("hf"), requested, self.files, self.layout.hub)
        mlock = drift.locks_memory(requested)
        drift.translate(requested, build, self.problems)
        arguments = self._user_arguments(requested, build)
        # The model comes after the dry run, whose answer then holds for every model with these options.
        own = self._model() | options.listening(endpoint)
        arguments += self._default_arguments(requested, build)
        pin, placement, given = pinning.NONE, None, option_values(arguments, build, self.env)
        served = self._serving(given, build)
        # Saved conversations take the place of the server's own prompt cache, except for clients of its own port.
        if not (served.why_not_kept or served.prefers_own_cache or config["port"] or "cache-ram" in given):
            arguments += self._no_prompt_cache(given, build)
            given = option_values(arguments, build, self.env)
        if not errors(self.problems):
            with self.blaming(config.entry("gpu")):
                pin, placement, chosen = self._place(given, build, own.get("model"))
                arguments, own = [item for item in arguments if item.key not in chosen], own | chosen
        shared = []
        if not served.why_not_kept:
            key = keeping.context_key(config, given | own, self.env, build, self.need.demand if self.need else None)
            served, own["slot-save-path"] = replace(served, context_key=key), str(self.layout.contexts(config.name))
            shared = [
                FilePath(str(folder(config.name)), writable=True)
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
        sandbox = self.sandboxes.server(self.files.routes + shared, pin)
        process = Process([*self.command, *words], ini, sandbox, mlock, secrets.credentials, secrets.env)
        written = {key: entry.key for key, entry in asked.items() if entry.source is config.source}
        self.facts = Facts(build, self.program_under(pinning.NONE), given | own, written)
        launch = self.launch(process, endpoint)
        return replace(
            launch,
            reads_ini=build.reads_ini,
            needs_network=launch.needs_network
            or not requested.keys().isdisjoint(["rpc", "hf-repo-draft", "mmproj-url"]),
            shares_port="reuse-port" not in build,
            gpus=placement.cards if placement else [],
            placement=placement,
            serving=served,
            logs_prompts=logs_prompts(given, self.env, build),
            origin=self.origin,
            needs_download=bool(self.origin and not self.downloaded),
            workers=config["rpc"],
        )

    def _serving(self, given: dict[str, str], build: Build) -> Serving:
        served, demand = serving(self.config, given, self.problems), read_demand(given, self.headers, build)
        has_own_cache = "cache-ram" in build and given.get("cache-ram") != "0"
        return replace(
            served,
            why_not_kept=keeping.why_not_kept(self.config, given, build, served, self.problems),
            prefers_own_cache=has_own_cache and not keeping.restores_in_full(given, build, demand, served),
            slots_share_cache=not demand or demand.unified,
        )

    def _no_prompt_cache(self, given: dict[str, str], build: Build) -> list[Argument]:
        values = {"cache-ram": 0, "cache-idle-slots": False}  # left on, the second would log a warning
        return spell_all(options.where_unset(self.config, values, build, given), build, self._place_path, self.problems)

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

    def _user_arguments(self, requested: RequestedOptions, build: Build) -> list[Argument]:
        kind = {key: requested.pop(key) for key in ("spec-type",) if key in requested}
        arguments = spell_all(requested, build, self._place_path, self.problems)
        # The draft model's header has been read by now, and it decides the type of speculation.
        requested.update(kind)
        drafts = self.headers.get("model-draft")
        options.turn_on_draft(requested, build, drafts[0][0].draft_type if drafts else "draft-simple")
        kind = {key: requested[key] for key in ("spec-type",) if key in requested}
        arguments += spell_all(kind, build, self._place_path, self.problems)
        tried = [item for item in arguments if item.key not in _WRITTEN_OPTIONS and not rpc.needs_workers(item)]
        # Waking a card takes far longer than the rest, so only arguments that name one get to see it.
        needs_cards = names_devices(option_values(tried, build, {}))
        if not (needs_cards and self.card_fault):
            target = self.sandboxes.probe(
                self.command, self.files.routes, self.gpus.pin if needs_cards else pinning.NONE
            )
            with self.blaming(Entry(self.config.source, ("server",), None)):
                self.problems += self.probes.dry_run(target, build, tried)
        self.problems += options.environment_problems(self.config, requested, build)
        return arguments

    def _default_arguments(self, requested: RequestedOptions, build: Build) -> list[Argument]:
        header = self.headers["model"][0][0] if "model" in self.headers else None
        defaults = options.defaults(self.config, requested, build, header)
        unset = {key: option for key, option in defaults.items() if build.options[key].env not in self.env}
        return spell_all(unset, build, self._place_path, self.problems)

    def _place(
        self, given: dict[str, str], build: Build, path: str | None
    ) -> tuple[pinning.Pin, Placement, dict[str, str]]:
        """Place the model. Return its pin, its placement, and the options that llamad adds to carry that out."""
        gpus, name = self.gpus, self.config.name
        learned = Store(self.layout).learned(name, memory.files_digest(self.files.stamps, self.env, self.config["rpc"]))
        gpus.add_remote(rpc.offers(self.config["rpc"], self.layout))
        gpus.narrow(given, learned.ran_on)
        demand = read_demand(given, self.headers, build)
        if demand and path and not demand.shape.known:
            demand = memory.with_measured_cache(demand, path, self._fit_params)
        trusted = gpus.mapped and "GGML_CUDA_ENABLE_UNIFIED_MEMORY" not in self.env
        need = self.need = memory.need_for(
            name, demand, given, gpus.offers, learned, may_choose=gpus.may_choose, trusted=trusted
        )
        placement = next((known for known in self.placements if known.basis == need.basis), None)
        placement = placement or decide(need, [], empty_pools(need.cards, host.memory().total))
        pin = gpus.pin_for(placement.cards)
        chosen = dict(placement.options)
        # With --device a missing card is an error. Without it, the model would run on the CPU in silence.
        lacks_workers = rpc.unknown(self.config["rpc"], self.layout)  # a start finds them first
        if (pin.names or self.config["gpu"] == "none") and not lacks_workers:
            chosen["device"] = ",".join(pin.names) or "none"
        if "kv-unified-per-slot" in given or "fit-ctx" in given:
            chosen.pop("ctx-size", None)
        open_keys = {key for key in chosen if key not in given or key == "n-gpu-layers"}
        return pin, placement, {key: value for key, value in chosen.items() if key in open_keys and key in build}

    def _fit_params(self, words: list[str]) -> str:
        """Run llama-fit-params and return its output, which is empty if the tool does not come with the binary."""
        tool = os.path.join(os.path.dirname(self.command[0]), "llama-fit-params")
        try:
            routes = [
                trace(path)[0] for path in (tool, *find_libraries(tool, self.env.get("LD_LIBRARY_PATH", "")).files)
            ]
            self.refuse_if_replaceable(routes)
            return self.probes.output(self.sandboxes.probe([tool], self.files.routes + routes, pinning.NONE), words)
        except Invalid:
            return ""
