"""Start-up time and peak memory, each measured on a fresh process."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

import transformers

_FIRST_TOKEN = {
    "sideloop": """
import sys, sideloop
print(next(sideloop.load(sys.argv[1]).stream("Why is the sky blue?")), flush=True)
""",
    "sideloop without its cache": """
import sys, sideloop
print(next(sideloop.load(sys.argv[1], cache=False).stream("Why is the sky blue?")), flush=True)
""",
    "llama-cpp-python": """
import os, sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=2048, n_threads=len(os.sched_getaffinity(0)), verbose=False)
turn = [{"role": "user", "content": "Why is the sky blue?"}]
print(next(model.create_chat_completion(turn, stream=True)), flush=True)
""",
    "transformers": """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
turn = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
""",
}
STARTERS = ("sideloop", "transformers")

# VmHWM, because the peak that getrusage reports starts from the parent's.
_PEAK_MEMORY = """
import re, sys, sideloop
handle = sideloop.load(sys.argv[1], quantization=sys.argv[2] or None, cache=False)
handle.generate(list(range(1000, 1016)), max_tokens=64, ignore_eos=True)
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


def seconds_to_first_token(engine: str, model: str) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-c", _FIRST_TOKEN[engine], model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError(f"{engine} gave no token.")
        return time.perf_counter() - started


def save_tiny_model(target: Path, tokenizer_source: Path | str, vocab_size: int | None = None) -> Path:
    """A model whose own work is next to nothing."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_source)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=vocab_size or len(tokenizer), tie_word_embeddings=True, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(target)
    tokenizer.save_pretrained(target)
    return target


def extra_peak_bytes(folder: Path, scratch: Path, quantization: str | None, file: Path | None = None) -> int:
    """The chat job's peak resident memory, above that of a tiny model with the same tokenizer. Linux only."""
    models = (file or folder, save_tiny_model(scratch / "tiny", folder))
    command = [sys.executable, "-c", _PEAK_MEMORY]
    real, tiny = (int(subprocess.check_output([*command, model, quantization or ""])) for model in models)
    return real - tiny
