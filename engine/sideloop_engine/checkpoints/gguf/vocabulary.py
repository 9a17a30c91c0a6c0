"""A GGUF file's tokenizer, chat template and end tokens. Text gets the ids that llama.cpp gives it."""

from __future__ import annotations

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ...errors import LoadError
from ...system.progress import notify
from .header import GgufFile
from .splitting import ADDS_BOS, SPLITS, WHOLE_WORDS_FIRST

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end token, where the model's own config may have listed several.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# llama.cpp's, for each that a file leaves out. Most files state none, and some models repeat without end when greedy.
_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def stated_sampling(file: GgufFile) -> dict[str, Any]:
    """The file's own sampling settings, by our names."""
    stated = {name: file.settings.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return {name: value for name, value in stated.items() if value is not None}


def generation_settings(file: GgufFile) -> dict[str, Any]:
    """As in a generation_config.json."""
    tokens = file.settings.get(f"{_PREFIX}tokens")
    ends = {token: i for i, token in enumerate(tokens if isinstance(tokens, list) else ()) if token in _ENDS}
    if "<|return|>" in ends:  # there it only ends one message of a reply
        ends.pop("<|end|>", None)
    named = [file.settings.get(f"{_PREFIX}{role}_token_id") for role in ("eos", "eot", "eom")]
    sampling = _USUAL_SAMPLING | stated_sampling(file)
    return sampling | {
        "do_sample": sampling["temperature"] != 0,
        "eos_token_id": [i for i in named if isinstance(i, int)] + list(ends.values()),
    }


def tokenizer_arguments(file: GgufFile) -> dict[str, Any]:
    """For transformers' tokenizer class."""
    own = {key.removeprefix(_PREFIX): value for key, value in file.settings.items() if key.startswith(_PREFIX)}
    kind, splitting, tokens = own.get("model"), own.get("pre", "default"), own.get("tokens")
    if kind not in ("llama", "gemma4", "gpt2") or (kind == "gpt2" and splitting not in SPLITS) or not tokens:
        named = "no tokenizer" if not tokens else f"the unknown tokenizer {splitting if kind == 'gpt2' else kind!r}"
        raise LoadError(f"{file.path} has {named}. Pass the original model's name as tokenizer=.")
    if kind == "gpt2" and "pre" not in own:
        notify(f"{file.path} does not say how to split words, which harms its replies. Pass the original's tokenizer=.")
    kinds = own.get("token_type") or [_NORMAL] * len(tokens)
    backend = _byte_level(own, splitting) if kind == "gpt2" else _sentencepiece(own)
    is_phi3 = any(name in str(file.settings.get("general.name")).lower() for name in ("phi-3", "phi3"))
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=own_kind != _USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, own_kind in zip(tokens, kinds, strict=True)
            if own_kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or (token in _ENDS and own_kind == _NORMAL)
        ]
    )
    ids = ({"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0} if kind == "llama" else {}) | own
    roles = {
        name: tokens[i] for name, key in _ROLES.items() if 0 <= (i := ids.get(f"{key}_token_id", -1)) < len(tokens)
    }
    adds_bos = kind == "gemma4" or own.get("add_bos_token", kind == "llama" or splitting in ADDS_BOS)
    if adds_bos and "bos_token" in roles:
        start = {"id": "start", "ids": [ids["bos_token_id"]], "tokens": [roles["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing("start $A", "start $A start $B", [start])
    return {"tokenizer_object": backend, "chat_template": _templates(file), **roles}


def _templates(file: GgufFile) -> Any:
    named = {
        key.removeprefix(_TEMPLATE).lstrip(".") or "default": text
        for key, text in file.settings.items()
        if key.startswith(_TEMPLATE) and isinstance(text, str)
    }
    return named.get("default") if named.keys() <= {"default"} else named


def _listed_merges(own: dict[str, Any]) -> list[tuple[str, str]]:
    return [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in own["merges"]]


def _byte_level(own: dict[str, Any], splitting: str) -> Tokenizer:
    ids = {token: i for i, token in enumerate(own["tokens"])}
    merges = [pair for pair in _listed_merges(own) if pair[0] in ids and pair[1] in ids and "".join(pair) in ids]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting in WHOLE_WORDS_FIRST))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[splitting]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
    return backend


def _sentencepiece(own: dict[str, Any]) -> Tokenizer:
    tokens = own["tokens"]
    ids = {token: i for i, token in enumerate(tokens)}
    if own["model"] == "gemma4":
        merges = _listed_merges(own)
    else:  # any two pieces that make a token may merge, the best-scored token first
        scores = own.get("scores") or [0] * len(tokens)
        ranked = (tokens[i] for i in sorted(range(len(tokens)), key=lambda i: -scores[i]))
        cuts = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1))
        merges = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
    merges = [pair for pair in merges if pair[0] in ids and pair[1] in ids and "".join(pair) in ids]
    backend = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    leads = own.get("add_space_prefix", own["model"] == "llama")
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * leads, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * leads)
    return backend
