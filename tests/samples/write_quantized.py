"""Writes quantized.safetensors: one layer in each format, packed by that format's own library, and its values.

It needs AutoAWQ 0.2.7, AutoGPTQ 0.7.1 and compressed-tensors 0.21 on the path. Their packages' own imports, which
want a GPU and an older transformers, are skipped.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path

import compressed_tensors
import torch
from compressed_tensors import quantization
from safetensors.torch import save_file

OUTPUTS, INPUTS = 32, 128


def skip_imports(*packages):
    for name in packages:
        folder = importlib.util.find_spec(name).submodule_search_locations
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = list(folder)


def on_a_grid(bits, groups):
    """A layer whose weights need no rounding. Scales of few bits keep them exact in float16."""
    count = int(groups.max()) + 1
    scales, zeros = torch.randint(1, 8, (OUTPUTS, count)) / 2**10, torch.randint(1, 2**bits, (OUTPUTS, count))
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False, dtype=torch.float16)
    layer.weight.data = ((torch.randint(0, 2**bits, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups]).half()
    return layer, scales, zeros


def awq():
    from awq.modules.linear.gemm import WQLinear_GEMM

    layer, scales, zeros = on_a_grid(4, torch.arange(INPUTS) // 64)
    packed = WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=zeros.T)
    return packed.state_dict(), layer.weight, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}


def gptq(bits, size, shuffled):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    groups = (torch.randperm(INPUTS) if shuffled else torch.arange(INPUTS)) // (INPUTS if size < 0 else size)
    (layer, scales, zeros), packed = on_a_grid(bits, groups), QuantLinear(bits, size, INPUTS, OUTPUTS, bias=False)
    packed.pack(layer, scales, zeros.float(), groups.int())
    return packed.state_dict(), layer.weight, {"quant_method": "gptq", "bits": bits, "group_size": size}


def compressed(preset, **changes):
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    model = torch.nn.Sequential(layer := torch.nn.Linear(INPUTS, OUTPUTS, bias=False, dtype=torch.float32))
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"all": scheme}))
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = layer.weight.data.view(rows, OUTPUTS // rows, columns, -1)
    low, high, whole = blocks.amin((1, 3)), blocks.amax((1, 3)), getattr(layer, "weight_global_scale", None)
    if whole is not None:
        whole.data = quantization.utils.generate_gparam(low.min(), high.max())
    scale, zero = quantization.utils.calculate_qparams(low, high, scheme.weights, whole)
    layer.weight_scale.data, layer.weight_zero_point.data = (
        each.view(layer.weight_scale.shape) for each in (scale, zero)
    )
    values = quantization.fake_quantize(layer.weight, scale, zero, scheme.weights, global_scale=whole)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return layer.state_dict(), values, compressor.quantization_config.model_dump(mode="json")


def main():
    skip_imports("awq", "awq.utils", "awq.modules", "awq.modules.linear", "auto_gptq", "auto_gptq.nn_modules")
    torch.manual_seed(0)
    samples = {
        "awq": awq(),
        "gptq": gptq(4, 32, shuffled=False),
        "gptq by activation order": gptq(4, 64, shuffled=True),
        "gptq in 8 bits by row": gptq(8, -1, shuffled=False),
        "gptq in groups of 16": gptq(4, 16, shuffled=True),
        "w4a16": compressed("W4A16", group_size=32),
        "w4a16 with zeros": compressed("W4A16_ASYM", group_size=64),
        "w8a16": compressed("W8A16"),
        "w8a8": compressed("W8A8"),
        "mxfp4": compressed("MXFP4A16"),
        "nvfp4": compressed("NVFP4A16"),
        "fp8": compressed("FP8"),
        "fp8 in blocks": compressed("FP8_BLOCK", block_structure=[16, 32]),
    }
    tensors = {
        f"{name}.{key}": tensor.detach().contiguous()
        for name, (packed, values, _) in samples.items()
        for key, tensor in {**packed, "values": values}.items()
    }
    settings = {name: json.dumps(sample[2]) for name, sample in samples.items()}
    save_file(tensors, Path(__file__).with_name("quantized.safetensors"), settings)


if __name__ == "__main__":
    main()
