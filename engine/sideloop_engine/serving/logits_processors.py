"""Running a request's logits processors, the only user code that the engine calls, and sampling after them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from ..protocol.plan import Sample, Sampled, Scored
from ..runners.eager.sampling import as_sampled_from, sample_on_device
from .logprob_report import LogprobReport


def sample_after(
    processors: Sequence[Callable[..., Any]],
    logits: NDArray[Any],
    sample: Sample,
    tokens: list[int],
    forced: int | None,
) -> Sampled:
    """`tokens` are the prompt and the output so far. No processor can ban a token that is `forced`."""
    raw = torch.from_numpy(logits)
    processed = raw.clone()
    for processor in processors:
        name = getattr(processor, "__name__", type(processor).__name__)
        try:
            with torch.no_grad():
                returned = _call(processor, tokens, sample.prompt_length, processed)
        except Exception:
            raise
        except BaseException as error:  # which would end the engine's thread
            raise RuntimeError(f"the logits processor {name} raised {type(error).__name__}") from error
        if returned is not None:  # else it has edited them in place
            processed = torch.as_tensor(returned, dtype=torch.float32, device="cpu")
            processed = processed[0] if processed.shape == (1, len(raw)) else processed
        if processed.shape != raw.shape:
            raise ValueError(
                f"the logits processor {name} returned the shape {tuple(processed.shape)}, not ({len(raw)},)"
            )
        if processed.isnan().any():
            raise FloatingPointError(f"the logits processor {name} returned NaN")
    processed = processed.nan_to_num(posinf=1e38, neginf=-math.inf)
    if forced is not None and processed[forced] == -math.inf:
        processed[forced] = raw[forced]
    (outcome,) = sample_on_device(raw[None], [(sample._replace(wants_logits=False), len(tokens))], processed[None])
    if isinstance(outcome, Exception):
        raise outcome
    report = next((processor for processor in processors if isinstance(processor, LogprobReport)), None)
    if report is None:
        return outcome
    token_id = outcome.token_id
    scores = as_sampled_from(processed, sample, token_id) if report.mode.startswith("processed") else raw
    others = report.token_ids or scores.topk(sample.sampling.logprobs or 0).indices.tolist()
    values = scores if report.mode.endswith("logits") else scores.log_softmax(0)
    return Sampled(token_id, [Scored(t, float(values[t]), _rank(scores, t)) for t in (token_id, *others)])


def _rank(scores: torch.Tensor, token_id: int) -> int:
    """Of equals, the lower id comes first, as in the runners."""
    return 1 + int((scores[:token_id] >= scores[token_id]).sum() + (scores[token_id:] > scores[token_id]).sum())


def _call(processor: Callable[..., Any], tokens: list[int], prompt_length: int, logits: torch.Tensor) -> Any:
    """vLLM has two forms, and transformers a third."""
    if any(kind.__name__ in ("LogitsProcessor", "LogitsProcessorList") for kind in type(processor).__mro__):
        return processor(torch.tensor([tokens]), logits[None])
    parameters = inspect.signature(processor).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    if len(required) == 3:
        return processor(tokens[:prompt_length], tokens[prompt_length:], logits)
    return processor(tokens[prompt_length:], logits)
