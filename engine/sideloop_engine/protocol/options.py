"""The options of `load`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import LoadError
from .checks import Checker, brief, check_keywords

_check = Checker(LoadError)
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_ADVICE = {
    "torch_dtype": "Use 'dtype'.",
    "device_map": "Use 'device'.",
    "n_ctx": "Use 'max_model_len'.",
    "n_threads": "Use 'num_threads'.",
    "token": "Run `hf auth login`, or set HF_TOKEN.",
}


@dataclass(frozen=True)
class LoadOptions:
    tokenizer: Any = None
    """A Hub name, a folder or a transformers tokenizer. By default the model's own."""
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    """How weights are stored. "auto" keeps the checkpoint's."""
    device: str = "auto"
    runner: str = "auto"
    num_threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 0
    """This and the next are 0 until the runner has filled in its own default."""
    max_num_batched_tokens: int = 0
    max_queued_requests: int = 65_536
    max_loras: int = 32
    block_size: int = 16
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None
    """The share of the device's memory for weights and cache. On a CPU, that is the machine's memory."""
    enable_prefix_caching: bool | None = None
    """By default on, if the runner has it and no forward hook of the user's is on the model."""
    adapt_switch_interval: bool = True
    quantization: str | None = None
    speculative: bool | None = None
    """By default on, if the runner has it."""
    pipeline_parallel_size: int = 1
    tensor_parallel_size: int = 1
    pipeline_address: str | None = None
    """HOST:PORT, at which workers on other hosts join."""
    local_stages: int = 0
    """With an address, how many of the first stages to start on this host."""
    stage_timeout: float = 10.0
    allowed_media_domains: tuple[str, ...] = ()
    """Hosts from which a prompt's image URLs may be fetched."""
    mm_processor_kwargs: dict[str, Any] | None = dataclasses.field(default=None, hash=False)
    """Settings of the image processor."""

    @property
    def fused_option(self) -> str | None:
        """An option that only the fused runner has. It picks that runner, even where there is a GPU."""
        if self.quantization:
            return f"quantization={self.quantization!r}"
        return "speculative=True" if self.speculative else None

    @property
    def needs_fused(self) -> bool:
        return self.runner == "fused" or self.fused_option is not None

    def with_defaults(self, max_num_seqs: int = 64, max_num_batched_tokens: int = 512) -> LoadOptions:
        return dataclasses.replace(
            self,
            max_num_seqs=self.max_num_seqs or max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens or max_num_batched_tokens,
        )


def parse_options(keywords: dict[str, Any]) -> LoadOptions:
    """Check what can be checked without the model. None stands for an option's default."""
    check_keywords(keywords, [field.name for field in dataclasses.fields(LoadOptions)], _ADVICE)
    given = {name: value for name, value in keywords.items() if value is not None}
    for name, value in given.items():
        given[name] = _parse(name, value)
    if "kv_cache_memory_bytes" in given and "gpu_memory_utilization" in given:
        raise LoadError("kv_cache_memory_bytes and gpu_memory_utilization both size the cache. Pass only one.")
    options = LoadOptions(**given)
    if options.pipeline_parallel_size == 1 and (
        unused := given.keys() & {"pipeline_address", "local_stages", "stage_timeout"}
    ):
        raise LoadError(f"{min(unused)} is for a pipeline. Pass a pipeline_parallel_size above 1, or drop it.")
    if "local_stages" in given and not (
        options.pipeline_address and options.local_stages < options.pipeline_parallel_size
    ):
        raise LoadError("local_stages needs a pipeline_address, and must be below pipeline_parallel_size.")
    return options


def _parse(name: str, value: Any) -> Any:
    match name:
        case "trust_remote_code" | "enable_prefix_caching" | "adapt_switch_interval" | "speculative":
            return _check.flag(name, value)
        case "dtype":
            dtype = str(value).removeprefix("torch.")
            return _choice(name, _DTYPE_ALIASES.get(dtype, dtype), "auto", "bfloat16", "float16", "float32")
        case "device":
            device = str(value).replace("cpu:0", "cpu")
            numbered = re.fullmatch(r"(cuda|mps):(0|[1-9]\d?)", device)
            return device if numbered else _choice(name, device, "auto", "cpu", "cuda", "mps")
        case "runner":
            return _choice(name, value, "auto", "fused", "paged", "native")
        case "quantization":
            return value if value == "int8" else _check.refuse(name, value, "'int8' or None")
        case "tensor_parallel_size":
            if value != 1:
                raise LoadError(f"tensor_parallel_size is {brief(value)}, and must be 1. Use pipeline_parallel_size.")
            return 1
        case "pipeline_address":
            parse_address(name, value)
            return value
        case "local_stages":
            return _check.integer(name, value, 0)
        case "stage_timeout":
            return _check.number(name, value, lambda seconds: seconds >= 1, "of seconds, at least 1")
        case "gpu_memory_utilization":
            return _check.number(name, value, lambda x: 0 < x <= 1, "above 0 and at most 1")
        case "revision":
            return value if isinstance(value, str) else _check.refuse(name, value, "a branch, a tag or a commit hash")
        case "allowed_media_domains":
            listed = isinstance(value, list | tuple | set | frozenset)
            if not listed or not all(isinstance(host, str) and re.fullmatch(r"[\w.-]+", host) for host in value):
                _check.refuse(name, value, "a list of host names, such as ['upload.wikimedia.org']")
            return tuple(sorted(host.lower() for host in value))
        case "mm_processor_kwargs":
            return dict(value) if isinstance(value, Mapping) else _check.refuse(name, value, "a dict")
        case "tokenizer":
            return value
        case "num_threads" | "block_size":
            return _check.integer(name, value, 1, 1024)
        case _:
            return _check.integer(name, value, 2 if name == "max_model_len" else 1)


def _choice(name: str, value: object, *choices: str) -> object:
    return value if value in choices else _check.refuse(name, value, " or ".join(map(repr, choices)))


def parse_address(name: str, address: object) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise LoadError(f"{name} must be HOST:PORT, such as '10.0.0.5:29600', not {address!r}.")
    return host.strip("[]"), int(port)
