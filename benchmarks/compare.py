"""sideloop beside llama.cpp, CTranslate2 and transformers, on the same weights and threads, interleaved in one run."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
import transformers
from huggingface_hub import snapshot_download

import chart
import footprint
import scenes
import sideloop
from bandwidth import Bandwidth
from beside_llama import check_same_model
from contenders import BATCH_SIZE, OURS, OURS_INT8, Contenders, is_8_bit, load_all
from divergence import mean_divergences
from engines import sideloop_engine
from figures import Figure
from timing import beside_busy_thread, interleave, median_ratio, random_prompt, report, tokens_per_second
from workloads import mixed_requests, throughput

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_LONG = 4000

Results = dict[str, list[float]]


def _against_best_peer(speeds: Results, ours: str) -> float:
    peers = [name for name in speeds if not name.startswith(OURS) and is_8_bit(name) == is_8_bit(ours)]
    return min(median_ratio(speeds[ours], speeds[name]) for name in peers)


class Comparison:
    """Each public method is a job, which prints its measurements and yields its figures."""

    def __init__(self, all_: Contenders, folder: Path, scratch: Path, threads: int, rounds: int) -> None:
        self._all, self._folder, self._scratch, self._threads, self._rounds = all_, folder, scratch, threads, rounds
        self._checkpoint_bytes = (folder / "model.safetensors").stat().st_size
        self.speeds: dict[str, Results] = {}
        exact = {name: generate for name, generate in all_.single.items() if not is_8_bit(name)}
        check_same_model(all_.handles[OURS], exact)
        for serve in all_.batched.values():
            serve(mixed_requests(BATCH_SIZE, (4, 4), (2, 2)))

    def _run(self, title: str, measures: Mapping[str, Callable[[], float]], *, warm_up: bool = False) -> Results:
        report(title, results := interleave(measures, self._rounds, warm_up=warm_up))
        return results

    def _against_peers(self, title: str, speeds: Results, exact: float, int8: float) -> Iterator[Figure]:
        self.speeds[title] = speeds
        job = title.partition(":")[0]
        yield Figure(f"{job}, against the best exact peer", exact, _against_best_peer(speeds, OURS))
        yield Figure(f"{job} in int8, against the best 8-bit peer", int8, _against_best_peer(speeds, OURS_INT8))

    def chat(self) -> Iterator[Figure]:
        engines, bandwidth = self._all.single, Bandwidth()
        speed = {name: partial(tokens_per_second, generate, 16, 64) for name, generate in engines.items()}
        sampling = sideloop_engine(self._all.handles[OURS], temperature=0.7, top_p=0.9)
        ours: dict[str, Callable[[], float]] = {
            "memory's limit": lambda: bandwidth.bytes_per_second() / self._checkpoint_bytes,
            "beside a busy thread": partial(beside_busy_thread, speed[OURS]),
            "sampling": partial(tokens_per_second, sampling, 16, 64),
        }
        results = self._run(title := "Chat: 16 in, 64 out", ours | speed)
        yield from self._against_peers(title, {name: results[name] for name in engines}, 1.45, 1.5)
        yield Figure("Chat, of memory bandwidth", 0.75, median_ratio(results[OURS], results["memory's limit"]))
        yield Figure(
            "Chat at temperature 0.7, top-p 0.9, of greedy", 0.95, median_ratio(results["sampling"], results[OURS])
        )
        yield Figure(
            "Chat beside a busy thread, of idle", 0.45, median_ratio(results["beside a busy thread"], results[OURS])
        )

    def prefill(self) -> Iterator[Figure]:
        speed = {name: partial(tokens_per_second, generate, 512, 1) for name, generate in self._all.single.items()}
        yield from self._against_peers(title := "Prefill: 512 in", self._run(title, speed), 1.1, 1.0)

    def batch(self) -> Iterator[Figure]:
        requests = partial(mixed_requests, BATCH_SIZE, (32, 32), (32, 32))
        speed = {name: partial(throughput, serve, requests) for name, serve in self._all.batched.items()}
        yield from self._against_peers(title := "Batch: 16 x (32 in, 32 out)", self._run(title, speed), 1.35, 1.2)

    def context(self) -> Iterator[Figure]:
        handle, prompt = self._all.handles[OURS], random_prompt(_LONG)
        speed: dict[str, Callable[[], float]] = {
            OURS: lambda: handle.generate(prompt, max_tokens=32, ignore_eos=True).metrics.tokens_per_second or 0
        }
        for name, peer in self._all.peers.items():
            if name.startswith("llama.cpp F16"):
                speed[name] = partial(peer.decoding_speed, prompt, 32)
        speeds = self._run("Decode at 4,000 tokens", speed, warm_up=True)
        yield Figure("Decode at 4,000 tokens, against llama.cpp F16", 1.1, _against_best_peer(speeds, OURS))
        gap = scenes.p99_gap_beside_long_prompt(handle, _LONG)
        yield Figure("p99 gap in a chat while 4,000 tokens arrive, in seconds", 0.3, gap, at_most=True)

    def speculation(self) -> Iterator[Figure]:
        load = partial(sideloop.load, self._folder, num_threads=self._threads, enable_prefix_caching=False)
        with load() as on, load(speculative=False) as off:
            for job, prompts, target in (("Rewriting", scenes.REWRITES, 1.8), ("Free prose", scenes.FREE_PROSE, 0.97)):
                speed = {name: partial(scenes.reply_speed, h, prompts) for name, h in ((OURS, on), ("without", off))}
                report(f"{job}, with speculation", speeds := interleave(speed, 2 * self._rounds, warm_up=False))
                yield Figure(f"{job} with speculation, against without", target, median_ratio(*speeds.values()))

    def accuracy(self) -> Iterator[Figure]:
        divergences = mean_divergences(self._all)
        print("\nMean KL divergence:", ", ".join(f"{name} {value:.5f}" for name, value in divergences.items()))
        ratio = divergences.pop(OURS_INT8) / min(divergences.values())
        yield Figure("KL divergence of int8 from float32, against Q8_0's", 1.2, ratio, at_most=True)

    def memory(self) -> Iterator[Figure]:
        if sys.platform == "linux":
            for label, quantization, target in (("", None, 1.3), (" in int8", "int8", 0.8)):
                share = footprint.extra_peak_bytes(self._folder, self._scratch, quantization) / self._checkpoint_bytes
                yield Figure(f"Peak memory{label}, against the checkpoint", target, share, at_most=True)

    def start(self) -> Iterator[Figure]:
        times = {
            name: partial(footprint.seconds_to_first_token, name, str(self._folder)) for name in footprint.STARTERS
        }
        self._run("Process start to first token (s)", times)
        yield from ()


JOBS = [name for name in vars(Comparison) if not name.startswith("_")]


def print_figures(figures: Mapping[str, list[Figure]]) -> None:
    print(f"\n| Work | Target | {' | '.join(figures)} |\n|---|---|{'---|' * len(figures)}")
    for row in zip(*figures.values(), strict=True):
        target = f"{'at most ' * row[0].at_most}{row[0].target:g}"
        print(f"| {row[0].name} | {target} | {' | '.join(figure.cell() for figure in row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a Llama model on the Hub; by default two of SmolLM2")
    parser.add_argument("--job", action="append", choices=JOBS, help="by default, each")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, default=Path("speed.png"))
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    packages = ("torch", "transformers", "llama-cpp-python", "ctranslate2", "numba")
    print(f"{arguments.threads} threads, {arguments.rounds} rounds;", ", ".join(f"{p} {version(p)}" for p in packages))
    figures, speeds = {}, {}
    for model in arguments.model or MODELS:
        print(f"\n## {(name := model.rpartition('/')[2])}")
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
        with tempfile.TemporaryDirectory() as scratch, load_all(folder, arguments.threads, Path(scratch)) as all_:
            comparison = Comparison(all_, folder, Path(scratch), arguments.threads, arguments.rounds)
            figures[name] = [figure for job in arguments.job or JOBS for figure in getattr(comparison, job)()]
            speeds[name] = comparison.speeds
    print_figures(figures)
    if any(speeds.values()):
        chart.draw(speeds, arguments.chart)
        print(f"\nThe chart is in {arguments.chart}.")


if __name__ == "__main__":
    main()
