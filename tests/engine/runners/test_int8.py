"""`quantization="int8"` through the handle."""

import pytest
import torch

from support import SMOL, gist, random_tokens, reference_model, runner_of
from tiny import save_model

SCORED = {"max_tokens": 20, "ignore_eos": True, "logprobs": 3, "seed": 0}


def test_smollm_stays_close_to_float32_in_half_the_bytes(smol, load):
    small = load(SMOL, quantization="int8")
    assert runner_of(small).weight_bytes < 0.54 * runner_of(smol).weight_bytes
    assert "Paris" in small.generate("What is the capital of France?", max_tokens=12).text
    text = "Rivers carry water from the hills to the sea, and on the way they shape valleys and feed whole towns."
    ours, exact = (
        h.generate(text, raw=True, max_tokens=1, prompt_logprobs=0).prompt_logprobs[1:] for h in (small, smol)
    )
    errors = [abs(a[token].logprob - b[token].logprob) for a, b in zip(ours, exact, strict=True) for token in b]
    assert 0 < sum(errors) / len(errors) < 0.15


@pytest.mark.parametrize(("family", "settings"), [("qwen2", {}), ("qwen3", {"head_dim": 20, "dtype": torch.float16})])
def test_results_ignore_the_batch_the_chunks_and_the_threads(family, settings, tmp_path, load):
    folder = save_model(tmp_path, family, **settings)
    alone = load(folder, quantization="int8", num_threads=1, enable_prefix_caching=False)
    crowded = load(folder, quantization="int8", num_threads=3, max_num_batched_tokens=29, block_size=5)
    prompts = [random_tokens(20) + random_tokens(45 * i, i) for i in range(9)]
    futures = [crowded.submit(prompt, **SCORED) for prompt in prompts]
    assert [gist(f.result()) for f in futures] == [gist(alone.generate(prompt, **SCORED)) for prompt in prompts]
    with torch.no_grad():
        exact = reference_model(folder)(torch.tensor([prompts[1]])).logits[0, -1].log_softmax(-1)
    for token, entry in futures[1].result().logprobs[0].items():
        assert entry.logprob == pytest.approx(exact[token].item(), abs=0.25)


def test_a_live_model_is_quantized_again_at_each_update(tiny_folder, load):
    model = reference_model(tiny_folder)
    live = load(model, tokenizer=tiny_folder, quantization="int8")
    before = gist(live.generate([5, 6], **SCORED))
    assert before == gist(load(tiny_folder, quantization="int8").generate([5, 6], **SCORED))
    with torch.no_grad():
        model.lm_head.weight.neg_()
    live.update_weights()
    assert before != gist(live.generate([5, 6], **SCORED))
    assert runner_of(live).weight_bytes < runner_of(load(tiny_folder)).weight_bytes / 2


def test_a_batch_is_not_resumed_at_another_precision(tiny, tiny_folder, load, tmp_path):
    small, counts = load(tiny_folder, quantization="int8"), []
    for handle in (tiny, small, small):
        before = handle.stats().generated_tokens
        handle.batch(["Hi"], max_tokens=2, ignore_eos=True, checkpoint=tmp_path / "rows", progress=False).results()
        counts.append(handle.stats().generated_tokens - before)
    assert counts == [2, 2, 0]
