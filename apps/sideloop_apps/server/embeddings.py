"""OpenAI's embeddings."""

import asyncio
import base64
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

import sideloop

from ..services.fastapi_app import tied_to_client
from .bodies import Embedding
from .core import Core
from .encoding import dumps
from .fields import each_prompt

_OPENAI_TEXT, _OPENAI_IDS = "Hello, world", [9906, 11, 1917]  # some open models have the same vocabulary
_SEND_TEXT = (
    "Ids from OpenAI's tokenizer mean something else here, so send text: in LangChain, "
    "OpenAIEmbeddings(check_embedding_ctx_length=False)."
)


def _refuse_foreign_ids(texts: list[Any], tokenizer: Any) -> None:
    highest = max(max(tokens, default=0) for tokens in texts)
    if highest >= len(tokenizer):
        raise sideloop.InvalidRequestError(
            f"input has the token id {highest}, and this model's tokenizer has {len(tokenizer):,} tokens. {_SEND_TEXT}"
        )


def _refuse_openais_ids(tokenizer: Any) -> None:
    """Libraries on top of OpenAI's client tokenize for OpenAI's models, and such ids may all be in this one's range."""
    if tokenizer.encode(_OPENAI_TEXT, add_special_tokens=False) != _OPENAI_IDS:
        raise sideloop.InvalidRequestError(
            f"input has token ids, and comes from OpenAI's client. {_SEND_TEXT} "
            "If the ids are this model's, add extra_body={'own_token_ids': True}."
        )


def _write(body: Embedding, model: str, texts: list[Any], vectors: Any, tokenizer: Any) -> str:
    """A row at a time, since one call of `dumps` holds the GIL from start to end."""
    if body.dimensions not in (None, vectors.shape[1]):
        raise sideloop.InvalidRequestError(f"dimensions is {body.dimensions}, and must be {vectors.shape[1]}.")
    rows = []
    for index, row in enumerate(vectors):
        packed = body.encoding_format == "base64"
        embedding = base64.b64encode(row.astype("<f4").tobytes()).decode() if packed else row.tolist()
        rows.append(dumps({"object": "embedding", "index": index, "embedding": embedding}))
    count = sum(len(tokenizer.encode(text, verbose=False) if isinstance(text, str) else text) for text in texts)
    usage = dumps({"prompt_tokens": count, "total_tokens": count})
    return f'{{"object":"list","model":{dumps(model)},"data":[{",".join(rows)}],"usage":{usage}}}'


def add_routes(app: FastAPI, core: Core) -> None:
    @app.post("/v1/embeddings")
    async def embeddings(body: Embedding, request: Request) -> Response:
        (model, lora), texts = core.select(body.model), each_prompt(body.input)
        has_ids = bool(texts[0]) and not isinstance(texts[0], str)
        if has_ids and "OpenAI/" in request.headers.get("user-agent", "") and not body.own_token_ids:
            await core.with_tokenizer(_refuse_openais_ids)
        cache_salt = core.cache_salt(request, body.cache_salt)
        work = asyncio.ensure_future(core.handle.aembed(texts, normalize=True, lora=lora, cache_salt=cache_salt))
        with tied_to_client(request, work.cancel):
            await asyncio.wait([work])
        if work.cancelled():
            raise sideloop.InvalidRequestError("The client left.")
        if isinstance(work.exception(), sideloop.InvalidRequestError) and not isinstance(texts[0], str):
            await core.with_tokenizer(partial(_refuse_foreign_ids, texts))
        content = await core.with_tokenizer(partial(_write, body, model, texts, work.result()))
        return Response(content, media_type="application/json")
