"""How long a reply may be when nobody has said."""

import pytest

from real_templates import read_template, save_with_template
from sideloop._bridge.stream import mailbox_of
from sideloop._chat.controls import Controls
from support import share

CONTEXT = 2300
RAMBLING = {"ignore_eos": True, "repetition_penalty": 0.01}  # it repeats its prompt, and never closes its thinking


@pytest.fixture(scope="module")
def thinker_folder(tmp_path_factory):
    return save_with_template(tmp_path_factory.mktemp("thinker"), read_template("qwen3_5_think"))


@pytest.fixture(scope="module")
def thinker(thinker_folder):
    yield from share(thinker_folder, max_model_len=CONTEXT)


def test_a_call_gets_what_the_context_has_left_and_a_row_of_a_batch_2048_tokens(thinker):
    alone = thinker.generate("Hi", **RAMBLING)
    (row,) = thinker.batch(["Hi"], progress=False, **RAMBLING).results()
    room = CONTEXT - len(alone.prompt_token_ids)
    assert (len(alone.token_ids), len(row.token_ids)) == (room, 2048)
    closing = thinker.tokenizer.encode("\n</think>")[1:]
    assert alone.token_ids[room * 3 // 4 :][: len(closing)] == closing
    assert row.token_ids[1536:][: len(closing)] == closing


def test_a_row_with_allowed_tokens_gets_an_answer_as_a_call_does(thinker):
    settings = {"allowed_token_ids": thinker.tokenizer.encode("x")[-1:], "ignore_eos": True}
    (row,) = thinker.batch(["Hi"], progress=False, **settings).results()
    assert set(row.text) == set(thinker.generate("Hi", **settings).text) == {"x"}


def test_a_thinking_budget_adds_to_the_bound_of_a_batch(thinker):
    (row,) = thinker.batch(["Hi"], ignore_eos=True, thinking_token_budget=20, progress=False).results()
    assert len(row.token_ids) == 2068


def test_a_chat_whose_controls_were_left_alone_has_no_limit(tiny):
    controls = Controls(tiny, "", {})
    for chosen in ({}, controls.start):
        with tiny.conversation().stream("Hi", **controls.settings(chosen)[1]) as stream:
            request = mailbox_of(stream).request
        assert len(request.prompt.token_ids) + request.stopping.max_tokens == tiny.max_model_len
    assert controls.settings({"max_tokens": 2048})[1]["max_tokens"] == 2048
