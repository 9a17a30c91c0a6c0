"""Every causal-LM architecture of the installed transformers, as a tiny random model, against its own `generate`.

`python tests/sweep.py` prints the table for docs/models.md. Names as arguments select architectures.
"""

import argparse
import collections
import contextlib
import sys
import tempfile
import warnings

import torch
import transformers

import sideloop
from architectures import MODEL_TYPES, build
from sideloop_engine.checkpoints.files import ModelFiles
from sideloop_engine.loading.configs import read_config
from sideloop_engine.loading.placing import place
from sideloop_engine.modules.source import FileSource
from sideloop_engine.protocol.options import LoadOptions
from sideloop_engine.protocol.plan import Chunk, Sample, Sampling
from sideloop_engine.protocol.stage import WHOLE, Stage
from support import Gate, random_tokens
from tiny import make_tokenizer

PROMPTS = [random_tokens(length, seed=length) for length in (5, 18, 37, 70)]
NEW_TOKENS, TOLERANCE = 8, 1e-3


def own_replies(model):
    """For each prompt, the greedy tokens and the logprobs over the whole vocabulary."""
    model.generation_config = transformers.GenerationConfig(do_sample=False, use_cache=True)
    replies = []
    for prompt in PROMPTS:
        tokens = torch.tensor([prompt])
        output = model.generate(tokens, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True)
        replies.append((output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1)))
    return replies


def largest_error(handle, expected):
    """Over each prompt alone, then all of them in one batch, joining at different times and cut into chunks."""
    settings = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0, "logprobs": 50}
    outputs = [handle.generate(prompt, **settings) for prompt in PROMPTS]
    handle.sleep()  # empties the prefix cache
    with Gate(handle) as gate:
        futures = [handle.submit(PROMPTS[0], **settings)]
        gate.wait()
        futures += [handle.submit(prompt, **settings) for prompt in PROMPTS[1:]]
        gate.open()
        outputs += [future.result() for future in futures]
    assert any({len(chunk.token_ids) > 1 for chunk in plan} == {True, False} for plan in gate.plans), "no mixed step"
    errors = []
    for output, (tokens, logprobs) in zip(outputs, expected * 2, strict=True):
        if output.token_ids != tokens:
            return float("inf")
        for step, row in zip(output.logprobs, logprobs, strict=True):
            errors += [abs(entry.logprob - row[token].item()) for token, entry in step.items()]
    return max(errors)


def save(model, folder):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def judge(model_type, **options):
    """An outcome, and a detail."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            save(build(model_type), folder)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
            expected = own_replies(model)
        except Exception:
            return "not tested", "transformers itself could not build, reload or run the tiny model"
        try:
            handle = sideloop.load(
                folder, tokenizer=make_tokenizer(), max_num_batched_tokens=24, block_size=4, **options
            )
        except sideloop.LoadError as error:
            return "refused", str(error).replace(folder, model_type)
        with handle:
            try:
                error = largest_error(handle, expected)
            except sideloop.EngineError as failure:
                return "WRONG", f"{handle.runner}: {failure}"
            if not error <= TOLERANCE:
                return "WRONG", f"{handle.runner}: off by {error:.2g}"
            return handle.runner, why_not_paged(folder) if handle.runner == "native" else ""


def judge_stages(model_type, count=3):
    """Chain the paged stages in this process, without the engine, and compare a prompt's logprobs."""
    with tempfile.TemporaryDirectory() as folder:
        save(build(model_type), folder)
        options, files = LoadOptions(runner="paged", device="cpu"), ModelFiles(folder, None, False, lambda: None)
        config, prompt = read_config(files, False), PROMPTS[2]
        count = min(count, config.get_text_config(decoder=True).num_hidden_layers)
        try:
            sources = [
                FileSource(files, config, False, stage=stage)
                for stage in (WHOLE, *(Stage(n, count) for n in range(count)))
            ]
            whole, *stages = [place(source, options, PROMPTS[3][:24], lambda: None).runner for source in sources]
        except Exception as error:
            return "refused", f"{type(error).__name__}: {error}"
    plan, passed = [Chunk(prompt, 0, [0, 1, 2], Sample(Sampling(logprobs=20)))], None
    for stage in stages:
        results, passed = stage.run_stage(plan, passed)
    ours, expected = (torch.tensor(r[0].tokens[0].logprobs) for r in (results, whole.run_stage(plan, None)[0]))
    return "staged" if torch.allclose(ours, expected, rtol=0, atol=TOLERANCE) else "WRONG", ""


def why_not_paged(folder):
    try:
        sideloop.load(folder, tokenizer=make_tokenizer(), runner="paged").close()
    except sideloop.LoadError as error:
        return str(error).partition("cannot serve it: ")[2].removesuffix(". Drop runner= to let another try.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODEL_TYPES)
    parser.add_argument("--stages", action="store_true", help="cut each paged one into pipeline stages instead")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    groups = collections.defaultdict(list)
    for name in arguments.names:
        with contextlib.redirect_stdout(None):  # some models print
            outcome, detail = judge_stages(name) if arguments.stages else judge(name)
        print(name, outcome, detail, file=sys.stderr, flush=True)
        groups[outcome, detail].append(name)
    print("| Outcome | Count | Why not `paged` | `model_type` |\n|---|---|---|---|")
    order = ["fused", "paged", "native"]
    for (outcome, detail), names in sorted(
        groups.items(), key=lambda g: ([*order, g[0][0]].index(g[0][0]), -len(g[1]))
    ):
        print(f"| {outcome} | {len(names)} | {detail} | {', '.join(names)} |")
    return any(outcome == "WRONG" for outcome, _ in groups)


if __name__ == "__main__":
    sys.exit(main())
