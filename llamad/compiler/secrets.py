"""Keys and tokens. They are taken out of the options here, so that they reach no argv, INI or unit text."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from llamad.compiler.access import Missing
from llamad.compiler.files import Files
from llamad.config.model import ModelConfig, plain_name
from llamad.config.source import SECRET_NAME, Entry, read_text
from llamad.launch.launch import API_KEYS, TLS_KEY
from llamad.llamacpp.requested import RequestedOptions
from llamad.problems import URL_PASSWORD, Invalid, Problem

_COMMENT = re.compile(r"(?:^|\s)#")


@dataclass
class Secrets:
    credentials: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    client_keys: list[str] | None = None  # None if clients need no key, and empty if no key is valid


def _is_secret(entry: Entry) -> bool:
    return bool(SECRET_NAME.search(entry.key) or URL_PASSWORD.search(entry.value))


def plain_env(config: ModelConfig) -> dict[str, str]:
    return {name: entry.value for name, entry in config.env.items() if not _is_secret(entry)}


def names_keys(config: ModelConfig) -> bool:
    """Return whether clients need a key for this model, in any of the ways to set one."""
    is_inline = any(plain_name(entry.key) in ("api-key", "LLAMA-API-KEY") for entry in config.server)
    has_file = "api-key-file" in config.settings.keys() | config.refused
    return bool(has_file or is_inline or "LLAMA_API_KEY" in config.env)


def take_secrets(config: ModelConfig, requested: RequestedOptions, files: Files, problems: list[Problem]) -> Secrets:
    """Remove the secrets from `requested`, and return them with those from [env] and the key files."""
    secrets = Secrets()
    inline = {name: entry for name, entry in config.env.items() if _is_secret(entry)}
    for key, variable in (("api-key", "LLAMA_API_KEY"), ("hf-token", "HF_TOKEN")):
        if key in requested:
            inline[variable] = requested.pop(key).entry
    keys = []
    for variable, entry in inline.items():
        _warn_if_public(entry.source.path, entry, problems)
        if variable == "LLAMA_API_KEY":
            written = entry.value if isinstance(entry.value, list) else str(entry.value).split(",")
            keys += _usable_keys([str(key) for key in written], entry, problems)
        elif "\0" in str(entry.value):
            problems.append(entry.problem(f"`{entry.key}` cannot hold a NUL character"))
        else:
            secrets.env[variable] = str(entry.value)
    if config["api-key-file"]:
        keys += keys_in_file(config.entry("api-key-file"), files, problems)
    secrets.client_keys = keys if names_keys(config) else None
    if keys:
        secrets.credentials[API_KEYS] = "".join(f"{key}\n" for key in keys)
    if (option := requested.pop("ssl-key-file", None)) and (text := _read(option.entry, files, problems)) is not None:
        secrets.credentials[TLS_KEY] = text
    return secrets


def keys_in_file(entry: Entry, files: Files, problems: list[Problem]) -> list[str]:
    if (text := _read(entry, files, problems)) is None:
        return []
    # llama-server would take a comment, or on older builds a CR, as part of a key.
    return _usable_keys([_COMMENT.split(line, 1)[0] for line in text.splitlines()], entry, problems)


def _usable_keys(lines: list[str], entry: Entry, problems: list[Problem]) -> list[str]:
    keys = [line.strip() for line in lines if line.strip()]
    usable = [key for key in keys if key.isprintable() and not key.startswith("#")]
    if not keys:
        fix = "put one key on each line; `openssl rand -hex 24` makes one"
        problems.append(entry.problem(f"`{entry.key}` holds no key, so none is valid", fix))
    elif usable != keys:
        problems.append(entry.problem("a key starts with # or holds a control character", "choose another key"))
    return usable


def _read(entry: Entry, files: Files, problems: list[Problem]) -> str | None:
    try:
        files.secret_paths.append(written := files.absolute(str(entry.value), entry))
        path = Path(files.locate(written)[0].real)
        text = read_text(path)
    except Invalid as fault:
        # Every user can read a problem, and this may be the key itself.
        is_bare = isinstance(fault, Missing) and not re.search("[/.]", str(entry.value))
        unnamed = Invalid(f"`{entry.key}` names no file", "put the key in a file, and give that file's path")
        problems.append(entry.blame(unnamed if is_bare else fault))
        return None
    _warn_if_public(path, entry, problems)
    return text


def _warn_if_public(path: Path, entry: Entry, problems: list[Problem]) -> None:
    path = path.resolve()
    if (
        path.exists()
        and os.stat(path).st_mode & 0o004
        and all(os.stat(folder).st_mode & 0o001 for folder in path.parents)
    ):
        problems.append(entry.problem(f"every user can read the key in {path}", f"run chmod 600 {path}", fatal=False))
