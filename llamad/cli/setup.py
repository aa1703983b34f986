"""How `check` and `show` find the files and compile them, with or without a daemon."""

import contextlib
import os
from pathlib import Path

from llamad.compiler import direct
from llamad.compiler.probes import Probes
from llamad.config.folder import list_models
from llamad.control.client import Client, Unreachable
from llamad.layout import Layout
from llamad.problems import Invalid, Problem
from llamad.systemd import transient


def user_config() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "llamad")


def find_layout(folder: str | Path | None) -> Layout:
    """Return the layout of the running daemon, or else of the installed package, or else of `llamad run`."""
    systemd = transient.TEMPLATE.exists() and os.path.isdir("/run/systemd/system")
    default = Layout.system().config if transient.TEMPLATE.exists() else user_config()
    with contextlib.suppress(Unreachable), Client(timeout=2) as client:
        setup = client.call("GetSetup")
        if setup["systemd"] or not folder or Path(os.path.abspath(folder)) == Path(setup["config_dir"]):
            systemd, default = setup["systemd"], Path(setup["config_dir"])
    config = Path(os.path.abspath(folder or default))
    return Layout.system(config) if systemd else Layout.foreground(config)


def probes_for(layout: Layout) -> Probes:
    """Return a way to probe binaries. Root runs one only in its sandbox, and anyone else with their own rights."""
    if layout.systemd and os.geteuid() == 0:
        return Probes(transient.enter, layout.probe_cache)
    return Probes(direct.enter)


def model_files(folder: Path) -> tuple[dict[str, Path], list[Problem]]:
    try:
        return list_models(folder)
    except OSError as error:
        raise Invalid(f"cannot read {folder}: {error.strerror}", "create it, or pass --config-dir") from None
