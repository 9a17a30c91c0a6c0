"""vLLM's `logprobs_mode` and `logprob_token_ids`."""

import math

import pytest
import torch
import transformers

import sideloop
from sideloop.compat import LLM, SamplingParams
from support import reference_model

PROMPT = [5, 9, 70, 41]
FILTERS = {"temperature": 0.7, "min_p": 0.05, "top_k": 12, "top_p": 0.8}
WARPERS = [
    transformers.TemperatureLogitsWarper(0.7),
    transformers.MinPLogitsWarper(0.05),
    transformers.TopKLogitsWarper(12),
    transformers.TopPLogitsWarper(0.8),
]


@pytest.fixture(scope="module")
def reference(tiny_folder):
    return reference_model(tiny_folder).requires_grad_(False)


def reply(llm, **settings):
    params = SamplingParams(max_tokens=5, ignore_eos=True, seed=1, **settings)
    return llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_each_mode_agrees_with_transformers(tiny_folder, reference, mode):
    llm = LLM(tiny_folder, logprobs_mode=mode)
    with llm.handle:
        for filters in (FILTERS, {"temperature": 0}):
            for asked in ({"logprobs": 15}, {"logprob_token_ids": [7, 300, 8]}):
                settings = filters | {"repetition_penalty": 1.3, "logit_bias": {7: 2.0}}
                output, plain = reply(llm, **settings, **asked), reply(llm, **settings)
                assert (output.token_ids, plain.logprobs) == (plain.token_ids, None)
                for i, (token, reported) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
                    before = torch.tensor([PROMPT + output.token_ids[:i]])
                    scores = reference(before).logits[:, -1]
                    if mode.startswith("processed"):
                        scores[0, 7] += 2
                        penalty = transformers.RepetitionPenaltyLogitsProcessor(1.3)
                        for step in [penalty, *(WARPERS if filters is FILTERS else ())]:
                            scores = step(before, scores)
                    scores = scores[0] if mode.endswith("logits") else scores[0].log_softmax(0)
                    wanted = asked.get("logprob_token_ids") or [t for t in scores.topk(15)[1] if scores[t].isfinite()]
                    assert {token, *map(int, wanted)} <= reported.keys()
                    assert len(reported.keys() - {token}) <= asked.get("logprobs", 3)
                    for t, entry in reported.items():
                        assert entry.logprob == pytest.approx(float(scores[t]), abs=1e-3)
                        assert entry.logprob == -math.inf or entry.rank == 1 + (scores > scores[t]).sum()
                own = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
                assert output.cumulative_logprob == pytest.approx(sum(own))


def test_refusals(tiny_folder):
    with pytest.raises(sideloop.LoadError, match=r"logprobs_mode.*processed_logits"):
        LLM(tiny_folder, logprobs_mode="logits")
    llm = LLM(tiny_folder, logprobs_mode="raw_logits")
    with llm.handle:
        for settings, message in [
            ({"logprob_token_ids": [1, 2], "logprobs": 1}, "number of logprob_token_ids"),
            ({"logprob_token_ids": list(range(129))}, "up to 128"),
            ({"logprob_token_ids": 3}, "a list"),
            ({"logprob_token_ids": [-1]}, "Each of logprob_token_ids"),
            ({"logprob_token_ids": [10**6]}, "this model's ids"),
            ({"prompt_logprobs": 1}, "raw_logprobs"),
        ]:
            with pytest.raises(ValueError, match=message):
                reply(llm, **settings)
