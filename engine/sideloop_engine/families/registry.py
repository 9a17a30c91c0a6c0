"""Finding a config's family. Any module of this folder that has a list called `FAMILIES` counts."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from pathlib import Path
from typing import Any

from .config import Config, DeclinedError, Family
from .spec import ModelSpec


@functools.cache
def families() -> dict[str, Family]:
    """By `model_type`."""
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f".{name}", __package__) for name in names]
    return {family.model_type: family for module in modules for family in getattr(module, "FAMILIES", ())}


def is_class_or_its_base(name: str, class_name: str, config: Any) -> bool:
    """A decoder saved without its head, such as a LlamaModel, is whole if the head is tied to the embeddings."""
    stem = re.sub("(ForCausalLM|LMHeadModel)$", "", class_name)
    is_causal = getattr(config, "is_decoder", True) and not getattr(config, "use_bidirectional_attention", False)
    is_whole = is_causal and getattr(config, "tie_word_embeddings", False)
    bases = (f"{stem}Model", f"{stem}TextModel") if is_whole else ()
    return name.lower() in map(str.lower, (class_name, *bases))


def describe(config: Any, class_names: list[str] | None) -> ModelSpec:
    """`class_names` are those that the model claims to be. Raises DeclinedError."""
    if (family := families().get(config.model_type)) is None:
        raise DeclinedError(f"model_type={config.model_type!r}")
    if not all(is_class_or_its_base(name, family.class_name, config) for name in class_names or ()):
        raise DeclinedError(f"architectures={class_names}")
    try:
        spec = family.describe(recording := Config(config))
    except AttributeError as error:  # a config class of the model's own, under a known model_type
        if error.obj is not config:
            raise
        raise DeclinedError(f"a config without {error.name}") from None
    recording.check_all_read()
    return spec
