"""vLLM's offline class."""

from __future__ import annotations

import itertools
import numbers
import os
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol.checks import check

from .._calls.batch import progress_bar
from ._arguments import EngineArgs
from ._client import Client
from ._engines import LLMEngine
from ._outputs import Outputs, RequestOutput
from ._params import SamplingParams
from ._prompts import other_spellings

_WINDOW = 4096  # unfinished requests, well within the handle's queue


class LLM:
    def __init__(self, model: str | os.PathLike[str], tokenizer: str | None = None, **engine_args: Any) -> None:
        self._client = Client(EngineArgs(model, tokenizer, **engine_args))
        self.handle, self.llm_engine, self._numbers = self._client.handle, LLMEngine(self._client), itertools.count()
        self.sleep, self.wake_up = self.llm_engine.sleep, self.llm_engine.wake_up
        self.reset_prefix_cache = self._client.reset_prefix_cache

    def get_tokenizer(self) -> Any:
        return self.handle.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return self._client.default_params()

    def generate(
        self,
        prompts: Any = None,
        sampling_params: Any = None,
        *,
        use_tqdm: Any = True,
        lora_request: Any = None,
        priority: Any = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order, even for a single one."""
        prompts, params = other_spellings(prompts, sampling_params, others, "prompts", "prompt", "inputs")
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if prompts and isinstance(prompts[0], numbers.Integral):
            prompts = [prompts]
        return self._run(prompts, params, lora_request, priority, use_tqdm, {})

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Any = None,
        use_tqdm: Any = True,
        lora_request: Any = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        if chat_template is not None:
            check.refuse("chat_template", chat_template, "None. Set it on a tokenizer, save that, and pass tokenizer=")
        if mm_processor_kwargs:
            check.refuse("mm_processor_kwargs", mm_processor_kwargs, "None here. Pass them to LLM(...)")
        if add_generation_prompt == continue_final_message:
            raise InvalidRequestError("Exactly one of add_generation_prompt and continue_final_message must be True.")
        variables = {**(chat_template_kwargs or {}), **({"tools": tools} if tools else {})}
        chats = list(messages) if len(messages) and isinstance(messages[0], list | tuple) else [messages]
        keywords = {"chat_template_kwargs": variables, "continue_final_message": continue_final_message}
        return self._run(chats, sampling_params, lora_request, None, use_tqdm, keywords)

    def _run(
        self, prompts: list[Any], params: Any, loras: Any, priorities: Any, use_tqdm: Any, chat: dict[str, Any]
    ) -> list[RequestOutput]:
        given = {"sampling_params": params, "lora_request": loras, "priority": priorities or 0}
        rows = zip(prompts, *(_each(name, value, len(prompts)) for name, value in given.items()), strict=True)
        running: deque[Outputs] = deque()
        results: list[RequestOutput] = []

        def collect_one() -> None:
            running[0].stream.result()
            results.extend(filter(None, [running.popleft().get_nowait()]))
            bar.update()

        try:
            with progress_bar(len(prompts), bool(use_tqdm)) as bar:
                for row in rows:
                    running.append(self._client.start(str(next(self._numbers)), *row, final=True, **chat))
                    if len(running) >= _WINDOW:
                        collect_one()
                while running:
                    collect_one()
        finally:
            for outputs in running:
                outputs.stream.cancel()
        return results


def _each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"There are {count:,} prompts, and {name} has {len(value):,} entries.")
    return value
