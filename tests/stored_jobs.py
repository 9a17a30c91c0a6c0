"""A batch on each kind of model whose name in a checkpoint is made in its own way.

Given a path, it writes a checkpoint. It wrote `samples/checkpoints/version_1.jsonl` at commit a5b1abd, and each later
version's sample at the commit that brought that version.
"""

import sys

import torch
from PIL import Image

import sideloop
from support import TESTS, reference_model

SAMPLES = TESTS / "samples"
LIVE_TRANSFORMERS = "5.27"  # a live model is known by its modules and config too, which vary with the release


def _plain(**options):
    return sideloop.load(SAMPLES / "model", **options)


def _overlaid():
    handle = _plain()
    handle.update_weights({"model.norm.weight": torch.arange(float(handle.hidden_size))})
    return handle


KINDS = {
    "plain": _plain,
    "int8": lambda: _plain(quantization="int8"),
    "16 bits": lambda: _plain(dtype="bfloat16", kv_cache_dtype="float16"),
    "a state dict": _overlaid,
    "live": lambda: sideloop.load(reference_model(SAMPLES / "model"), tokenizer=SAMPLES / "model"),
    "gguf": lambda: sideloop.load(SAMPLES / "model.gguf"),
    "a required tower": lambda: sideloop.load(SAMPLES / "idefics3"),
    "an optional tower": lambda: sideloop.load(SAMPLES / "gemma3", mm_processor_kwargs={"do_normalize": False}),
}


def run(handle, checkpoint):
    pictures = {"images": Image.new("RGB", (9, 7), "teal")} if handle.takes_images else {}
    settings = {"max_tokens": 3, "ignore_eos": True, "temperature": 1.5} | pictures
    return handle.batch(["Hi", "Hi"], checkpoint=checkpoint, progress=False, request_id="a row", **settings).results()


if __name__ == "__main__":
    for make in KINDS.values():
        with make() as handle:
            run(handle, sys.argv[1])
