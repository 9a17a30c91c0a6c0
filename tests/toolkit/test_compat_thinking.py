"""vLLM's `thinking_token_budget`."""

import pytest

import tiny_tools
from sideloop.compat import LLM, SamplingParams

serve = tiny_tools.serve


@pytest.mark.parametrize("form", ["chat", "text", "tokens"])
def test_thinking_closes_when_the_budget_ends(serve, tmp_path, form):
    tokenizer = serve("hermes", "added").tokenizer
    opener, closer, letter = tokenizer.convert_tokens_to_ids(["<think>", "</think>", "a"])

    def think_for_ever(reply, logits):
        logits[letter if reply or form == "tokens" else opener] = 1e4

    def reply(budget):
        params = SamplingParams(temperature=0, thinking_token_budget=budget, logits_processors=[think_for_ever])
        if form == "chat":
            return llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)[0].outputs[0]
        prompt = "Hi" if form == "text" else {"prompt_token_ids": [5, opener]}
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]

    llm = LLM(tmp_path, reasoning_parser="qwen3")
    with llm.handle:
        assert reply(3).text.removeprefix("<think>").startswith("aaa\n</think>a")
        assert closer not in reply(-1).token_ids + reply(None).token_ids


def test_refusals(tiny_folder):
    with pytest.raises(ValueError, match="thinking_token_budget"):
        SamplingParams(thinking_token_budget=-2)
    llm = LLM(tiny_folder)
    with llm.handle, pytest.raises(ValueError, match=r"thinking_token_budget is 3.*Drop it"):
        llm.generate("Hi", SamplingParams(thinking_token_budget=3))


@pytest.mark.parametrize("prompt", ["Is <think> a tag?", "<think> is a tag.</s>So?"])
def test_a_prompt_that_only_mentions_the_tag_has_not_begun_to_think(serve, tmp_path, prompt):
    letter = serve("hermes", "added").tokenizer.convert_tokens_to_ids("a")
    params = SamplingParams(thinking_token_budget=1, max_tokens=5, logit_bias={letter: 100})
    with (llm := LLM(tmp_path)).handle:
        assert llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].text == "aaaaa"
