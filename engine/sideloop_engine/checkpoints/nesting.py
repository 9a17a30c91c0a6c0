"""A language model's names and settings, when it lies within a vision model."""

from __future__ import annotations

import re
from typing import Any

# Each release of transformers has nested the language model in a way of its own. Weights that were saved from
# `model.model` lack the first "model.".
_NESTING = re.compile(r"^(language_model\.model|(model\.)?(text_model|language_model))\.(?!lm_head\.)")
_LANGUAGE = re.compile(r"model\.(layers|embed_tokens|norm)\.|lm_head\.")
_TOWER = re.compile(r"(model\.)?(vision_tower|audio_tower|visual|multi_modal_projector|embed_vision|embed_audio)\.")


def is_in_tower(name: str) -> bool:
    """Whether only images or sounds go through this tensor or module."""
    return _TOWER.match(name) is not None


def nested_name(plain: str, like: str = "model.language_model.") -> str:
    """Undo `language_name`, with the nesting that the name `like` has."""
    nesting = _NESTING.match(like)
    return nesting[0] + plain.removeprefix("model.") if nesting else plain


def language_name(name: str) -> str | None:
    """What a tensor or a module is called in the language model alone. None if it is not part of that."""
    plain = _NESTING.sub("model.", name).replace("language_model.lm_head", "lm_head")
    return plain if plain != name or _LANGUAGE.match(name) else None


def quantization_of(config: Any) -> dict[str, Any] | None:
    """Of a config or its JSON. A vision model may have it at either level."""
    found = (_entry(each, "quantization_config") for each in (config, _entry(config, "text_config")))
    return next((each if isinstance(each, dict) else vars(each) for each in found if each), None)


def _entry(config: Any, key: str) -> Any:
    return config.get(key) if isinstance(config, dict) else getattr(config, key, None)
