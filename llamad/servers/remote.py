"""A model that another machine serves. Its launch starts nothing, and only tells the gateway where to go."""

from collections.abc import Sequence
from dataclasses import replace

from llamad.compiler.compilation import Compilation
from llamad.compiler.probes import Probes
from llamad.compiler.secrets import keys_in_file, take_secrets
from llamad.compiler.serving import routes_of, serving
from llamad.config.model import ModelConfig
from llamad.control.leases import Remote, Route
from llamad.launch.launch import Launch, Process, Sandbox
from llamad.layout import Layout
from llamad.llamacpp.build import Build
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.requested import read_requested
from llamad.memory.placement import Placement
from llamad.problems import errors

_SETTINGS = ("url", "model", "aliases", "listed", "drop-params", "variants")


def compilation(config: ModelConfig, layout: Layout, probes: Probes, placements: Sequence[Placement]) -> Compilation:
    return RemoteCompilation(config, layout, probes, placements)


def routes(launch: Launch) -> list[Route]:
    return routes_of(launch)


class RemoteCompilation(Compilation):
    def run(self) -> Launch | None:
        config = self.config
        self.refuse_all_but(_SETTINGS, "a model with `url`")
        keys = keys_in_file(config.remote_key, self.files, self.problems) if config.remote_key else []
        inherited = read_requested(config, Build([], reads_ini=False), [])
        secrets = take_secrets(config, inherited, self.files, self.problems)
        self.client_keys = secrets.client_keys
        served = serving(config, {}, self.problems)
        if errors(self.problems):
            return None
        remote = Remote(url=config["url"], name=config["model"] or config.name, key=next(iter(keys), None))
        process = Process([], [], Sandbox(), False, secrets.credentials, {})
        return replace(self.launch(process, Endpoint("", None)), serving=served, remote=remote)
