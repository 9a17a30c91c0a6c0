"""The sampling kernels, against the definitions and against the sampler that the other runners use on a GPU."""

import math
import random

import pytest
import torch

pytest.importorskip("triton")

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol.plan import Sample, Sampled, Sampling
from sideloop_engine.runners.cuda.sampler import Sampler
from sideloop_engine.runners.eager.sampling import sample_on_device
from sideloop_kernels.cuda import sampling

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


def run(sampler, logits, wanted, carried=()):
    sampler.load(wanted, carried)
    sampler.choose(logits)
    outcomes = sampler.fetch(logits[: len(wanted)], wanted)
    logits.cpu()  # which waits for the stream
    return list(outcomes)


def random_sample(rng, best, size):
    def maybe(*values):
        return rng.choice(values)

    penalties = maybe({}, {"repetition_penalty": 1.7}, {"frequency_penalty": 0.9, "presence_penalty": -0.4})
    rules = Sampling(
        temperature=maybe(0, 1e-9, 0.6, 1, 4),
        top_k=maybe(0, 0, 1, 7, size - 1),
        top_p=maybe(1, 1, 0.01, 0.9),
        min_p=maybe(0, 0, 0.2),
        seed=rng.getrandbits(60),
        logit_bias=maybe({}, {best[3]: 2.5, best[0]: -math.inf}),
        allowed_token_ids=maybe((), (), tuple(best[2:])),
        **penalties,
    )
    mask = maybe(None, (rng.getrandbits(size) | 1 << best[5]).to_bytes(-(-size // 64) * 8, "little"))
    history = rng.choices(best, k=maybe(3, 700)) if penalties else ()
    return Sample(
        rules, rng.randrange(3), maybe(frozenset(), frozenset(best[1:2])), history, max(0, len(history) - 9), mask
    )


@pytest.mark.parametrize(("size", "block"), [(411, 4096), (1300, 512)])
def test_a_seed_gives_the_token_that_it_gives_in_torch(size, block, device, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", block)
    rng, logits = random.Random(size), 3 * torch.randn(40, size, generator=torch.Generator().manual_seed(0))
    wanted = [(random_sample(rng, row.topk(20).indices.tolist(), size), rng.randrange(99)) for row in logits]
    ours = run(Sampler(size, 40, torch.device(device)), logits.to(device), wanted)
    assert ours == sample_on_device(logits, wanted)
    assert len({outcome.token_id for outcome in ours}) > 20


def test_ties_failures_forced_tokens_and_logprobs(device):
    logits = torch.zeros(7, 600, dtype=torch.float16)
    logits[:, [520, 9, 300]] = 5
    logits[1, 599], logits[2, 4] = math.nan, math.inf
    nothing, only_nine = bytes(80), (1 << 9).to_bytes(80, "little")
    samples = [
        Sample(Sampling()),
        Sample(Sampling(1.0, repetition_penalty=2, logit_bias={599: 1}), history=[599], mask=only_nine),
        Sample(Sampling(), mask=only_nine),
        Sample(Sampling(1.0), mask=nothing),
        Sample(Sampling(1.0, logprobs=0, logprobs_temperature=2), forced=77),
        Sample(Sampling(), wants_logits=True),
    ]
    sampler = Sampler(600, 7, torch.device(device))
    tie, nan, infinite, none, forced, whole = run(sampler, logits.to(device), [(sample, 0) for sample in samples])
    assert tie == Sampled(9)
    assert [type(error) for error in (nan, infinite, none)] == [FloatingPointError] * 2 + [InvalidRequestError]
    assert forced.logprobs[0][:2] == (77, pytest.approx(float((logits[4].float() / 2).log_softmax(0)[77]), abs=1e-5))
    assert whole.logits.tolist() == logits[5].tolist()
    assert sampler.carry(torch.tensor([~0, ~1, 33, ~4], device=device)).tolist() == [9, 0, 33, 77]


def test_a_carried_token_is_penalised(device):
    logits, sampler = torch.zeros(2, 50, device=device), Sampler(50, 2, torch.device(device))
    logits[:, 7], logits[:, 8] = 3, 2
    assert run(sampler, logits, [(Sample(Sampling(), forced=1), 0), (Sample(Sampling()), 0)])[1] == Sampled(7)
    penalised = Sample(Sampling(presence_penalty=2), history=[5, 0], prompt_length=1)
    assert run(sampler, logits, [(penalised, 1)] * 2, carried=[1, 0]) == [Sampled(8), Sampled(7)]
