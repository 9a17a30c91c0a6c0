"""From a source to a model that has passed the self-check."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from sideloop_kernels.cuda.shadow import MismatchError

from ...errors import UnsupportedError
from ...families.spec import ModelSpec
from ...modules.source import Source
from ...protocol.options import LoadOptions
from ..eager.context import DeviceContext
from ..eager.runner import drop_locals
from ..paged import backend
from ..paged.forward import CacheLayout
from ..paged.triton_forward import check_heads
from ..triton_support import doing_without_graphs, failure_of_kernels
from .check import SelfCheck
from .forward import Model, cached_attentions, layer_of
from .weights import DeviceWeights


class OverflowsError(UnsupportedError):
    """A wider type may do."""


class Preparer:
    """For one type of activations, `options.dtype`. Its stream is not the engine's, which may be capturing."""

    def __init__(self, spec: ModelSpec, options: LoadOptions, device: torch.device, tokens: list[int]) -> None:
        self._options, self.context = options, DeviceContext(device)
        cached = getattr(torch, options.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype)
        self.layout = CacheLayout(tuple(map(layer_of, cached_attentions(spec))), cached, device, options.block_size)
        self._check = SelfCheck(spec, self.layout, getattr(torch, options.dtype), tokens)

    def check_kernels(self, check_cancelled: Callable[[], None]) -> None:
        """Those that need no weights, so that a machine that cannot run them reads none in vain."""
        with self._checking(check_cancelled):
            check_heads(self.layout, {self.layout.dtype, getattr(torch, self._options.dtype)})
            self._check.of_sampling()
            check_cancelled()
            self._check.of_attention()

    def model(
        self, source: Source, spec: ModelSpec, check_cancelled: Callable[[], None], earlier: Model | None = None
    ) -> Model:
        if (stream := self.context.stream) is not None:  # the user's tensors may still be being written
            stream.wait_stream(torch.cuda.default_stream(self.layout.device))
        with self.context.running():
            weights = DeviceWeights(
                source, spec, self._options, self.layout.device, check_cancelled, earlier.weights if earlier else None
            )
        with self._checking(check_cancelled):
            self._check.of_model(weights)
        return Model(spec, weights)

    def can_replay(self, model: Model) -> bool:
        if not backend.supports_graphs(self.layout.device):
            return False
        with self.context.running(), doing_without_graphs():
            self._check.of_graphs(model)
            return True
        return False

    @contextlib.contextmanager
    def _checking(self, check_cancelled: Callable[[], None]) -> Iterator[None]:
        try:
            with self.context.running(check_cancelled):
                yield
            self.context.synchronize()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            check_cancelled()
            drop_locals(error)
            if isinstance(error, FloatingPointError):
                raise OverflowsError("cuda", str(error)) from None
            if isinstance(error, MismatchError):
                raise UnsupportedError("cuda", str(error)) from None
            raise failure_of_kernels(self.layout.device, error) from error
