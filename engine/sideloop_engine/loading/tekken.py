"""Mistral's own tokenizer file. transformers needs mistral-common for its older form, and adds no start token."""

from __future__ import annotations

import base64
import contextlib
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ..checkpoints.files import ModelFiles
from ..errors import LoadError
from .tekken_template import tekken_template

TEKKEN_FILE = "tekken.json"
# The files that list none have these.
_FIRST_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


def tekken_tokenizer(files: ModelFiles) -> Any:
    stored, template = files.read_json(TEKKEN_FILE) or {}, _stored_template(files)
    try:
        controls, pieces = _vocabulary(stored)
        ids = {token: i for i, token in enumerate([*controls, *pieces])}
        backend = Tokenizer(models.BPE(ids, _merges(pieces), ignore_merges=True))
        backend.pre_tokenizer, backend.decoder = _splitter(stored), decoders.ByteLevel()
        backend.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in controls])
        backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", ids["<s>"])])
        template = template or tekken_template(int(stored["config"]["version"].removeprefix("v")), controls)
    except Exception as error:
        raise LoadError(f"{files.folder / TEKKEN_FILE} is damaged: {type(error).__name__}: {error}") from error
    roles = {role: token for role, token in _ROLES.items() if token in controls}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)


def split_as_tekken(backend: Tokenizer, files: ModelFiles) -> None:
    """Some of Mistral's tokenizer.json files split text by another pattern than the model was trained with."""
    with contextlib.suppress(Exception):  # tokenizer.json serves without it
        stored = files.read_json(TEKKEN_FILE) or {}
        controls, pieces = _vocabulary(stored)
        if all(backend.token_to_id(piece) == i for i, piece in enumerate(pieces, len(controls))):
            backend.pre_tokenizer = _splitter(stored)


def _vocabulary(stored: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The control tokens, and the pieces of text that follow them. A file has more pieces than its model uses."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode  # not public, so no other model may depend on it

    config, letters = stored["config"], bytes_to_unicode()
    listed = {token["rank"]: token["token_str"] for token in stored.get("special_tokens") or ()}
    named = listed or dict(enumerate(_FIRST_CONTROLS))
    controls = [named.get(i, f"<SPECIAL_{i}>") for i in range(config["default_num_special_tokens"])]
    used = stored["vocab"][: config["default_vocab_size"] - len(controls)]
    return controls, [base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(letters) for entry in used]


def _merges(pieces: list[str]) -> list[tuple[str, str]]:
    """tiktoken joins whichever two neighbours make the earliest piece, so each way to cut a piece in two is a merge."""
    ranks, merges = {piece: rank for rank, piece in enumerate(pieces)}, []
    for piece in pieces:
        cuts = [(piece[:i], piece[i:]) for i in range(1, len(piece)) if piece[:i] in ranks and piece[i:] in ranks]
        merges += sorted(cuts, key=lambda cut: ranks[cut[0]])
    return merges


def _splitter(stored: dict[str, Any]) -> Any:
    words = pre_tokenizers.Split(Regex(stored["config"]["pattern"]), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _stored_template(files: ModelFiles) -> Any:
    if (path := files.folder / "chat_template.jinja").is_file() and (text := path.read_text("utf-8-sig")).strip():
        return text
    configs = (files.read_json(name) or {} for name in ("chat_template.json", "tokenizer_config.json"))
    return next(filter(None, (config.get("chat_template") for config in configs)), None)
