"""Rollouts for TRL: `GRPOTrainer(model, rollout_func=sideloop.trl.Rollouts(), ...)`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from sideloop_engine.errors import InvalidRequestError, LoadError
from sideloop_engine.outputs import CompletionOutput
from sideloop_engine.protocol import limits
from sideloop_engine.protocol.checks import brief
from sideloop_engine.protocol.options import parse_options
from sideloop_engine.protocol.plain import as_list

from ._calls import requests
from ._calls.settings import check_settings
from ._calls.starting import starter_of
from ._calls.stream import Stream
from ._handle import Handle
from ._loading import load

if TYPE_CHECKING:
    from sideloop_engine.loading.loader import LoadedModel
    from sideloop_engine.serving.request import Request

__all__ = ["Rollouts"]

# In a trainer's generation config, these have no bearing on which tokens come.
_NO_BEARING = {
    *("bos_token_id", "pad_token_id", "transformers_version", "_from_model_config", "_commit_hash"),
    *("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile", "prefill_chunk_size"),
}


class Rollouts:
    """A `rollout_func` that serves the trainer's own model or adapter, as it is after each optimizer step.

    `options` are those of `sideloop.load`. With `sleep`, the KV cache is given back while the trainer works.
    """

    def __init__(self, *, sleep: bool = True, **options: Any) -> None:
        parse_options(options)  # so that a mistake shows now, and not in the first step
        self._sleeps, self._options = sleep, options
        self._handle: Handle | None = None
        self._model: object = None
        self._step = 0  # the trainer's, at the last rollout
        self._rollouts_at_step: Counter[bool] = Counter()  # by whether they were for training

    @property
    def handle(self) -> Handle:
        """The handle on the trainer's model, for your own requests too."""
        if self._handle is None:
            raise LoadError("There is no handle before the first rollout. Call trainer.train() or trainer.evaluate().")
        return self._handle

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> dict[str, Any]:
        """One completion for each prompt, since the trainer has repeated them already."""
        _check_trainer(trainer)
        settings = _settings_of(trainer)
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)  # noqa: SLF001 - with its template, tools and options
        if images:
            raise InvalidRequestError("The prompts have images, and Rollouts takes only text. Drop rollout_func.")
        self._follow(trainer)
        completions = self._complete(prompt_ids, settings, self._next_seed(trainer), trainer.temperature)
        if self._sleeps and not starter_of(self.handle).has_open_requests:
            with contextlib.suppress(TimeoutError):  # one of the user's own has just come
                self.handle.sleep(timeout=10)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [list(completion.token_ids) for completion in completions],
            # TRL writes the turns after a tool call itself, without logprobs, and fails if only the first has them.
            "logprobs": None if trainer.tools else list(map(_logprobs, completions)),
        }

    def close(self) -> None:
        """Close the handle and let go of the model. A later rollout starts anew."""
        if self._handle is not None:
            self._handle.close()
        self._model = None

    def __enter__(self) -> Rollouts:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _follow(self, trainer: Any) -> None:
        step = trainer.state.global_step
        if trainer.model is not self._model or self.handle.closed:
            self.close()
            tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
            self._handle = load(trainer.model, **{"tokenizer": tokenizer} | self._options)
            self._model = trainer.model
            self._rollouts_at_step.clear()
        elif step != self._step:
            # A request notices most changes by itself, but not a fused optimizer's to a few elements.
            starter_of(self.handle).follow_optimizer()
            self._rollouts_at_step.clear()
        self._step = step

    def _next_seed(self, trainer: Any) -> int:
        """Neither an evaluation nor resuming from a checkpoint changes the seeds of training."""
        is_training = trainer.model.training
        self._rollouts_at_step[is_training] += 1
        place = trainer.accelerator.process_index, self._step, is_training, self._rollouts_at_step[is_training]
        return int.from_bytes(hashlib.sha256(repr((trainer.args.seed, place)).encode()).digest()[:7], "little")

    def _complete(
        self, prompt_ids: Sequence[list[int]], settings: Mapping[str, Any], seed: int, temperature: float
    ) -> list[CompletionOutput]:
        starter, is_greedy = starter_of(self.handle), settings["temperature"] == 0
        settings = {"max_tokens": self.handle.max_model_len, **settings}
        with contextlib.ExitStack() as running:  # an error or an interrupt cancels them all
            streams = []
            for number, (prompt, count) in enumerate(_repeats(prompt_ids)):
                given = check_settings(None, {**settings, "n": 1 if is_greedy else count, "seed": seed + number})
                prepare = partial(starter.prepare, partial(_request, prompt, temperature), given)
                streams.append((running.enter_context(starter.start(prepare, Stream)), count if is_greedy else 1))
            return [completion for stream, copies in streams for completion in stream.result().outputs * copies]


def _repeats(prompt_ids: Sequence[list[int]]) -> Iterator[tuple[list[int], int]]:
    for prompt, run in itertools.groupby(prompt_ids):
        count = len(list(run))
        for first in range(0, count, limits.MAX_COMPLETIONS):
            yield prompt, min(count - first, limits.MAX_COMPLETIONS)


def _request(
    prompt: list[int], temperature: float, model: LoadedModel, request_id: str, given: Mapping[str, Any]
) -> Request:
    """Its logprobs are as the trainer computes its own: after temperature, and before any filter or penalty."""
    request = requests.generation(prompt, model, request_id, given)
    sampling = dataclasses.replace(request.sampling, logprobs=0, logprobs_temperature=temperature)
    return dataclasses.replace(request, sampling=sampling)


def _logprobs(completion: CompletionOutput) -> list[float]:
    return [step[token].logprob for token, step in zip(completion.token_ids, completion.logprobs or (), strict=True)]


def _check_trainer(trainer: Any) -> None:
    args = trainer.args
    for name in ("use_vllm", "vllm_structured_outputs_regex", "cast_lm_head_to_fp32"):
        if value := getattr(args, name):
            raise InvalidRequestError(f"GRPOConfig has {name}={brief(value)}, which Rollouts cannot honour. Drop it.")
    if trainer.is_fsdp_enabled or getattr(args.deepspeed_plugin, "zero_stage", 0) == 3:
        name = "fsdp" if trainer.is_fsdp_enabled else "deepspeed at ZeRO stage 3"
        raise LoadError(f"{name} shards the weights, and Rollouts needs them whole in each process. Use DDP.")
    if not trainer.temperature > 0:
        raise InvalidRequestError(
            f"GRPOConfig has temperature={trainer.temperature!r}, and the trainer divides by it. "
            "For greedy rollouts, pass generation_kwargs={'do_sample': False}."
        )


def _settings_of(trainer: Any) -> dict[str, Any]:
    """From the config that TRL would generate with. Each filter is given, so that none is the model's default."""
    config = trainer.generation_config
    unread = {name: value for name, value in config.to_dict().items() if value is not None}
    temperature, ends = unread.pop("temperature", 1.0), as_list(unread.pop("eos_token_id", []))
    settings = {
        "temperature": temperature if unread.pop("do_sample", False) else 0.0,
        "top_k": unread.pop("top_k", 0),
        "top_p": unread.pop("top_p", 1.0),
        "min_p": unread.pop("min_p", 0.0),
        "repetition_penalty": unread.pop("repetition_penalty", 1.0),
        "min_tokens": unread.pop("min_new_tokens", 0),
        "logit_bias": dict.fromkeys(unread.pop("suppress_tokens", ()), -math.inf),
        "stop": unread.pop("stop_strings", None),
        "ignore_eos": True,  # the trainer says which tokens end a completion
        "stop_token_ids": [*trainer.eos_token_ids, *([ends] if isinstance(ends, int) else ends)],
    }
    if "max_new_tokens" in unread:
        settings["max_tokens"] = unread.pop("max_new_tokens")
    neutral = config._get_default_generation_params() | {"max_length": None}  # noqa: SLF001
    for name, value in unread.items():
        if name not in _NO_BEARING and value != neutral.get(name, False):
            raise InvalidRequestError(
                f"generation_kwargs has {name}={brief(value)}, which Rollouts cannot honour. Drop it."
            )
    return settings
