"""What is in the Hub's cache, which is only ever read here, and in the prepared cache."""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from ..checkpoints.filenames import WEIGHTS as WEIGHT_FILES
from ..checkpoints.filenames import filenames_in, parts_of
from ..checkpoints.gguf.choosing import is_model, tagged_name
from ..checkpoints.snapshot import Snapshot
from ..families.wrappers import WRAPPERS
from ..loading.prepared.store import DIGEST, WEIGHTS, Store, Stored
from ..vision.families import VISION_FAMILIES
from .records import Cache, CacheEntry, LocalModel


def _entries(store: Store) -> Iterator[tuple[Stored, CacheEntry]]:
    for stored in reversed(store.models()):
        entry = store.open(f"{stored.key}.{WEIGHTS}") or store.open(f"{stored.key}.{DIGEST}")
        model, precision = entry.label[:2] if entry else (None, None)
        del entry  # Windows would keep its file
        yield stored, CacheEntry(model, precision, stored.num_bytes, stored.last_used)


def read_cache() -> Cache:
    store = Store()
    prepared = [entry for stored, entry in _entries(store) if entry.num_bytes and not stored.is_only_digest]
    return Cache(str(store.folder), store.limit(), prepared)


def clear_cache(model: str | os.PathLike[str] | None) -> int:
    """A repository's name covers each of its GGUF files."""
    names = [] if model is None else [os.fspath(model).lower(), os.path.realpath(os.path.expanduser(model)).lower()]
    store, freed = Store(), 0
    for stored, entry in _entries(store):
        own = (entry.model or "").lower()
        if model is None or (model and (own in names or own.rpartition(":")[0] in names)):
            freed += store.remove(stored.paths)
    return freed


def _generates_text(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
        config = json.loads((folder / "config.json").read_bytes())
        is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
        return is_causal or config.get("model_type") in {*VISION_FAMILIES, *WRAPPERS}
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return bool(json.loads((folder / "adapter_config.json").read_bytes()).get("task_type") == "CAUSAL_LM")
    return False


def _downloads() -> Iterator[tuple[str, list[Path]]]:
    """Each whole model with its files. Of several snapshots, main's or else the newest stands."""
    for repository in sorted(Path(constants.HF_HUB_CACHE).expanduser().glob("models--*/snapshots")):
        name = repository.parent.name.removeprefix("models--").replace("--", "/")
        main = Snapshot.of(name, "main")
        for snapshot in sorted(main.newest_first(), key=lambda each: each != main):
            names = filenames_in(snapshot.folder)
            for filename in filter(is_model, names):
                if snapshot.has(*parts_of(filename)):
                    yield tagged_name(name, filename), [snapshot.folder / part for part in parts_of(filename)]
            others = [each for each in names if not each.lower().endswith(".gguf")]
            has_weights = any(map(WEIGHT_FILES.fullmatch, others)) and snapshot.has_all_weights(others)
            if has_weights and _generates_text(snapshot.folder):
                yield name, [snapshot.folder / each for each in others]


def list_models() -> list[LocalModel]:
    prepared: Counter[str] = Counter()
    found: dict[str, LocalModel] = {}
    for entry in read_cache().entries:
        prepared[entry.model or ""] += entry.num_bytes
    for name, paths in _downloads():
        sizes, times = zip(*((status.st_size, status.st_mtime) for status in map(os.stat, paths)), strict=True)
        found.setdefault(name, LocalModel(name, sum(sizes), prepared[name], max(times)))
    for name in prepared.keys() - found.keys():
        if os.path.isabs(name) and os.path.exists(name):
            found[name] = LocalModel(name, None, prepared[name], os.path.getmtime(name))
    return sorted(found.values(), key=lambda model: -model.modified)
