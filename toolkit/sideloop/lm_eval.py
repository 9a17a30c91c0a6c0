"""A handle as a model for EleutherAI's lm-eval, with the figures of its `hf` backend.

lm_eval.simple_evaluate(model=sideloop.lm_eval.Model(handle), tasks=["arc_easy"])
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jinja2

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol.checks import brief, check, check_keywords
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.text.prompt import Prompt

from ._calls.batch import progress_bar
from ._calls.feeding import run_all
from ._calls.requests import find_adapter, inside_of
from ._calls.rows import BATCH_PRIORITY
from ._calls.settings import QueueSettings, Settings, check_settings
from ._calls.starting import starter_of
from ._handle import Handle

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    if error.name != "lm_eval":
        raise
    raise ModuleNotFoundError(
        "sideloop.lm_eval needs lm-eval: pip install 'sideloop[lm-eval]'", name=error.name
    ) from None

if TYPE_CHECKING:
    from lm_eval.api.instance import Instance
    from typing_extensions import Unpack

    from sideloop_engine.loading.loader import LoadedModel
    from sideloop_engine.serving.request import Request

__all__ = ["Model"]

_log = logging.getLogger("sideloop")

_Pair = tuple[int, Sequence[int], Sequence[int]]  # a request's position, and its context's and continuation's tokens
_Likelihood = tuple[float, bool]  # a log probability, and whether greedy decoding would write those tokens

_CHOICES_PER_REQUEST = 16  # they take turns, so a context with thousands of choices needs several requests
_TRANSFORMERS_TOP_K = 50  # for a model that names none
_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_RENAMED = {"repetition_penalty": "repetition_penalty", "min_new_tokens": "min_tokens"}
_OWNER_KEY = "sideloop model"  # in a `use_cache` file, whose other keys are hashes of requests
_ONLY_ONE = ("num_beams", "num_return_sequences")
_OPTIONS = (
    "max_length",
    "add_bos_token",
    "prefix_token_id",
    "enable_thinking",
    "think_end_token",
    "chat_template_args",
)
_ADVICE = dict.fromkeys(Settings.__annotations__, "The task decides that. Pass gen_kwargs= to simple_evaluate.") | {
    "batch_size": "The engine fills its own steps. To bound them, pass max_num_seqs to sideloop.load.",
    "thinking": "Use 'enable_thinking'.",
    "chat_template_kwargs": "Use 'chat_template_args'.",
    "system": "Pass system_instruction= to simple_evaluate.",
    "peft": "Use 'lora'.",
}


class Model(TemplateLM):  # type: ignore[misc]
    """Its options are those of the `hf` backend. `settings`, such as `lora=`, go with every request."""

    def __init__(
        self,
        handle: Handle,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        progress: bool = True,
        **settings: Unpack[QueueSettings],
    ) -> None:
        super().__init__()
        if not isinstance(handle, Handle):
            check.refuse("handle", handle, "what sideloop.load returns")
        if enable_thinking and think_end_token is None:
            raise InvalidRequestError("enable_thinking=True needs think_end_token, such as '</think>'.")
        check_keywords(settings, [*QueueSettings.__annotations__, *_OPTIONS], _ADVICE)
        self.handle, self._starter, self._device = handle, starter_of(handle), handle.device
        self._settings = {"priority": BATCH_PRIORITY} | check_settings(None, settings, QueueSettings)
        self._progress = check.flag("progress", progress)
        longest = handle.max_model_len
        self.max_length = longest if max_length is None else check.integer("max_length", max_length, 1, longest)

        self.tokenizer, self._adds_special_tokens = handle.tokenizer, add_bos_token is not False
        if add_bos_token is not None:
            self.tokenizer = copy.deepcopy(self.tokenizer)
            self.tokenizer.add_bos_token = check.flag("add_bos_token", add_bos_token)
        prefixes = (prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        first = next((token for token in prefixes if token is not None), None)
        self._prefix = check.integer("prefix_token_id", first, 0, self._starter.model().rules.vocab_size - 1)
        self._prefix_text = self.tokenizer.decode(self._prefix)

        self.enable_thinking, self.chat_template_args = enable_thinking, dict(chat_template_args or {})
        if enable_thinking is not None:
            self.chat_template_args["enable_thinking"] = enable_thinking
        is_number = isinstance(think_end_token, str) and think_end_token.isdigit()
        self.think_end_token = int(think_end_token or 0) if is_number else think_end_token

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id  # type: ignore[no-any-return]

    @property
    def prefix_token_id(self) -> int:
        return self._prefix

    @property
    def tokenizer_name(self) -> str:
        """Part of a file name in lm-eval's cache of prompts, so it tells apart whatever changes those."""
        template = repr((self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self.chat_template_args))
        name = re.sub(r"[^\w.-]", "_", self.handle.model_name, flags=re.ASCII)[-60:]
        return f"{name}-{hashlib.sha256(template.encode()).hexdigest()[:12]}"

    def get_model_info(self) -> dict[str, Any]:
        """For the `config` of the results."""
        settings = {name: str(value) for name, value in self._settings.items() if name in ("lora", "steer")}
        return {"model": self.handle.model_name, "runner": self.handle.runner, "max_length": self.max_length} | settings

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Tie a `use_cache` file to this model, since lm-eval keys it by the requests alone.

        Raises `InvalidRequestError` if the file has the results of other weights or options.
        """
        if cache_hook.dbdict is not None:
            identity = self._identity()
            if cache_hook.dbdict.setdefault(_OWNER_KEY, identity) != identity:
                raise InvalidRequestError(
                    f"The use_cache file {cache_hook.dbdict.filename!r} has the results of other weights, or of "
                    "another adapter, steering or options. Give use_cache another path, or delete that file."
                )
        super().set_cache_hook(cache_hook)

    def _identity(self) -> str:
        """A digest of all that decides a result, besides the request."""
        weights, model = self._starter.fingerprint().model, self._starter.model()
        adapter, inside = find_adapter(model, self._settings.get("lora")), inside_of(model, self._settings)
        options = self.max_length, self.tok_encode("a"), self._prefix, self.think_end_token
        parts = weights, adapter and adapter.identity, inside and inside.cache_key, options
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._adds_special_tokens and not string.startswith(self._prefix_text)
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        render: Callable[[list[dict[str, str]]], str] = partial(
            self.tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self.chat_template_args,
        )
        try:
            return render(chat_history)
        except jinja2.TemplateError as error:
            _log.warning("The chat template failed with %r, so it is tried without system messages.", str(error))
            return render([message for message in chat_history if message["role"] != "system"])

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[_Likelihood]:
        if self.enable_thinking:
            raise InvalidRequestError("enable_thinking=True suits only tasks that generate. Drop it to score choices.")
        texts = [request.args for request in requests]
        pairs = ((position, *self._split(*texts[position])) for position in _in_prefix_order(texts))
        return self._likelihoods(texts, pairs, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[_Likelihood]:
        pairs = ((position, *requests[position][1:]) for position in _in_prefix_order([r[1:] for r in requests]))
        return self._likelihoods([request[0] for request in requests], pairs, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        totals = [0.0] * len(requests)
        unfinished: dict[int, tuple[int, list[float]]] = {}  # a text's number of windows, and their scores so far

        def windows() -> Iterator[_Pair]:
            for position, request in enumerate(requests):
                tokens = self.tok_encode(request.args[0])
                own = list(get_rolling_token_windows(tokens, self._prefix, self.max_length, context_len=1))
                unfinished[position] = len(own), []
                for context, continuation in map(make_disjoint_window, own):
                    yield position, context, continuation
                bar.update(not own)

        def take(position: int, likelihood: _Likelihood) -> None:
            count, scores = unfinished[position]
            scores.append(likelihood[0])
            if len(scores) == count:
                totals[position] = math.fsum(unfinished.pop(position)[1])  # the same in whatever order they end
                self.cache_hook.add_partial("loglikelihood_rolling", requests[position].args, totals[position])
                bar.update()

        with self._bar(len(requests), disable_tqdm) as bar:
            self._score(windows(), take)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        replies = [""] * len(requests)
        options = [normalize_gen_kwargs(request.args[1]) for request in requests]
        settings = list(map(self._generation_settings, options))  # refused before any work is done

        def work() -> Iterator[tuple[int, Any]]:
            for position in _in_prefix_order([request.args[0] for request in requests]):
                context, own = requests[position].args[0], settings[position]
                has_bos = bool(self.tokenizer.bos_token) and context.startswith(self.tokenizer.bos_token)
                tokens = self.tok_encode(context, self._adds_special_tokens and not has_bos) or [self._prefix]
                tokens = tokens[-self._keeping(len(tokens), self.max_length - own["max_tokens"]) :]
                if "max_length" in options[position]:
                    total = check.integer("max_length", options[position]["max_length"], len(tokens) + 1)
                    own = own | {"max_tokens": total - len(tokens)}
                if "" in options[position]["until"]:  # it is found in any text
                    own = own | {"max_tokens": 1}
                yield position, self._starter.generation(tokens, None, own)

        def take(position: int, mailbox: Mailbox) -> None:
            replies[position] = self._reply(mailbox.output().token_ids, settings[position]["stop"])
            self.cache_hook.add_partial("generate_until", requests[position].args, replies[position])
            bar.update()

        with self._bar(len(requests), disable_tqdm) as bar:
            run_all(self._starter, work(), take)
        return replies

    def _bar(self, total: int, disabled: bool) -> Any:
        return progress_bar(total, self._progress and not disabled)

    def _keeping(self, count: int, room: int) -> int:
        """How many of a context's last tokens are kept."""
        if count > room:
            _log.warning("A context has %d tokens and room for %d, so its start is cut off.", count, room)
        return min(count, room)

    def _split(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if context:
            before, after = self._encode_pair(context, continuation)
        else:
            before, after = [self._prefix], self.tok_encode(continuation, add_special_tokens=False)
            after = after[1:] if after[:1] == before else after
        if not before or not 0 < len(after) <= self.max_length:
            raise InvalidRequestError(
                f"The context {brief(context)} has {len(before):,} tokens, and the continuation {brief(continuation)} "
                f"adds {len(after):,}. Each needs at least 1, and a continuation at most {self.max_length:,}."
            )
        return before, after

    def _likelihoods(self, keys: Sequence[Any], pairs: Iterable[_Pair], disable_tqdm: bool) -> list[_Likelihood]:
        results = [(0.0, False)] * len(keys)

        def take(position: int, likelihood: _Likelihood) -> None:
            results[position] = likelihood
            if keys[position] is not None:
                self.cache_hook.add_partial("loglikelihood", keys[position], likelihood)
            bar.update()

        with self._bar(len(keys), disable_tqdm) as bar:
            self._score(pairs, take)
        return results

    def _score(self, pairs: Iterable[_Pair], take: Callable[[int, _Likelihood], None]) -> None:
        """Neighbours with the same context become one request."""

        def fitted(pair: _Pair) -> tuple[int, ...]:
            _, context, continuation = pair
            room = self.max_length + 1 - len(continuation)  # the last token is scored, but never read
            return tuple(context[-self._keeping(len(context), room) :])

        def work() -> Iterator[tuple[list[int], Any]]:
            for context, group in itertools.groupby(pairs, fitted):
                while choices := list(itertools.islice(group, _CHOICES_PER_REQUEST)):
                    make = partial(_scoring, context, [tuple(choice[2]) for choice in choices])
                    yield [choice[0] for choice in choices], partial(self._starter.prepare, make, self._settings)

        def take_each(positions: list[int], mailbox: Mailbox) -> None:
            for position, scored in zip(positions, mailbox.view()[0], strict=True):
                ranks = (step[token].rank for token, step in zip(scored.token_ids, scored.logprobs, strict=True))
                take(position, (scored.cumulative_logprob, all(rank == 1 for rank in ranks)))

        run_all(self._starter, work(), take_each)

    def _generation_settings(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A request's keywords, from a task's `generation_kwargs`."""
        known = ("until", "max_gen_toks", "max_length", "do_sample", *_WHEN_SAMPLING, *_RENAMED)
        for name, value in options.items():
            if name not in known and value is not None and not (name in _ONLY_ONE and value == 1):
                raise InvalidRequestError(
                    f"The task generates with {name}={brief(value)}, which sideloop cannot honour. "
                    f"Drop it, or set it to None in gen_kwargs. It takes {', '.join(known)}."
                )
        if (length := options["max_gen_toks"]) >= self.max_length:
            check.refuse("max_gen_toks", length, f"below max_length ({self.max_length:,}), to leave the prompt room")
        rules = self._starter.model().rules
        end = None if self.eot_token_id is None else self.tokenizer.decode(self.eot_token_id)
        settings = {ours: options.get(theirs) for theirs, ours in _RENAMED.items()} | {
            "max_tokens": length,
            "stop": [stop for stop in handle_stop_sequences(list(options["until"]), end) if stop],
            "skip_special_tokens": False,  # a stop may be one
            "ignore_eos": True,  # a handle knows of more ends than `generate` does
            "stop_token_ids": rules.generate_eos_token_ids,
            "temperature": 0,
            "presence_penalty": 0,  # transformers has neither, whatever the model's files say
            "frequency_penalty": 0,
        }
        if options["do_sample"]:
            import torch

            check.number("temperature", options.get("temperature", 0), lambda t: t > 0, "above 0 with do_sample")
            settings["top_k"] = _TRANSFORMERS_TOP_K if rules.defaults.top_k is None else rules.defaults.top_k
            if (files := self._starter.model().files) and files.chosen:  # `hf` takes no filter from a GGUF file
                settings |= {"top_k": _TRANSFORMERS_TOP_K, "top_p": 1.0, "min_p": 0.0}
            settings |= {name: options[name] for name in _WHEN_SAMPLING if options.get(name) is not None}
            settings["seed"] = int(torch.randint(2**62, ()))  # so lm-eval's torch_random_seed decides, as for `hf`
        return check_settings(None, settings | self._settings)

    def _reply(self, tokens: list[int], stops: Sequence[str]) -> str:
        end = self.think_end_token
        if isinstance(end, int) and end in tokens:
            tokens = tokens[len(tokens) - tokens[::-1].index(end) :]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        if isinstance(end, int):
            text, end = text.lstrip(), None
        return str(postprocess_generated_text(text, stops, end))


def _in_prefix_order(items: Sequence[Any]) -> list[int]:
    """Positions, with those that start alike together, so that the prefix cache still has what they share."""
    return sorted(range(len(items)), key=items.__getitem__)


def _scoring(
    context: tuple[int, ...],
    choices: list[tuple[int, ...]],
    model: LoadedModel,
    request_id: str,
    given: Mapping[str, Any],
) -> Request:
    request = model.rules.make_scoring(request_id, Prompt(context), choices, given["priority"], None)
    return dataclasses.replace(request, in_turn=True)
