"""A model's config, tokenizer and generation defaults, read through transformers."""

from __future__ import annotations

import copy
import json
import re
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..checkpoints.files import ModelFiles, untrusted_code
from ..checkpoints.gguf.header import GgufFile
from ..checkpoints.gguf.vocabulary import tokenizer_arguments
from ..errors import InvalidRequestError, LoadError
from ..modules.gguf_source import GgufSource
from ..modules.source import FileSource, Source
from ..params import SAMPLING_FIELDS, SamplingParams
from ..protocol.checks import brief
from ..protocol.options import LoadOptions
from ..serving.request import RequestRules
from ..text.tokenizer import ChatTokenizer
from .tekken import TEKKEN_FILE, split_as_tekken, tekken_tokenizer

_INHERITED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_", "llama_4_")
_TOKENIZER_JSON = re.compile(r"[^/]*(token|vocab|template)[^/]*\.json")
_VOCABULARY_FILE = re.compile(r"tokenizer\.json|vocab\..*|.*\.(model|tiktoken)")
_TEMPLATE_FILE = "chat_template.jinja"
# Raw text and tokens need no template, so only a chat is refused.
_BLANK_TEMPLATE = (
    "{{ raise_exception('its chat_template.jinja is empty. Restore that file, or pass raw=True to continue a text.') }}"
)


def read_config(files: ModelFiles, trust_remote_code: bool) -> Any:
    if (stored := files.read_json("config.json")) is None:
        raise LoadError(f"{files.name!r} has no config.json, so it is not a model in the transformers format.")
    merged = _with_rope_merged(stored)
    replaced = None if merged == stored else {"config.json": json.dumps(merged).encode()}
    try:
        with files.for_transformers(replaced) as folder:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "auto_map" in stored and not trust_remote_code:
            raise untrusted_code(files.name) from error
        raise LoadError(f"The config.json of {files.name!r} is not supported: {error}") from error
    config.name_or_path = files.folder
    return config


def _with_rope_merged(config: dict[str, Any]) -> dict[str, Any]:
    """Model cards say to paste in a `rope_scaling`, and transformers then drops `rope_parameters`, base and all."""
    merged = {key: _with_rope_merged(value) if isinstance(value, dict) else value for key, value in config.items()}
    pasted, rope = config.get("rope_scaling"), config.get("rope_parameters")
    if pasted and isinstance(pasted, dict) and isinstance(rope, dict):
        if not any(isinstance(value, dict) for value in rope.values()):
            kept = {key: value for key, value in rope.items() if key.startswith(_NOT_SCALING)}
            merged["rope_parameters"] = kept | merged.pop("rope_scaling")
        elif isinstance(rope.get("full_attention"), dict) and "full_attention" not in pasted:
            # It has settings for each kind of layer, and only those that see the whole context are scaled.
            full = {"rope_parameters": rope["full_attention"], "rope_scaling": merged.pop("rope_scaling")}
            merged["rope_parameters"] = rope | {"full_attention": _with_rope_merged(full)["rope_parameters"]}
    return merged


def read_tokenizer(source: Source, options: LoadOptions, files: ModelFiles | None) -> Any:
    """A tokenizer that nobody else holds, with padding and truncation off. `files` are those that the options name."""
    given = options.tokenizer
    if files is not None:
        tokenizer = _stored_tokenizer(files, options)
    elif given is not None:
        tokenizer = copy.deepcopy(given)
    elif isinstance(source, GgufSource):
        tokenizer = gguf_tokenizer(source.file)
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
        raise _no_tokenizer((files or source).name)
    tokenizer.chat_template = without_marks(tokenizer.chat_template)
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = False
    return tokenizer


def chat_tokenizer(tokenizer: Any) -> ChatTokenizer:
    rendering = tokenizer.apply_chat_template
    is_usual = getattr(rendering, "__func__", None) is PreTrainedTokenizerBase.apply_chat_template
    return ChatTokenizer(
        tokenizer.backend_tokenizer,
        tokenizer.chat_template,
        dict(tokenizer.special_tokens_map),
        getattr(tokenizer, "response_template", None),
        None if is_usual else rendering,
    )


def gguf_tokenizer(file: GgufFile) -> Any:
    try:
        return PreTrainedTokenizerFast(**tokenizer_arguments(file))
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"The tokenizer in {file.path} is damaged: {error}") from error


def _no_tokenizer(name: str) -> LoadError:
    return LoadError(f"{name!r} has no tokenizer files, such as tokenizer.json. Save them there, or pass tokenizer=.")


def _stored_tokenizer(files: ModelFiles, options: LoadOptions) -> Any:
    has_tekken = (files.folder / TEKKEN_FILE).is_file()
    if has_tekken and not (files.folder / "tokenizer.json").is_file():
        tokenizer = tekken_tokenizer(files)
        tokenizer.name_or_path = str(files.folder)
        return tokenizer
    template = files.folder / _TEMPLATE_FILE
    is_blank = template.is_file() and not template.read_text("utf-8-sig", "replace").strip()
    # With mistral-common installed, transformers would answer tekken.json with a tokenizer that has no backend.
    hidden = [_TEMPLATE_FILE] * is_blank + [TEKKEN_FILE] * has_tekken
    try:
        with files.for_transformers(dict.fromkeys(hidden)) as folder:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    except Exception as error:
        for name in filter(_TOKENIZER_JSON.fullmatch, files.filenames()):
            files.read_json(name)  # names a damaged file, which transformers does not
        if not any(map(_VOCABULARY_FILE.fullmatch, files.filenames())):
            raise _no_tokenizer(files.name) from error
        raise LoadError(f"The tokenizer of {files.name!r} could not be loaded: {error}") from error
    if has_tekken and hasattr(tokenizer, "backend_tokenizer"):
        split_as_tekken(tokenizer.backend_tokenizer, files)
        tokenizer.name_or_path = str(files.folder)
    if is_blank and not tokenizer.chat_template:
        tokenizer.chat_template = _BLANK_TEMPLATE
    return tokenizer


def without_marks(template: Any) -> Any:
    """A chat template, or a dict of them, less the byte-order mark of the file that it came from."""
    if isinstance(template, dict):
        return {name: without_marks(text) for name, text in template.items()}
    return template.removeprefix("\ufeff") if isinstance(template, str) else template


def read_rules(source: Source, tokenizer: Any, vocab_size: int, context_length: int) -> RequestRules:
    generation = source.read_json("generation_config.json") or source.read_json("config.json") or {}
    config = source.config.get_text_config(decoder=True)

    def ids(named: object) -> frozenset[int]:
        listed = named if isinstance(named, list | tuple) else [named]
        return frozenset(i for i in listed if isinstance(i, int) and 0 <= i < vocab_size)

    generate_ends = ids(generation.get("eos_token_id"))
    return RequestRules(
        vocab_size=vocab_size,
        context_length=context_length,
        eos_token_ids=generate_ends | ids(tokenizer.eos_token_id) | ids(getattr(config, "eos_token_id", None)),
        samples_by_default=bool(generation.get("do_sample")),
        defaults=sampling_defaults(source.name, generation),
        generate_eos_token_ids=generate_ends,
    )


def sampling_defaults(model_name: str, generation: dict[str, Any]) -> SamplingParams:
    samples, defaults = generation.get("do_sample"), {}
    for name in _INHERITED:
        value = generation.get(name)
        if value is None or (name == "temperature" and not value and not samples):
            continue  # a temperature of 0 only restates greedy, and must not overrule a caller who samples
        try:
            defaults[name] = SAMPLING_FIELDS[name].check(name, value)
        except InvalidRequestError as error:
            if samples or name.endswith("penalty"):  # a greedy model never uses the others
                raise LoadError(f"In the generation_config.json of {model_name!r}, {error}") from None
    return SamplingParams(**defaults)
