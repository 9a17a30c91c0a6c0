"""Each speed target, measured in turns with llama.cpp, CTranslate2 and OpenVINO, as a table and a chart."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import psutil

from processor import cpu_name, instruction_set, limit_to_avx2
from target_table import ROWS, Results, table

MODELS = (
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
JOBS = list(dict.fromkeys(row.job for row in ROWS))


def save(results: Results, path: Path) -> None:
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def measure(arguments: argparse.Namespace, results: Results) -> None:
    if arguments.avx2:
        limit_to_avx2()
    from target_jobs import run_jobs  # which imports the engines, so the limit comes first

    machine = f"{cpu_name()}, {instruction_set()}, {arguments.threads} thread{'s' * (arguments.threads > 1)}"
    print(machine, flush=True)
    for model in arguments.model or MODELS:
        name = model.rpartition("/")[2]
        with tempfile.TemporaryDirectory() as scratch:
            (files := Path(arguments.files or scratch, name)).mkdir(parents=True, exist_ok=True)
            for run, speeds in run_jobs(model, files, arguments.job or JOBS, arguments.threads, arguments.rounds):
                results.setdefault(machine, {}).setdefault(name, {})[run] = speeds
                save(results, arguments.results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a name on the Hub; by default, four")
    parser.add_argument("--job", action="append", choices=JOBS, help="by default, each")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="limit every engine to AVX2")
    parser.add_argument("--files", type=Path, help="a folder that keeps the converted models for later runs")
    parser.add_argument("--results", type=Path, default=Path("targets.json"), help="each run adds to it")
    parser.add_argument("--chart", type=Path, default=Path("targets.png"))
    parser.add_argument("--redraw", action="store_true", help="only show the results, and measure nothing")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1.")
    results: Results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    if not arguments.redraw:
        measure(arguments, results)
    if not results:
        raise SystemExit(f"{arguments.results} has no results.")
    for machine, models in results.items():
        print(f"\n## {machine}\n\n{table(models)}")
    from target_chart import draw  # each peer's process imports this file again, and needs no matplotlib

    draw(results, arguments.chart)
    print(f"\nThe speeds are in {arguments.results}, and the chart is in {arguments.chart}.")


if __name__ == "__main__":
    main()
