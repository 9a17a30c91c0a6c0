"""The self-check. Every kernel that a model will launch first runs here, on its device and with its own weights."""

from __future__ import annotations

import itertools
import random

import torch

from sideloop_kernels.cuda.check import first_mismatch
from sideloop_kernels.cuda.products import ROW_COUNTS
from sideloop_kernels.cuda.shadow import MismatchError, Shadow
from sideloop_kernels.portable.sampling import uniform

from ...families.spec import ModelSpec
from ...protocol.adapter import Adapter
from ...protocol.plan import CARRIED, Chunk, Sample, Sampled, Sampling, Scoring
from ..eager.sampling import as_sampled_from
from ..paged.forward import CacheLayout
from ..paged.packing import Packing
from .adapters import DeviceAdapter
from .forward import Model, layer_of
from .sampler import Sampler
from .step import Step
from .weights import DeviceWeights

_LONGEST = max(ROW_COUNTS) + 2


class SelfCheck:
    """Raises MismatchError, FloatingPointError if the activations overflow, or whatever keeps a kernel from running."""

    def __init__(self, spec: ModelSpec, layout: CacheLayout, dtype: torch.dtype, tokens: list[int]) -> None:
        self._spec, self._layout = spec, layout
        self._shadow = Shadow(min(dtype, layout.dtype, key=lambda own: own.itemsize))
        self._tokens = list(itertools.islice(itertools.cycle(tokens), _LONGEST))
        self._table = range(-(-_LONGEST // layout.block_size))

    def of_attention(self) -> None:
        """On contexts that are longer than those of `of_model`, and with padding."""
        layout = self._layout
        if name := first_mismatch(
            set(map(layer_of, self._spec.attentions)), layout.dtype, layout.device, layout.block_size
        ):
            raise MismatchError(f"{name} disagrees with its reference")

    def of_sampling(self) -> None:
        size, device, rng = self._spec.vocab_size, self._layout.device, random.Random(0)
        logits = 3 * torch.randn(
            size, generator=torch.Generator("cpu").manual_seed(0), dtype=torch.float32, device="cpu"
        )
        best = logits.topk(min(12, size)).indices.tolist()
        penalised = Sampling(1.3, repetition_penalty=1.5, frequency_penalty=0.7, logit_bias={best[-1]: 3.0})
        samples = [
            Sample(Sampling(), banned_token_ids=frozenset(best[:1])),
            Sample(Sampling(0.8, top_k=len(best) // 2, top_p=0.9)),
            Sample(Sampling(0.7, top_p=0.8, min_p=0.01)),
            Sample(Sampling(2.0, allowed_token_ids=tuple(best[1::2]))),
            Sample(penalised, history=rng.choices(best[:-1], k=40), prompt_length=30),
        ]
        sampler = Sampler(size, len(samples), device)
        sampler.load(wanted := [(sample, position) for position, sample in enumerate(samples)])
        sampler.choose(rows := logits.to(device).expand(len(samples), -1))
        outcomes = sampler.fetch(rows, wanted)
        carried = sampler.carry(torch.tensor([~row for row in range(len(samples))], device=device)).tolist()
        for (sample, position), outcome, token in zip(wanted, outcomes, carried, strict=True):
            if outcome != Sampled(token) or not _may_be_sampled(logits, sample, position, token):
                raise MismatchError("sample disagrees with its reference")

    def of_model(self, weights: DeviceWeights) -> None:
        try:
            self._rehearse(weights)
        except BaseException:
            self._shadow.forget()
            raise

    def _rehearse(self, weights: DeviceWeights) -> None:
        model, cache = Model(self._spec, weights, self._shadow), self._layout.allocate(len(self._table))

        def run(chunk: Chunk) -> torch.Tensor:
            return model(Packing([chunk], self._layout.block_size).upload(self._layout.device), cache).logits

        for count in sorted(ROW_COUNTS, reverse=True):  # the first fills the cache, and the others end where it did
            chunk = self._chunk(max(ROW_COUNTS) - count, count)
            logits = run(chunk._replace(sample=None, scoring=Scoring(0, chunk.token_ids, 0)))
            if not logits.isfinite().all():
                raise FloatingPointError("its logits are not finite")
        model.unembed(torch.ones(1, self._spec.hidden_size, dtype=torch.float32, device=self._layout.device))
        run(self._chunk(0, 1)._replace(adapter=Adapter(b"", DeviceAdapter(self._spec, {}, self._layout.device))))

    def of_graphs(self, model: Model) -> None:
        """Replayed on other inputs than were captured, to show up a value that the capture has frozen."""
        step = Step(model, self._layout, Sampler(self._spec.vocab_size, 2, self._layout.device))
        cache = self._layout.allocate(len(self._table))
        first = self._chunk(0, 3)._replace(sample=Sample(Sampling(1.0, seed=1)))
        second = self._chunk(3, 1)._replace(token_ids=(CARRIED,), sample=Sample(Sampling(1.0, seed=2, logprobs=0)))
        collects = []
        for graphs in (None, step.capture(cache, 1, _LONGEST, adapted=False)):
            step.launch([first], cache, None)
            collects.append(step.launch([second], cache, graphs, before=[first]))
            cache[0][:1].cpu()  # which waits for the stream
        launched, replayed = (collect() for collect in collects)
        if launched != replayed:
            raise MismatchError("a replayed step disagrees with the launches that it was captured from")

    def _chunk(self, start: int, count: int) -> Chunk:
        return Chunk(self._tokens[start : start + count], start, self._table, Sample(Sampling()))


def _may_be_sampled(logits: torch.Tensor, sample: Sample, position: int, token: int) -> bool:
    """Whether the random number falls on this token, give or take rounding."""
    adjusted = as_sampled_from(logits, sample, None)
    if not sample.sampling.temperature:
        return token == int(adjusted.argmax())
    shares, chance = adjusted.double().softmax(0), uniform(sample.sampling.seed, 0, position)
    before = float(shares[:token].sum())
    return bool(shares[token] > 0) and before - 1e-3 <= chance <= before + float(shares[token]) + 1e-3
