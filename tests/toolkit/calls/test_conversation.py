import asyncio
import copy

import pytest

import sideloop
from support import ENDLESS, Gate

WORDS = {"max_tokens": 8, "allowed_token_ids": [70]}


def roles(conversation):
    return [message["role"] for message in conversation.messages]


def test_turns_see_the_history_and_a_late_one_costs_only_its_new_tokens(smol):
    chat = smol.conversation(system="Be brief.", max_tokens=20)
    first = chat.generate("My name is Ada. Say hello.")
    second = asyncio.run(chat.agenerate("What is my name?"))
    assert "Ada" in second.text
    assert second.text == smol.generate(chat.messages[:-1], max_tokens=20).text
    assert second.num_cached_tokens > len(first.prompt_token_ids + first.token_ids) - 18
    text = "".join(chat.stream("Thanks!", max_tokens=3))
    assert chat.messages[-2:] == [{"role": "user", "content": "Thanks!"}, {"role": "assistant", "content": text}]


def test_undo_fork_and_deepcopy(tiny):
    chat = tiny.conversation(system="S", **WORDS)
    chat.generate("One")
    for twin in (chat.fork(), copy.deepcopy(chat)):
        twin.generate("Two")
        twin.messages[0]["content"] = "changed"
        assert (twin.handle, len(twin.messages)) == (tiny, 5)
    assert (chat.undo(), chat.undo(), chat.messages) == ("One", None, [{"role": "system", "content": "S"}])


def test_a_conversation_follows_the_handle_and_the_settings_that_it_is_given(tiny, tiny_folder, load):
    first = load(tiny_folder)
    chat = sideloop.Conversation(first, "S", None, WORDS)
    chat.generate("One")
    first.close()
    chat.handle = tiny
    assert chat.generate("Two").text == tiny.generate(chat.messages[:-1], **WORDS).text
    chat.settings["system"] = "Other"
    assert (chat.fork().messages, chat.fork().settings) == (chat.messages, chat.settings)


def test_a_failed_turn_changes_nothing_and_a_stopped_one_keeps_its_text(tiny):
    chat = tiny.conversation(**WORDS)
    with pytest.raises(sideloop.RequestTimeoutError):
        chat.generate("Hi", timeout=0.05, **ENDLESS)
    with pytest.raises(sideloop.InvalidRequestError):
        chat.generate("Hi", temperature=-1)
    with Gate(tiny):
        chat.stream("Dropped at once")
    assert chat.messages == []
    with chat.stream("Hi", **ENDLESS) as stream:
        next(stream)
        with pytest.raises(sideloop.InvalidRequestError, match="still running"):
            chat.stream("Too soon")
    assert chat.messages[-1] == {"role": "assistant", "content": stream.text}


def test_the_oldest_turns_go_when_the_context_fills(tiny_folder, load):
    chat = load(tiny_folder, max_model_len=160).conversation(system="S", **WORDS)
    with pytest.warns(UserWarning, match="oldest") as notices:
        outputs = [chat.generate(f"Turn {i}") for i in range(12)]
    assert all(len(output.token_ids) == 8 for output in outputs)
    assert len(notices) < 8
    assert roles(chat)[:2] == ["system", "user"]
    assert chat.num_dropped + len(chat.messages) == 25
    before = copy.deepcopy(chat.messages)
    with pytest.raises(sideloop.InvalidRequestError, match="too long"):
        chat.generate("word " * 500)
    assert chat.messages == before
