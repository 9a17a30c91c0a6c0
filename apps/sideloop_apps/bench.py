"""Loading a handle or an OpenAI-style server with requests, and reporting throughput and latency."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import math
import random
import statistics
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sideloop

_WORDS = "time year people way day man thing woman life child world school state family student group country problem"
_WORDS += (
    " hand part place case week company system program question work number night point home water room mother area"
)
_SILENCE_SECONDS = 600

Send = Callable[[str], Iterator[tuple[int, int] | None]]
"""Sends one prompt. Yields None as each piece of text arrives, and at the end the prompt's and the reply's tokens."""


def through_handle(handle: sideloop.Handle, max_tokens: int, ignore_eos: bool, chat: bool) -> Send:
    def send(prompt: str) -> Iterator[tuple[int, int] | None]:
        with handle.stream(prompt, raw=not chat, max_tokens=max_tokens, ignore_eos=ignore_eos, temperature=0) as stream:
            yield from (None for _ in stream)
            output = stream.result()
        yield len(output.prompt_token_ids), len(output.token_ids)

    return send


class Server:
    """Over http.client, whose cost for each event is far below that of the larger clients."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = urllib.parse.urlsplit(url)
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise sideloop.SideloopError(f"--url must be like http://127.0.0.1:8000/v1, not {url!r}.")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    @contextlib.contextmanager
    def _ask(self, route: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        try:
            with contextlib.closing(kind(self._url.netloc, timeout=_SILENCE_SECONDS)) as connection:
                path = f"{self._url.path.rstrip('/') or '/v1'}/{route}"
                connection.request("POST" if body else "GET", path, body and json.dumps(body), self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    raise ValueError(f"status {response.status}: {response.read(500).decode(errors='replace')}")
                yield response
        except (OSError, ValueError, LookupError, http.client.HTTPException) as error:
            raise sideloop.SideloopError(f"{self._url.geturl()} failed at {route}: {error}") from None

    def first_model(self) -> str:
        with self._ask("models") as response:
            return str(json.load(response)["data"][0]["id"])

    def sender(self, model: str, max_tokens: int, ignore_eos: bool, chat: bool) -> Send:
        common = {"model": model, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        common |= {"stream_options": {"include_usage": True}} | ({"ignore_eos": True} if ignore_eos else {})

        def send(prompt: str) -> Iterator[tuple[int, int] | None]:
            body = common | ({"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt})
            usage: dict[str, int] = {}
            pieces, ended = 0, False
            with self._ask("chat/completions" if chat else "completions", body) as response:
                for line in response:
                    if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                        continue
                    if "error" in (event := json.loads(line[5:])):
                        raise ValueError(event["error"])
                    usage, choice = event.get("usage") or usage, (event.get("choices") or [{}])[0]
                    ended = ended or bool(choice.get("finish_reason"))
                    if choice.get("text") or any(v for k, v in (choice.get("delta") or {}).items() if k != "role"):
                        pieces += 1
                        yield None
                if not ended:
                    raise ValueError("the stream ended before the reply did")
            yield usage.get("prompt_tokens", 0), usage.get("completion_tokens", pieces)

        return send


@dataclass
class _Trace:
    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    tokens: tuple[int, int] = (0, 0)
    error: Exception | None = None


def measure(send: Send, requests: int, words: int, rate: float, concurrency: int, seed: int | None) -> dict[str, Any]:
    """Requests arrive at random at `rate` a second. Each is timed once it has one of `concurrency` seats."""
    rng, seats = random.Random(seed), threading.Semaphore(concurrency)
    prompts = [" ".join(rng.choices(_WORDS.split(), k=words)) for _ in range(requests + 1)]  # so that no cache helps
    list(send(prompts.pop()))  # a warm-up, and the place where a mistake shows

    def run(prompt: str, trace: _Trace) -> None:
        try:
            trace.sent = time.perf_counter()
            for tokens in send(prompt):
                if tokens is None:
                    trace.arrivals.append(time.perf_counter())
                else:
                    trace.tokens = tokens
        except Exception as error:
            trace.error = error
        finally:
            seats.release()

    traces = [_Trace() for _ in prompts]
    due = started = time.perf_counter()
    for prompt, trace in zip(prompts, traces, strict=True):
        time.sleep(max(0.0, due - time.perf_counter()))
        seats.acquire()
        threading.Thread(target=run, args=(prompt, trace), daemon=True).start()
        due += rng.expovariate(rate) if rate < math.inf else 0
    for _ in range(concurrency):
        seats.acquire()
    return _summarize(traces, time.perf_counter() - started)


def _summarize(traces: list[_Trace], seconds: float) -> dict[str, Any]:
    done = [trace for trace in traces if trace.error is None]
    timed = [trace for trace in done if trace.arrivals]
    latencies = {
        "time_to_first_token": [trace.arrivals[0] - trace.sent for trace in timed],
        "time_per_output_token": [
            (t.arrivals[-1] - t.arrivals[0]) / (t.tokens[1] - 1) for t in timed if t.tokens[1] > 1
        ],
        "inter_token_latency": [later - earlier for t in timed for earlier, later in itertools.pairwise(t.arrivals)],
    }
    return {
        "completed": len(done),
        "failed": len(traces) - len(done),
        "first_error": next((str(trace.error) for trace in traces if trace.error), None),
        "seconds": seconds,
        "requests_per_second": len(done) / seconds,
        "output_tokens_per_second": sum(trace.tokens[1] for trace in done) / seconds,
        "total_tokens_per_second": sum(sum(trace.tokens) for trace in done) / seconds,
        "milliseconds": {
            name: _spread([1000 * value for value in values]) for name, values in latencies.items() if values
        },
    }


def _spread(values: list[float]) -> dict[str, float]:
    p99 = statistics.quantiles(values, n=100, method="inclusive")[98] if len(values) > 1 else values[0]
    return {"mean": statistics.fmean(values), "median": statistics.median(values), "p99": p99}


def render(result: dict[str, Any]) -> str:
    lines = [f"{result['completed']} requests completed and {result['failed']} failed in {result['seconds']:.1f} s", ""]
    lines += [f"{name.replace('_', ' '):<26}{value:>10.2f}" for name, value in result.items() if "per_second" in name]
    lines += ["", f"{'ms':<26}{'mean':>10}{'median':>10}{'p99':>10}"]
    for name, spread in result["milliseconds"].items():
        lines.append(f"{name.replace('_', ' '):<26}" + "".join(f"{value:>10.1f}" for value in spread.values()))
    return "\n".join(lines)
