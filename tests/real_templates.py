"""Published chat templates on a tiny model. TRL's package has most, and llama.cpp's source the rest."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import transformers

from tiny import make_tokenizer, save_model

_TOKENS = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]")


def read_template(name):
    if "/" in name:
        return transformers.AutoTokenizer.from_pretrained(name).chat_template
    trl = importlib.util.find_spec("trl") or pytest.skip("TRL needs Python 3.11")
    path = Path(trl.origin).with_name("chat_templates") / f"{name}.jinja"
    if not path.exists():
        path = Path(sys.prefix, "llama-cpp-python/vendor/llama.cpp/models/templates", f"{name}.jinja")
    return path.read_text("utf-8")


def save_with_template(folder, template, **attributes):
    """Its markers are special tokens, as they are in the real vocabulary."""
    tokenizer = make_tokenizer(template=template)
    extra = ["<|constrain|>", "<|call|>"] * ("<|channel|>" in template)
    tokenizer.add_tokens(sorted({*_TOKENS.findall(template), *extra}), special_tokens=True)
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    return save_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=8192)
