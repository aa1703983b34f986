"""The user's options as a whole: what llamad adds to them, and what identifies them."""

import re
from collections.abc import Container, Mapping

from llamad.config.kinds import truth
from llamad.config.model import ModelConfig
from llamad.config.source import Entry
from llamad.llamacpp import drift
from llamad.llamacpp.build import Build
from llamad.llamacpp.endpoint import Endpoint
from llamad.llamacpp.gguf import Header
from llamad.llamacpp.requested import RequestedOption, RequestedOptions
from llamad.llamacpp.values import takes_path
from llamad.problems import Problem
from llamad.stored import digest

_CHUNK_TOKENS = 2048
_SETTINGS_OF_THE_PROCESS = (
    "model", "hf", "binary", "port", "host", "gpu", "mlock", "user", "keep-context", "rpc", "role", "allow-from", "url"
)  # fmt: skip


def defaults(config: ModelConfig, requested: RequestedOptions, build: Build, header: Header | None) -> RequestedOptions:
    """Return llamad's default for each option that the build has and the user has not set."""
    asked = {key: entry.value for name, entry in config.env.items() if (key := build.variables.get(name))}
    asked |= {key: option.value for key, option in requested.items()}

    def number(key: str) -> int:
        return int(asked[key]) if re.fullmatch(r"\d{1,9}", str(asked.get(key))) else 0

    slots = min(number("parallel"), 1024)
    values: dict[str, object] = {
        "alias": config.name,
        "metrics": True,  # the only place that shows the queue
        "cors-origins": "localhost",
        "threads-http": 32 + slots,  # each waiting request holds a thread, and /health needs one too
    }
    if header and header.purpose and not header.can_generate and not asked.keys() & {"embeddings", "reranking"}:
        asked[header.purpose] = values[header.purpose] = True
    if truth(asked.get("embeddings")) or truth(asked.get("reranking")):
        # A chunk must fit in one micro-batch, and in its slot while the others are full. No prompt comes twice.
        chunk = number("ubatch-size") or number("batch-size") or _CHUNK_TOKENS
        values |= {"ubatch-size": chunk, "batch-size": chunk, "ctx-size": chunk * (slots or 4), "cache-ram": 0}
    if "jinja" in build and not build.options["jinja"].off:
        values["jinja"] = True  # as in every later build; tool calls and template arguments need it
    return where_unset(config, values, build, requested)


def where_unset(
    config: ModelConfig, values: Mapping[str, object], build: Build, given: Container[str]
) -> RequestedOptions:
    """Return those of llamad's own values whose option the build has and the user has not given."""
    entry = Entry(config.source, ("server",), None)
    return {key: RequestedOption(value, entry) for key, value in values.items() if key in build and key not in given}


def turn_on_draft(requested: RequestedOptions, build: Build, draft_type: str) -> None:
    """Set `spec-type` for a draft model. Newer builds load one and leave it unused unless they are told its type."""
    draft = requested.get("model-draft") or requested.get("hf-repo-draft")
    types = drift.speculation_types(requested)
    chosen = any(name == "none" or name.startswith("draft-") for name in types)
    if draft and drift.names_draft_type(build) and not chosen:
        requested["spec-type"] = requested.get("spec-type", draft).but([*types, draft_type])


def settings_digest(config: ModelConfig, credentials: Mapping[str, str]) -> str:
    """Hash what the user asks of the server, as it is written. No build of llama.cpp changes the result."""
    options = {entry.key: entry.value for entry in config.server}  # the model's own replace those of [defaults]
    tables = [{name: entry.value for name, entry in table.items()} for table in (config.env, config.service)]
    return digest([config[name] for name in _SETTINGS_OF_THE_PROCESS], list(options.items()), tables, credentials)


def listening(endpoint: Endpoint) -> dict[str, str]:
    return {"host": endpoint.host} | ({"port": str(endpoint.port)} if endpoint.port else {})


def environment_problems(config: ModelConfig, requested: RequestedOptions, build: Build) -> list[Problem]:
    """Return a problem for each variable under [env] that clashes with an option.

    A variable beats config.ini but loses to the command line, so a clash would differ from build to build.
    """
    problems = []
    for name, entry in config.env.items():
        key = build.variables.get(name, "")
        if name == "XDG_CONFIG_HOME":
            problems.append(entry.problem(f"llamad sets {name} itself, to pass config.ini", "remove it"))
        elif key in ("api-key", "hf-token", ""):
            continue
        elif key in (*requested, "host", "port", "hf-repo", "load-mode", "rpc") or takes_path(key, build.options[key]):
            message = f"{name} would change `{key}` behind llamad's back"
            problems.append(entry.problem(message, f"remove it, and set `{key}` under [server]"))
    return problems
