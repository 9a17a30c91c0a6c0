"""The digest of a model's weight files, which is taken once and remembered for as long as they stay as they are."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable

from ...checkpoints.checkpoint import weight_files
from ...checkpoints.gguf.choosing import full_name
from ...system import digests
from .codec import Codec
from .entry import Draft, Label
from .stamps import FileStamps, short_digest
from .store import DIGEST, Store

_CODEC = Codec(())


def digest_of_weights(stamps: FileStamps, check_cancelled: Callable[[], None], *, use_cache: bool) -> str:
    """Of every byte. If the files have changed since they were stamped, it is one that no other model has."""
    files, store = stamps.files, Store()
    paths = [files.fetch(name) for name in weight_files(files)]
    stamps.note_downloads()
    label = Label(full_name(files), "", short_digest(stamps.weights))
    name = f"{short_digest(label.model, files.commit)}.{DIGEST}"
    use_cache = use_cache and stamps.are_conclusive
    entry = store.open(name) if use_cache else None
    remembered = entry.read(_CODEC) if entry and entry.label == label else None
    digest = remembered or digests.joined(digests.of_files(paths, check_cancelled)).hex()
    if stamps.have_changed():
        return secrets.token_hex(digests.DIGEST_BYTES)
    if use_cache and not remembered:
        del entry  # Windows would keep its file
        with contextlib.suppress(OSError):
            store.write(name, Draft(_CODEC, label, digest), check_cancelled)
    return digest
