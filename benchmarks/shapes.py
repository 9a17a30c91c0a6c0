"""Models with random weights, as wide as published ones, and with no more blocks than fit a few gigabytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_LFM2_KINDS = ["full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)]


class Shape(NamedTuple):
    model_type: str
    blocks: int
    published_blocks: int
    sizes: tuple[int, ...]
    settings: Mapping[str, Any] = {}


SHAPES = {
    "Gemma-2-2B": Shape("gemma2", 16, 26, (256_000, 2304, 9216, 8, 4, 256)),
    "Gemma-3-1B": Shape("gemma3_text", 26, 26, (262_144, 1152, 6912, 4, 1, 256), {"sliding_window": 512}),
    "Gemma-4-E2B": Shape(
        "gemma4_text",
        20,
        35,
        (262_144, 1536, 6144, 8, 1, 256),
        {"num_kv_shared_layers": 10, "use_double_wide_mlp": True},
    ),
    "Phi-4-mini": Shape("phi3", 14, 32, (200_064, 3072, 8192, 24, 8, 128), {"tie_word_embeddings": True}),
    "OLMo-2-1B": Shape("olmo2", 16, 16, (100_352, 2048, 8192, 16, 16, 128)),
    "Olmo-3-7B": Shape("olmo3", 8, 32, (100_278, 4096, 11_008, 32, 32, 128)),
    "Ministral-3-3B": Shape("ministral3", 14, 26, (131_072, 3072, 9216, 32, 8, 128), {"tie_word_embeddings": True}),
    "Qwen3-30B-A3B": Shape("qwen3_moe", 4, 48, (151_936, 2048, 6144, 32, 4, 128)),
    "Mixtral-8x7B": Shape("mixtral", 2, 32, (32_000, 4096, 14_336, 32, 8, 128)),
    "OLMoE-1B-7B": Shape("olmoe", 6, 16, (50_304, 2048, 1024, 16, 16, 128)),
    "gpt-oss-20b": Shape("gpt_oss", 2, 24, (201_088, 2880, 2880, 64, 8, 64), {"num_local_experts": 32}),
    "LFM2-1.2B": Shape("lfm2", 16, 16, (65_536, 2048, 12_288, 32, 8, 64), {"layer_types": _LFM2_KINDS}),
    "Qwen3.5-0.8B": Shape(
        "qwen3_5_text",
        24,
        24,
        (248_320, 1024, 3584, 8, 2, 256),
        {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    ),
    "Qwen3.5-35B-A3B": Shape(
        "qwen3_5_moe_text", 4, 40, (248_320, 2048, 512, 16, 2, 256), {"tie_word_embeddings": True}
    ),
}


def random_model(shape: Shape) -> Any:
    settings = dict(zip(_SIZES, shape.sizes, strict=True)) | dict(shape.settings)
    config = transformers.AutoConfig.for_model(shape.model_type, num_hidden_layers=shape.blocks, **settings)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config)
    noise = (0.02 * torch.randn(1_000_003)).bfloat16()  # repeated, since drawing billions takes a minute
    tensors = {}
    for name, tensor in empty.state_dict().items():
        values = noise.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()].view(tensor.shape)
        if not (config.tie_word_embeddings and name == "lm_head.weight"):
            tensors[name] = values + 1 if tensor.ndim == 1 and "bias" not in name else values
    return type(empty).from_pretrained(None, config=config, state_dict=tensors, dtype=torch.bfloat16)
