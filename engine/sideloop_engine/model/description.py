"""A model's config, tokenizer and generation defaults, read through transformers."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ..checks import brief
from ..errors import InvalidRequestError, LoadError
from ..options import LoadOptions
from ..params import FIELD_CHECKS, SamplingParams
from ..request import RequestRules
from .files import ModelFiles, untrusted_code
from .source import FileSource, Source

_INHERITED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


def read_config(files: ModelFiles, trust_remote_code: bool) -> Any:
    if files.read_json("config.json") is None:
        raise LoadError(f"{files.name!r} has no config.json, so it is not a model in the transformers format.")
    try:
        return AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "auto_map" in (files.read_json("config.json") or {}) and not trust_remote_code:
            raise untrusted_code(files.name) from error
        raise LoadError(f"The config.json of {files.name!r} is not supported: {error}") from error


def read_tokenizer(source: Source, options: LoadOptions, check_cancelled: Callable[[], None]) -> Any:
    """A tokenizer that nobody else holds, with padding and truncation off."""
    given = options.tokenizer
    if isinstance(given, str | os.PathLike):
        tokenizer = _stored_tokenizer(ModelFiles(given, None, options.trust_remote_code, check_cancelled), options)
    elif given is not None:
        tokenizer = copy.deepcopy(given)
    elif isinstance(source, FileSource):
        tokenizer = _stored_tokenizer(source.files, options)
    else:
        raise LoadError("A model in memory needs its tokenizer: call sideloop.load(model, tokenizer=tokenizer).")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise LoadError(
            f"tokenizer must be a transformers tokenizer backed by the tokenizers library, not {brief(tokenizer)}."
        )
    # Given no files at all, transformers makes up a tokenizer with nothing but special tokens.
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        name = os.fspath(given) if isinstance(given, str | os.PathLike) else source.name
        raise LoadError(f"{name!r} has no tokenizer files. Save the tokenizer there, or pass tokenizer=.")
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = False
    return tokenizer


def _stored_tokenizer(files: ModelFiles, options: LoadOptions) -> Any:
    try:
        return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=options.trust_remote_code)
    except Exception as error:
        for path in files.folder.glob("*token*.json"):
            files.read_json(path.name)  # names a damaged file, which transformers does not
        raise LoadError(f"The tokenizer of {files.name!r} could not be loaded: {error}") from error


def read_rules(source: Source, tokenizer: Any, vocab_size: int, context_length: int) -> RequestRules:
    generation = source.read_json("generation_config.json") or source.read_json("config.json") or {}
    config = source.config.get_text_config(decoder=True)
    eos_token_ids: set[object] = set()
    for named in (tokenizer.eos_token_id, getattr(config, "eos_token_id", None), generation.get("eos_token_id")):
        eos_token_ids.update(named if isinstance(named, list | tuple) else [named])
    return RequestRules(
        vocab_size=vocab_size,
        context_length=context_length,
        eos_token_ids=frozenset(i for i in eos_token_ids if isinstance(i, int) and 0 <= i < vocab_size),
        samples_by_default=bool(generation.get("do_sample")),
        defaults=_sampling_defaults(source.name, generation),
    )


def describe_behaviour(source: Source, tokenizer: Any, rules: RequestRules) -> list[Any]:
    """What shapes a reply besides the weights, for the model's fingerprint."""
    config = source.read_json("config.json") or {}
    settings = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
    sampling = [rules.samples_by_default, rules.defaults.given(), sorted(rules.eos_token_ids)]
    return [settings, tokenizer.chat_template, tokenizer.backend_tokenizer.get_vocab_size(), sampling]


def _sampling_defaults(model_name: str, generation: dict[str, Any]) -> SamplingParams:
    samples, defaults = generation.get("do_sample"), {}
    for name in _INHERITED:
        value = generation.get(name)
        if value is None or (name == "temperature" and not value and not samples):
            continue  # a temperature of 0 only restates greedy, and must not overrule a caller who samples
        try:
            defaults[name] = FIELD_CHECKS[name](name, value)
        except InvalidRequestError as error:
            if samples or name.endswith("penalty"):  # a greedy model never uses the others
                raise LoadError(f"In the generation_config.json of {model_name!r}, {error}") from None
    return SamplingParams(**defaults)
