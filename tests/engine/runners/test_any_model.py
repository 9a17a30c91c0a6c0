"""`paged` and `native` against transformers, and the choice between the runners."""

import json
import math
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file

import sideloop
import sweep
from architectures import build
from sideloop_engine.families.registry import families
from sideloop_engine.families.wrappers import WRAPPERS
from sideloop_engine.runners.eager.sampling import sample_on_device
from support import (
    SMOL,
    TESTS,
    Gate,
    assert_matches_transformers,
    eventually,
    is_idle,
    random_tokens,
    reference_model,
    refused,
    run_python,
    runner_of,
)
from tiny import VOCAB_SIZE, edit_json, make_tokenizer, save_model

SCORED = {"max_tokens": 12, "ignore_eos": True, "logprobs": 20}
VARIED = {
    "qwen3": "fused",
    "gpt2": "paged",  # learned positions
    "gemma2": "paged",  # soft-capping, and windows in every other layer
    "gpt_oss": "paged",  # attention sinks, and experts
    "mixtral": "paged",
    "deepseek_v3": "paged",  # keys and values of different sizes
    "gemma3": "paged",  # a text model within a larger config
    "phi": "paged",  # partial RoPE
    "mamba": "native",
    "lfm2": "native",  # convolutions between attention layers
    "bloom": "native",  # ALiBi
    "llama4_text": "native",  # scales its queries by the length of its cache
    "recurrent_gemma": "native",  # keeps its state in its modules
    "xlnet": "native",  # looks ahead, so that a prompt cannot be cut up
}


@pytest.mark.parametrize("model_type", VARIED)
def test_an_architecture_matches_its_own_generate(model_type):
    runner = VARIED[model_type]
    if model_type in families() or model_type in WRAPPERS:  # on a GPU they still go to these runners
        assert sweep.judge(model_type, runner=runner)[0] == runner
        runner = "fused"
    assert sweep.judge(model_type)[0] == runner


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("family", "eager"), [("llama", "paged"), ("gpt_oss", "paged"), ("mamba", "native")])
def test_16_bit_weights_serve_and_sample(family, eager, dtype, tmp_path, load):
    handle = load(folder := sweep.save(build(family), tmp_path), runner=eager, dtype=dtype)
    output = handle.generate(prompt := random_tokens(30), top_p=0.9, repetition_penalty=1.1, seed=0, **SCORED)
    exact = reference_model(folder)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    assert all(abs(entry.logprob - exact[token]) < 0.25 for token, entry in output.logprobs[0].items())


def test_chunked_attention(tmp_path, load):
    model = build("llama4_text", attn_temperature_tuning=False)
    handle = load(sweep.save(model, tmp_path), max_num_batched_tokens=24)
    assert handle.runner == "paged"
    assert sweep.largest_error(handle, sweep.own_replies(model)) < sweep.TOLERANCE


@pytest.mark.parametrize(("name", "runner"), [("distilbert/distilgpt2", "auto"), (SMOL, "paged"), (SMOL, "native")])
@pytest.mark.slow
def test_real_weights(name, runner, load):
    handle, model = load(name, runner=runner), reference_model(name)
    assert handle.runner == runner.replace("auto", "paged")
    prompts = ["Why is the sky blue?", "The tide came in over the flats at dusk. " * 12]
    for future in [handle.submit(prompt, **SCORED) for prompt in prompts]:
        assert_matches_transformers(model, future.result())


@pytest.mark.parametrize(("runner", "family"), [("paged", "gemma2"), ("native", "mamba"), ("native", "xlnet")])
def test_preemption_and_prefix_hits_change_nothing(runner, family, tmp_path, load):
    folder = sweep.save(build(family), tmp_path)
    prompts = [random_tokens(20) + random_tokens(length, seed=length) for length in (1, 9, 30)]
    settings = {"max_tokens": 20, "ignore_eos": True, "seed": 3, "frequency_penalty": 0.3}
    expected = [load(folder).generate(prompt, **settings).token_ids for prompt in prompts]
    handle = load(folder, max_num_seqs=2)
    with Gate(handle) as gate:
        futures = [handle.submit(prompt, priority=1, **settings) for prompt in prompts[:2]]
        gate.wait()
        gate.step(5)
        futures.append(handle.submit(prompts[2], **settings))
        gate.open()
        outputs = [future.result() for future in futures]
    assert [output.token_ids for output in outputs] == expected
    assert any(
        len(c.token_ids) > 1 and len(c.sample.history) > c.sample.prompt_length
        for p in gate.plans
        for c in p
        if c.sample
    )
    assert (handle.runner, outputs[2].num_cached_tokens) == (runner, 16 if runner == "paged" else 0)


@pytest.mark.parametrize(("family", "chunks"), [("mamba", False), ("mamba2", True)])
def test_a_state_that_chunks_would_lose_is_noticed_however_faint(family, chunks, load, monkeypatch):
    monkeypatch.setattr("sideloop_engine.runners.native.survey.agree", lambda *logits: True)
    assert runner_of(load(build(family), tokenizer=make_tokenizer()))._backend._stepper.takes_chunks == chunks


def test_a_cancel_gives_up_a_whole_prompt_between_layers(load):
    model, streams, reached = build("mamba"), [], []
    model.backbone.layers[0].register_forward_hook(lambda *arguments: streams[0].cancel() if streams else None)
    model.backbone.layers[1].register_forward_hook(lambda *arguments: reached.append(True))
    handle = load(model, tokenizer=make_tokenizer())
    with Gate(handle):
        streams.append(handle.stream(random_tokens(300)))
        reached.clear()
    assert streams[0].result().finish_reason == "abort"
    eventually(lambda: is_idle(handle))
    assert not reached


def test_a_native_step_that_fails_midway_is_run_again_from_clean_states(load):
    model, failures = build("mamba"), []

    def fail_now_and_then(*arguments):
        if failures and failures.pop():
            raise MemoryError

    model.backbone.layers[-1].register_forward_hook(fail_now_and_then)
    handle = load(model, tokenizer=make_tokenizer())
    prompts = [random_tokens(9, seed) for seed in range(3)]
    expected = [handle.generate(prompt, **SCORED).token_ids for prompt in prompts]
    with Gate(handle) as gate:
        futures = [handle.submit(prompt, **SCORED) for prompt in prompts]
        gate.wait()
        gate.step(3)
        failures += [True, False]
    assert [future.result().token_ids for future in futures] == expected
    assert not failures
    assert not runner_of(handle)._backend._sequences


@pytest.mark.parametrize("name", ["paged", "native"])
@pytest.mark.parametrize("on_device", [False, True], ids=["kernel", "torch"])
def test_every_runner_and_sampler_draws_the_same_tokens(tiny, tiny_folder, load, name, on_device):
    handle = load(tiny_folder, runner=name)
    if on_device:
        runner_of(handle)._sample = sample_on_device
    variants = [
        {},
        {"seed": -7, "n": 2},
        {"seed": 2**63 + 1, "temperature": 3.0, "top_k": 7},
        {"seed": 2, "top_p": 0.4, "logprobs": 0},
        {"seed": 3, "temperature": 0.8, "top_k": 40, "top_p": 0.7, "min_p": 0.02, "logprobs": VOCAB_SIZE},
        {"seed": 4, "temperature": 1e-300},
        {"seed": 5, "temperature": 1e300, "allowed_token_ids": [5, 50, 410], "logit_bias": {50: -math.inf}},
        {"repetition_penalty": 1.8, "logprobs": 3},
        {"presence_penalty": -1.5, "frequency_penalty": 0.7, "logit_bias": {7: 4.0, 2: 1e300}, "min_tokens": 6},
    ]
    futures = [handle.submit(random_tokens(9), max_tokens=12, **settings) for settings in variants]
    for future, settings in zip(futures, variants, strict=True):
        ours, theirs = future.result(), tiny.generate(random_tokens(9), max_tokens=12, **settings)
        assert [c.token_ids for c in ours.outputs] == [c.token_ids for c in theirs.outputs]
        for step, expected in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
            assert {t: e.logprob for t, e in step.items()} == pytest.approx(
                {t: e.logprob for t, e in expected.items()}, abs=1e-4
            )
            assert [entry.rank for entry in step.values()][:9] == [entry.rank for entry in expected.values()][:9]


@pytest.mark.parametrize(
    ("changes", "runner"),
    [
        ({"hidden_act": "gelu"}, "paged"),
        ({"model_type": "gemma", "architectures": None, "head_dim": 12}, "paged"),
    ],
    ids=str,
)
def test_what_fused_declines_goes_to_another_runner(folder, load, changes, runner):
    edit_json(folder / "config.json", **changes)
    handle = load(folder)
    assert handle.runner == runner
    assert_matches_transformers(reference_model(folder), handle.generate("Hello", **SCORED))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_llama_that_mixes_tokens_ever_so_faintly_is_not_paged(tiny_folder, load, dtype):
    def leak(module, inputs, output):
        return output + 1e-9 * output.cumsum(1)

    model = reference_model(tiny_folder).to(dtype)
    model.model.layers[1].mlp.register_forward_hook(leak)
    assert load(model, tokenizer=tiny_folder).runner == "native"
    refused("paged runner.*mixes tokens outside its attention", model, tokenizer=tiny_folder, runner="paged")


def test_longrope_is_fused_or_paged_up_to_its_switch_and_native_beyond(tmp_path, load):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    folder = save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=40, pad_token_id=0)
    short = load(folder)
    assert (short.runner, short.max_model_len, load(folder, runner="paged").max_model_len) == ("fused", 40, 40)
    with pytest.raises(sideloop.InvalidRequestError, match="higher max_model_len"):
        short.generate(random_tokens(50))
    long = load(folder, max_model_len=100, max_num_batched_tokens=24)
    assert long.runner == "native"
    assert sweep.largest_error(long, sweep.own_replies(reference_model(folder))) < sweep.TOLERANCE


def test_what_a_runner_lacks_is_refused_by_name(tmp_path):
    folder = sweep.save(build("mamba"), tmp_path)
    refused("fused runner.*mamba", folder, runner="fused")
    refused("paged runner.*state besides keys and values", folder, runner="paged")
    refused("native runner.*prefix caching", folder, enable_prefix_caching=True)
    if not torch.cuda.is_available():
        refused("'cuda'.*finds 0", folder, device="cuda")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GemmaForSequenceClassification"]}, "SequenceClassification.*not a causal"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "vit"}, "'vit'.*not a causal"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "trust_remote_code"),
        ({"intermediate_size": 64}, "down_proj.*shape"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
    ids=str,
)
def test_what_transformers_would_load_wrongly_is_refused(tmp_path, changes, message):
    edit_json(save_model(tmp_path, "gemma", head_dim=12) / "config.json", **changes)
    refused(message, tmp_path)


def to_bin(folder, *, legacy=False):
    for path in sorted(folder.glob("*.safetensors")):
        name = path.name.replace("model", "pytorch_model").replace(".safetensors", ".bin")
        torch.save(load_file(path), folder / name, _use_new_zipfile_serialization=not legacy)
        path.unlink()
    if (index := folder / "model.safetensors.index.json").exists():
        text = index.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
        (folder / "pytorch_model.bin.index.json").write_text(text)
        index.unlink()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("weights", ["sharded", "bin", "legacy bin", "sharded bin"])
def test_folders_as_people_have_them(family, weights, tmp_path, load, monkeypatch):
    folder = tmp_path / "my models" / "é 1"
    save_model(folder, family, shard_size="30KB" if "sharded" in weights else "1GB")
    model = reference_model(folder)
    if "bin" in weights:
        to_bin(folder, legacy="legacy" in weights)
    (folder / "generation_config.json").unlink()
    assert (folder / "chat_template.jinja").exists()
    assert "pad_token" not in json.loads((folder / "tokenizer_config.json").read_text())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    output = load("~/my models/é 1").generate("Hello", **SCORED)
    assert "<|turn|>user" in output.prompt
    assert_matches_transformers(model, output)

    (folder / "chat_template.jinja").unlink()
    assert load(folder).generate("Hello", max_tokens=1).prompt == "Hello"
    last = max(path for path in folder.iterdir() if path.suffix in (".bin", ".safetensors"))
    last.write_bytes(last.read_bytes()[:-40])
    refused(last.name, folder)
    last.unlink()
    refused(last.name, folder)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_pickle_with_code_is_not_run(family, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (save_model(tmp_path, family) / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    refused("pytorch_model.bin.*more than tensors", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_saving_over_the_folder_does_not_reach_a_loaded_model(tmp_path, load):
    handle = load(save_model(tmp_path, "gpt2"), enable_prefix_caching=False)
    before, path = handle.generate("Hello", **SCORED), tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert handle.generate("Hello", **SCORED).logprobs == before.logprobs


REMOTE_CODE = """
import torch, transformers
from transformers.modeling_outputs import CausalLMOutput

class BagConfig(transformers.PreTrainedConfig):
    model_type = "bag"
    vocab_size = 411
    num_hidden_layers = 1

class Bag(transformers.PreTrainedModel, transformers.GenerationMixin):
    '''Takes no notice of any cache, as code for an older transformers may not.'''
    config_class = BagConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed, self.head = torch.nn.Embedding(411, 16), torch.nn.Linear(16, 411)
        self.post_init()

    def forward(self, input_ids, **ignored):
        return CausalLMOutput(logits=self.head(self.embed(input_ids).cumsum(1)))
"""


@pytest.mark.slow
def test_remote_code_and_the_offline_cache(tmp_path):
    (tmp_path / "bag.py").write_text(REMOTE_CODE)
    code = """
        import sys, warnings, torch, transformers, sideloop
        transformers.logging.disable_progress_bar()
        sys.path[:0] = sys.argv[1:]
        import bag, tiny
        bag.BagConfig.register_for_auto_class()
        bag.Bag.register_for_auto_class("AutoModelForCausalLM")
        model, folder = bag.Bag(bag.BagConfig()), sys.argv[1] + "/model"
        model.save_pretrained(folder), tiny.make_tokenizer().save_pretrained(folder)
        try:
            sideloop.load(folder)
        except sideloop.LoadError as error:
            print("trust_remote_code=True" in str(error))
        with warnings.catch_warnings(record=True) as caught:
            handle = sideloop.load(folder, trust_remote_code=True)
        tokens = handle.generate([5, 6, 7], max_tokens=9, ignore_eos=True).token_ids
        expected = model(torch.tensor([[5, 6, 7, *tokens[:-1]]])).logits[0, 2:].argmax(-1).tolist()
        print(handle.runner, tokens == expected, "whole sequence" in str(caught[-1].message))
        print(sideloop.load("distilbert/distilgpt2").generate("One, two, three,", max_tokens=1).text)
    """
    sideloop.load("distilbert/distilgpt2").close()
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    done = run_python(code, tmp_path, TESTS, env=env)
    assert done.stdout.split() == ["True", "native", "True", "True", "four"], done.stderr


def test_the_runner_does_not_change_a_models_fingerprint(tmp_path, load):
    """Batch checkpoints hold hashes of it, so it is pinned."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(tmp_path))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view_as(parameter) % 7 / 8
    model.save_pretrained(tmp_path)
    fingerprints = {load(tmp_path, runner=runner)._starter.fingerprint() for runner in ("fused", "paged", "native")}
    assert len(fingerprints) == 1
    assert load(SMOL)._starter.fingerprint().model == "9df679c3aba7c6f7937f1fcae8c84dc98424f2360352f29614e0038f4312bc56"
