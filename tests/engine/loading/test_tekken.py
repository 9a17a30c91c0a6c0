"""Mistral's own tokenizer file. The expected prompts are in the layouts that mistral-common 1.13 writes."""

import base64
import json
import re

import pytest
from tokenizers import pre_tokenizers

import sideloop
from sideloop_engine.loading.tekken_template import tekken_template
from sideloop_engine.text.rendering import render
from support import force, is_from_cache

PIECES = [*(bytes([i]) for i in range(256)), b"bc", b"ab", b"abc", b" abc", b"12", b"xyz", b"unused"]
CONTROLS = 30


def ids(*pieces):
    return [CONTROLS + PIECES.index(piece.encode()) for piece in pieces]


def write_tekken(folder, version="v3", **more):
    config = {
        "pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+",
        "default_vocab_size": CONTROLS + len(PIECES) - 1,
        "default_num_special_tokens": CONTROLS,
        "version": version,
    }
    vocab = [{"rank": i, "token_bytes": base64.b64encode(piece).decode()} for i, piece in enumerate(PIECES)]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, **more}))


@pytest.fixture
def bare(folder):
    for path in [*folder.glob("*token*"), *folder.glob("*.jinja")]:
        path.unlink()
    write_tekken(folder)
    return folder


def test_it_loads_alone_and_from_the_cache(bare, load):
    for cached in (False, True):
        handle = load(bare, runner="fused")
        assert is_from_cache(handle) == cached
        expected = [1, *ids("abc", "d", " abc", "1", "2", "xyz", ".", *"unused")]
        assert handle.generate("abcd abc12xyz.unused", raw=True, max_tokens=1).prompt_token_ids == expected
        assert handle.tokenizer.encode("abcd abc12xyz.unused") == expected
        assert handle.tokenizer.decode(handle.tokenizer.encode("ø 中")) == "<s>ø 中"
        assert handle.generate("ab</s>", max_tokens=1).prompt_token_ids == [1, 3, *ids("ab", *"</s>"), 4]


def test_the_files_own_controls_and_template_win(bare, load):
    names = ["<unk>", "<s>", "</s>", "[ASK]"]
    write_tekken(bare, "v99", special_tokens=[{"rank": i, "token_str": name} for i, name in enumerate(names)])
    with pytest.raises(sideloop.InvalidRequestError, match=r"chat_template\.jinja"):
        load(bare).generate("ab")
    (bare / "chat_template.json").write_text(json.dumps({"chat_template": "[ASK]{{ messages[0].content }}"}))
    assert load(bare).generate("ab", max_tokens=1).prompt_token_ids == [3, *ids("ab")]


def test_beside_tokenizer_json_it_decides_how_text_is_split(bare, load):
    tokenizer = load(bare).tokenizer
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert tokenizer.encode("12") == [1, *ids("12")]
    tokenizer.save_pretrained(bare)
    for _ in ("from the files", "from the cache"):
        handle = load(bare)
        assert handle.generate("12", raw=True, max_tokens=1).prompt_token_ids == [1, *ids("1", "2")]
        assert handle.tokenizer.encode("12") == [1, *ids("1", "2")]


def test_beside_another_vocabulary_it_changes_nothing(folder, tiny, load):
    write_tekken(folder)
    text = "The weather's 12 degrees."
    assert load(folder).tokenizer.encode(text) == tiny.tokenizer.encode(text)


@pytest.mark.parametrize("content", ["{", "{}", '{"config": {"default_num_special_tokens": "x"}}'])
def test_a_damaged_file_is_named(bare, content):
    (bare / "tekken.json").write_text(content)
    with pytest.raises(sideloop.LoadError, match=r"tekken\.json"):
        sideloop.load(bare)


SYSTEM = "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]"
FIRST = "[INST]a\n\nb[/INST]c</s>"
TOOLS = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]'
    "[/AVAILABLE_TOOLS]"
)
LISTED = '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "abcdefghi"}]</s>'
RESULT = "[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]r[/TOOL_RESULTS]"
LAYOUTS = {
    3: f"{FIRST}{TOOLS}[INST]S\n\nd[/INST]{LISTED}"
    '[TOOL_RESULTS]{"content": "r", "call_id": "abcdefghi"}[/TOOL_RESULTS]',
    7: f"{SYSTEM}{FIRST}{TOOLS}[INST]d[/INST]{LISTED}{RESULT}",
    11: f'{SYSTEM}{FIRST}{TOOLS}[INST]d[/INST][TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{{"x": 1}}</s>{RESULT}',
    13: f'{SYSTEM}{TOOLS}{FIRST}[INST]d[/INST][TOOL_CALLS]f[ARGS]{{"x": 1}}</s>[TOOL_RESULTS]r[/TOOL_RESULTS]',
}


@pytest.mark.parametrize("version", LAYOUTS)
def test_each_versions_layout(version):
    turns = [("system", "S"), ("user", "a"), ("user", "b"), ("assistant", "c "), ("user", "d")]
    messages = [
        *({"role": role, "content": content} for role, content in turns),
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "abcdefghi", "function": {"name": "f", "arguments": {"x": 1}}}],
        },
        {"role": "tool", "content": "r", "tool_call_id": "abcdefghi"},
    ]
    variables = {"tools": [{"function": {"name": "f"}}], "bos_token": "<s>", "eos_token": "</s>"}
    assert render(tekken_template(version, ()), messages, **variables) == "<s>" + LAYOUTS[version]


@pytest.mark.parametrize("version", LAYOUTS)
def test_a_tool_round_trip(bare, load, version):
    def f(x: int):
        return x + 1

    names = re.findall(r"\[/?[A-Z_]+\]", "".join(LAYOUTS.values()))
    controls = enumerate(["<unk>", "<s>", "</s>", *dict.fromkeys(names)])
    write_tekken(bare, f"v{version}", special_tokens=[{"rank": i, "token_str": name} for i, name in controls])
    handle = load(bare)
    written = '[{"name": "f", "arguments": {"x": 1}}]' if version < 11 else 'f[ARGS]{"x": 1}'
    force(handle, handle.tokenizer.encode(f"[TOOL_CALLS]{written}", add_special_tokens=False))
    with pytest.warns(UserWarning, match="max_turns"):
        prompt = handle.conversation(tools=[f]).run("a", max_turns=2).prompt
    result = {3: r'{"content": 2, "call_id": "\w{9}"}', 13: "2"}.get(version, r"\w{9}\[TOOL_CONTENT\]2")
    assert re.search(rf"\[TOOL_RESULTS\]{result}\[/TOOL_RESULTS\]$", prompt)
