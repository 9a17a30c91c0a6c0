"""Models that hold a language model beside a vision tower, and give it text unchanged."""

from __future__ import annotations

import copy
from typing import Any

WRAPPERS = {  # by model_type
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}


def language_config(whole: Any) -> Any:
    """A config for the language model on its own."""
    config = copy.deepcopy(whole.text_config)
    config.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (whole, config))
    config.architectures = None
    vars(config).pop("auto_map", None)
    if whole.model_type == "gemma3":
        config.final_logit_softcapping = None  # only the text model's own head applies it
    return config


def unwrapped(config: Any) -> Any:
    """The language model's config, if this is a known wrapper's."""
    name = WRAPPERS.get(config.model_type)
    return language_config(config) if name and set(config.architectures or ()) <= {name} else config
