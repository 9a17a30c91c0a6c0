"""A vision model beside transformers, and what encoding an image does to other streams."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from contextlib import closing
from typing import Any

import numpy as np
import psutil
import torch
import transformers
from PIL import Image

import sideloop
from hosting import Hosted
from processor import cpu_name
from timing import report

_QUESTION, _FOLLOW_UP, _TOKENS = "Describe this picture.", "Which colours does it have?", 32
_INT8 = 'sideloop, quantization="int8"'


def picture(seed: int) -> Image.Image:
    """New each time, so that no cache helps."""
    blots = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(blots).resize((1024, 768), Image.Resampling.BICUBIC)


class Peer:
    def __init__(self, name: str, threads: int) -> None:
        torch.set_num_threads(threads)
        transformers.utils.logging.disable_progress_bar()
        transformers.utils.logging.set_verbosity_error()
        self._processor: Any = transformers.AutoProcessor.from_pretrained(name)
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

    def ask(self, seed: int) -> tuple[float, float, list[int]]:
        """Seconds to the first token, tokens a second after it, and the tokens."""
        content, times = [{"type": "image", "image": picture(seed)}, {"type": "text", "text": _QUESTION}], []

        def note_time(*_: Any, **__: Any) -> bool:
            times.append(time.perf_counter())
            return False

        started = time.perf_counter()
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        output = self._model.generate(**inputs, max_new_tokens=_TOKENS, eos_token_id=-1, stopping_criteria=[note_time])
        return times[0] - started, (_TOKENS - 1) / (times[-1] - times[0]), output[0, -_TOKENS:].tolist()

    def close(self) -> None:
        del self._model


def _ask(chat: sideloop.Conversation, question: str, image: Image.Image | None) -> tuple[float, sideloop.RequestOutput]:
    started = time.perf_counter()
    stream = chat.stream(question, images=image)
    next(stream)
    return time.perf_counter() - started, stream.result()


def _beside_an_image(handle: sideloop.Handle, seed: int) -> None:
    with handle.stream("Tell me a story.", ignore_eos=True, max_tokens=4000) as chat:
        next(chat)
        other, times = handle.submit(_QUESTION, images=picture(seed), max_tokens=1), [time.perf_counter()]
        while not other.done():
            next(chat)
            times.append(time.perf_counter())
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    print(f"\nA chat's gaps beside a new image: median {statistics.median(gaps):.3f} s, longest {max(gaps):.3f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    firsts: dict[str, list[float]] = defaultdict(list)
    speeds: dict[str, list[float]] = defaultdict(list)
    print(f"\n{arguments.model}, on {arguments.threads} threads of {cpu_name()}")
    with (
        sideloop.load(arguments.model, num_threads=arguments.threads, speculative=False) as handle,
        sideloop.load(arguments.model, num_threads=arguments.threads, speculative=False, quantization="int8") as int8,
        closing(Hosted("vision", "Peer", arguments.model, arguments.threads)) as peer,
    ):
        for seed in range(1 + arguments.rounds):
            chat = handle.conversation(max_tokens=_TOKENS, ignore_eos=True)
            first, output = _ask(chat, _QUESTION, picture(seed))
            follow_up = _ask(chat, _FOLLOW_UP, None)[0]
            int8_chat = int8.conversation(max_tokens=_TOKENS, ignore_eos=True)
            int8_first, int8_output = _ask(int8_chat, _QUESTION, picture(seed))
            their_first, their_speed, their_tokens = peer.ask(seed)
            if output.token_ids != their_tokens:
                raise RuntimeError(f"The engines disagree: {output.token_ids} and {their_tokens}")
            if seed:  # the first round warms up
                times = {"sideloop": first, _INT8: int8_first, "transformers": their_first, "a follow-up": follow_up}
                for name, seconds in times.items():
                    firsts[name].append(1000 * seconds)
                speeds["sideloop"].append(output.metrics.tokens_per_second or 0)
                speeds[_INT8].append(int8_output.metrics.tokens_per_second or 0)
                speeds["transformers"].append(their_speed)
        report(f"First token, after {len(output.prompt_token_ids):,} of prompt (ms)", firsts)
        report("Decoding (tokens/s)", speeds)
        _beside_an_image(handle, 1 + arguments.rounds)


if __name__ == "__main__":
    main()
