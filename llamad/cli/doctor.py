"""llamad doctor"""

import argparse
import contextlib
import ipaddress
import os
import re
import resource
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from llamad.cli import caller
from llamad.cli.review import Review, review
from llamad.cli.setup import find_layout, probes_for
from llamad.config.folder import HostConfig
from llamad.config.model import ModelConfig
from llamad.config.source import Source
from llamad.control.client import Client, Unreachable
from llamad.control.text import printable, size
from llamad.control.types import Status
from llamad.hardware.machine import MACHINE
from llamad.launch import pinning
from llamad.layout import Layout
from llamad.llamacpp.program import command_words
from llamad.memory.cards import AMD, NATIVE, NVIDIA, Card, Offer
from llamad.problems import Invalid, errors
from llamad.servers.kinds import compile_model

Findings = Iterator[str]  # each finding is a sentence that includes its fix
_RIVALS = ("ollama*", "llama.service", "llama-*", "llama@*", "llama.cpp*", "llamacpp*")
_CAP_IPC_LOCK = 14


def run(arguments: argparse.Namespace) -> int:
    layout, cards, status = find_layout(arguments.config_dir), MACHINE.cards(wake=True), None
    with contextlib.suppress(Unreachable), Client(timeout=30) as client:
        status = client.call("GetStatus")
    host = HostConfig.read(layout.config)
    models = review(layout, []) if layout.config.is_dir() else Review([])
    checks = {
        "The daemon": _daemon(status, layout),
        "llama-server": _binary(layout, host, cards, models),
        "Cards and drivers": _cards(cards),
        "Model files": _models(models),
        "Locked memory": _locking(layout, models),
        "Ports": _ports(host, models, status),
        "Other servers and settings": _others(layout),
    }
    count = 0
    for title, check in checks.items():
        findings = list(dict.fromkeys(check))
        count += len(findings)
        heading = f"{title}:" if findings else f"{title}: ok"
        print(heading, *(printable(f"  - {finding}") for finding in findings), sep="\n")
    if layout.systemd and os.geteuid():
        print("\nThis ran with your own rights. With sudo it checks inside the models' sandbox.")
    return int(count > 0)


def _daemon(status: Status | None, layout: Layout) -> Findings:
    if not status:
        yield f"it is not running; start it with `{'sudo systemctl start llamad' if layout.systemd else 'llamad run'}`"


def _binary(layout: Layout, host: HostConfig, cards: list[Card], models: Review) -> Findings:
    """Check the binary that a model with no `binary` would get. It may be missing if every model has its own."""
    source = Source.parse(layout.config / "example.toml", 'hf = "example/model"\nport = 1\n')  # needs no file
    config = ModelConfig.read("example", source, host.defaults)
    try:
        command_words(config["binary"], layout.search_path)
    except Invalid:
        if own := not models.launches and caller.own_server():
            yield f"units do not find {own}; `llamad add` records it, or set `binary` under [defaults] in llamad.toml"
        elif not models.launches:
            yield f"there is none; {_how_to_get(cards)}"
        return
    compiled = compile_model(config, layout, probes_for(layout))
    yield from (f"{problem.message}; {problem.fix}".removesuffix("; ") for problem in errors(compiled.problems))
    if compiled.why_cpu and not models.launches:
        yield f"{compiled.why_cpu}: {_how_to_get(cards)}"


def _how_to_get(cards: list[Card]) -> str:
    vendors = {card.vendor for card in cards if not card.integrated} or {card.vendor for card in cards}
    build = "build llama.cpp with `cmake -B build {}&& cmake --build build -j`".format
    if NVIDIA in vendors:
        return f"install the CUDA toolkit and {build('-DGGML_CUDA=ON ')}"
    if vendors:
        packages = "`apt install llama.cpp-tools libggml0-backend-vulkan mesa-vulkan-drivers` on Debian testing"
        rocm = " (-DGGML_HIP=ON for ROCm)" if AMD in vendors else ""
        return f"{packages}, or {build('-DGGML_VULKAN=ON ')}{rocm}"
    return f"`apt install llama.cpp-tools` on Debian testing, or {build('')}"


def _cards(cards: list[Card]) -> Findings:
    yield from filter(None, [MACHINE.fault, *(card.fault for card in cards)])
    offers = [Offer(card, NATIVE[card.vendor], "") for card in cards if not card.fault]
    for node in pinning.unmasked(offers).devices:
        with contextlib.suppress(OSError):
            found = os.stat(node)
            if not (found.st_mode & stat.S_IWOTH or (found.st_gid and found.st_mode & stat.S_IWGRP)):
                yield f"only root may open {node}; give it to the group render with mode 0660, in a udev rule"


def _models(models: Review) -> Findings:
    yield from (problem.sentence() for problem in models.problems)
    for name, launch in models.launches.items():
        if launch.why_cpu:
            yield f"{name} would run on the CPU, because {launch.why_cpu}"


def _locking(layout: Layout, models: Review) -> Findings:
    for name in (name for name, launch in models.launches.items() if launch.process.mlock):
        demand, limit = models.needs[name].demand, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        if layout.systemd:
            if _is_lock_capped():
                yield f"{name} cannot lock its weights in this container; raise the container's memlock limit"
        elif os.geteuid() and demand and 0 <= limit < demand.shape.weights:
            yield f"{name} may lock only {size(limit)}; raise memlock in /etc/security/limits.conf"


def _is_lock_capped() -> bool:
    """Return whether systemd has a memlock limit itself, and cannot pass on the capability that ignores it."""
    with contextlib.suppress(OSError):
        bounds = re.search(r"CapBnd:\s+(\w+)", Path("/proc/1/status").read_text())
        has_limit = not re.search(r"locked memory\s+\w+\s+unlimited", Path("/proc/1/limits").read_text())
        in_user_namespace = Path("/proc/1/uid_map").read_text().split()[2] != str(2**32 - 1)
        return has_limit and (in_user_namespace or not (bounds and int(bounds[1], 16) >> _CAP_IPC_LOCK & 1))
    return False


def _ports(host: HostConfig, models: Review, status: Status | None) -> Findings:
    running = {model["name"] for model in status["models"] if model["pid"]} if status else set()
    wanted = {launch.endpoint.port: name for name, launch in models.launches.items() if name not in running}
    if not (status and status["gateway_url"]):
        wanted |= {port: "the gateway" for _, port in host["listen"]}
    for found in psutil.net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN and found.laddr and found.laddr.port in wanted and found.pid != 1:
            with contextlib.suppress(psutil.Error):
                holder = psutil.Process(found.pid).name() if found.pid else "another program"
                port = found.laddr.port
                yield f"{holder} holds port {port}, which {wanted[port]} wants; stop it, or change the port"
    places = [("the gateway", address) for address, _ in host["listen"] if host["allow-anonymous"]]
    keyed = [name for name, launch in models.launches.items() if launch.api_key]
    if keyed and not all(ipaddress.ip_address(address).is_loopback for _, address in places):
        unkeyed = ", ".join(name for name in models.launches if name not in keyed)
        yield (
            f"{keyed[0]} has keys but the gateway has `allow-anonymous`, as after an import of a router with keys, so "
            f"anyone on the network can use {unkeyed + ' and ' if unkeyed else ''}any model that you add; in "
            f"{host.source.path}, replace that line with the `api-key-file` line of {keyed[0]}.toml"
        )
        places = []
    places += [
        (name, launch.endpoint.host)
        for name, launch in models.launches.items()
        if launch.endpoint.port and not (launch.api_key or launch.allow_from)
    ]
    for name, address in places:
        if not ipaddress.ip_address(address).is_loopback:
            yield f"{name} is open on {address} with no key; set `api-key-file` in place of `allow-anonymous`"


def _others(layout: Layout) -> Findings:
    if os.path.exists(path := "/etc/llama.cpp/config.ini"):
        effect = "is hidden from models" if layout.systemd else "changes every model behind llamad's back"
        yield f"{path} {effect}; move its options to [defaults.server] in llamad.toml"
    if os.path.isdir("/run/systemd/system"):
        command = ["systemctl", "list-units", "--plain", "--no-legend", "--type=service", "--state=active", *_RIVALS]
        for line in subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines():
            unit = line.split()[0]
            yield f"{unit} competes for memory and ports; when you have moved over, `systemctl disable --now {unit}`"
