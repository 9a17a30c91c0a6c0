"""What `LLM` and both engines share: a handle, and the way from vLLM's arguments to a request."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from sideloop_engine import params as own
from sideloop_engine.adapters import LoRARequest
from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol.checks import brief, check
from sideloop_engine.serving.logprob_report import LogprobReport
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.structure.reasoning import Thinking
from sideloop_engine.text.prompt import Prompt

from .._calls import requests
from .._calls.starting import Prepared, starter_of
from .._loading import load
from ._arguments import EngineArgs
from ._outputs import Outputs
from ._params import RequestOutputKind, SamplingParams, banning
from ._prompts import read_images, read_prompt

_FROM_THE_MODEL = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Client:
    def __init__(self, args: EngineArgs) -> None:
        if not isinstance(args, EngineArgs):
            raise TypeError(f"engine_args must be a sideloop.compat.EngineArgs, not {brief(args)}.")
        self.handle = load(args.model, **args.load_options())
        self.starter = starter_of(self.handle)
        self.model_config = SimpleNamespace(model=self.handle.model_name, max_model_len=self.handle.max_model_len)
        self._max_logprobs, self._seeds = (
            args.max_logprobs,
            random.Random(None if args.seed is None else int(args.seed)),
        )
        self._logprobs_mode = args.logprobs_mode
        self._inherits = args.generation_config == "auto"
        self._loras: dict[int, LoRARequest] = {}

    def default_params(self) -> SamplingParams:
        defaults = self.starter.model().rules.defaults.given() if self._inherits else {}
        return SamplingParams(**{name: defaults[name] for name in _FROM_THE_MODEL if name in defaults})

    def start(
        self, request_id: Any, prompt: Any, params: Any, lora: Any, priority: int, *, final: bool = False, **chat: Any
    ) -> Outputs:
        """With `chat` keywords, the prompt is a list of messages."""
        return self.starter.start(*self.describe(request_id, prompt, params, lora, priority, final=final, **chat))

    def describe(
        self, request_id: Any, prompt: Any, params: Any, lora: Any, priority: int, *, final: bool = False, **chat: Any
    ) -> tuple[Callable[[float], Prepared], Callable[[Mailbox], Outputs]]:
        """How to prepare the request, and how to read it."""
        params = self.default_params() if params is None else params
        if not isinstance(params, SamplingParams):
            hint = " Use `from sideloop.compat import SamplingParams`." * isinstance(params, own.SamplingParams)
            raise InvalidRequestError(
                f"sampling_params must be a sideloop.compat.SamplingParams, not {brief(params)}.{hint}"
            )
        if not isinstance(lora, LoRARequest | None):
            check.refuse("lora_request", lora, "a LoRARequest")
        settings = self._settings(params) | chat | {"request_id": request_id, "priority": priority, "lora": lora}
        if not chat:
            settings["cache_salt"] = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
            prompt, settings["images"] = read_prompt(prompt), read_images(prompt)
            settings["raw"] = isinstance(prompt, str)
        if params.truncate_prompt_tokens is not None:
            prompt = self._truncated(prompt, params.truncate_prompt_tokens, bool(chat))
        kind = RequestOutputKind.FINAL_ONLY if final else params.output_kind

        def prepare(started: float) -> Prepared:
            is_budgeted = not chat and "thinking_token_budget" in settings
            given = self._thinking_prompt(prompt, settings) if is_budgeted else prompt
            return self.starter.generation(given, None, settings, kind is not RequestOutputKind.FINAL_ONLY)(started)

        return prepare, lambda mailbox: Outputs(mailbox, request_id, kind, params.detokenize, lora)

    def _settings(self, params: SamplingParams) -> dict[str, Any]:
        settings = params.settings()
        for name in ("logprobs", "prompt_logprobs"):
            if settings.get(name, 0) > self._max_logprobs >= 0:
                check.refuse(name, settings[name], f"at most max_logprobs ({self._max_logprobs})")
        if settings.get("seed", -1) == -1:  # as in vLLM, the engine's seed makes a whole script repeatable
            settings["seed"] = self._seeds.getrandbits(62)
        if params.bad_words:
            ban = banning(params.bad_words, self.handle.tokenizer)
            settings["logits_processors"] = [*settings.get("logits_processors", ()), ban]
        if report := self._report(params):
            settings["logits_processors"] = [*settings.get("logits_processors", ()), report]
        return settings

    def _report(self, params: SamplingParams) -> LogprobReport | None:
        """None if the runner's own logprobs will do, which are faster."""
        mode, token_ids = self._logprobs_mode, params.scored_token_ids()
        self.starter.model().rules.check_token_ids("logprob_token_ids", token_ids)
        if params.prompt_logprobs is not None and mode.endswith("logits"):
            raise InvalidRequestError(
                f"prompt_logprobs cannot give logits, as logprobs_mode={mode!r} asks. Drop prompt_logprobs, "
                f"or use logprobs_mode={mode.replace('logits', 'logprobs')!r}."
            )
        differs = token_ids or (params.logprobs is not None and mode != "raw_logprobs")
        return LogprobReport(mode, token_ids) if differs else None

    def _thinking_prompt(self, prompt: Any, settings: dict[str, Any]) -> Prompt:
        """sideloop looks for thinking only in chats, but vLLM's users often apply the template themselves."""
        model = self.starter.model()
        if not self.handle.thinks:
            raise InvalidRequestError(
                f"thinking_token_budget is {settings['thinking_token_budget']}, and this model has no chat template "
                "that shows how its thinking ends. Drop it."
            )
        encoded = requests.encode(model, prompt, settings)
        reply = model.prompts.encode([{"role": "user", "content": "?"}]).reply
        text, form = encoded.text or self.handle.tokenizer.decode(encoded.token_ids), reply.thinking_format
        before, opened, after = text.rpartition(form.opener)
        ends = [form.closer, *map(model.vocabulary.token_text, model.rules.eos_token_ids)]
        is_marker = not after.strip() or before[-1:] in ("", "\n", ">", "]")  # and not a word within a sentence
        is_open = opened and is_marker and not any(end in after for end in ends)
        thinking = Thinking.BEGUN if is_open else Thinking.POSSIBLE
        return dataclasses.replace(encoded, reply=dataclasses.replace(reply, thinking=thinking))

    def _truncated(self, prompt: Any, count: int, is_chat: bool) -> Any:
        if is_chat:
            check.refuse("truncate_prompt_tokens", count, "None in a chat")
        count = self.handle.max_model_len - 1 if count == -1 else check.integer("truncate_prompt_tokens", count, 1)
        return (self.handle.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)[-count:]

    def add_lora(self, request: LoRARequest) -> bool:
        self.handle.load_lora(request.lora_name, request.lora_path)
        self._loras[request.lora_int_id] = request
        return True

    def remove_lora(self, lora_id: int) -> bool:
        if (request := self._loras.pop(lora_id, None)) and request.lora_name in self.handle.loras:
            self.handle.unload_lora(request.lora_name)
        return request is not None

    def list_loras(self) -> set[int]:
        return set(self._loras)

    def reset_prefix_cache(self) -> bool:
        self.starter.model().updater.revision += 1
        return True
