"""The names of a language model's parts, when it lies within a vision model."""

from __future__ import annotations

import re

# Each release of transformers has nested the language model in a way of its own.
_NESTING = re.compile(r"^(model\.text_model|model\.language_model|language_model\.model)\.")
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
