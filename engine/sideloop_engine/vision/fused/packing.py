"""From transformers' modules to a tower's packed weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sideloop_kernels.cpu.attention import Heads
from sideloop_kernels.cpu.codings import INT8
from sideloop_kernels.cpu.matrix import Matrix, row_floats, whole_pairs
from sideloop_kernels.cpu.memory import Arena, lazy_floats
from sideloop_kernels.cpu.quantize import quantize_kernel, round_to_int8

from ...runners import compiling
from .weights import Array, Grid, Layer, LayerNorm, TowerWeights


def packable_side(config: Any, processor: Any) -> int | None:
    """The side of a tile in pixels, if the kernels compute just what transformers would for this model.

    These processors give one image's tiles all the same size, so no pixel is ever masked as padding.
    """
    kind = type(processor)
    is_stock = kind.__module__.startswith("transformers.") and kind.__name__.startswith(("Idefics3", "SmolVLM"))
    if config.model_type not in ("idefics3", "smolvlm") or not is_stock:
        return None
    tower, side = config.vision_config, int(processor.max_image_size["longest_edge"])
    patches = side // tower.patch_size
    is_usual = tower.hidden_act == "gelu_pytorch_tanh" and tower.num_channels == 3
    return side if is_usual and patches and patches % config.scale_factor == 0 else None


@torch.inference_mode()
def pack(model: Any, side: int, rounds: bool, check_cancelled: Callable[[], None]) -> TowerWeights:
    """`model` is ours, and the result shares no memory with it. If it `rounds`, the layers' matrices are in int8."""
    tower, config, arena = model.vision_model, model.config.vision_config, Arena()
    grid = Grid(side // config.patch_size, config.patch_size, model.config.scale_factor)
    hidden, count = config.hidden_size, config.num_attention_heads
    if rounds:
        compiling.compile_kernels(check_cancelled, [quantize_kernel])

    def stack(*linears: nn.Linear) -> Matrix:
        check_cancelled()
        return _matrix(arena, [(linear.weight, linear.bias) for linear in linears], rounds)

    patches = _matrix(arena, [(tower.embeddings.patch_embedding.weight.flatten(1), None)])
    layers = tuple(
        Layer(
            _norm(layer.layer_norm1),
            stack(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            stack(layer.self_attn.out_proj),
            _norm(layer.layer_norm2),
            stack(layer.mlp.fc1),
            stack(layer.mlp.fc2),
        )
        for layer in tower.encoder.layers
    )
    projection = model.connector.modality_projection.proj.weight
    spread = nn.functional.pad(projection.unflatten(1, (-1, hidden)), (0, row_floats(hidden) - hidden))
    return TowerWeights(
        grid,
        Heads(count, count, hidden // count),
        patches,
        _positions(tower.embeddings, grid),
        layers,
        _norm(tower.post_layernorm),
        _matrix(arena, [(spread.flatten(1), None)]),
        len(projection),
    )


def _floats(tensor: Tensor) -> Array:
    return tensor.detach().to(torch.float32, copy=True).numpy()


def _norm(norm: nn.LayerNorm) -> LayerNorm:
    return LayerNorm(_floats(norm.weight), _floats(norm.bias), norm.eps)


def _matrix(arena: Arena, parts: list[tuple[Tensor, Tensor | None]], rounds: bool = False) -> Matrix:
    """Of weights and biases with one shape, each starting at a whole pair of panels."""
    stored = [
        (w.view(torch.uint16) if w.dtype == torch.bfloat16 else w).detach().contiguous().numpy() for w, _ in parts
    ]
    outputs, inputs = stored[0].shape
    matrix = Matrix(arena, len(parts) * whole_pairs(outputs), inputs, INT8 if rounds else stored[0].dtype)
    for index, (weight, bias) in enumerate(parts):
        first = index * whole_pairs(outputs)
        matrix.fill(first, round_to_int8(_floats(weight)) if rounds else stored[index])
        if bias is not None:
            matrix.bias[first : first + outputs] = _floats(bias)
    return matrix


def _positions(embeddings: Any, grid: Grid) -> Array:
    """What the module makes of a tile of zeros, since its choice of a position for each patch turns on rounding."""
    side = grid.side * grid.patch_size
    pixels = torch.zeros(1, 3, side, side, dtype=torch.float32, device="cpu")
    rows = _floats(embeddings.float()(pixels, pixels.new_ones(1, grid.side, grid.side, dtype=torch.bool))[0])
    positions: Array = lazy_floats(len(rows), row_floats(rows.shape[1]))
    positions[:, : rows.shape[1]] = grid.in_order(np.reshape(rows, (grid.side, grid.side, -1)))
    return positions
