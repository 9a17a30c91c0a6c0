"""Models with random weights, and the bandwidth that bounds their speed."""

from __future__ import annotations

import time
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FIELDS_OF_HEADS = ("num_key_value_heads", "head_dim")


def shape(model_type: str, *sizes: int, **settings: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(_FIELDS + _FIELDS_OF_HEADS, sizes, strict=True)), **settings}


SHAPES = {
    "Llama-3.2-1B": shape("llama", 128_256, 2048, 8192, 16, 32, 8, 64, tie_word_embeddings=True),
    "Llama-3.1-8B": shape("llama", 128_256, 4096, 14_336, 32, 32, 8, 128),
}


def random_model(settings: dict[str, Any], device: torch.device) -> Any:
    """In the 16-bit type that the device is best at."""
    config = transformers.AutoConfig.for_model(**settings, max_position_embeddings=4096)
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if has_bfloat16 else torch.float16
        )
    model.generation_config.eos_token_id = None
    return model.eval()


def numbered_tokenizer(vocab_size: int) -> Any:
    backend = Tokenizer(models.WordLevel({f"t{token}": token for token in range(vocab_size)}, unk_token="t0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def bytes_per_token(model: Any) -> int:
    """Of a dense model's weights. An embedding is read whole only if it is also the head."""
    unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    return int(sum(parameter.nbytes for parameter in model.parameters()) - unread)


def read_bandwidth(device: torch.device, size: int) -> float:
    """Bytes a second, as the best of several sums over a tensor far larger than any cache."""
    values, rates = torch.ones(size // 4, dtype=torch.float32, device=device), []
    for _ in range(10):
        started = time.perf_counter()
        torch.stack([values.sum() for _ in range(10)]).tolist()
        rates.append(10 * size / (time.perf_counter() - started))
    return max(rates)
