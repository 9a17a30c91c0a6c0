import json
import math
import pickle
from collections import Counter

import pytest
import torch
from scipy import stats

import sideloop
from sideloop_kernels import reference
from support import force, random_tokens, reference_model
from tiny import EOS, VOCAB_SIZE, edit_json, make_tokenizer, save_model

PROMPT = random_tokens(30)


def logits_of(step):
    return torch.tensor([step[token].logprob for token in range(VOCAB_SIZE)], dtype=torch.float64)


def assert_follows(counts, probabilities):
    assert all(probabilities[token] > 0 for token in counts)
    expected = probabilities * counts.total()
    observed = torch.tensor([counts[token] for token in range(VOCAB_SIZE)], dtype=torch.float64)
    rare = expected < 5  # pooled, as the chi-squared test needs
    cells = [(o, e) for o, e in zip(observed[~rare].tolist(), expected[~rare].tolist(), strict=True)]
    if expected[rare].sum() > 0:
        cells.append((observed[rare].sum().item(), expected[rare].sum().item()))
    assert len(cells) > 2
    assert stats.chisquare(*zip(*cells, strict=True)).pvalue > 0.001


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 3.0, "top_k": 7},
        {"top_p": 0.4},
        {"min_p": 0.2},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.7, "min_p": 0.02},
    ],
    ids=str,
)
@pytest.mark.slow
def test_draws_follow_the_distribution(tiny, settings):
    logits = logits_of(tiny.generate(PROMPT, max_tokens=1, logprobs=VOCAB_SIZE).logprobs[0])
    futures = [tiny.submit(PROMPT, max_tokens=1, n=100, seed=seed, **settings) for seed in range(60)]
    counts = Counter(completion.token_ids[0] for future in futures for completion in future.result().outputs)
    assert_follows(counts, reference.sampling_distribution(logits, **settings))


def test_draws_at_successive_positions_are_independent(tiny):
    allowed = [10, 20, 30, 400]
    tokens = tiny.generate(PROMPT, temperature=1e9, allowed_token_ids=allowed, seed=0, max_tokens=2000).token_ids
    pairs = Counter(zip(tokens[::2], tokens[1::2], strict=True))
    assert stats.chisquare([pairs[a, b] for a in allowed for b in allowed]).pvalue > 0.001


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.7},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.4},
        {"logit_bias": {7: 4.0, 410: 3.5, 100: -math.inf}},
        {"allowed_token_ids": [5, 50, 410]},
        {"allowed_token_ids": range(20), "presence_penalty": 0.5, "frequency_penalty": 0.7, "logit_bias": {9: 2}},
    ],
    ids=str,
)
def test_adjustments_match_the_reference_and_leave_logprobs_raw(tiny, tiny_folder, settings):
    output = tiny.generate(PROMPT, max_tokens=40, ignore_eos=True, logprobs=0, **settings)
    with torch.no_grad():
        logits = reference_model(tiny_folder)(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 :]
    for i, token in enumerate(output.token_ids):
        assert token == reference.adjust_logits(logits[i], PROMPT, output.token_ids[:i], **settings).argmax()
        (entry,) = output.logprobs[i].values()
        assert entry.logprob == pytest.approx(logits[i].log_softmax(-1)[token].item(), abs=1e-3)
        assert entry.rank == 1 + (logits[i] > logits[i, token]).sum()
    assert output.token_ids != tiny.generate(PROMPT, max_tokens=40, ignore_eos=True).token_ids


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-300}], ids=str)
def test_extreme_settings_are_greedy(tiny, settings):
    assert tiny.generate(PROMPT, max_tokens=20, **settings).token_ids == tiny.generate(PROMPT, max_tokens=20).token_ids


def test_seeds(tiny):
    def sample(**settings):
        return [tuple(c.token_ids) for c in tiny.generate(PROMPT, max_tokens=20, ignore_eos=True, **settings).outputs]

    assert sample(seed=1) == sample(seed=1.0) == sample(seed=1, n=3)[:1]
    assert len({*sample(seed=1, n=3), *sample(seed=2**70 + 2), *sample(seed=-5), *sample(n=2), *sample(n=2)}) == 9


def test_logprobs_hold_the_top_k_and_the_sampled_token(tiny):
    output = tiny.generate(PROMPT, max_tokens=30, temperature=5, seed=0, logprobs=3, ignore_eos=True)
    for token, step in zip(output.token_ids, output.logprobs, strict=True):
        assert {entry.rank for entry in step.values()} == {1, 2, 3, step[token].rank}
        assert step[token].decoded_token == tiny.tokenizer.decode([token])
    chosen = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.outputs[0].cumulative_logprob == pytest.approx(sum(chosen))
    assert pickle.loads(pickle.dumps(output)) == output
    assert json.loads(json.dumps(output.to_dict(), allow_nan=False)) == output.to_dict()
    assert str(output) == output.to_dict()["text"] == output.text


def test_what_ends_a_reply(tiny):
    def ending(**settings):
        completion = tiny.generate(PROMPT, **{"max_tokens": 9} | settings).outputs[0]
        return len(completion.token_ids), completion.finish_reason, completion.stop_reason

    assert ending(logit_bias={EOS: 100}) == (1, "stop", None)
    assert ending(logit_bias={EOS: 100}, min_tokens=4) == (5, "stop", None)
    assert ending(logit_bias={EOS: 100}, ignore_eos=True) == (9, "length", None)
    assert ending(logit_bias={50: 100}, stop_token_ids=[50], ignore_eos=True) == (1, "stop", 50)
    assert ending(logit_bias={50: 100}, stop_token_ids=[50], min_tokens=2) == (3, "stop", 50)
    letter = tiny.tokenizer.decode([50])
    assert ending(logit_bias={50: 100}, stop=letter * 2) == (2, "stop", letter * 2)
    assert ending(logit_bias={50: 100}, stop=letter, min_tokens=5) == (5, "stop", letter)
    assert ending(ignore_eos=True, max_tokens=2048) == (2048, "length", None)


def test_stop_strings_and_special_tokens_in_the_text(tiny_folder, load):
    handle = load(tiny_folder)
    force(handle, handle.tokenizer.encode("One two<|turn|> three four", add_special_tokens=False))
    assert handle.generate("Hi").text == "One two three four"
    assert handle.generate("Hi", skip_special_tokens=False).text == "One two<|turn|> three four</s>"
    assert "".join(handle.stream("Hi", stop=["four", "ee f"])) == "One two thr"
    assert "".join(handle.stream("Hi", stop="ee f", include_stop_str_in_output=True)) == "One two three f"
    assert "".join(handle.stream("Hi", stop="four!")) == "One two three four"


def test_every_named_end_of_sequence_id_ends_a_reply(folder, load):
    edit_json(folder / "config.json", eos_token_id=[60, 61])
    edit_json(folder / "generation_config.json", eos_token_id=62)
    handle = load(folder)
    for token in (EOS, 60, 61, 62):
        assert handle.generate(PROMPT, logit_bias={token: 100}, max_tokens=5).token_ids == [token]


def test_an_end_marker_that_is_not_flagged_special_stays_out_of_the_text(tmp_path, load):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|end|>"])
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    output = load(save_model(tmp_path, tokenizer=tokenizer, eos_token_id=end)).generate("Hi", logit_bias={end: 100})
    assert (output.token_ids, output.text) == ([end], "")


def test_unused_oddities_in_a_greedy_generation_config_do_no_harm(tiny, folder, load):
    edit_json(folder / "generation_config.json", top_p=0.0, top_k=50.0, temperature=0.0)
    assert (
        load(folder).generate(PROMPT, seed=1, max_tokens=9).text
        == tiny.generate(PROMPT, seed=1, max_tokens=9, top_k=50).text
    )


def test_a_reply_ends_where_the_context_does(tiny_folder, load):
    output = load(tiny_folder, max_model_len=40).generate(PROMPT, max_tokens=500, ignore_eos=True)
    assert (len(output.token_ids), output.finish_reason) == (10, "length")


def test_defaults_come_from_the_generation_config(tiny, folder, load):
    def tokens(handle, *params, **settings):
        return handle.generate(PROMPT, *params, max_tokens=30, ignore_eos=True, **settings).token_ids

    model_settings = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.3}
    edit_json(folder / "generation_config.json", **model_settings)
    assert tokens(load(folder)) == tokens(tiny, repetition_penalty=1.3)
    edit_json(folder / "generation_config.json", do_sample=True)
    handle = load(folder)
    assert tokens(handle) != tokens(handle)
    assert tokens(handle, seed=1) == tokens(tiny, seed=1, **model_settings)
    assert tokens(handle, temperature=0, repetition_penalty=1) == tokens(tiny)
    params = sideloop.SamplingParams(seed=1, top_k=3, max_tokens=2)
    assert tokens(handle, params, top_k=5) == tokens(tiny, seed=1, **model_settings | {"top_k": 5})
