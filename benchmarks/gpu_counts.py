"""What can be counted of the cuda runner's decoding step without a GPU: its launches, and the bytes that it reads."""

from __future__ import annotations

from collections import Counter
from typing import Any
from unittest import mock

import torch
import transformers
import triton

from sideloop_apps.gpu_doctor.specimens import SHAPES, random_model, shape
from sideloop_engine.families.bodies import Experts
from sideloop_engine.families.layers import Linear
from sideloop_engine.families.registry import describe
from sideloop_engine.families.spec import ModelSpec
from sideloop_engine.modules.source import LiveSource
from sideloop_engine.protocol.options import LoadOptions
from sideloop_engine.runners.cuda.forward import Model
from sideloop_engine.runners.cuda.preparing import Preparer
from sideloop_engine.runners.cuda.sampler import Sampler
from sideloop_engine.runners.cuda.step import Step
from sideloop_engine.runners.cuda.weights import DeviceWeights
from sideloop_engine.runners.eager.probing import OperationSpy
from sideloop_engine.runners.packed import int4
from sideloop_engine.runners.paged.graphs import waits_for_device
from sideloop_engine.runners.paged.packing import Packing
from sideloop_kernels.cuda.matrix import DeviceMatrix

_EXPERTS = shape(
    "qwen3_moe", 151_936, 2048, 6144, 48, 32, 4, 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
)
_NARROW = shape("", 64, 32, 32, 0, 2, 1, 16)
_CPU = torch.device("cpu")


def count_launches(settings: dict[str, Any], quantization: str | None) -> str:
    """On a narrow model with as many blocks. Each of torch's operations that computes is taken for one launch."""
    narrow = settings | {key: value for key, value in _NARROW.items() if value}
    source = LiveSource(random_model(narrow | {key: 32 for key in narrow if key.startswith("moe_")}, _CPU))
    spec, options = describe(source.config, None), LoadOptions(dtype="float16", quantization=quantization)
    layout, counts = Preparer(spec, options, _CPU, [0]).layout, Counter[str]()
    step = Step(Model(spec, DeviceWeights(source, spec, options, _CPU, lambda: None)), layout, Sampler(64, 1, _CPU))

    def count(operation: Any, *_: object) -> None:
        counts["launches"] += not (operation.is_view or "empty" in operation.__name__)

    with mock.patch.object(triton.JITFunction, "run", lambda *_, **__: counts.update(["launches"])):
        if waits_for_device(step, layout, cache := layout.allocate(1)):
            raise RuntimeError("The step waits for the device.")
        inputs = Packing([], layout.block_size, padded_rows=1).upload(_CPU)
        counts.clear()
        with OperationSpy(count):
            step(inputs, cache)
    return str(counts["launches"])


def count_bytes(spec: ModelSpec, linears: list[Linear], quantization: str | None) -> int:
    bits, routers = int4.bits_by_slice(spec), {experts.router for experts in spec.find(Experts)}
    total = 0
    for linear in linears:
        for index, outputs in enumerate(linear.slices):
            is_rounded = quantization and linear not in routers
            form = int4.coding_for(linear, bits.get((linear.name, index), 4)) if is_rounded else "float16"
            total += DeviceMatrix(outputs, linear.inputs, form, torch.device("meta")).num_bytes
    return total


def main() -> None:
    transformers.utils.logging.disable_progress_bar()
    print("| Shape | Weights | Launches in the replay | GB read for a token | GB of weights |\n|---|---|---|---|---|")
    for name, settings in (SHAPES | {"Qwen3-30B-A3B": _EXPERTS}).items():
        spec = describe(transformers.AutoConfig.for_model(**settings), None)
        used, unused = [*spec.linears, spec.head], [] if spec.tied else [spec.embedding]
        for experts in spec.find(Experts):
            for index in range(experts.count):
                own = [linear for stack in experts.expert(index).stacks for linear in stack]
                (used if index < experts.chosen else unused).extend(own)
        for quantization in (None, "int4"):
            read, rest = (count_bytes(spec, linears, quantization) / 1e9 for linears in (used, unused))
            launches = count_launches(settings, quantization)
            print(f"| {name} | {quantization or '16 bits'} | {launches} | {read:.2f} | {read + rest:.2f} |")


if __name__ == "__main__":
    main()
