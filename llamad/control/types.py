"""The status, as io.llamad.varlink describes it. None is always "not known", never zero."""

from typing import TypedDict


class SlotStatus(TypedDict):
    id: int
    phase: str
    context_size: int
    decoded_tokens: int
    tokens_per_second: float | None


class ModelStatus(TypedDict):
    name: str
    state: str
    problem: str | None
    restart_pending: bool
    outdated: str | None
    url: str | None
    served_as: str | None
    pid: int | None
    tokens_per_second: float | None
    slots: list[SlotStatus]
    queued: int | None
    context_size: int | None
    layers: int | None
    gpu_layers: int | None
    gpus: list[str]
    vram_bytes: int | None
    ram_bytes: int | None
    locked_bytes: int | None


class Holder(TypedDict):
    name: str
    used_bytes: int | None
    reserved_bytes: int | None


class GpuStatus(TypedDict):
    index: int | None
    uuid: str
    name: str
    vendor: str
    address: str | None
    integrated: bool
    shared: bool
    asleep: bool
    problem: str | None
    total_bytes: int | None
    used_bytes: int | None
    load_percent: int | None
    watts: float | None
    watts_cap: float | None
    celsius: float | None
    models: list[Holder]


class Status(TypedDict):
    config_dir: str
    models: list[ModelStatus]
    gpus: list[GpuStatus]
    ram_total_bytes: int
    ram_used_bytes: int
    problems: list[str]
