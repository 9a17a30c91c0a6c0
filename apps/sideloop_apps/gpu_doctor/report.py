"""Each line of the report. A failure is one more line, since that is what it is wanted for."""

from __future__ import annotations

import gc
import random
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import sideloop

from .specimens import SHAPES, bytes_per_token, numbered_tokenizer, random_model, read_bandwidth, shape

_SIZES = (2048, 256, 512, 2, 4, 2, 64)
_DENSE = shape("qwen3", *_SIZES, initializer_range=0.06)
_EXPERTS = shape(
    "qwen3_moe", *_SIZES, initializer_range=0.06, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256
)
# A model, how it is loaded, and how far its logprobs may typically be from transformers'. They spread by about 1.
CHECKS = {
    "cuda, dense": (_DENSE, {"runner": "cuda"}, 0.05),
    "cuda, experts": (_EXPERTS, {"runner": "cuda"}, 0.05),
    "cuda, int8": (_DENSE, {"runner": "cuda", "quantization": "int8"}, 0.08),
    "cuda, int4": (_DENSE, {"runner": "cuda", "quantization": "int4"}, 0.4),
    "paged": (_DENSE, {"runner": "paged"}, 0.05),
}
TIMED = "Llama-3.2-1B"
NEW_TOKENS, REQUESTS = 128, 32
_BYTES_FOR_ALL_BLOCKS = 7 * 2**30  # the model twice, and a cache


class Line(NamedTuple):
    name: str
    text: str
    is_fine: bool


def report(device: torch.device) -> Iterator[Line]:
    for name, check in CHECKS.items():
        yield _line(name, partial(_check, device, *check))
    yield _line("speed", partial(_time, device))


def _line(name: str, work: Callable[[], str]) -> Line:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            text, is_fine = work(), True
        except Exception as error:
            text, is_fine = f"FAILED with {type(error).__name__}: {error}", False
    gc.collect()
    # Ours say that a slower way was taken.
    notes = [str(warning.message) for warning in caught if "sideloop_engine" in warning.filename]
    return Line(name, " ".join([text, *dict.fromkeys(notes)]), is_fine and not notes)


def _prompts(model: Any, *lengths: int) -> list[list[int]]:
    return [random.choices(range(model.config.vocab_size), k=length) for length in lengths]


def _load(model: Any, **options: Any) -> sideloop.Handle:
    tokenizer = numbered_tokenizer(model.config.vocab_size)
    return sideloop.load(model, tokenizer=tokenizer, max_model_len=256, max_num_seqs=REQUESTS, **options)


def _check(device: torch.device, settings: dict[str, Any], options: dict[str, Any], tolerance: float) -> str:
    model, errors = random_model(settings, device), []
    with _load(model, **options) as handle:
        futures = [handle.submit(p, max_tokens=6, ignore_eos=True, logprobs=10) for p in _prompts(model, 3, 20, 70)]
        outputs = [future.result() for future in futures]
    for output in outputs:
        tokens = torch.tensor([output.prompt_token_ids + output.token_ids[:-1]], device=device)
        with torch.no_grad():
            expected = model(tokens).logits[0, -len(output.token_ids) :].float().log_softmax(-1).tolist()
        for row, reported in zip(expected, output.logprobs or (), strict=True):
            errors += [abs(entry.logprob - row[token]) for token, entry in reported.items()]
    # The median, since rounding can send a token to another expert.
    text = f"logprobs are {(error := float(torch.tensor(errors).median())):.3f} from transformers'"
    if not error < tolerance:
        raise ArithmeticError(f"{text}, and should be within {tolerance}.")
    return f"ok, {text}."


def _rate(generate: Callable[[list[list[int]]], object], model: Any, requests: int) -> float:
    """Tokens a second, in the second of two runs."""
    for _ in range(2):
        prompts, started = _prompts(model, *[16] * requests), time.perf_counter()
        generate(prompts)
    return requests * NEW_TOKENS / (time.perf_counter() - started)


def _time(device: torch.device) -> str:
    settings, on_gpu = SHAPES[TIMED], device.type == "cuda"
    if on_gpu and torch.cuda.mem_get_info(device)[0] < _BYTES_FOR_ALL_BLOCKS:
        settings = settings | {"num_hidden_layers": 4}
    bandwidth, model = read_bandwidth(device, 2**30 if on_gpu else 2**20), random_model(settings, device)

    def through_transformers(prompts: list[list[int]]) -> None:
        tokens = torch.tensor(prompts, device=device)
        model.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=NEW_TOKENS, pad_token_id=0
        ).tolist()

    with _load(model, runner="cuda") as handle:

        def through_handle(prompts: list[list[int]]) -> None:
            handle.batch(prompts, max_tokens=NEW_TOKENS, ignore_eos=True, temperature=0, progress=False).results()

        alone, together = (_rate(through_handle, model, requests) for requests in (1, REQUESTS))
    return (
        f"{TIMED}'s shape with {settings['num_hidden_layers']} blocks: {alone:,.0f} tokens/s for one request, which is "
        f"{alone * bytes_per_token(model) / bandwidth:.0%} of {bandwidth / 1e9:,.0f} GB/s and "
        f"{alone / _rate(through_transformers, model, 1):.1f}x transformers, and {together:,.0f} for {REQUESTS}."
    )
