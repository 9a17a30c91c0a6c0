"""The options of `load`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..errors import LoadError
from .checks import Checker, brief, check_keywords
from .settings import declared_by, setting

_check = Checker(LoadError)
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_RUNNERS = ("fused", "cuda", "paged", "native")
_ADVICE = {
    "torch_dtype": "Use 'dtype'.",
    "device_map": "Use 'device'.",
    "n_ctx": "Use 'max_model_len'.",
    "n_threads": "Use 'num_threads'.",
    "token": "Run `hf auth login`, or set HF_TOKEN.",
}


def parse_address(name: str, address: object) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise LoadError(f"{name} must be HOST:PORT, such as '10.0.0.5:29600', not {address!r}.")
    return host.strip("[]"), int(port)


def _address(name: str, value: object) -> object:
    return parse_address(name, value) and value


def _one_of(*choices: object) -> Callable[[str, Any], Any]:
    return lambda name, value: (
        value if value in choices else _check.refuse(name, value, " or ".join(map(repr, choices)))
    )


def _dtype(name: str, value: object) -> Any:
    dtype = str(value).removeprefix("torch.")
    return _one_of("auto", "bfloat16", "float16", "float32")(name, _DTYPE_ALIASES.get(dtype, dtype))


def _cache_dtype(name: str, value: object) -> Any:
    dtype = str(value).removeprefix("torch.")
    return _one_of("auto", "float16", "float32")(name, _DTYPE_ALIASES.get(dtype, dtype))


def _quantization(name: str, value: object) -> Any:
    if value in ("awq", "gptq", "gguf", "compressed-tensors", "mxfp4", "fp8"):
        raise LoadError(f"{name} is {value!r}, and a checkpoint's own format is read from its files. Drop it.")
    return _one_of("int8", "int4", None)(name, value)


def _path(expected: str, name: str, value: object) -> str:
    given = os.fspath(value) if isinstance(value, os.PathLike) else value
    return given if isinstance(given, str) and given else _check.refuse(name, value, expected)


_filename = partial(_path, "the name of a file")
_model_name = partial(_path, "a Hub name, a folder or a GGUF file")


def _device(name: str, value: object) -> Any:
    device = str(value).replace("cpu:0", "cpu")
    numbered = re.fullmatch(r"(cuda|mps):(0|[1-9]\d?)", device)
    return device if numbered else _one_of("auto", "cpu", "cuda", "mps")(name, device)


def _revision(name: str, value: object) -> str:
    return value if isinstance(value, str) else _check.refuse(name, value, "a branch, a tag or a commit hash")


def _only_one(name: str, value: object) -> int:
    if value != 1:
        raise LoadError(f"{name} is {brief(value)}, and must be 1. Use pipeline_parallel_size.")
    return 1


def _hosts(name: str, value: Any) -> tuple[str, ...]:
    listed = isinstance(value, list | tuple | set | frozenset)
    if not listed or not all(isinstance(host, str) and re.fullmatch(r"[\w.-]+", host) for host in value):
        _check.refuse(name, value, "a list of host names, such as ['upload.wikimedia.org']")
    return tuple(sorted(host.lower() for host in value))


def _mapping(name: str, value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else _check.refuse(name, value, "a dict")


_count, _small_count = partial(_check.integer, low=1), partial(_check.integer, low=1, high=1024)
_share = partial(_check.number, accepts=lambda x: 0 < x <= 1, wanted="above 0 and at most 1")
_seconds = partial(_check.number, accepts=lambda x: x >= 1, wanted="of seconds, at least 1")


@dataclass(frozen=True)
class LoadOptions:
    tokenizer: Any = setting(str, lambda _, value: value, "a Hub name, a folder or a transformers tokenizer")
    revision: str | None = setting(str, _revision, "a branch, tag or commit of a Hub model")
    trust_remote_code: bool = setting(bool, _check.flag, "let the model run code from its own repository", False)
    dtype: str = setting(str, _dtype, "how weights are stored: auto, bfloat16, float16 or float32", "auto")
    quantization: str | None = setting(str, _quantization, "int8 or int4, to round the weights as they are loaded")
    device: str = setting(str, _device, "auto, cpu, cuda, cuda:N or mps", "auto")
    runner: str = setting(str, _one_of("auto", *_RUNNERS), "auto, fused, cuda, paged or native", "auto")
    num_threads: int | None = setting(int, _small_count, "compute threads (default: the usable cores)")
    max_model_len: int | None = setting(int, partial(_check.integer, low=2), "the context length, in tokens")
    # These two are 0 until the runner has filled in its own default.
    max_num_seqs: int = setting(int, _count, "the most completions in one step", 0)
    max_num_batched_tokens: int = setting(int, _count, "the most tokens in one step", 0)
    max_queued_requests: int = setting(int, _count, "unfinished requests, past which more are refused", 65_536)
    max_loras: int = setting(int, _count, "the most adapters in memory", 32)
    block_size: int = setting(int, _small_count, "tokens in a KV block", 16)
    kv_cache_memory_bytes: int | None = setting(int, _count, "the size of the KV cache")
    gpu_memory_utilization: float | None = setting(float, _share, "the share of device memory that it takes in all")
    enable_prefix_caching: bool | None = setting(bool, _check.flag, "reuse the work on a prompt's start (default: on)")
    speculative: bool | None = setting(bool, _check.flag, "speculate on tokens from the text so far (default: on)")
    adapt_switch_interval: bool = setting(bool, _check.flag, "ask for the GIL sooner beside a busy thread", True)
    pipeline_parallel_size: int = setting(int, _count, "the number of processes that share the model's layers", 1)
    tensor_parallel_size: int = setting(int, _only_one, "only 1", 1)
    pipeline_address: str | None = setting(str, _address, "HOST:PORT, at which `sideloop worker` processes join")
    local_stages: int = setting(int, partial(_check.integer, low=0), "with an address, the stages to start here", 0)
    stage_timeout: float = setting(float, _seconds, "seconds of silence that mean a stage is lost (default: 10)", 10.0)
    allowed_media_domains: tuple[str, ...] = setting(list[str], _hosts, "hosts that image URLs may name", ())
    mm_processor_kwargs: dict[str, Any] | None = setting(dict[str, Any], _mapping, "settings of the image processor")
    kv_cache_dtype: str = setting(str, _cache_dtype, "auto, float32, or float16 to halve the KV cache", "auto")
    gguf_file: str | None = setting(str, _filename, "the GGUF file to load from a repository or a folder")
    cache: bool = setting(bool, _check.flag, "keep the prepared model on disk, for a quick start (default: on)", True)
    draft_model: str | None = setting(str, _model_name, "a small model with the same vocabulary, to propose tokens")

    @property
    def needs_fused(self) -> bool:
        """Even where there is a GPU."""
        return self.runner == "fused" or bool(self.speculative or self.draft_model)

    @property
    def kernel_option(self) -> str | None:
        """An option that only the runners with kernels of our own can have."""
        if self.draft_model:
            return f"draft_model={self.draft_model!r}"
        if self.speculative:
            return "speculative=True"
        return self.quantization and f"quantization={self.quantization!r}"

    @property
    def needs_kernels(self) -> bool:
        return self.runner in ("fused", "cuda") or self.kernel_option is not None

    @property
    def allows_fused(self) -> bool:
        return self.runner in ("auto", "fused") and self.device in ("auto", "cpu")

    @property
    def fused_cache_dtype(self) -> str:
        return "float32" if self.kv_cache_dtype == "auto" else self.kv_cache_dtype

    def with_defaults(self, max_num_seqs: int = 64, max_num_batched_tokens: int = 512) -> LoadOptions:
        return dataclasses.replace(
            self,
            max_num_seqs=self.max_num_seqs or max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens or max_num_batched_tokens,
        )


LOAD_OPTIONS = declared_by(LoadOptions)


def parse_options(keywords: dict[str, Any]) -> LoadOptions:
    """Check what can be checked without the model. None stands for an option's default."""
    check_keywords(keywords, LOAD_OPTIONS, _ADVICE)
    given = {name: LOAD_OPTIONS[name].check(name, value) for name, value in keywords.items() if value is not None}
    if "kv_cache_memory_bytes" in given and "gpu_memory_utilization" in given:
        raise LoadError("kv_cache_memory_bytes and gpu_memory_utilization both size the cache. Pass only one.")
    options = LoadOptions(**given)
    if options.draft_model and (options.speculative is False or options.pipeline_parallel_size > 1):
        other = "speculative=False" if options.speculative is False else "pipeline_parallel_size"
        raise LoadError(f"draft_model does not go with {other}. Drop one of them.")
    if options.pipeline_parallel_size == 1 and (
        unused := given.keys() & {"pipeline_address", "local_stages", "stage_timeout"}
    ):
        raise LoadError(f"{min(unused)} is for a pipeline. Pass a pipeline_parallel_size above 1, or drop it.")
    if "local_stages" in given and not (
        options.pipeline_address and options.local_stages < options.pipeline_parallel_size
    ):
        raise LoadError("local_stages needs a pipeline_address, and must be below pipeline_parallel_size.")
    return options
