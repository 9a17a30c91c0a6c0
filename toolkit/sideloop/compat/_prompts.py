"""vLLM's prompts, and the names that its versions have had for each argument."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol.checks import check, check_keywords

_WITHOUT_EFFECT = ("arrival_time", "trace_headers")


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any]
    cache_salt: str


class TextPrompt(_PromptOptions):
    prompt: str


class TokensPrompt(_PromptOptions):
    prompt_token_ids: list[int]


def read_prompt(prompt: Any) -> Any:
    """A string, or token ids."""
    if isinstance(prompt, Mapping):
        given = {name: value for name, value in prompt.items() if value is not None}
        if unknown := given.keys() - {"prompt", "prompt_token_ids", "multi_modal_data", "cache_salt"}:
            raise InvalidRequestError(f"The prompt has {min(map(str, unknown))!r}, which sideloop does not implement.")
        prompt = given.get("prompt_token_ids", given.get("prompt"))
    if not isinstance(prompt, str | list | tuple) and not hasattr(prompt, "shape"):
        check.refuse("The prompt", prompt, "a string, a TextPrompt or a TokensPrompt")
    return prompt


def read_images(prompt: Any) -> Any:
    """The value for `images=`."""
    data = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
    if data is not None and (not isinstance(data, Mapping) or data.keys() - {"image"}):
        check.refuse("multi_modal_data", data, "{'image': ...}, since sideloop reads no video or audio")
    return (data or {}).get("image")


def other_spellings(prompt: Any, params: Any, others: dict[str, Any], *prompt_names: str) -> tuple[Any, Any]:
    """The prompt and the sampling settings, under whichever names they came."""
    names = (*prompt_names, "prompt_token_ids", "params", "sampling_params", *_WITHOUT_EFFECT)
    check_keywords(others, (*names, "request_id", "lora_request", "priority"), {})
    prompts = [given for given in (prompt, *map(others.get, prompt_names)) if given is not None]
    settings = [given for given in (params, others.get("params"), others.get("sampling_params")) if given is not None]
    if len(prompts) > 1 or len(settings) > 1:
        raise TypeError("The prompt, or the SamplingParams, is given twice, under two names.")
    if (tokens := others.get("prompt_token_ids")) is not None:  # beside a text, they are that text's tokens
        prompts = [tokens]
    if not prompts:
        raise TypeError(f"The prompt is missing. Pass {prompt_names[0]}=.")
    return prompts[0], next(iter(settings), None)
