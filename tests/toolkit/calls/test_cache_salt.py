"""Requests with different salts learn nothing of each other from any cache."""

import asyncio

import pytest

import sideloop
from sideloop import compat
from sideloop_engine.structure import constraint
from sideloop_engine.text import encoder
from support import ENDLESS, Gate, gist, random_tokens
from tiny import save_model
from tiny_families import SETTINGS
from tiny_lora import adapt

PROMPT = random_tokens(70)
SHORT = {"max_tokens": 3, "logprobs": 1}


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "lfm2"], ids=["blocks", "windows", "states"])
def test_a_prefix_is_shared_only_with_the_same_salt(family, tmp_path, load):
    handle = load(save_model(tmp_path, family, **SETTINGS.get(family, {})))
    salts = [None, "a", "b", "\ud800"]
    first, again = ([handle.generate(PROMPT, cache_salt=salt, **SHORT) for salt in salts] for _ in range(2))
    assert [output.num_cached_tokens for output in first + again] == [0] * 4 + [64] * 4
    assert all(gist(output) == gist(first[0]) for output in first + again)


def test_a_block_that_is_being_computed_is_not_waited_for_under_another_salt(tiny_folder, load):
    handle = load(tiny_folder)
    with Gate(handle) as gate, handle.stream([5], **ENDLESS):
        gate.wait()
        futures = [handle.submit(PROMPT, cache_salt=salt, **SHORT) for salt in "aba"]
        gate.open()
        assert [future.result().num_cached_tokens for future in futures] == [0, 0, 64]


def test_a_salt_composes_with_adapters_and_steering(tiny_folder, tmp_path, load):
    adapt(tiny_folder, tmp_path)
    handle = load(tiny_folder)
    steer = sideloop.Steering([1.0] * handle.hidden_size, layer=0)
    every = [
        {"lora": lora, "steer": steering, "cache_salt": salt}
        for lora in (None, tmp_path)
        for steering in (None, steer)
        for salt in (None, "a")
    ]
    for expected in (0, 64):
        assert {handle.generate(PROMPT, **SHORT, **settings).num_cached_tokens for settings in every} == {expected}


TEXT = "The quick brown fox jumps over the lazy dog. " * 8
CALLS = {
    "stream": lambda handle, **salt: handle.stream(TEXT, **SHORT, **salt).result(),
    "agenerate": lambda handle, **salt: asyncio.run(handle.agenerate(TEXT, **SHORT, **salt)),
    "score": lambda handle, **salt: handle.score(TEXT, ["a"], **salt),
    "classify": lambda handle, **salt: handle.classify(TEXT, ["a"], **salt),
    "embed": lambda handle, **salt: handle.embed([TEXT], pooling="last", **salt),
    "hidden_states": lambda handle, **salt: handle.hidden_states([TEXT], **salt),
    "lens": lambda handle, **salt: handle.lens(TEXT, **salt),
    "batch": lambda handle, **salt: handle.batch([TEXT], progress=False, **SHORT, **salt).results(),
    "conversation": lambda handle, **salt: handle.conversation(**SHORT, **salt).generate(TEXT),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_call_leaves_its_prefix_to_its_own_salt(name, tiny):
    CALLS[name](tiny, cache_salt=name)
    other, own = (tiny.generate(TEXT, raw=name == "embed", cache_salt=salt, **SHORT) for salt in (f"{name}2", name))
    assert other.num_cached_tokens == 0 < own.num_cached_tokens


def test_vllms_prompts_carry_a_salt(tiny_folder):
    llm = compat.LLM(tiny_folder)
    with llm.handle:
        prompts = [compat.TokensPrompt(prompt_token_ids=PROMPT, cache_salt=salt) for salt in "aba"]
        assert [llm.generate(prompt, use_tqdm=False)[0].num_cached_tokens for prompt in prompts] == [0, 0, 64]


def test_turns_and_grammars_are_remembered_for_one_salt(tiny_folder, load, monkeypatch):
    tokenized, compiled = [], []
    tokenize, matcher = encoder.tokenize, constraint.LLMatcher
    monkeypatch.setattr(encoder, "tokenize", lambda backend, text: tokenized.append(text) or tokenize(backend, text))
    monkeypatch.setattr(constraint, "LLMatcher", lambda *a, **k: compiled.append(a) or matcher(*a, **k))
    handle = load(tiny_folder)
    for salt in "abab":
        handle.generate("My PIN is 42.", choices=["yes"], cache_salt=salt)
    assert (sum("42" in text for text in tokenized), len(compiled)) == (2, 2)


def test_a_checkpoint_serves_any_salt(tiny, tmp_path):
    settings = {"checkpoint": tmp_path / "rows", "progress": False, "temperature": 1, **SHORT}
    first, again = (tiny.batch(["Hi"], cache_salt=salt, **settings).results()[0] for salt in ("a", None))
    assert again.request_id == first.request_id


@pytest.mark.parametrize("salt", ["", b"a", 7, "a" * 4097], ids=["empty", "bytes", "number", "long"])
def test_a_salt_is_a_string(salt, tiny):
    with pytest.raises(sideloop.InvalidRequestError, match="cache_salt must be a string"):
        tiny.generate("Hi", cache_salt=salt)
