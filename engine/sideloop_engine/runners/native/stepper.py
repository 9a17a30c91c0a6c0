"""One forward pass at a time of what the model's `generate` would do."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...modules.copies import ModelCopy


@dataclass
class State:
    """What `generate` would keep for one sequence."""

    num_computed: int = 0
    arguments: dict[str, Any] | None = None
    outputs: Any = None
    attributes: dict[tuple[str, str], Any] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        """Those that the cache holds, whatever its make."""
        cached = [value for name, value in (self.outputs or {}).items() if name != "logits"]
        return list(_tensors_in([cached, self.arguments, self.attributes], set()))


def _tensors_in(value: object, seen: set[int]) -> Iterator[Tensor]:
    if id(value) not in seen and not callable(value):
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield value
        else:
            members = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
            for member in members.values() if isinstance(members, dict) else members:
                yield from _tensors_in(member, seen)


@dataclass(frozen=True)
class Stepper:
    model_copy: ModelCopy
    caches: bool = True  # else every step runs the whole sequence
    takes_chunks: bool = False  # else its cache goes on by single tokens only, after the whole prompt
    attributes: tuple[tuple[str, str], ...] = ()  # each module and name where it keeps state outside its cache

    def advance(self, state: State, token_ids: Sequence[int]) -> Tensor:
        """Bring the state to the end of `token_ids`, and return the last one's logits."""
        model, count = self.model_copy.module, len(token_ids) - state.num_computed
        tokens = torch.tensor([token_ids], device=self.model_copy.device)
        for (path, name), value in state.attributes.items():
            setattr(model.get_submodule(path), name, value)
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
        logits: Tensor = outputs["logits"][0, -1].to(self.model_copy.device, torch.float32, copy=True)
        outputs["logits"] = logits[None, None]  # a whole prompt's would be large
        state.outputs, state.num_computed = outputs if self.caches else None, len(token_ids)
        state.attributes = {(path, name): getattr(model.get_submodule(path), name) for path, name in self.attributes}
        return logits

    def generate(self, tokens: Tensor, **settings: Any) -> Any:
        model = self.model_copy.module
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
