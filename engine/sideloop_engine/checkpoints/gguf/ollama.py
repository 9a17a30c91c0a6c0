"""ollama converts some models itself, with settings of its own and the vision tower in the same file."""

from __future__ import annotations

import dataclasses
import re

from ...errors import LoadError
from .header import GgufFile

_BESIDE_TEXT = ("v.", "mm.", "a.", "mtp.")
_KNOWN = ("gemma3", "qwen35", "qwen35moe")
_BY_TOKEN = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")


def in_llama_cpps_form(file: GgufFile) -> GgufFile:
    entries = {
        re.sub(r"\.ssm_dt$", ".ssm_dt.bias", name): entry
        for name, entry in file.entries.items()
        if not name.startswith(_BESIDE_TEXT)
    }
    architecture, settings, has_tower = file.architecture, dict(file.settings), len(entries) < len(file.entries)
    is_unknown = architecture not in _KNOWN or settings.get(f"{architecture}.ssm.v_head_reordered") is False
    if architecture == "gptoss" or (has_tower and is_unknown):
        raise LoadError(
            f"{file.path} is ollama's own form of {architecture}, which is not supported. "
            "Use a GGUF file of this model from the Hugging Face Hub."
        )
    if architecture == "gemma3" and (has_tower or "gemma3.rope.freq_base" not in settings):
        unsaid = {
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": settings.get("gemma3.rope.global.freq_base", 1e6),
            "rope.freq_base_swa": settings.get("gemma3.rope.local.freq_base", 1e4),
            "rope.scaling.factor": 8.0 if settings.get("gemma3.context_length") == 2**17 else 0,
        }
        settings = {f"gemma3.{key}": value for key, value in unsaid.items()} | settings
    if table := entries.get("token_embd.weight"):  # an image's token may have no row
        settings |= {key: settings[key][: table.num_rows] for key in _BY_TOKEN if isinstance(settings.get(key), list)}
    return dataclasses.replace(file, settings=settings, entries=entries)
