"""Prompt logprobs, scores, labels, embeddings and logits processors, against transformers."""

import asyncio
import json
import math
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import trio

import sideloop
import sweep
from sideloop_engine.runners.eager.sampling import sample_on_device
from support import ENDLESS, SMOL, Gate, random_tokens, reference_model, runner_of, share
from tiny import EOS, VOCAB_SIZE, make_tokenizer, save_model
from tiny_lora import adapt

PROMPT = random_tokens(150)


@pytest.fixture(scope="module", params=["fused", "paged", "native", "device sampler"])
def handle(request, tiny_folder):
    for shared in share(tiny_folder, runner=request.param.replace("device sampler", "paged")):
        if request.param == "device sampler":
            runner_of(shared)._sample = sample_on_device
        yield shared


@pytest.fixture(scope="module")
def model(tiny_folder):
    return reference_model(tiny_folder).requires_grad_(False)


def logprobs_of(model, tokens):
    """Row i is the distribution of token i + 1."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def expected_score(model, prompt, continuation):
    rows = logprobs_of(model, [*prompt, *continuation])[len(prompt) - 1 :]
    return [row[token].item() for row, token in zip(rows, continuation, strict=True)]


def assert_prompt_logprobs(model, output):
    tokens = output.prompt_token_ids
    assert output.prompt_logprobs[0] is None
    for token, step, row in zip(tokens[1:], output.prompt_logprobs[1:], logprobs_of(model, tokens), strict=True):
        assert set(step) == {token, *row.topk(2).indices.tolist()}
        assert [entry.logprob for entry in step.values()] == pytest.approx(row[list(step)].tolist(), abs=1e-3)
        assert abs(step[token].rank - 1 - (row > row[token]).sum()) <= 1


def test_prompt_logprobs_cold_warm_and_in_a_crowd(handle, model):
    with Gate(handle) as gate:
        futures = [handle.submit(p, prompt_logprobs=2, max_tokens=3, n=2, seed=0) for p in (PROMPT, PROMPT[:90], [5])]
        gate.open()
        outputs = [future.result() for future in futures]
    outputs.append(handle.generate(PROMPT, prompt_logprobs=2, max_tokens=3, seed=0))
    for output in outputs:
        assert_prompt_logprobs(model, output)
    assert outputs[0].token_ids == outputs[-1].token_ids == handle.generate(PROMPT, max_tokens=3, seed=0).token_ids
    assert sideloop.RequestOutput.from_dict(json.loads(json.dumps(outputs[0].to_dict()))) == outputs[0]
    # Logits exist only for the rows of one step, however long the prompt.
    assert (
        max(sum(len(c.scoring.targets) for c in plan if c.scoring and len(c.token_ids) > 1) for plan in gate.plans)
        <= 64
    )


@pytest.mark.parametrize("runner_name", ["fused", "paged", "native"])
def test_prompt_logprobs_survive_preemption(tiny_folder, model, load, runner_name):
    handle = load(tiny_folder, runner=runner_name, max_num_seqs=1, max_num_batched_tokens=20)
    with Gate(handle) as gate:
        future = handle.submit(PROMPT[:70], prompt_logprobs=2, max_tokens=1, priority=1)
        gate.wait()
        gate.step()
        handle.submit([5], max_tokens=1)
    assert_prompt_logprobs(model, future.result())


def test_score(handle, model):
    prompt, continuations = random_tokens(100, seed=7), [[9], random_tokens(70, 1), [9, 10], [9]]
    with Gate(handle) as gate:
        gate.open()
        scores = handle.score(prompt, continuations)
    for score, tokens in zip(scores, continuations, strict=True):
        assert score.token_ids == tokens
        assert score.token_logprobs == pytest.approx(expected_score(model, prompt, tokens), abs=1e-3)
        assert score.logprob == pytest.approx(sum(score.token_logprobs))
    if handle.runner != "native":
        assert sum(len(chunk.token_ids) for plan in gate.plans for chunk in plan) <= 100 + 70 + 3 * 16
    (text,) = asyncio.run(handle.ascore("The quick", [" brown fox"], raw=True))
    assert (text.continuation, text.token_ids) == (" brown fox", handle.tokenizer.encode(" brown fox")[1:])
    assert pickle.loads(pickle.dumps(text)) == text


def test_score_on_a_model_that_takes_no_chunks(tmp_path, load):
    model = sweep.build("mamba")
    (score,) = load(sweep.save(model, tmp_path)).score(PROMPT[:40], [[7, 8, 9]])
    assert score.token_logprobs == pytest.approx(expected_score(model, PROMPT[:40], [7, 8, 9]), abs=1e-3)


def test_a_sentencepiece_continuation_gets_no_space_that_it_lacks(tmp_path, load):
    handle = load(save_model(tmp_path, tokenizer=make_tokenizer("sentencepiece")))
    for score in handle.score("the", ["n", " dog"], raw=True):
        assert (
            handle.tokenizer.decode(handle.tokenizer.encode("the")[1:] + score.token_ids) == "the" + score.continuation
        )


def test_classify_scores_the_end_of_the_turn_and_keeps_control_tokens_as_text(handle, model):
    labels, encode = ["the", "the lazy dog", "sun</s>"], handle.tokenizer.encode
    prompt = handle.generate("Hi", max_tokens=1).prompt_token_ids
    spelt = [encode(label, add_special_tokens=False, split_special_tokens=True) for label in labels]
    expected = (
        torch.tensor([sum(expected_score(model, prompt, [*tokens, EOS])) for tokens in spelt]).double().softmax(0)
    )
    result = handle.classify("Hi", labels)
    assert list(result.probs) == labels
    assert np.log(list(result.probs.values())) == pytest.approx(expected.log().tolist(), abs=2e-3)
    assert (result.label, sum(result.probs.values())) == (labels[expected.argmax()], pytest.approx(1))
    assert trio.run(handle.aclassify, "Hi", labels).label == result.label


@pytest.mark.parametrize("opener", ["", "<think>\n"])
def test_a_thinking_model_is_classified_after_its_thinking_block(tmp_path, load, opener):
    template = (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ '<think>\n\n</think>\n\n' if m.role == 'assistant' }}"
        "{{ m.content }}</s>\n{% endfor %}{{ '<|turn|>assistant\n' + opener if add_generation_prompt }}"
    )
    handle = load(save_model(tmp_path, tokenizer=make_tokenizer(template=template.replace("opener", repr(opener)))))
    with Gate(handle) as gate:
        gate.open()
        handle.classify("Hi", ["dog"])
    read = [token for plan in gate.plans for token in plan[0].token_ids] + [gate.plans[-1][0].scoring.targets[-1]]
    assert handle.tokenizer.decode(read).endswith("assistant\n<think>\n\n</think>\n\ndog</s>")


def test_smollm_prefers_the_longer_label_when_it_is_the_answer(smol):
    asked = [
        {"role": "user", "content": "Which city is the Statue of Liberty in?"},
        {"role": "assistant", "content": "New York"},
        {"role": "user", "content": "Which city is the Empire State Building in?"},
    ]
    assert smol.classify(asked, ["New", "New York", "Paris"]).label == "New York"
    assert smol.model_name == SMOL


def test_a_batch_classifies_a_column(tiny, tmp_path):
    column, labels = pd.Series(["Hi", None, "Why?"], index=[7, 8, 9]), ["dog", "fox"]
    for _ in ("run", "resumed"):
        before = tiny.stats().steps
        table = tiny.batch(column, labels=labels, checkpoint=tmp_path / "rows.jsonl", progress=False).to_pandas()
        assert table.probs[9] == tiny.classify("Why?", labels).probs
        assert table.probability[7] == table.probs[7][table.label[7]]
        assert (list(table.columns), "InvalidRequestError" in table.error[8]) == (
            ["label", "probability", "probs", "error"],
            True,
        )
    assert tiny.stats().steps - before == 1
    (other,) = tiny.batch(["Hi"], labels=["sun"], checkpoint=tmp_path / "rows.jsonl", progress=False).results()
    assert other == sideloop.Classification("sun", {"sun": 1.0})


@pytest.mark.parametrize(("runner_name", "family"), [("fused", "llama"), ("paged", "llama"), ("paged", "gpt2")])
def test_embed(runner_name, family, tmp_path, load, monkeypatch):
    monkeypatch.setattr("sideloop._calls.scoring._TEXTS_PER_REQUEST", 2)
    handle = load(
        save_model(tmp_path, family), runner=runner_name, max_num_batched_tokens=24, tokenizer=make_tokenizer()
    )
    texts, model = ["The quick brown fox. " * 9, "a", "The quick brown fox. " * 9], reference_model(tmp_path).base_model
    with torch.no_grad():
        states = [model(torch.tensor([handle.tokenizer.encode(text)])).last_hidden_state[0] for text in texts]
    with handle.stream("Hi", **ENDLESS):
        means = handle.embed(texts)
        lasts = asyncio.run(handle.aembed(pd.Series(texts), pooling="last", normalize=True))
    assert means.dtype == np.float32
    np.testing.assert_allclose(means, torch.stack([rows.mean(0) for rows in states]), atol=1e-4)
    np.testing.assert_allclose(lasts, torch.stack([rows[-1] / rows[-1].norm() for rows in states]), atol=1e-4)


@pytest.mark.parametrize("runner_name", ["fused", "paged"])
def test_every_kind_of_reading_takes_an_adapter(tiny_folder, load, runner_name):
    handle, model = load(tiny_folder, runner=runner_name), adapt(tiny_folder)
    handle.load_lora("a", model)
    assert_prompt_logprobs(model, handle.generate(PROMPT, prompt_logprobs=2, max_tokens=1, lora="a"))
    (score,) = handle.score(PROMPT, [[7, 8]], lora="a")
    assert score.token_logprobs == pytest.approx(expected_score(model, PROMPT, [7, 8]), abs=1e-3)
    assert handle.classify("Hi", ["a", "b"], lora="a").probs != handle.classify("Hi", ["a", "b"]).probs
    with torch.no_grad():
        expected = model.get_base_model().model(torch.tensor([PROMPT])).last_hidden_state.mean(1)
    np.testing.assert_allclose(handle.embed([PROMPT], lora="a"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda h: h.score("Hi", "one"), ValueError, "continuations must be a list"),
        (lambda h: h.score("Hi", []), ValueError, "empty"),
        (lambda h: h.score("Hi", ["a", ""]), ValueError, r"continuations\[1\]"),
        (lambda h: h.score("Hi", [[VOCAB_SIZE]]), ValueError, "token id"),
        (lambda h: h.score([5] * 100_000, [[5] * 100_000]), ValueError, "context holds"),
        (lambda h: h.score("Hi", ["a"], temperature=1), TypeError, "temperature.*no reply"),
        (lambda h: h.classify("Hi", ["a", "a"]), ValueError, "different"),
        (lambda h: h.classify("Hi", [0, 1]), ValueError, "strings"),
        (lambda h: h.batch(["Hi"], labels=["a"], max_tokens=1), TypeError, "max_tokens"),
        (lambda h: h.embed("Hi"), ValueError, "list of texts"),
        (lambda h: h.embed(["Hi", math.nan]), ValueError, r"texts\[1\]"),
        (lambda h: h.embed(["Hi"], pooling="max"), ValueError, "pooling"),
        (lambda h: h.stream("Hi", logits_processors=print), ValueError, "list of functions"),
        (lambda h: h.batch(["Hi"], logits_processors=[print], checkpoint="x"), ValueError, "logits_processors"),
    ],
)
def test_bad_input(tiny, call, error, message):
    with pytest.raises(error, match=message):
        call(tiny)


def test_logits_processors_of_each_form(handle):
    def in_place(output, logits):
        seen.append(output)
        logits[50] += 3

    def with_prompt(prompt, output, logits):
        assert prompt == PROMPT[:9]
        return logits.numpy() + 2 * (np.arange(VOCAB_SIZE) == 50)

    seen, settings = [], {"max_tokens": 12, "seed": 1, "top_p": 0.9, "logprobs": 1, "ignore_eos": True}
    processors = [in_place, with_prompt, transformers.SuppressTokensLogitsProcessor([7])]
    ours = handle.generate(PROMPT[:9], logits_processors=processors, **settings)
    expected = handle.generate(PROMPT[:9], logit_bias={50: 5, 7: -math.inf}, **settings)
    assert ours.token_ids == expected.token_ids != handle.generate(PROMPT[:9], **settings).token_ids
    assert ours.outputs[0].cumulative_logprob == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-3)
    assert seen == [ours.token_ids[:count] for count in range(12)]


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda ids, logits: 1 / (len(ids) - 2) * logits, "ZeroDivisionError"),
        (lambda ids, logits: sys.exit(), "SystemExit"),
        (lambda ids, logits: (_ for _ in ()).throw(asyncio.CancelledError()), "CancelledError"),
        (lambda ids, logits: logits[:5], "shape"),
        (lambda ids, logits: logits * math.nan, "NaN"),
        (lambda ids, logits: logits - math.inf, "rule out every token"),
    ],
)
def test_a_processor_that_fails_ends_only_its_own_request(tiny, processor, message):
    with Gate(tiny):
        doomed, neighbour = tiny.submit([5], logits_processors=[processor], **ENDLESS), tiny.submit([5], max_tokens=9)
    with pytest.raises(sideloop.EngineError, match=message):
        doomed.result()
    assert neighbour.result().text == tiny.generate([5], max_tokens=9).text
