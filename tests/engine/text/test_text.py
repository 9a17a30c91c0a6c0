"""Text that is made a token at a time equals text that is made all at once."""

import functools
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sideloop_engine.structure.reasoning import Thinking, split_reasoning
from sideloop_engine.text.detokenizer import Vocabulary
from sideloop_engine.text.transcript import Transcript
from support import force
from tiny import VOCAB_SIZE, make_tokenizer, save_model

STYLES = ["byte_level", "sentencepiece"]
tokenizer_for = functools.cache(make_tokenizer)
texts = st.text("ab \n.日本語の🙂é👩‍🚀\N{REPLACEMENT CHARACTER}", max_size=12)


def encode(style, text):
    return tokenizer_for(style).encode(text, add_special_tokens=False)


def transcribe(style, tokens, stops=(), include_stop=False, skip_special=True):
    """Return the final text, the stop string and the tokens used, checking that shown text is never taken back."""
    vocabulary = Vocabulary(tokenizer_for(style).backend_tokenizer)
    transcript = Transcript(vocabulary, vocabulary.skipped_ids(skip_special), tuple(stops), include_stop)
    for count, token in enumerate(tokens, 1):
        shown = transcript.text
        stop = transcript.push(token, may_stop=True)
        assert transcript.text.startswith(shown)
        if stop is not None:
            return transcript.text, stop, count
        whole = tokenizer_for(style).decode(tokens[:count], skip_special_tokens=skip_special)
        assert transcript.text + transcript.held_text == whole
    return transcript.text + transcript.held_text, None, len(tokens)


@pytest.mark.parametrize("style", STYLES)
@given(pieces=st.lists(st.one_of(st.integers(0, VOCAB_SIZE - 1), st.integers(0, 4), texts)), skip=st.booleans())
def test_any_tokens_give_the_whole_decode(style, pieces, skip):
    tokens = [t for piece in pieces for t in ([piece] if isinstance(piece, int) else encode(style, piece))]
    assert transcribe(style, tokens, skip_special=skip)[0] == tokenizer_for(style).decode(tokens, skip)


@pytest.mark.parametrize("style", STYLES)
@given(data=st.data(), text=st.text("ab \n語🙂", min_size=1, max_size=20), include=st.booleans())
def test_text_is_cut_at_the_stop_that_ends_first(style, data, text, include):
    stops = data.draw(st.lists(st.text("ab \n語🙂", min_size=1, max_size=3), min_size=1, max_size=3))
    tokens = encode(style, text)
    whole = tokenizer_for(style).decode(tokens)
    matches = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    result, stop, _ = transcribe(style, tokens, stops, include)
    end, start = min(matches, default=(len(whole), len(whole)))
    assert result == whole[: end if include else start]
    assert stop == (whole[start:end] or None)


@pytest.mark.parametrize("style", STYLES)
def test_every_split_of_a_stop_string(style):
    stop = "the\n🙂日x"
    tokenizer = tokenizer_for(style)
    for mask in range(2 ** (len(stop) - 1)):
        pieces = "".join(c + "|" * (mask >> i & 1) for i, c in enumerate(stop)).split("|")
        # After a special token, a piece gets no leading space.
        head = [t for piece in ["One the", *pieces] for t in encode(style, f"<s>{piece}")[1:]]
        assert tokenizer.decode(head) == "One the" + stop
        assert transcribe(style, head + encode(style, " more"), [stop]) == ("One the", stop, len(head))


def test_text_is_held_back_no_longer_than_needed():
    vocabulary = Vocabulary(tokenizer_for("byte_level").backend_tokenizer)
    transcript, shown = Transcript(vocabulary, frozenset(), ("ab!",), False), []
    for token in [t for character in "xab?ü" for t in encode("byte_level", character)]:
        transcript.push(token, may_stop=True)
        shown.append(transcript.text)
    assert shown == ["x", "x", "x", "xab?", "xab?", "xab?ü"]


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", " ", "\n", "a"])), st.sampled_from(Thinking))
def test_reasoning_and_answer_only_grow(pieces, thinking):
    text = "".join(pieces)
    views = [split_reasoning(text[:end], thinking, final=False) for end in range(len(text) + 1)]
    views.append(split_reasoning(text, thinking, final=True))
    for before, after in itertools.pairwise(views):
        assert after[0].startswith(before[0])
        assert after[1].startswith(before[1])


@pytest.mark.parametrize("special", [False, True])
def test_thinking_is_kept_out_of_the_answer(special, tmp_path, load):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    handle = load(save_model(tmp_path, tokenizer=tokenizer))
    written = "<think>\nOne two.\n</think>\n\nThree."
    force(handle, tokenizer.encode(written, add_special_tokens=False))
    stream = handle.stream("Why?")
    assert "".join(stream) == "Three."
    assert (stream.reasoning, stream.result().reasoning, stream.result().raw_text) == ("One two.", "One two.", written)
    assert handle.generate("Why?", raw=True, skip_special_tokens=False).text == written + "</s>"

    force(handle, tokenizer.encode("One.</think>Two.", add_special_tokens=False))
    output = handle.generate("Why?", chat_template_kwargs={"opener": "<think>\n"})
    assert (output.reasoning, output.text) == ("One.", "Two.")


@pytest.mark.parametrize("style", STYLES)
def test_streams_of_random_tokens_join_to_the_decode(style, tmp_path, load):
    handle = load(save_model(tmp_path, tokenizer=make_tokenizer(style)))
    for seed in range(20):
        stream = handle.stream("Hello", temperature=3, seed=seed, max_tokens=60, ignore_eos=True)
        deltas = list(stream)
        assert all(deltas)
        assert "".join(deltas) == stream.text == handle.tokenizer.decode(stream.result().token_ids, True)
