"""Makes the installed libraries behave as a later release would in which some private names have changed.

A name is replaced throughout their source as it is imported, so they go on working, and only outsiders lose it.
"""

import queue  # noqa: F401 - which takes its class from `_queue` before that is hidden
import re
import sys
from importlib.machinery import SourceFileLoader

LIBRARIES = {
    "accelerate",
    "comm",
    "huggingface_hub",
    "ipykernel",
    "ipywidgets",
    "numba",
    "peft",
    "torch",
    "transformers",
}


def rename(*names):
    """Call it before any of the libraries is imported. Returns a set that fills with the names that were met."""
    assert not LIBRARIES & sys.modules.keys()
    pattern, met = re.compile(rf"\b({'|'.join(names)})\b".encode()), set()
    get_code, wanted = SourceFileLoader.get_code, [name.encode() for name in names]

    def get_renamed_code(loader, module):
        if module.partition(".")[0] in LIBRARIES:
            source = loader.get_data(loader.path)
            if any(name in source for name in wanted) and (found := pattern.findall(source)):
                met.update(name.decode() for name in found)
                return loader.source_to_code(pattern.sub(rb"\1_renamed", source), loader.path)
        return get_code(loader, module)

    SourceFileLoader.get_code = get_renamed_code
    return met


def hide_the_c_queue():
    sys.modules["_queue"] = None


def hide_the_version_counter():
    """It is written in C, where no source can be edited."""
    import torch

    def missing(tensor):
        raise AttributeError("_version")

    torch.Tensor._version = property(missing)
