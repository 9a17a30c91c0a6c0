"""How a batch checkpoint knows a model: by all that shapes its replies, wherever its files lie and whatever runs it.

Stored checkpoints depend on this recipe, so it must not change within their format version.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from ..protocol.options import LoadOptions
from ..serving.request import RequestRules
from ..text.tokenizer import ChatTokenizer
from .sizing import with_cache_dtype
from .summary import Identity

# Two tokenizers with one vocabulary may still split or normalize a text differently.
_SAMPLE_TEXT = " It's 12345.67:\tCafe\u0301, \ufb01ne  \u65e5\u672c\u8a9e \U0001f642\r\n\n    x_1 = HTTPServer()"


@dataclass(frozen=True)
class Fingerprint:
    model: str
    image_processor: str  # which shapes only the replies about pictures
    edition: int = field(default=0, compare=False)  # of the handle's weights, which it describes


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def as_loaded(
    identity: Identity, tokenizer: ChatTokenizer, rules: RequestRules, options: LoadOptions, *, is_gguf: bool
) -> Fingerprint:
    """Of what never changes in a handle's life."""
    rounds_cache = with_cache_dtype(options, is_gguf=is_gguf).kv_cache_dtype == "float16"
    parts = {
        "config": None if is_gguf else identity.config,  # a GGUF file holds its own
        "weights": identity.weights,
        "code": identity.code,
        "tokenizer": _describe_tokenizer(tokenizer),
        "sampling": [rules.samples_by_default, rules.defaults.given(), sorted(rules.eos_token_ids)],
        "precision": [options.dtype, options.quantization, rounds_cache],
    }
    return Fingerprint(_digest(parts), _digest(identity.image_processor))


def with_users_weights(loaded: Fingerprint, users_weights: list[Any], edition: int) -> Fingerprint:
    """`users_weights` describes a live model, or a state dict that lies over the files."""
    model = _digest(loaded.model, users_weights) if users_weights else loaded.model
    return Fingerprint(model, loaded.image_processor, edition)


def _describe_tokenizer(tokenizer: ChatTokenizer) -> list[Any]:
    """Not by its definition, whose spelling changes with the tokenizers library."""
    backend = tokenizer.backend
    vocabulary = list(map(backend.id_to_token, range(backend.get_vocab_size())))
    sample = backend.encode(_SAMPLE_TEXT).ids
    return [vocabulary, sample, tokenizer.chat_template, tokenizer.special_tokens, tokenizer.response_template]
