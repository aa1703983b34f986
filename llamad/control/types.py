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
    gpus: list[str]
    vram_bytes: int | None
    ram_bytes: int | None
    locked_bytes: int | None


class GpuStatus(TypedDict):
    index: int
    uuid: str
    name: str
    total_bytes: int | None
    used_bytes: int | None


class Status(TypedDict):
    config_dir: str
    models: list[ModelStatus]
    gpus: list[GpuStatus]
    ram_total_bytes: int
    ram_used_bytes: int
    problems: list[str]
