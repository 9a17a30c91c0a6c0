"""Going on from given tokens, and the pieces from which a user picks them."""

import math

import pytest

import sideloop
from sideloop._views.tokens import pieces
from tiny import make_tokenizer, save_model

SEEDED = {"seed": 3, "temperature": 1.0, "max_tokens": 30, "logprobs": 3, "ignore_eos": True, "presence_penalty": 0.5}


@pytest.mark.parametrize("cut", [1, 2, 17, 30])
def test_a_reply_that_is_given_its_own_start_is_the_same_reply(tiny, cut):
    whole = tiny.generate("Hi", **SEEDED)
    before = tiny.stats().generated_tokens
    again = tiny.generate("Hi", reply_start=whole.token_ids[:cut], **SEEDED)
    assert (again.token_ids, again.text, again.finish_reason) == (whole.token_ids, whole.text, "length")
    assert again.logprobs == [{}] * (cut - 1) + whole.logprobs[cut - 1 :]
    assert tiny.stats().generated_tokens - before == 31 - cut


def test_a_reply_goes_on_from_an_alternative_as_a_prompt_would(tiny):
    whole = tiny.generate("Hi", max_tokens=12, logprobs=3, temperature=0, ignore_eos=True)
    other = next(token for token in whole.logprobs[5] if token != whole.token_ids[5])
    start = [*whole.token_ids[:5], other]
    branch = tiny.generate("Hi", reply_start=start, max_tokens=12, logprobs=3, temperature=0, ignore_eos=True)
    rest = tiny.generate(whole.prompt_token_ids + start, max_tokens=6, temperature=0, ignore_eos=True)
    assert branch.token_ids == start + rest.token_ids
    assert branch.logprobs[5][other] == whole.logprobs[5][other]


def test_the_end_of_turn_as_an_alternative_ends_the_reply(tiny):
    output = tiny.generate("Hi", reply_start=[70, tiny.tokenizer.eos_token_id])
    assert (output.text, output.finish_reason) == (tiny.tokenizer.decode([70]), "stop")


def test_a_start_within_thinking_stays_thinking(tmp_path, load):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    start = tokenizer.encode("<think>Let me", add_special_tokens=False)
    handle = load(save_model(tmp_path, tokenizer=tokenizer))
    output = handle.generate("Hi", reply_start=start, max_tokens=len(start) + 3, allowed_token_ids=start[-1:])
    assert (output.reasoning[:6], output.text) == ("Let me", "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reply_start": "Sure"}, "continue_final_message"),
        ({"reply_start": [10**6]}, "token id"),
        ({"reply_start": [5, 6, 7], "max_tokens": 2}, "raise max_tokens"),
        ({"reply_start": [5, 6], "stop_token_ids": [5]}, "ends a reply"),
        ({"reply_start": [5], "allowed_token_ids": [6]}, "forbids"),
        ({"reply_start": [5], "regex": "a+"}, "regex"),
    ],
)
def test_a_start_that_cannot_be_honoured_is_refused(tiny, settings, message):
    with pytest.raises(sideloop.InvalidRequestError, match=message):
        tiny.generate("Hi", **settings)


def test_pieces_are_whole_characters(smol):
    text = "Say 你好 🌊 to Zoë"
    tokens = smol.tokenizer.encode(text, add_special_tokens=False)
    steps = [smol.generate("Hi", reply_start=tokens[:n], max_tokens=n, logprobs=2) for n in range(1, len(tokens) + 1)]
    logprobs = [sideloop.RequestOutput.from_dict(output.to_dict()).logprobs[-1] for output in steps]
    found = pieces(tokens, logprobs)
    assert "".join(piece["text"] for piece in found) == text
    assert {"你", "好", " 🌊"} <= {piece["text"] for piece in found}
    assert [token for piece in found for token in piece["ids"]] == tokens
    wave = next(piece for piece in found if "🌊" in piece["text"])
    places = range(wave["start"], wave["start"] + len(wave["ids"]))
    assert wave["p"] == pytest.approx(math.exp(sum(logprobs[i][tokens[i]].logprob for i in places)), rel=1e-3)
    assert pieces(tokens[: places[-1]], logprobs, final=False) == found[: found.index(wave)]
