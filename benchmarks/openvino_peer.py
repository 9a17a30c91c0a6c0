"""OpenVINO GenAI on a GGUF file, with tokens in and out."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np


class OpenVino:
    def __init__(self, path: Path, threads: int, precision: str | None) -> None:
        """`precision` is that of the activations. By default it is bfloat16 where the processor has that."""
        # OpenVINO reports each import to its maker, unless it cannot import this.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino
        import openvino_genai

        self._tensor = openvino.Tensor
        self._precision = precision or openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").to_string()
        scheduling = openvino_genai.SchedulerConfig()
        scheduling.enable_prefix_caching, scheduling.max_num_batched_tokens = False, sys.maxsize  # a prompt in one step
        self._pipeline = openvino_genai.LLMPipeline(
            path,
            "CPU",
            scheduler_config=scheduling,
            INFERENCE_NUM_THREADS=threads,
            INFERENCE_PRECISION_HINT=self._precision,
        )

    def precision(self) -> str:
        return str(self._precision)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens = self._tensor(np.array([prompt], np.int64))
        return list(self._pipeline.generate(tokens, max_new_tokens=count, ignore_eos=True, do_sample=False).tokens[0])

    def close(self) -> None:
        del self._pipeline
