"""CTranslate2 and transformers, with the calls that the comparison makes of a peer."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers
from numpy.typing import NDArray

from engines import generate_engine
from workloads import Requests, through_continuous_batching, through_padded_batches

transformers.utils.logging.disable_progress_bar()


class CTranslate2:
    def __init__(self, folder: Path, threads: int, scratch: Path, precision: str) -> None:
        import ctranslate2

        if not (converted := scratch / f"ct2-{precision}").exists():
            draft = converted.with_suffix(".partial")
            ctranslate2.converters.TransformersConverter(str(folder)).convert(str(draft), None, precision, force=True)
            draft.rename(converted)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._generator = ctranslate2.Generator(str(converted), compute_type=precision, intra_threads=threads)

    def _replies(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        texts = [self._tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts]
        results = self._generator.generate_batch(texts, max_length=count, end_token=[], include_prompt_in_result=False)
        return [result.sequences_ids[0] for result in results]

    def generate(self, prompt: list[int], count: int) -> list[int]:
        return self._replies([prompt], count)[0]

    def serve(self, requests: Requests) -> list[int]:
        return list(map(len, self._replies([prompt for prompt, _ in requests], requests[0][1])))

    def close(self) -> None:
        del self._generator


class Transformers:
    def __init__(self, folder: Path, threads: int, batch_size: int, continuous: bool) -> None:
        torch.set_num_threads(threads)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._stack = contextlib.ExitStack()
        self.generate, self.serve = generate_engine(self._model), through_padded_batches(self._model, batch_size)
        if continuous:
            settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
            # On a CPU it would otherwise take most of the machine's memory.
            sizes = transformers.ContinuousBatchingConfig(num_blocks=4 * batch_size, max_batch_tokens=512)
            manager = self._model.continuous_batching_context_manager(settings, continuous_batching_config=sizes)
            self.serve = through_continuous_batching(self._stack.enter_context(manager))

    def logits(self, tokens: list[int]) -> NDArray[Any]:
        with torch.no_grad():
            logits: NDArray[Any] = self._model(torch.tensor([tokens])).logits[0].numpy()
        return logits

    def close(self) -> None:
        self._stack.close()
