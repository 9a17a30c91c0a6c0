"""vLLM's routes for the tokenizer, which lm-eval uses."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

import sideloop

from .bodies import Detokenize, Tokenize
from .core import Core
from .encoding import respond


def _encode(body: Tokenize, tokenizer: Any) -> list[int]:
    return list(tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False, verbose=False))


def _decode(tokens: list[int], tokenizer: Any) -> str:
    size = len(tokenizer)
    if (stranger := next((token for token in tokens if not 0 <= token < size), None)) is not None:
        raise sideloop.InvalidRequestError(f"tokens has the id {stranger}, and ids run from 0 to {size - 1}.")
    return str(tokenizer.decode(tokens))


def _describe(tokenizer: Any) -> dict[str, Any]:
    """Not its whole configuration, which has paths of this machine."""
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")) | tokenizer.special_tokens_map
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    return {"tokenizer_class": type(tokenizer).__name__, "chat_template": template, **special}


def add_routes(app: FastAPI, core: Core) -> None:
    @app.post("/tokenize")
    async def tokenize(body: Tokenize, request: Request) -> Response:
        core.select(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise sideloop.InvalidRequestError("Pass exactly one of prompt and messages.")
        if body.messages is None:
            if body.tools or body.chat_template_kwargs or body.continue_final_message:
                raise sideloop.InvalidRequestError("A prompt gets no chat template. For its settings, pass messages.")
            tokens = await core.with_tokenizer(partial(_encode, body))
        elif body.add_special_tokens:
            raise sideloop.InvalidRequestError("With messages, the template adds them. Drop add_special_tokens.")
        else:
            tokens = await core.prompt_tokens(request, body.model, body.turn(body.messages))
        names = None
        if body.return_token_strs:
            names = await core.with_tokenizer(lambda tokenizer: tokenizer.convert_ids_to_tokens(tokens))
        limit = core.handle.max_model_len
        return respond({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": names})

    @app.post("/detokenize")
    async def detokenize(body: Detokenize) -> Response:
        core.select(body.model)
        return respond({"prompt": await core.with_tokenizer(partial(_decode, body.tokens))})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return respond(await core.with_tokenizer(_describe))
