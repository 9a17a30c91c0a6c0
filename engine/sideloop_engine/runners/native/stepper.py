"""One forward pass at a time of what the model's `generate` would do."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...model.twin import Twin
from ..base import UnsupportedError
from ..eager.probing import PROBE_LENGTH, agree, describe


@dataclass
class State:
    """What `generate` would keep for one sequence."""

    num_computed: int = 0
    arguments: dict[str, Any] | None = None
    outputs: Any = None


@dataclass(frozen=True)
class Stepper:
    twin: Twin
    caches: bool = True  # else every step runs the whole sequence
    takes_chunks: bool = False  # else its cache goes on by single tokens only, after the whole prompt

    def advance(self, state: State, token_ids: Sequence[int]) -> Tensor:
        """Bring the state to the end of `token_ids`, and return the last one's logits."""
        model, count = self.twin.module, len(token_ids) - state.num_computed
        tokens = torch.tensor([token_ids], device=self.twin.device)
        if not self.caches:
            outputs = model(input_ids=tokens, **_accepted(model, use_cache=False, return_dict=True))
        elif state.arguments is None:
            # `generate` sets up the cache, the mask and the positions, and hands them to a loop of our choosing.
            state.arguments = self.generate(tokens, max_new_tokens=1, custom_generate=_hand_over)
            inputs = model.prepare_inputs_for_generation(tokens, is_first_iteration=True, **state.arguments)
            outputs = model(**inputs, return_dict=True)
        else:
            several = {"num_new_tokens": count} if count > 1 else {}
            arguments = model._update_model_kwargs_for_generation(state.outputs, state.arguments, **several)
            inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=count, **arguments)
            state.arguments, outputs = arguments, model(**inputs, return_dict=True)
        logits: Tensor = outputs["logits"][0, -1].to(self.twin.device, torch.float32, copy=True)
        outputs["logits"] = logits[None, None]  # a whole prompt's would be large
        state.outputs, state.num_computed = outputs if self.caches else None, len(token_ids)
        return logits

    def generate(self, tokens: Tensor, **settings: Any) -> Any:
        model = self.twin.module
        return model.generate(tokens, **_accepted(model, attention_mask=torch.ones_like(tokens)), **settings)

    def run(self, token_ids: Sequence[int], ends: Sequence[int], state: State | None = None) -> Tensor:
        """The logits at each of `ends`, reached one after another."""
        state = state or State()
        return torch.stack([self.advance(state, token_ids[:end]) for end in ends])


def _accepted(model: Any, **arguments: Any) -> dict[str, Any]:
    names = inspect.signature(model.forward).parameters
    return {name: value for name, value in arguments.items() if name in names}


def _hand_over(
    model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **arguments: Any
) -> dict[str, Any]:
    return arguments


def find_stepper(twin: Twin, tokens: list[int], *, may_chunk: bool) -> Stepper:
    """The quickest way to step this model that gives what its own `generate` does."""
    stepper = Stepper(twin)
    try:
        own = stepper.generate(
            torch.tensor([tokens[:PROBE_LENGTH]], device=twin.device),
            max_new_tokens=3,
            output_logits=True,
            return_dict_in_generate=True,
        )
    except Exception as error:
        return _without_cache(twin, tokens, f"its own generate fails with {describe(error)}")
    expected, generated = torch.cat(own.logits), own.sequences[0].tolist()
    if expected.isnan().any():
        raise UnsupportedError("native", f"its logits are NaN in {str(twin.dtype).removeprefix('torch.')}")
    try:
        ours = stepper.run(generated, range(PROBE_LENGTH, len(generated)))
    except Exception as error:
        raise UnsupportedError(
            "native", f"its generate cannot be taken a step at a time ({describe(error)})"
        ) from error
    if not agree(ours, expected, twin.dtype):
        raise UnsupportedError("native", "taken a step at a time, it does not give what its own generate gives")
    # Code that was written for another transformers may take no notice of the cache that it is handed.
    if not twin.is_stock and not agree(expected[-1:], stepper.run(generated, [len(generated) - 1]), twin.dtype):
        return _without_cache(twin, tokens, "its cache gives wrong results")
    return dataclasses.replace(stepper, takes_chunks=may_chunk and _takes_chunks(stepper, tokens))


def _without_cache(twin: Twin, tokens: list[int], reason: str) -> Stepper:
    stepper = Stepper(twin, caches=False)
    try:
        if not twin.is_stock and not stepper.run(tokens, [PROBE_LENGTH]).isnan().any():
            return stepper
    except Exception as error:
        reason += f", and without a cache it fails with {describe(error)}"
    raise UnsupportedError("native", reason)


def _takes_chunks(stepper: Stepper, tokens: list[int]) -> bool:
    ends = [PROBE_LENGTH, PROBE_LENGTH + 2, PROBE_LENGTH + 5, PROBE_LENGTH + 7]
    try:
        whole = torch.cat([stepper.run(tokens, [end]) for end in ends[1:]])
        return agree(stepper.run(tokens, ends)[1:], whole, stepper.twin.dtype)
    except Exception:
        return False
