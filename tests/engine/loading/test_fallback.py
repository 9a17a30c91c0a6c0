"""Missing `fused`: at load, and after it."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import Embedding
from torch.nn.modules.module import register_module_forward_hook

import sideloop
import sweep
from support import ENDLESS, Gate, assert_matches_transformers, eventually, random_tokens, reference_model, runner_of
from tiny import save_model
from tiny_families import SETTINGS
from tiny_lora import PROMPT, SCORED, adapt, assert_serves


def notices(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if " runs on " in line]


@pytest.mark.parametrize(
    ("model_type", "slower", "cause", "cost"),
    [("gpt2", "paged", "model_type='gpt2'", "slower"), ("mamba", "native", "a state besides keys", "prefix cache")],
)
def test_one_line_says_why_and_what_it_costs(model_type, slower, cause, cost, tmp_path, load, capsys):
    handle = load(sweep.save(sweep.build(model_type), tmp_path))
    (line,) = notices(capsys)
    assert cause in handle.runner_reason
    assert all(part in line for part in (f"runs on {slower}", handle.runner_reason, cost))


def test_nothing_is_said_of_fused_or_of_a_runner_that_was_asked_for(tiny_folder, load, capsys):
    assert load(tiny_folder, runner="fused").runner_reason is None
    assert load(tiny_folder, runner="paged").runner_reason == "runner='paged' was asked for"
    assert not notices(capsys)


@pytest.mark.parametrize(("family", "successor"), [("phi3", "paged"), ("gemma2", "paged"), ("lfm2", "native")])
def test_a_hook_after_the_load_hands_over_with_the_unfinished_requests(family, successor, tmp_path, load, capsys):
    folder = save_model(tmp_path / "base", family, **copy.deepcopy(SETTINGS[family]))
    model = reference_model(folder, attn_implementation="eager")  # in older releases, sdpa leaves out the soft cap
    adapted = adapt(folder, tmp_path / "adapter", r=3)
    handle = load(model, tokenizer=folder)
    handle.load_lora("a", tmp_path / "adapter")
    fused = runner_of(handle)
    with Gate(handle) as gate:
        unfinished = handle.submit(random_tokens(30), **SCORED)
        gate.wait()
        gate.step(3)
        idle_hook = model.model.layers[0].register_forward_hook(lambda *_: None)
        handle.update_weights()
    assert (handle.runner, "layers.0" in handle.runner_reason, len(notices(capsys))) == (successor, True, 1)
    assert_matches_transformers(model, unfinished.result())
    assert fused._weights is None
    if successor == "paged":
        assert_serves(handle, adapted, lora="a")
    else:
        with pytest.raises(sideloop.EngineError, match="native runner lacks LoRA"):
            handle.generate(PROMPT, lora="a")
    idle_hook.remove()
    model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    assert_serves(handle, model)


def test_closing_right_after_a_handover_ends_both_runners(tiny_folder):
    model = reference_model(tiny_folder)
    with sideloop.load(model, tokenizer=tiny_folder) as handle:
        fused, stream = runner_of(handle), handle.stream([5], **ENDLESS)
        model.lm_head.register_forward_hook(lambda *_: None)
        handle.update_weights()
        paged = runner_of(handle)
    with pytest.raises(sideloop.ClosedError):
        stream.result()
    eventually(lambda: (fused._weights, paged._backend) == (None, None))


def test_a_live_model_with_a_window_gets_a_context_that_its_successor_can_hold(tmp_path, load):
    model = reference_model(save_model(tmp_path, "mistral", sliding_window=20))
    handle = load(model, tokenizer=tmp_path, kv_cache_memory_bytes=160 * 384, max_num_batched_tokens=32)
    assert (handle.runner, handle.max_model_len) == ("fused", 160)
    model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    assert_serves(handle, model)


def test_embedding_is_refused_by_name_once_native_has_taken_over(tmp_path, load):
    handle = load(model := reference_model(save_model(tmp_path, "lfm2", **SETTINGS["lfm2"])), tokenizer=tmp_path)
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(sideloop.InvalidRequestError, match="native runner lacks embed"):
        handle.embed(["Hi"])


def test_a_hook_on_all_modules_keeps_a_live_model_off_fused(tiny_folder, load):
    model = reference_model(tiny_folder)
    with register_module_forward_hook(lambda module, _, output: -output if isinstance(module, Embedding) else None):
        handle = load(model, tokenizer=tiny_folder)
        assert "all modules" in handle.runner_reason
        assert_serves(handle, model)


def test_a_spare_tensor_or_a_cache_that_fits_only_in_16_bits_goes_to_paged(folder, load):
    tight = load(folder, dtype="bfloat16", max_model_len=160, kv_cache_memory_bytes=160 * 192)
    assert (tight.runner, "16 bits" in tight.runner_reason) == ("paged", True)
    spare = {"model.layers.0.self_attn.k_scale": torch.ones(1)}
    save_file(load_file(folder / "model.safetensors") | spare, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    assert "k_scale" in load(folder).runner_reason
