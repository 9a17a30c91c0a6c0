"""What `sideloop.models` returns."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Description:
    """Of a GGUF file that is not downloaded, only the name and the size are known."""

    name: str
    is_downloaded: bool
    file_bytes: int | None  # of the weights
    family: str | None = None
    parameters: int | None = None
    context_length: int | None = None
    runner: str | None = None
    runner_reason: str | None = None
    memory_bytes: dict[str, int] = field(default_factory=dict)  # of the weights, by precision
    tools: bool | None = None
    thinking: bool | None = None
    images: bool | None = None


@dataclass(frozen=True)
class LocalModel:
    name: str  # as `load` takes it
    file_bytes: int | None  # in the Hub's cache. None for a folder or a file of the user's
    prepared_bytes: int
    modified: float  # as `time.time` gives it


@dataclass(frozen=True)
class CacheEntry:
    model: str | None  # None for what an interrupted load left
    precision: str | None
    num_bytes: int
    last_used: float


@dataclass(frozen=True)
class Cache:
    folder: str
    limit_bytes: int
    entries: list[CacheEntry]  # the most recently used first


@dataclass(frozen=True)
class Pulled:
    name: str
    why_unprepared: str | None
