"""A launch as unit text. Each directive unquotes in a way of its own, so each has its own function."""

import hashlib
import re

from llamad.launch.launch import Launch, Sandbox
from llamad.layout import Layout

ENV_FILE = "environment"
REFUSAL = "[Service]\nExecStartPre=/usr/lib/llamad/hook refuse %i\n"
_SPECIFIER = "%[%A-Za-z]"
Directive = tuple[str, str]


def own_id(name: str) -> str:
    """Return a user and group name for one model alone. The model's own name may be too long, or not allowed."""
    return f"llamad-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _word(text: str) -> str:
    """Quote a word for the directives that take C escapes: ExecStart and Environment."""
    if re.fullmatch(r"[\w@+=:,./-]+", text, re.ASCII):
        return text
    parts = (
        "\\" + char if char in '\\"' else char if char.isprintable() else "".join(f"\\x{b:02x}" for b in char.encode())
        for char in text
    )
    return '"' + "".join(parts) + '"'


def _path(text: str) -> str:
    """Quote a path for a list of paths, where a backslash only protects the next character and a colon separates."""
    if re.fullmatch(r"[\w@+=,./-]+", text, re.ASCII):
        return text
    return '"' + re.sub(r'[\\":]', r"\\\g<0>", text) + '"'


def _literal_argv(argv: list[str]) -> list[str]:
    """Escape the arguments so that systemd's expansion of $ turns them back into these."""
    if re.search(r"""["'\\$*?\[]""", argv[0]):  # systemd refuses such a program's path
        argv = ["/bin/sh", "-c", 'exec "$0" "$@"', *argv]
    return [word.replace("$", "$$") for word in argv]


def sandbox_directives(sandbox: Sandbox, identity: str) -> list[Directive]:
    """Return what one model adds to the template's sandbox. Probes get the same. Any % is not yet doubled."""
    # A group of its own even under `user`: the kernel then keeps it out of that user's other processes.
    found = [("User", sandbox.user or identity), ("Group", identity)]
    found += [("SupplementaryGroups", group) for group in sandbox.groups]
    found += [("Environment", _word(f"{name}={value}")) for name, value in sandbox.env.items()]
    found += [("TemporaryFileSystem", f'"{folder}:ro"') for folder in sandbox.masks]
    for source, target, writable in sandbox.binds:
        # With the -, the stop hook still runs after the file is deleted.
        paths = _path(f"-{source}") + (f":{_path(target)}" if target != source else "")
        found.append(("BindPaths" if writable else "BindReadOnlyPaths", paths))
    found += [("DeviceAllow", f"{device} rw") for device in sandbox.devices]
    if not sandbox.devices and not any(name == "DeviceAllow" for name, _ in sandbox.service):
        found.append(("PrivateDevices", "yes"))
    return found


def without_specifiers(directives: list[Directive], model: str) -> list[Directive]:
    """Fill in %i and %% for a transient unit, in which systemd expands no specifiers.

    A directive that needs any other specifier is left out.
    """
    known = {"%i": model, "%%": "%"}
    return [
        (name, re.sub(_SPECIFIER, lambda found: known[found[0]], value))
        for name, value in directives
        if known.keys() >= set(re.findall(_SPECIFIER, value))
    ]


def drop_in(launch: Launch, layout: Layout) -> str:
    name, process = launch.name, launch.process
    unit = [("RequiresMountsFor", _path(point)) for point in launch.mounts]
    if launch.needs_network:
        unit += [("Wants", "network-online.target"), ("After", "network-online.target")]
    service = [
        ("ExecStartPre", ""),
        ("ExecStart", ""),
        ("ExecStart", " ".join(map(_word, _literal_argv(process.argv)))),
    ]
    service += sandbox_directives(process.sandbox, own_id(name))
    service.append(("CacheDirectory", f"llamad-models/{name}"))
    if launch.allow_from:
        service += [("IPAddressDeny", "any"), ("IPAddressAllow", " ".join(launch.allow_from))]
        service.append(("ExecStartPre", f"/usr/lib/llamad/hook fence {name}"))
    capabilities = []
    if process.mlock:
        # The limit cannot be raised past that of systemd itself, as in a container. The capability ignores it.
        service.append(("LimitMEMLOCK", "infinity"))
        capabilities.append("CAP_IPC_LOCK")
    if (launch.endpoint.port or 1024) < 1024:
        capabilities.append("CAP_NET_BIND_SERVICE")
    for capability in capabilities:
        service += [("CapabilityBoundingSet", capability), ("AmbientCapabilities", capability)]
    for secret in process.credentials:
        service.append(("LoadCredential", f"{secret}:{layout.secret(name, secret)}"))
    if process.secret_env:
        service.append(("EnvironmentFile", f"-{layout.secret(name, ENV_FILE)}"))
    text = f"[Unit]\n{_lines(unit)}\n" if unit else ""
    text = f"{text}[Service]\n{_lines(service)}".replace("%", "%%")
    if process.sandbox.service:
        text += f"\n# [service]\n{_lines(process.sandbox.service)}"
    return text


def _lines(directives: list[Directive]) -> str:
    return "".join(f"{name}={value}\n" for name, value in directives)


def environment_file(env: dict[str, str]) -> str:
    quoted = {name: re.sub(r'[\\"`$]', r"\\\g<0>", value) for name, value in env.items()}
    return "".join(f'{name}="{value}"\n' for name, value in quoted.items())
