"""The status, as io.llamad.varlink describes it. None is always "not known", never zero."""

from typing import NotRequired, TypedDict


class SlotStatus(TypedDict):
    id: int
    phase: str
    context_size: int
    context_tokens: int | None
    decoded_tokens: int
    tokens_per_second: float | None
    prefill_tokens_per_second: float | None


class Counters(TypedDict):
    starts: int
    failures: int
    requests: int
    request_errors: int
    wait_seconds: float
    contexts_reused: int
    context_bytes_written: int
    saved_seconds: float
    prompt_tokens: int | None
    prompt_seconds: float | None
    generated_tokens: int | None
    generated_seconds: float | None
    cached_tokens: int | None
    drafted_tokens: int | None
    accepted_tokens: int | None


class ModelStatus(TypedDict):
    name: str
    state: str
    kind: str | None
    load_progress: float | None
    problem: str | None
    restart_pending: bool
    outdated: str | None
    url: str | None
    served_as: str | None
    pid: int | None
    tokens_per_second: float | None
    prefill_tokens_per_second: float | None
    slots: list[SlotStatus]
    queued: int | None
    waiting: int
    waits_for: str | None
    kept_contexts: int
    kept_bytes: int
    keeping_off: str | None
    keeping_limited: str | None
    counters: Counters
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


class Event(TypedDict):
    time: float
    level: str
    text: str


class RequestRecord(TypedDict):
    time: float
    model: str
    asked: str
    status: int
    wait_seconds: float
    first_token_seconds: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    cached_from: NotRequired[str | None]
    tokens: int | None
    tokens_per_second: float | None


class File(TypedDict):
    path: str
    text: str | None


class Download(TypedDict):
    name: str
    done_bytes: int
    total_bytes: int | None


class TunedModel(TypedDict):
    file: str
    options: dict[str, str]
    written: dict[str, str]
    available: list[str]
    context_size: int
    layers: int
    gpu_layers: int
    cards: list[int]
    embeds: bool
    cores: int
    cpus: int


class Measurement(TypedDict):
    skipped: str | None
    prompt_tokens: int
    prefill_tokens_per_second: float | None
    tokens_per_second: float | None
    memory_bytes: int | None
    watts: float | None


class Status(TypedDict):
    host: str
    config_dir: str
    models: list[ModelStatus]
    gpus: list[GpuStatus]
    ram_total_bytes: int
    ram_used_bytes: int
    cpu_percent: float | None
    problems: list[str]
    gateway_url: str | None
    paused: bool
    downloads: list[Download]
    requests: list[RequestRecord]
    events: list[Event]
