"""Bringing a model to where its next load is quick and needs no network."""

from __future__ import annotations

from collections.abc import Callable

from ..adapters.finding import weight_filenames
from ..checkpoints.gguf.choosing import full_name
from ..errors import LoadError
from ..loading.configs import read_tokenizer
from ..loading.early_compiling import EarlyCompiler
from ..loading.finding import find_files
from ..loading.loader import load_found
from ..loading.towers import open_files
from ..protocol.options import LoadOptions
from .describing import choose_runner
from .records import Pulled


def pull(model: object, options: LoadOptions, check_cancelled: Callable[[], None]) -> Pulled:
    with EarlyCompiler(model, options) as compiler:
        found = find_files(model, options, check_cancelled, update=True, before_download=compiler.start)
        assert found.model is not None
        source = open_files(found.model, options.trust_remote_code)
        read_tokenizer(source, options, found.tokenizer)  # so that a bad model is refused before a long download
        _, runner, reason = choose_runner(source, options)
        source.stored  # noqa: B018 - downloads the weights
        if found.adapter:
            for filename in weight_filenames(found.adapter):
                found.adapter.fetch(filename)
        name = full_name(found.adapter or found.model)
        if runner != "fused" or not options.cache:
            return Pulled(name, reason or "the cache is off")
        try:
            loaded = load_found(model, found, options, check_cancelled)
        except LoadError as error:
            raise LoadError(f"{name!r} is on disk, but does not load. {error}") from error
        loaded.current.close()
        return Pulled(name, loaded.why_unprepared or loaded.current.reason)
