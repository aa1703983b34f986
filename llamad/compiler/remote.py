"""A model that another machine serves. Its launch starts nothing, and only tells the gateway where to go."""

from dataclasses import replace

from llamad.compiler import memory
from llamad.compiler.compilation import Compilation
from llamad.compiler.secrets import keys_in_file
from llamad.compiler.serving import serving
from llamad.control.leases import Remote
from llamad.engine.endpoint import Endpoint
from llamad.plan.launch import API_KEYS, Launch, Process, Sandbox
from llamad.problems import errors

_SETTINGS = ("url", "model", "api-key-file", "aliases", "listed", "drop-params", "variants")


class RemoteCompilation(Compilation):
    def run(self) -> Launch | None:
        config, entry = self.config, self.config.entry("api-key-file")
        self.refuse_all_but(_SETTINGS, "a model with `url`")
        keys = keys_in_file(entry, self.files, self.problems) if config["api-key-file"] else []
        served = serving(config, {}, self.problems)
        if errors(self.problems):
            return None
        # Keys under [defaults] are what this machine's clients send, and must not leave it.
        is_own = entry.source is config.source
        remote = Remote(
            url=config["url"], name=config["model"] or config.name, key=keys[0] if keys and is_own else None
        )
        credentials = {API_KEYS: "".join(f"{key}\n" for key in keys)} if keys and not is_own else {}
        process = Process([], [], Sandbox(), False, credentials, {})
        return replace(self.launch(memory.digest(remote), process, Endpoint("", None)), serving=served, remote=remote)
