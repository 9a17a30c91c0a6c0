"""Heavy requests: how long each stalls the caller's event loop, how soon a hopeless one is refused, and long chats.

The language model is one random layer with SmolLM2's tokenizer, so that the time is the preparation's.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import io
import itertools
import json
import random
import socket
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import httpx
import numpy as np
import transformers
import uvicorn
from PIL import Image

import sideloop
from sideloop_apps.server import create_app

TOKENIZER, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = [
    "the",
    "quick",
    "brown",
    "fox",
    "jumps",
    "over",
    "a",
    "lazy",
    "dog",
    "while",
    "seven",
    "small",
    "birds",
    "sing",
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def save_one_layer(folder: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes["max_position_embeddings"] = 2**17
    config = transformers.AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def photo() -> bytes:
    pixels = np.random.default_rng().integers(0, 256, (378, 504, 3), np.uint8)
    Image.fromarray(pixels).resize((4032, 3024)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


async def longest_stall(work: Callable[[], Awaitable[object]]) -> float:
    """The longest time between two turns of the loop, less the millisecond that it was asked to sleep."""
    gc.collect()  # with torch imported, a full collection stops every thread for 0.3 s, whatever set it off
    task, ticks = asyncio.ensure_future(work()), [time.perf_counter()]
    while not task.done():
        await asyncio.sleep(0.001)
        ticks.append(time.perf_counter())
    task.result()
    return max(later - earlier for earlier, later in itertools.pairwise(ticks)) - 0.001


async def start(handle: sideloop.Handle, on_the_loop: bool, prompt: str, **settings: Any) -> None:
    (handle.stream(prompt, **settings) if on_the_loop else await handle.astream(prompt, **settings)).cancel()


async def embed(handle: sideloop.Handle, on_the_loop: bool, texts: list[str]) -> object:
    return handle.embed(texts) if on_the_loop else await handle.aembed(texts)


async def through_server(handle: sideloop.Handle, route: str, body: Any) -> tuple[float, float]:
    """The longest stall of the server's loop, and the time to its answer. The client has a thread of its own."""
    server = uvicorn.Server(uvicorn.Config(create_app(handle), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener, httpx.Client(timeout=600) as client:
        url, content = f"http://127.0.0.1:{listener.getsockname()[1]}", json.dumps(body)
        serving = asyncio.ensure_future(server.serve([listener]))
        post = partial(client.post, url + route, headers={"Content-Type": "application/json"})
        await asyncio.to_thread(post, content='{"input": "warm"}')
        replies: list[httpx.Response] = []
        stall = await longest_stall(lambda: asyncio.to_thread(lambda: replies.append(post(content=content))))
        server.should_exit = True
        await serving
    return stall, replies[0].elapsed.total_seconds()


def time_to_refuse(handle: sideloop.Handle, prompt: str, **settings: Any) -> float:
    started = time.perf_counter()
    try:
        handle.stream(prompt, **settings)
    except sideloop.InvalidRequestError:
        return time.perf_counter() - started
    raise SystemExit(f"Not refused: {list(settings)}")


def time_of_chat(handle: sideloop.Handle, turns: int) -> float:
    chat, started = handle.conversation(system="Be brief.", max_tokens=4, allowed_token_ids=[1000]), time.perf_counter()
    for _ in range(turns):
        chat.generate(words(12))
    return time.perf_counter() - started


async def one_round(folder: str, seer: sideloop.Handle) -> dict[str, float]:
    found = {}
    for on_the_loop, how in ((True, "sync"), (False, "async")):
        with sideloop.load(folder) as handle:
            jobs: dict[str, Callable[[], Awaitable[object]]] = {
                "the first schema": partial(start, handle, on_the_loop, "Hi", json_schema=SCHEMA),
                "120,000 words": partial(start, handle, on_the_loop, words(120_000)),
                "embedding 512 texts": partial(embed, handle, on_the_loop, [words(200) for _ in range(512)]),
                "a 12-megapixel photo": partial(start, seer, on_the_loop, "Hi", images=photo()),
            }
            for name, work in jobs.items():
                found[f"Stall: {name}, {how}"] = await longest_stall(work)
                while seer.stats().waiting or handle.stats().running:
                    await asyncio.sleep(0.01)
    with sideloop.load(folder) as handle:
        body: dict[str, Any] = {"input": [words(200) for _ in range(512)]}
        found["Stall: /v1/embeddings of 512 texts"] = (await through_server(handle, "/v1/embeddings", body))[0]
        for count in (500_000, 2_700_000):
            answered = await through_server(handle, "/v1/chat/completions", {"messages": [1] * count})
            found[f"Refusal: {count:,} messages, by the server"] = answered[1]
        optional = {"properties": {f"p{i}": {"type": "string"} for i in range(4000)}}
        found["Refusal: 16 million spaces"] = time_to_refuse(handle, " " * 16_000_000)
        found["Refusal: 4,000 optional properties"] = time_to_refuse(handle, "Hi", json_schema=optional)
        found["Refusal: a billion repeats"] = time_to_refuse(handle, "Hi", regex="((a{1000}){1000}){1000}")
        time_of_chat(handle, 5)
        return found | {f"A chat of {turns} turns": time_of_chat(handle, turns) for turns in (30, 300)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, sideloop.load(VISION_MODEL) as seer:
        save_one_layer(folder)
        rounds = [asyncio.run(one_round(folder, seer)) for _ in range(parser.parse_args().rounds)]
    print("| What | Median (ms) | Worst (ms) |\n|---|---|---|")
    for name in rounds[0]:
        times = [1000 * found[name] for found in rounds]
        print(f"| {name} | {statistics.median(times):,.1f} | {max(times):,.1f} |")


if __name__ == "__main__":
    main()
