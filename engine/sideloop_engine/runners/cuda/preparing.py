"""From a source to a model that has passed the self-check."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from sideloop_kernels import cuda
from sideloop_kernels.cuda.shadow import MismatchError
from sideloop_kernels.cuda.tiling import chip_of

from ...errors import UnsupportedError
from ...families.spec import ModelSpec
from ...modules.source import Source
from ...protocol.options import LoadOptions
from ..eager.context import DeviceContext
from ..eager.probing import describe_error
from ..eager.runner import StoppedError, drop_locals
from ..paged import backend
from ..paged.forward import CacheLayout
from .check import SelfCheck
from .forward import Model, cached_attentions, layer_of
from .weights import DeviceWeights

T = TypeVar("T")


class OverflowsError(UnsupportedError):
    """A wider type may do."""


def graphs_or_none(capture: Callable[[], T]) -> T | None:
    try:
        return capture()
    except StoppedError:
        raise
    except Exception as error:
        warnings.warn(
            f"CUDA graphs are not used, which is slower. {describe_error(error)}", RuntimeWarning, stacklevel=1
        )
        return None


class Preparer:
    """For one type of activations, `options.dtype`. Its stream is not the engine's, which may be capturing."""

    def __init__(self, spec: ModelSpec, options: LoadOptions, device: torch.device, tokens: list[int]) -> None:
        self._spec, self._options, self.context = spec, options, DeviceContext(device)
        cached = getattr(torch, options.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype)
        self.layout = CacheLayout(tuple(map(layer_of, cached_attentions(spec))), cached, device, options.block_size)
        self._check = SelfCheck(spec, self.layout, getattr(torch, options.dtype), tokens)

    def check_kernels(self, check_cancelled: Callable[[], None]) -> None:
        """Those that need no weights, so that a machine that cannot run them reads none in vain."""
        layout = self.layout
        for layer in layout.attentions:
            if not all(cuda.supports(layer, own, chip_of(layout.device).capability) for own in self._dtypes):
                raise UnsupportedError("cuda", f"it takes no {layout.dtype} heads of size {layer.key_size} on this GPU")
        with self._checking(check_cancelled):
            self._check.of_sampling()
            check_cancelled()
            self._check.of_attention()

    @property
    def _dtypes(self) -> set[torch.dtype]:
        return {self.layout.dtype, getattr(torch, self._options.dtype)}

    def model(self, source: Source, check_cancelled: Callable[[], None], earlier: Model | None = None) -> Model:
        if (stream := self.context.stream) is not None:  # the user's tensors may still be being written
            stream.wait_stream(torch.cuda.default_stream(self.layout.device))
        with self.context.running():
            weights = DeviceWeights(
                source,
                self._spec,
                self._options,
                self.layout.device,
                check_cancelled,
                earlier.weights if earlier else None,
            )
        with self._checking(check_cancelled):
            self._check.of_model(weights)
        return Model(self._spec, weights)

    def can_replay(self, model: Model) -> bool:
        if not backend.supports_graphs(self.layout.device):
            return False
        with self.context.running():
            return bool(graphs_or_none(lambda: self._check.of_graphs(model) or True))  # type: ignore[func-returns-value]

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
            reason = (
                str(error) if isinstance(error, MismatchError) else f"its kernels fail with {describe_error(error)}"
            )
            raise UnsupportedError("cuda", reason) from error
