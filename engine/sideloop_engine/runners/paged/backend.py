"""Admitting a model to the paged runner, and running its plans."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...errors import LoadError, UnsupportedError
from ...modules.copies import ModelCopy
from ...modules.source import Source
from ...protocol.adapter import Factors
from ...protocol.plan import Plan
from ...scheduling.scheduler import SchedulerConfig
from ..eager.probing import agree, describe_error
from ..eager.taps import Tap, tapping
from ..eager.trial import Trial
from ..triton_support import doing_without_graphs, how_to_get_triton, runs_triton, warn_of_slower_path
from . import graphs
from .forward import CacheLayout, Forward, Rehearsal, StockForward
from .images import showing
from .packing import Packing, PlacedAdapter
from .stock import MaskRule, StockModel
from .survey import Survey, refuse


@dataclass(frozen=True)
class PagedModel:
    """A model copy that has passed every check, and the quickest way to run it that did."""

    model_copy: ModelCopy
    layout: CacheLayout
    vocab_size: int
    forward: Forward
    replays: bool
    adaptable: dict[str, tuple[int, int]]
    embeds: bool
    module: nn.Module  # the one that `forward` runs
    hookable: Forward  # which calls each of the module's layers, as the quickest way may not


def admit(trial: Trial, model_copy: ModelCopy, block_size: int, context_length: int) -> PagedModel:
    if not model_copy.on_one_device:
        refuse("it is spread over several devices")
    base = model_copy.without_lora()  # which is applied as any other adapter is
    with trial.running():
        try:
            attentions, dtype = Survey(base, trial.tokens, context_length).attentions()
            layout = CacheLayout(tuple(attentions), dtype, model_copy.device, block_size)
            stock, rehearsal = StockForward(StockModel(base), layout.attentions), Rehearsal(layout, trial.tokens)
            logits = rehearsal.run(stock)
            matches = agree(logits.flatten(0, 1), _own_logits(base, rehearsal).flatten(0, 1), model_copy.dtype)
            inputs = Packing(rehearsal.plans()[0], block_size).upload(model_copy.device)
            with stock.model.adapters.leaving_out_partial_views(len(inputs.tokens)):
                embeds = stock(inputs, rehearsal.allocate()).hidden is not None
        except (UnsupportedError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if MaskRule.__name__ in str(error):
                refuse("it makes its own attention mask")
            raise UnsupportedError("paged", f"with our attention it fails with {describe_error(error)}") from error
        if not matches:
            refuse("with our attention it does not give what it gives with its own")
        forward = _with_triton(stock, layout, rehearsal, logits)
        is_stage = hasattr(model_copy.module, "stage_layers")  # whose incoming activations are at no fixed address
        replays = forward is not stock and not is_stage and _can_replay(forward, layout, rehearsal, logits)
    adaptable, module = stock.model.adapters.modules, stock.model.module
    return PagedModel(model_copy, layout, logits.shape[-1], forward, replays, adaptable, embeds, module, stock)


def _own_logits(model_copy: ModelCopy, rehearsal: Rehearsal) -> Tensor:
    tokens = torch.tensor(rehearsal.sequences, device=model_copy.device)
    # Positions are given, as `generate` gives them: left to itself, RoBERTa counts from elsewhere.
    positions = torch.arange(tokens.shape[1], device=model_copy.device).expand_as(tokens)
    logits = model_copy.module(input_ids=tokens, position_ids=positions, use_cache=False, return_dict=True).logits
    return torch.stack([row[[end - 1 for end in ends]] for row, ends in zip(logits, rehearsal.ends, strict=True)], 1)


def _with_triton(stock: StockForward, layout: CacheLayout, rehearsal: Rehearsal, expected: Tensor) -> Forward:
    if not runs_triton(layout.device):
        return stock
    try:
        from .triton_forward import checked_triton_forward

        return checked_triton_forward(stock, layout, rehearsal, expected)
    except Exception as error:
        advice = how_to_get_triton(layout.device, error)
        warn_of_slower_path("The Triton kernels are not used, and attention runs in torch", error, advice)
        return stock


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _can_replay(forward: Forward, layout: CacheLayout, rehearsal: Rehearsal, expected: Tensor) -> bool:
    if not supports_graphs(layout.device):
        return False
    with doing_without_graphs():
        cache = rehearsal.allocate()
        if graphs.waits_for_device(forward, layout, cache):
            return False
        recorded = graphs.Graphs(forward, layout, cache, 4, len(rehearsal.sequences[0]))
        # Replayed on other inputs than were captured, to show up a value that the capture has frozen.
        steps = [_run(forward, recorded, layout, cache, plan)[0].clone() for plan in rehearsal.plans()]
        if not agree(torch.cat(steps[-2:]), expected[-2:].flatten(0, 1), layout.dtype):
            raise RuntimeError("a replayed step disagrees with torch's")
        return True
    return False


def _run(
    forward: Forward,
    recorded: graphs.Graphs | None,
    layout: CacheLayout,
    cache: list[Tensor],
    plan: Plan,
    module: nn.Module | None = None,
    taps: Mapping[int, Tap] = {},
) -> tuple[Tensor, list[Tensor]]:
    if recorded is not None and recorded.covers(plan):
        return recorded.replay(plan), []
    packing = Packing(plan, layout.block_size)
    places = [(tap, packing.rows[index], plan[index].first_position) for index, tap in taps.items()]
    with showing(module, packing.image_spans), tapping(module, list(taps.values()), lambda _: places):
        logits, hidden = forward(packing.upload(layout.device), cache)
    return logits[: packing.num_wanted], [] if hidden is None else [hidden[rows] for rows in packing.pooled]


class PagedBackend:
    name = "paged"

    def __init__(self, trial: Trial, model: PagedModel, limits: SchedulerConfig, context_length: int) -> None:
        self._trial, self._model, self._limits, self._context_length = (
            trial.cancellable_by(None),
            model,
            limits,
            context_length,
        )
        self.vocab_size = model.vocab_size
        attention_work = sum(a.heads * (a.key_size + a.value_size) for a in model.layout.attentions)
        self.attention_parity = sum(p.numel() for p in model.model_copy.module.parameters()) / (2 * attention_work)
        self._cache: list[Tensor] = []
        self._has_packed = False
        self._graphs: tuple[PagedModel, dict[bool, graphs.Graphs | None]] | None = None  # with and without adapters
        self._adapters: weakref.WeakSet[PlacedAdapter] = weakref.WeakSet()
        self._wake(model, adapted=False)

    @property
    def model_copy(self) -> ModelCopy:
        return self._model.model_copy

    @property
    def embeds(self) -> bool:
        return self._model.embeds

    @property
    def adaptable(self) -> dict[str, tuple[int, int]]:
        return self._model.adaptable

    def run(self, plan: Plan, taps: Mapping[int, Tap]) -> tuple[Tensor | None, list[Tensor]]:
        model, adapters = self._model, [chunk.adapter.packed for chunk in plan if chunk.adapter]
        self._adapters.update(adapters)
        recorded = self._wake(model, bool(adapters))
        forward, recorded = (model.hookable, None) if taps else (model.forward, recorded)
        logits, hidden = _run(forward, recorded, model.layout, self._cache, plan, model.module, taps)
        return logits if len(logits) else None, hidden

    def pass_on(self, plan: Plan) -> Tensor:
        """For a stage before the last: every row's activations, in the order that the next stage packs them too."""
        model = self._model
        self._adapters.update(chunk.adapter.packed for chunk in plan if chunk.adapter)
        self._wake(model, adapted=False)
        inputs = Packing(plan, model.layout.block_size).upload(model.model_copy.device)
        everyone = torch.arange(len(inputs.tokens), device=model.model_copy.device)
        return model.forward(inputs._replace(wanted=everyone), self._cache).logits

    def pack_adapter(self, factors: Factors) -> PlacedAdapter:
        self._has_packed = True
        return PlacedAdapter(factors, self.adaptable, self.model_copy.device)

    def _wake(self, model: PagedModel, adapted: bool) -> graphs.Graphs | None:
        self._cache = self._cache or model.layout.allocate(self._limits.num_blocks)
        if (known := self._graphs) is None or known[0] is not model:
            self._graphs = known = model, {}
        if adapted not in known[1]:
            known[1][adapted] = self._capture(model, adapted) if model.replays else None
        return known[1][adapted]

    def _capture(self, model: PagedModel, adapted: bool) -> graphs.Graphs | None:
        rows = min(self._limits.max_num_seqs, self._limits.max_num_batched_tokens)
        with doing_without_graphs():
            return graphs.Graphs(model.forward, model.layout, self._cache, rows, self._context_length, adapted)
        return None

    def abandon(self, sequence_id: int) -> None:
        pass

    def forget(self, sequence_id: int) -> None:
        pass

    def release(self) -> None:
        self._cache, self._graphs = [], None
        for adapter in self._adapters:
            adapter.release()

    def rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        layout, trial = self._model.layout, self._trial.cancellable_by(check_cancelled)
        model = admit(trial, trial.successor(self.model_copy, source), layout.block_size, self._context_length)
        if model.layout != layout:
            raise LoadError(
                "The new model's attention differs from the loaded one's. Call sideloop.load for a new handle."
            )
        if self._has_packed and list(model.adaptable) != list(self.adaptable):
            raise LoadError(
                "The new model has other linear layers than its adapters were loaded for. Call sideloop.load."
            )
        check_cancelled()
        self._model = model
