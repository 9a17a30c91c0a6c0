"""Time and peak memory of `sideloop batch` as its table grows, with a model whose own work is next to nothing.

Linux only. Each run is a fresh process, and its time includes starting, reading, the checkpoint and writing.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

from footprint import save_tiny_model
from sideloop_apps.tables import Column, Output, Table

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = ["printer", "bill", "late", "login", "again", "the", "my", "is", "broken,", "please", "help", "twice."]
_TEMPLATE = "Sum up ticket {id}.\n\n{title}\n\n{body}"
_REPLY_TOKENS = 8
# VmHWM, because the peak that getrusage reports starts from the parent's.
_COMMAND = """
import re, sys
from sideloop_apps.cli import main
status = main(sys.argv[1:])
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
sys.exit(status)
"""


def save_tickets(path: Path, count: int) -> Path:
    choose = random.Random(0).choices
    texts = [[" ".join(choose(_WORDS, k=words)) for _ in range(count)] for words in (4, 30)]
    ids = [f"{number:07}" for number in range(count)]
    Output(path).write(Table([Column("id", ids), Column("title", texts[0]), Column("body", texts[1])]))
    return path


def run(model: Path, source: Path) -> tuple[float, int]:
    """Seconds, and peak bytes. The checkpoint is kept, so a second run finds every row in it."""
    arguments = ["batch", source, "--template", _TEMPLATE, "--model", model, "--max-tokens", _REPLY_TOKENS]
    arguments += ["--ignore-eos", "--output", source.with_stem("out"), "--checkpoint", source.with_suffix(".saved")]
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", _COMMAND, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - started, int(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--format", choices=["csv", "tsv", "jsonl", "parquet", "xlsx"], default="csv")
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{named[1] if named else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"
    print(f"{processor}. Tickets of 34 words in {arguments.format}, and replies of {_REPLY_TOKENS} tokens.\n")
    print("| Rows | Time | A row, less the start | Peak memory | Checkpoint | Resume, all saved | Its peak memory |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SIDELOOP_CACHE"] = str(Path(folder, "cache"))
        model = save_tiny_model(Path(folder, "model"), _TOKENIZER)
        run(model, save_tickets(Path(folder, f"warm.{arguments.format}"), 100))  # prepares the model and the kernels
        start = 0.0
        for count in dict.fromkeys([1, *arguments.rows]):
            source = save_tickets(Path(folder, f"{count}.{arguments.format}"), count)
            (seconds, peak), (resume_seconds, resume_peak) = run(model, source), run(model, source)
            start = start or seconds
            each = f"{1000 * (seconds - start) / (count - 1):.2f} ms" if count > 1 else "-"
            saved = source.with_suffix(".saved").stat().st_size
            print(
                f"| {count:,} | {seconds:.1f} s | {each} | {peak / 1e6:.0f} MB | {saved / 1e6:.0f} MB "
                f"| {resume_seconds:.1f} s | {resume_peak / 1e6:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
