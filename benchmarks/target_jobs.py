"""The measurements behind the table of targets."""

from __future__ import annotations

import contextlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers

import sideloop
from beside_llama import BATCH_SIZE, LIMIT, OURS, bytes_per_token, check_same_model, download, llama_peers, memory_limit
from engines import Generate, sideloop_engine
from hosting import Hosted
from llama_tools import model_file
from target_table import ROWS, STORED, Speeds
from timing import beside_busy_process, beside_busy_thread, interleave, random_prompt, tokens_per_second
from workloads import mixed_requests, through_handle, throughput

DRAFTS = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}
QUESTIONS = (
    "Explain in detail why cats purr.",
    "Write a short story about a lighthouse keeper.",
    "What should I think about before I move to another country?",
)
_CHAT_BYTES = 32e9  # of weights that a chat reads, so that it takes about as long on every model
_PREFILL, _CONTEXT, _PROSE = 256, 8000, 64
_COPIED = 50  # tokens that llama.cpp computes of the long context. Computing it all would take minutes.
_WIDELY_READ = ("llama", "qwen2", "qwen3")  # by both CTranslate2's converter and OpenVINO GenAI's GGUF reader
_FLASH = "llama.cpp, flash attention"

Measures = dict[str, Callable[[], float]]


def _decoding_speed(handle: sideloop.Handle, prompt: list[int], count: int) -> float:
    stream = handle.stream(prompt, max_tokens=count, ignore_eos=True, temperature=0)
    for _ in stream:
        pass
    return stream.result().metrics.tokens_per_second or 0


def _prose_speed(generate: Generate, prompts: Iterator[list[int]], end_token: int) -> float:
    """On the next prompt, with its time included."""
    started = time.perf_counter()
    if end_token in generate(next(prompts), _PROSE):
        raise RuntimeError("A reply ended early, and what a model writes after its end is no fair text.")
    return _PROSE / (time.perf_counter() - started)


class Stage:
    """One form of a model's weights. Each public method is a job: it warms engines up and returns their turns."""

    def __init__(self, stack: contextlib.ExitStack, model: str, files: Path, weights: str, threads: int) -> None:
        self._stack, self._model, self._files, self._weights, self._threads = stack, model, files, weights, threads
        self._folder = download(model)
        self.guests = contextlib.ExitStack()  # peers that only one job needs
        self._handle = self._load(speculative=False, enable_prefix_caching=weights != STORED)
        self._ours = sideloop_engine(self._handle, temperature=0)
        self._ours(random_prompt(32), 2)
        self._reply = min(max(round(_CHAT_BYTES / bytes_per_token(self._handle)), 12), 128)

    def _file(self, kind: str) -> Path:
        return model_file(self._folder, self._files, "F16" if kind == STORED else kind)

    def _load(self, **options: Any) -> sideloop.Handle:
        source = self._folder if self._weights == STORED else self._file(self._weights)
        # The prepared cache would keep a copy of each of these models on disk.
        return self._stack.enter_context(sideloop.load(source, num_threads=self._threads, cache=False, **options))

    def _host(self, *recipe: Any) -> Hosted:
        return self.guests.enter_context(contextlib.closing(Hosted(*recipe)))

    def _ready(self, peers: dict[str, Hosted], warming_tokens: int) -> dict[str, Hosted]:
        check_same_model(self._handle, self._engines(peers))
        for peer in peers.values():
            peer.generate(random_prompt(warming_tokens), 1)
        return peers

    def _engines(self, peers: dict[str, Hosted]) -> dict[str, Generate]:
        return {OURS: self._ours} | {name: peer.generate for name, peer in peers.items()}

    @cached_property
    def _llamas(self) -> dict[str, Hosted]:
        return self._ready(llama_peers(self._stack, self._file(self._weights), self._threads), 16)

    def _other_peers(self) -> dict[str, Hosted]:
        if json.loads((self._folder / "config.json").read_text())["model_type"] not in _WIDELY_READ:
            return {}
        # On a CPU, CTranslate2 has nothing narrower than int8.
        peers = {
            "CTranslate2 int8": self._host("peers", "CTranslate2", self._folder, self._threads, self._files, "int8")
        }
        openvino = partial(self._host, "openvino_peer", "OpenVino", self._file(self._weights), self._threads)
        peers["OpenVINO"] = openvino(None)
        if peers["OpenVINO"].precision() != "f32":  # in which it multiplies bytes, and may be faster
            peers["OpenVINO, float32"] = openvino("f32")
        return self._ready(peers, _PREFILL)  # they compile kernels for each length

    def _chat(self, generate: Generate, count: int) -> Callable[[], float]:
        """The prompt grows with the reply, so that its share of the time is alike on every model."""
        return partial(tokens_per_second, generate, count // 4, count)

    def bandwidth(self) -> Measures:
        return {
            OURS: lambda: _decoding_speed(self._handle, random_prompt(4), self._reply),
            LIMIT: memory_limit(self._handle),
        }

    def chat(self) -> Measures:
        return {name: self._chat(generate, self._reply) for name, generate in self._engines(self._llamas).items()}

    def draft(self) -> Measures:
        drafted = self._load(draft_model=DRAFTS[self._model], enable_prefix_caching=False)
        engines = {
            OURS: sideloop_engine(drafted, temperature=0),
            "sampling": sideloop_engine(drafted, temperature=0.7, top_p=0.9, seed=0),
            "without": self._ours,
            _FLASH: self._llamas[_FLASH].generate,
        }
        prompts = [drafted.generate(question, max_tokens=1).prompt_token_ids for question in QUESTIONS]
        if engines[OURS](prompts[0], 16) != engines["without"](prompts[0], 16):
            raise RuntimeError("The draft changed a reply.")
        end = drafted.tokenizer.eos_token_id
        return {name: partial(_prose_speed, own, itertools.cycle(prompts), end) for name, own in engines.items()}

    def prefill(self) -> Measures:
        engines = self._engines(self._llamas | self._other_peers())
        return {name: partial(tokens_per_second, generate, _PREFILL, 1) for name, generate in engines.items()}

    def batch(self) -> Measures:
        engines = {OURS: through_handle(self._handle)} | {name: peer.serve for name, peer in self._llamas.items()}
        for serve in engines.values():
            serve(mixed_requests(BATCH_SIZE, (1, 1), (2, 2)))
        lengths = (length := min(max(self._reply // 2, 8), 32)), length
        requests = partial(mixed_requests, BATCH_SIZE, lengths, lengths)
        return {name: partial(throughput, serve, requests) for name, serve in engines.items()}

    def context(self) -> Measures:
        prompt, count = random_prompt(_CONTEXT), max(self._reply // 4, 8)
        self._ours(prompt, 2)  # the prefix cache keeps it
        measures: Measures = {OURS: partial(_decoding_speed, self._handle, prompt, count)}
        for name, peer in self._llamas.items():
            measures[name] = partial(peer.decoding_speed, prompt[:_COPIED], count, _CONTEXT // _COPIED)
        return measures

    def busy_thread(self) -> Measures:
        chat = self._chat(self._ours, self._reply)
        return {OURS: partial(beside_busy_thread, chat), "idle": chat}

    def shared_core(self) -> Measures:
        """Shorter than the other jobs, since an engine that waits for its slowest thread may crawl."""
        measures: Measures = {}
        for name, generate in ((OURS, self._ours), ("llama.cpp", self._llamas[_FLASH].generate)):
            prefill = partial(tokens_per_second, generate, min(max(2 * self._reply, 64), _PREFILL), 1)
            for work, idle in (("chat", self._chat(generate, self._reply // 2)), ("prefill", prefill)):
                measures |= {f"{name} {work}": partial(beside_busy_process, idle), f"idle {name} {work}": idle}
        return measures


def run_jobs(model: str, files: Path, jobs: list[str], threads: int, rounds: int) -> Iterator[tuple[str, Speeds]]:
    """Only one form of the weights is in memory at a time, and only in the engines that the jobs need."""
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    possible = {"draft": model in DRAFTS, "shared-core": sys.platform == "linux"}
    runs = {row.run: row for row in ROWS if row.job in jobs and possible.get(row.job, True)}
    for weights in dict.fromkeys(row.weights for row in runs.values()):
        with contextlib.ExitStack() as stack:
            started = time.perf_counter()
            stage = Stage(stack, model, files, weights, threads)
            print(f"{model}: loading {weights} took {time.perf_counter() - started:.0f} s", flush=True)
            for row in (row for row in runs.values() if row.weights == weights):
                started = time.perf_counter()
                with stage.guests:
                    speeds = interleave(getattr(stage, row.job.replace("-", "_"))(), rounds, warm_up=False)
                medians = "; ".join(f"{name} {statistics.median(values):.1f}" for name, values in speeds.items())
                print(f"  {row.job} took {time.perf_counter() - started:.0f} s. Tokens/s: {medians}", flush=True)
                yield row.run, speeds
