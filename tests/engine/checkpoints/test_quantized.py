"""AWQ, GPTQ, compressed-tensors and MXFP4 checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from sideloop_engine.checkpoints.checkpoint import read_tensors
from sideloop_engine.checkpoints.computed import CodedTensor
from sideloop_engine.checkpoints.files import ModelFiles
from sideloop_engine.checkpoints.quantized.formats import join_quantized, unreadable_setting
from sideloop_engine.checkpoints.tensors import HeldTensor
from support import gist, random_tokens, refused, runner_of
from tiny import edit_json, save_model
from tiny_families import SETTINGS

SAMPLES = Path(__file__).parents[2] / "samples" / "quantized.safetensors"
with safe_open(SAMPLES, "pt") as opened:
    FORMATS = {name: json.loads(settings) for name, settings in sorted(opened.metadata().items())}
WIDENED = ("gptq in groups of 16", "nvfp4", "fp8", "fp8 in blocks")
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "spread": 0.08}
PROMPT, SCORED = random_tokens(80), {"max_tokens": 8, "ignore_eos": True, "logprobs": 20}


@pytest.mark.parametrize("name", FORMATS)
def test_a_layer_has_the_values_that_its_library_packed(name):
    stored = read_tensors(ModelFiles(SAMPLES.parent, None, False, lambda: None), [SAMPLES.name])
    own = {key: tensor for key, tensor in stored.items() if key.startswith(f"{name}.")}
    expected, joined = own.pop(f"{name}.values").floats(), join_quantized(own, FORMATS[name])
    assert (list(joined), unreadable_setting(FORMATS[name])) == ([f"{name}.weight"], None)
    layer = joined[f"{name}.weight"]
    assert isinstance(layer, CodedTensor) == (name not in WIDENED)
    rounds = name in (*WIDENED, "w4a16 with zeros")  # whose scales have all of float32's bits, and so products round
    np.testing.assert_allclose(layer.floats(), expected, rtol=1e-6 * rounds)
    assert np.array_equal(layer.rows(range(3, 21)), layer.floats()[3:21])


@pytest.mark.parametrize(
    ("dtype", "settings", "block"),
    [
        (torch.float8_e4m3fn, {"weight_block_size": [128, 128]}, (128, 128)),
        (torch.float8_e4m3fn, {"config_groups": {"a": {"weights": {"block_structure": [128, 128]}}}}, (128, 128)),
        (torch.int8, {"config_groups": {"a": {"weights": {"group_size": 128}}}}, (1, 128)),
    ],
)
def test_the_last_block_may_be_short(dtype, settings, block):
    codes, scales = torch.randint(-8, 8, (192, 960)).to(dtype), torch.rand(-(-192 // block[0]), 8)
    held = {"a.weight": codes, "a.weight_scale": scales, "kv_scale": torch.ones(1)}
    joined = join_quantized({name: HeldTensor.of("a file", tensor) for name, tensor in held.items()}, settings)
    expected = codes.float() * scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:192, :960]
    assert list(joined) == ["a.weight"]
    assert np.array_equal(joined["a.weight"].floats(), expected)


def save_pair(root, family, settings, quantize, quantization):
    """A quantized folder, and one with the same values as floats. `quantize` may give a layer's tensors and values."""
    plain, packed = (save_model(root / name, family, **settings | SIZES) for name in ("plain", "packed"))
    floats, codes = load_file(plain / "model.safetensors"), {}
    for name, tensor in floats.items():
        own, floats[name] = quantize(name, tensor) or ({name: tensor}, tensor)
        codes |= own
    save_file({name: tensor.float().contiguous() for name, tensor in floats.items()}, plain / "model.safetensors")
    save_file({name: tensor.contiguous() for name, tensor in codes.items()}, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config=quantization)
    return packed, plain


def assert_alike(packed, plain, load):
    """Only the activations' rounding lies between them, which is less than int8 rounds."""
    handles = load(packed), load(plain), load(plain, quantization="int8")
    assert handles[0].runner == "fused"
    ours, exact, in_int8 = (np.array(handle.score([5], [PROMPT])[0].token_logprobs) for handle in handles)
    assert np.median(abs(ours - exact)) < np.median(abs(in_int8 - exact)) < 0.1
    cut = load(packed, num_threads=3, max_num_batched_tokens=7)
    assert gist(cut.generate(PROMPT, **SCORED)) == gist(handles[0].generate(PROMPT, **SCORED))
    return runner_of(handles[0]).weight_bytes / runner_of(handles[1]).weight_bytes


def tiled(sample):
    """Each linear layer repeats the sample's 32 rows. With GPTQ's order, each has its inputs shuffled anew."""
    stored = {
        key.removeprefix(f"{sample}."): t for key, t in load_file(SAMPLES).items() if key.startswith(f"{sample}.")
    }
    values, generator = stored.pop("values"), torch.Generator().manual_seed(0)

    def quantize(name, tensor):
        if not name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            return None
        times, by_column = len(tensor) // 32, "qweight" in stored
        own = {
            key: t.repeat((1, times) if by_column else (times, 1)) if t.ndim == 2 else t.clone()
            for key, t in stored.items()
        }
        own_values = values.repeat(times, 1)
        if "weight_shape" in own:
            own["weight_shape"] = torch.tensor(tensor.shape)
        if "order" in sample:  # a word holds eight inputs
            words = torch.randperm(16, generator=generator)
            inputs = torch.arange(128).view(16, 8)[words].flatten()
            own |= {"qweight": own["qweight"][words], "g_idx": own["g_idx"][inputs], "bias": torch.zeros(len(tensor))}
            own_values = own_values[:, inputs]
        return {name.removesuffix("weight") + key: t for key, t in own.items()}, own_values

    return quantize


@pytest.mark.parametrize(
    ("sample", "family"), [("awq", "qwen2"), ("w8a16", "llama"), ("gptq by activation order", "mixtral")]
)
def test_a_checkpoint_runs_on_its_codes(sample, family, tmp_path, load):
    packed, plain = save_pair(tmp_path, family, SETTINGS.get(family, {}), tiled(sample), FORMATS[sample])
    assert assert_alike(packed, plain, load) < 0.6
    refused("quantized already", packed, quantization="int8")


def test_small_floats_are_widened_after_a_notice(tmp_path, load, capsys):
    packed, plain = save_pair(tmp_path, "llama", {}, tiled("fp8 in blocks"), FORMATS["fp8 in blocks"])
    assert_alike(packed, plain, load)
    assert "the kernels lack FP8" in capsys.readouterr().err


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path, load):
    def quantize(name, tensor):
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
            blocks, scales = torch.randint(0, 256, (*shape, 16)).byte(), torch.randint(120, 123, shape).byte()
            values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values
        return None

    torch.manual_seed(0)
    assert (
        assert_alike(*save_pair(tmp_path, "gpt_oss", SETTINGS["gpt_oss"], quantize, {"quant_method": "mxfp4"}), load)
        < 0.4
    )


def test_what_cannot_be_read_is_named(tmp_path):
    packed, _ = save_pair(tmp_path, "llama", {}, tiled("gptq"), FORMATS["gptq"])
    tensors, layer = load_file(packed / "model.safetensors"), "model.layers.1.mlp.up_proj"
    damage = {
        f"lacks {layer}.qzeros": {name: tensor for name, tensor in tensors.items() if name != f"{layer}.qzeros"},
        f"of {layer} in .* do not fit": tensors | {f"{layer}.scales": torch.ones(3, 128)},
        f"{layer}.g_idx names a group": tensors | {f"{layer}.g_idx": torch.arange(128).int()},
        f"{layer}.bias, which": tensors | {f"{layer}.bias": torch.ones(128)},
    }
    for message, damaged in damage.items():
        save_file(damaged, packed / "model.safetensors")
        refused(message, packed, runner="fused")
    refused('device="cpu", the fused runner needs no extra package', packed, runner="paged")
    for change in ({"bits": 3}, {"checkpoint_format": "marlin"}, {"quant_method": "hqq"}):
        edit_json(packed / "config.json", quantization_config=FORMATS["gptq"] | change)
        refused("{}={!r} in a quantization_config".format(*change.popitem()), packed, runner="fused")
