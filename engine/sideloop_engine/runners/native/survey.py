"""Finding out how a model can be stepped."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...modules.copies import ModelCopy
from ..eager.probing import PROBE_LENGTH, agree, describe_error
from .stepper import State, Stepper


def find_stepper(model_copy: ModelCopy, tokens: list[int], *, may_chunk: bool) -> Stepper:
    """The quickest way to step this model that gives what its own `generate` does."""
    stepper = Stepper(model_copy)
    try:
        own = stepper.generate(
            torch.tensor([tokens[:PROBE_LENGTH]], device=model_copy.device),
            max_new_tokens=3,
            output_logits=True,
            return_dict_in_generate=True,
        )
    except Exception as error:
        return _without_cache(model_copy, tokens, f"its own generate fails with {describe_error(error)}")
    expected, generated = torch.cat(own.logits), own.sequences[0].tolist()
    if expected.isnan().any():
        raise UnsupportedError("native", f"its logits are NaN in {str(model_copy.dtype).removeprefix('torch.')}")
    if not hasattr(model_copy.module, "_update_model_kwargs_for_generation"):  # which carries a cache to the next step
        return Stepper(model_copy, caches=False)
    try:
        ours = stepper.run(generated, range(PROBE_LENGTH, len(generated)))
    except Exception as error:
        raise UnsupportedError(
            "native", f"its generate cannot be taken a step at a time ({describe_error(error)})"
        ) from error
    if not agree(ours, expected, model_copy.dtype):
        raise UnsupportedError("native", "taken a step at a time, it does not give what its own generate gives")
    # Code that was written for another transformers may take no notice of the cache that it is handed.
    if not model_copy.is_stock and not agree(
        expected[-1:], stepper.run(generated, [len(generated) - 1]), model_copy.dtype
    ):
        return _without_cache(model_copy, tokens, "its cache gives wrong results")
    if not _keeps_sequences_apart(stepper, tokens):
        stepper = dataclasses.replace(stepper, attributes=_tensor_attributes(model_copy))
        if not _keeps_sequences_apart(stepper, tokens):
            raise UnsupportedError("native", "one sequence's result depends on what else it has run")
    return dataclasses.replace(stepper, takes_chunks=may_chunk and _takes_chunks(stepper, tokens))


def _without_cache(model_copy: ModelCopy, tokens: list[int], reason: str) -> Stepper:
    stepper = Stepper(model_copy, caches=False)
    try:
        if not model_copy.is_stock and not stepper.run(tokens, [PROBE_LENGTH]).isnan().any():
            return stepper
    except Exception as error:
        reason += f", and without a cache it fails with {describe_error(error)}"
    raise UnsupportedError("native", reason)


def _keeps_sequences_apart(stepper: Stepper, tokens: list[int]) -> bool:
    alone = stepper.run(tokens, [PROBE_LENGTH, PROBE_LENGTH + 1])[1:]
    stepper.run(tokens, [PROBE_LENGTH], state := State())
    stepper.run(tokens[PROBE_LENGTH:], [PROBE_LENGTH - 1])
    interrupted = stepper.run(tokens, [PROBE_LENGTH + 1], state)
    return torch.equal(alone, interrupted) or (alone.device.type != "cpu" and agree(alone, interrupted, torch.float32))


def _tensor_attributes(model_copy: ModelCopy) -> tuple[tuple[str, str], ...]:
    modules = model_copy.module.named_modules()
    return tuple((path, name) for path, m in modules for name, value in vars(m).items() if isinstance(value, Tensor))


def _takes_chunks(stepper: Stepper, tokens: list[int]) -> bool:
    ends = [PROBE_LENGTH, PROBE_LENGTH + 2, PROBE_LENGTH + 5, PROBE_LENGTH + 7]
    try:
        whole = torch.cat([stepper.run(tokens, [end]) for end in ends[1:]])
        chunked = stepper.run(tokens, ends, state := State())[1:]
        shapes = {tensor.shape for tensor in state.tensors() if tensor.is_floating_point()}
        kinds = {(len(shape), shape[-1:]) for shape in shapes}
        return agree(chunked, whole, stepper.model_copy.dtype) and all(
            _reads(stepper, tokens, kind, 3) or not _reads(stepper, tokens, kind, 1) for kind in kinds
        )
    except Exception:
        return False


def _reads(stepper: Stepper, tokens: list[int], kind: tuple[int, torch.Size], count: int) -> bool:
    """Whether a chunk uses one kind of cached tensor. Mamba's drops a state whose effect rounding could hide."""
    stepper.run(tokens, [PROBE_LENGTH], state := State())
    for tensor in state.tensors():
        if tensor.is_floating_point() and (tensor.ndim, tensor.shape[-1:]) == kind:
            tensor.fill_(math.nan)
    return bool(stepper.run(tokens, [PROBE_LENGTH + count], state).isnan().any())
