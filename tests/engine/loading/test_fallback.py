"""Missing `fused`: at load, and after it."""

import copy

import pytest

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
    model, adapted = reference_model(folder), adapt(folder, tmp_path / "adapter", r=3)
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
