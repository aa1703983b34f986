"""Where a model listens, under which names, and who may call it."""

import ipaddress
import re

from llamad.compiler.secrets import names_keys
from llamad.config.model import ModelConfig, plain_name
from llamad.config.source import Entry
from llamad.launch.claims import Claim, Clash
from llamad.layout import Layout
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.requested import RequestedOptions
from llamad.problems import Problem

_MAX_SOCKET_PATH = 107


def is_alias(entry: Entry) -> bool:
    return plain_name(entry.key) in ("a", "alias")


def _alias_entry(config: ModelConfig) -> Entry | None:
    return next((entry for entry in reversed(config.server) if is_alias(entry)), None)


def _names_by_entry(config: ModelConfig) -> list[tuple[str, Entry]]:
    names = [(name, config.entry("aliases")) for name in config["aliases"]]
    names += [(entry.key, entry) for entry in config.variants]
    if entry := _alias_entry(config):
        names += [(name, entry) for name in _server_aliases(entry)]
    return names


def _server_aliases(entry: Entry) -> list[str]:
    written = entry.value if isinstance(entry.value, list) else str(entry.value).split(",")
    return [str(name).strip() for name in written if str(name).strip()]


def served_as(config: ModelConfig) -> str:
    entry = _alias_entry(config)
    return min(_server_aliases(entry) if entry else [], default=config.name)  # llama-server sorts them


def claim(config: ModelConfig) -> Claim:
    return Claim(Endpoint(config["host"], config["port"]), sorted({name for name, _ in _names_by_entry(config)}))


def clash_problem(config: ModelConfig, clash: Clash) -> Problem:
    if clash.name is None:
        message = f"port {config['port']} is already the port of {clash.holder}"
        return config.entry("port").problem(message, "give one of the two another port")
    entry = dict(_names_by_entry(config))[clash.name]
    return entry.problem(f"the name `{clash.name}` already belongs to {clash.holder}", "choose another alias")


def endpoint(config: ModelConfig, requested: RequestedOptions, layout: Layout, problems: list[Problem]) -> Endpoint:
    """Return where the model listens. Call this before the secrets are taken out of the requested options."""
    tls = [requested[key] for key in ("ssl-key-file", "ssl-cert-file") if key in requested]
    if len(tls) == 1:
        fix = "set both ssl-key-file and ssl-cert-file"
        problems.append(tls[0].entry.problem("with only one of key and certificate it would serve plain HTTP", fix))
    prefix = str(requested["api-prefix"].value) if "api-prefix" in requested else ""
    if not re.fullmatch(r"(/[\w.~-]+)*", prefix, re.ASCII):
        problems.append(requested["api-prefix"].entry.problem("this is no URL prefix", 'write it like "/llama"'))
    sleeps = "sleep-idle-seconds" in requested and str(requested["sleep-idle-seconds"].value) != "-1"
    host = config["host"]
    if config["port"]:
        if not (ipaddress.ip_address(host).is_loopback or names_keys(config) or config["allow-anonymous"]):
            fix = 'add api-key-file = "/etc/llamad/NAME.key", or allow-anonymous = true'
            problems.append(config.entry("host").problem(f"on {host} anyone could use this model with no key", fix))
    else:
        if "host" in config.settings and config.entry("host").source is config.source and "port" not in config.refused:
            problems.append(config.entry("host").problem("`host` needs `port`", "add one, such as port = 8080"))
        host = str(layout.model_socket(config.name))
        if len(host.encode()) > _MAX_SOCKET_PATH:
            message = f"the socket {host} is longer than the kernel allows"
            problems.append(config.entry("port").problem(message, "set `port`, or a shorter XDG_RUNTIME_DIR"))
    return Endpoint(host, config["port"], prefix, bool(tls), sleeps)
