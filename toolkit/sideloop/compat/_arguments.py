"""vLLM's engine options."""

from __future__ import annotations

import argparse
import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from sideloop_engine.errors import LoadError
from sideloop_engine.protocol.adapter import MAX_RANK
from sideloop_engine.protocol.checks import Checker
from sideloop_engine.protocol.options import LOAD_OPTIONS
from sideloop_engine.serving.logprob_report import LOGPROBS_MODES

from .._loading import DEFAULT_MODEL
from ._params import Strict, also_taking

_check = Checker(LoadError)
_ONLY: dict[str, tuple[object, ...]] = {
    "tokenizer_mode": ("auto", "hf"),
    "load_format": ("auto", "safetensors", "pt"),
    "generation_config": ("auto", "vllm"),
    "logprobs_mode": LOGPROBS_MODES,
    "lora_dtype": ("auto", "float32"),
    "task": ("auto", "generate"),
    "skip_tokenizer_init": (False,),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "hf_overrides": (None, {}),
    "override_generation_config": (None, {}),
    "rope_scaling": (None, {}),
    "num_gpu_blocks_override": (None,),
    "hf_token": (None,),
    "download_dir": (None,),
    "reasoning_config": (None,),
}


@dataclass
@also_taking(LOAD_OPTIONS)
class EngineArgs(Strict):
    model: str | os.PathLike[str] = DEFAULT_MODEL
    tokenizer: str | None = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    trust_remote_code: bool = False
    dtype: Any = "auto"
    device: str = "auto"
    runner: str = "auto"
    num_threads: int | None = None
    quantization: str | None = None
    seed: int | None = 0
    max_model_len: int | None = None
    block_size: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool | None = None
    pipeline_parallel_size: int = 1
    tensor_parallel_size: int = 1
    max_logprobs: int = 20
    max_lora_rank: int = 16
    max_cpu_loras: int | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    allowed_media_domains: list[str] | None = None

    # These cannot change a result here, so any value will do.
    enforce_eager: bool | None = False
    enable_lora: bool = False
    max_loras: int = 1
    enable_chunked_prefill: bool | None = None
    enable_sleep_mode: bool = False
    swap_space: float = 4
    scheduling_policy: str = "fcfs"
    speculative_config: Any = None
    compilation_config: Any = None
    model_impl: str = "auto"
    served_model_name: Any = None
    distributed_executor_backend: Any = None
    worker_use_ray: bool = False
    engine_use_ray: bool = False
    disable_custom_all_reduce: bool = False
    disable_async_output_proc: bool = False
    async_scheduling: bool | None = None
    max_seq_len_to_capture: int = 8192
    num_scheduler_steps: int = 1
    guided_decoding_backend: str = "auto"
    use_v2_block_manager: bool = True
    max_log_len: int | None = None
    limit_mm_per_prompt: Any = None
    use_tqdm_on_load: bool = True
    disable_log_stats: bool = False
    disable_log_requests: bool = False
    enable_log_requests: bool = False

    # These have only the values in `_ONLY`.
    tokenizer_mode: str = "auto"
    kv_cache_dtype: str = "auto"  # a load option, which keeps its place among these
    load_format: str = "auto"
    generation_config: str = "auto"
    logprobs_mode: str = "raw_logprobs"
    lora_dtype: str = "auto"
    task: str = "auto"
    skip_tokenizer_init: bool = False
    cpu_offload_gb: float = 0
    data_parallel_size: int = 1
    hf_overrides: Any = None
    override_generation_config: Any = None
    rope_scaling: Any = None
    num_gpu_blocks_override: int | None = None
    hf_token: str | None = None
    download_dir: str | None = None
    reasoning_config: Any = None

    reasoning_parser: str = ""  # any will do, since the chat template shows how the model thinks

    def load_options(self) -> dict[str, Any]:
        """The keywords of `sideloop.load`, from the fields as they are now."""
        for name, choices in (_ONLY | {"tokenizer_revision": (None, self.revision)}).items():
            if getattr(self, name) not in choices:
                shown = "a token" if name == "hf_token" else getattr(self, name)
                _check.refuse(
                    name, shown, " or ".join(map(repr, dict.fromkeys(map(_hashable, choices)))) + " in sideloop"
                )
        _check.integer("max_lora_rank", self.max_lora_rank, 1, MAX_RANK)
        _check.integer("max_logprobs", self.max_logprobs, -1)
        options = {name: getattr(self, name) for name in LOAD_OPTIONS} | {"max_loras": self.max_cpu_loras}
        if self.max_model_len == -1:  # as much as fits, which is the default
            del options["max_model_len"]
        if self.kv_cache_memory_bytes is not None:  # which wins in vLLM
            del options["gpu_memory_utilization"]
        if self.runner == "generate":
            del options["runner"]
        return options

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        for field in dataclasses.fields(cls):
            kind = LOAD_OPTIONS[field.name].kind.__name__ if field.name in LOAD_OPTIONS else str(field.type).split()[0]
            form: dict[str, Any] = {"type": {"int": int, "float": float}.get(kind, str)}
            if kind == "bool":
                form = {"action": argparse.BooleanOptionalAction}
            parser.add_argument(f"--{field.name.replace('_', '-')}", default=field.default, **form)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> EngineArgs:
        return cls(**{name: value for name, value in vars(args).items() if name in cls.__dataclass_fields__})


def _hashable(choice: object) -> object:
    return None if choice == {} else choice


@dataclass
class AsyncEngineArgs(EngineArgs):
    pass
