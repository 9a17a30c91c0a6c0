"""Settings that forbid tokens, beside those that demand some: thinking's markers, and a constraint."""

import math

import pytest

import sideloop
from real_templates import read_template, save_with_template
from support import share


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, runner):
    """Its template opens the thinking."""
    folder = save_with_template(tmp_path_factory.mktemp("thinker"), read_template("qwen3_5_think"))
    yield from share(folder, max_model_len=80, runner=runner)


def ids(handle, text):
    return handle.tokenizer.encode(text, add_special_tokens=False)


def only(handle, way, letter="x"):
    """Settings that forbid every token but the letter's."""
    (token,) = ids(handle, letter)
    others = [other for other in range(len(handle.tokenizer)) if other != token]

    def ban(_, logits):
        logits[others] = -math.inf

    return {
        way: {"allowed_token_ids": [token], "logit_bias": dict.fromkeys(others, -math.inf), "logits_processors": [ban]}[
            way
        ]
    }


WAYS = ["allowed_token_ids", "logit_bias", "logits_processors"]


@pytest.mark.parametrize("way", WAYS)
def test_thinking_is_closed_though_its_closer_is_forbidden(way, thinker):
    def reply(**settings):
        output = thinker.generate("Hi", **only(thinker, way), **settings)
        return output.reasoning, output.text

    assert reply(thinking_token_budget=3, max_tokens=7, logprobs=1) == ("xxx", "xx")
    assert reply(thinking_token_budget=3, regex="x{4}") == ("xxx", "xxxx")
    assert reply(thinking=False, chat_template_kwargs={"enable_thinking": True}, max_tokens=4) == ("", "xx")
    reasoning, text = reply()
    assert len(reasoning) == (len(reasoning) + 2 + len(text)) * 3 // 4


def test_a_closer_with_a_stop_token_does_not_end_a_reply_before_min_tokens(thinker):
    settings = {"stop_token_ids": ids(thinker, "\n"), "min_tokens": 6, "max_tokens": 7, "thinking_token_budget": 2}
    output = thinker.generate("Hi", **only(thinker, "allowed_token_ids"), **settings)
    assert (output.reasoning, output.text) == ("xx", "xxx")


def test_markers_that_a_constraint_spells_out_are_written_though_forbidden(tmp_path, load):
    handle = load(save_with_template(tmp_path, read_template("gptoss")))
    banned = dict.fromkeys(ids(handle, "analysis<|end|>"), -math.inf)
    for shared in ids(handle, "final"):
        banned.pop(shared, None)
    assert handle.generate("Hi", choices=["7"], logit_bias=banned, thinking_token_budget=2).text == "7"


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("constraint", [{"regex": "a+"}, {"json_schema": {"type": "object"}}, {"choices": ["a", "b"]}])
def test_a_constraint_that_could_not_begin_is_refused_by_the_call(constraint, way, thinker):
    with pytest.raises(sideloop.InvalidRequestError, match=f"{way}.*{next(iter(constraint))}"):
        thinker.stream("Hi", **only(thinker, way), **constraint)
