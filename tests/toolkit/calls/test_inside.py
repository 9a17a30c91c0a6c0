"""Hidden states, steering and the lens, against forward hooks on the transformers model."""

import asyncio
import contextlib
import copy
import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import architectures
import sideloop
from sideloop import Steering
from sideloop_engine.modules.staging import find_layers
from sideloop_engine.scheduling.scheduler import Scheduler
from support import Gate, eventually, gist, inject, random_tokens, reference_model, share, slow
from tiny import make_tokenizer, save_model
from tiny_families import SETTINGS, VARIANTS
from tiny_lora import adapt
from tiny_vision import TinyVision, disc, turn

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 12, "logprobs": 2}
PROMPT = random_tokens(45)


def vector(seed, width=48):
    return np.random.default_rng(seed).normal(size=width).astype(np.float32)


def hooked(model, tokens, steer=None):
    """Every block's output, and the logits."""
    states = []

    def hook(module, arguments, output):
        hidden = output[0] if isinstance(output, tuple) else output
        for layer, added in steer.vectors.items() if steer else ():
            hidden = hidden + torch.tensor(added) * (layer % len(layers) == len(states))
        states.append(hidden[0].numpy())
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for layer in (layers := find_layers(model)[1]):
            hooks.enter_context(layer.register_forward_hook(hook))
        return states, model(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_close(ours, theirs):
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=3e-4 * np.abs(theirs).max())


def assert_as_hooks_would(model, output, steer=None):
    states, logits = hooked(model, output.prompt_token_ids + output.token_ids[:-1], steer)
    assert output.token_ids == logits[len(output.prompt_token_ids) - 1 :].argmax(-1).tolist()
    for layer, rows in output.hidden_states.items():
        assert_close(rows, states[layer])


def assert_all_three_work(handle, model):
    width = handle.hidden_size
    steer = Steering(vector(1, width) / 4, 0) + Steering(vector(2, width) / 4, -1)
    assert_as_hooks_would(model, handle.generate(PROMPT, hidden_states=[0, -1], steer=steer, **GREEDY), steer)
    states, logits = hooked(model, PROMPT)
    assert_close(handle.hidden_states([PROMPT], [1], "mean")[1][0], states[1].mean(0))
    assert_close(handle.lens(PROMPT, 3).top_probs[-1], logits.softmax(-1).topk(3).values.numpy())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("inside"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def model(folder):
    return reference_model(folder)


@pytest.fixture(scope="module", params=["fused", "paged", "native"])
def handle(folder, request):
    yield from share(folder, runner=request.param, max_num_batched_tokens=20)


def test_a_requests_states_are_whole_whatever_the_prefix_cache_holds(handle, model):
    plain = handle.generate(PROMPT, **GREEDY)
    output = handle.generate(PROMPT, hidden_states=[1, -1, 2], **GREEDY)
    assert (plain.hidden_states, list(output.hidden_states)) == (None, [1, -1, 2])
    assert output.hidden_states[1].shape == (45 + 11, 48)
    assert_as_hooks_would(model, output)
    for stored in (sideloop.RequestOutput.from_dict(json.loads(json.dumps(output.to_dict()))), copy.deepcopy(output)):
        assert np.array_equal(stored.hidden_states[-1], output.hidden_states[2])


@pytest.mark.parametrize("pooling", ["last", "mean", None])
def test_pooled_states(handle, model, pooling):
    prompts = [PROMPT, PROMPT[:40], [5], PROMPT]
    found = handle.hidden_states(prompts, layers=[0, -1], pooling=pooling)
    for layer in (0, -1):
        for ours, prompt in zip(found[layer], prompts, strict=True):
            rows = hooked(model, prompt)[0][layer]
            assert_close(ours, {"last": rows[-1], "mean": rows.mean(0), None: rows}[pooling])
    assert pooling is None or found[0].shape == (4, 48)


def test_steered_and_plain_requests_share_a_step_and_no_cache_block(handle, model):
    steers = [None, Steering(vector(1), 1), [Steering(vector(1), -2), Steering(vector(2), 1), Steering(vector(3), 2)]]
    alone = handle.generate(PROMPT, **GREEDY)
    with Gate(handle) as gate:
        streams = [handle.stream(PROMPT, steer=steer, hidden_states=[0, 1, 2], **GREEDY) for steer in steers]
        plain = handle.stream(PROMPT, **GREEDY)
        gate.open()
        outputs = [stream.result() for stream in streams]
        plain.result()
    assert any({bool(chunk.steering) for chunk in plan} == {True, False} for plan in gate.plans)
    for output, steer in zip(outputs, [None, steers[1], sum(steers[2])], strict=True):
        assert_as_hooks_would(model, output, steer)
        assert handle.generate(PROMPT, steer=steer, **GREEDY).token_ids == output.token_ids
    assert len({tuple(output.token_ids) for output in outputs}) == 3
    if handle.runner == "fused":
        assert gist(plain.result()) == gist(outputs[0]) == gist(alone)


def test_steering_is_the_difference_of_the_means_and_reaches_scoring(handle, model):
    positive, negative = [PROMPT, PROMPT[:9]], [PROMPT[5:], [7], [8, 9]]
    steer = asyncio.run(handle.asteering(positive, negative, layer=1))
    means = [np.mean([hooked(model, prompt)[0][1][-1] for prompt in side], 0) for side in (positive, negative)]
    assert steer.layer == 1
    assert_close(steer.vector, means[0] - means[1])
    expected = hooked(model, PROMPT, steer)[1][-1].log_softmax(-1)[70]
    assert handle.score(PROMPT, [[70]], steer=steer)[0].logprob == pytest.approx(float(expected), abs=1e-3)


def test_the_lens_puts_each_layer_through_the_final_norm_and_the_head(handle, model):
    steer = Steering(vector(1), 1)
    with handle.stream([0] * 40, **GREEDY | {"max_tokens": 100}) as beside:
        lens = handle.lens(PROMPT, top_k=4, steer=steer)
        assert beside.result().token_ids == handle.generate([0] * 40, **GREEDY | {"max_tokens": 100}).token_ids
    with torch.no_grad():
        expected = model.lm_head(model.model.norm(torch.tensor(np.array(hooked(model, PROMPT, steer)[0]))))
    top = expected.softmax(-1).topk(4)
    assert (lens.token_ids, lens.top_ids.tolist()) == (PROMPT, top.indices.tolist())
    assert_close(lens.top_probs, top.values.numpy())
    table = lens.to_pandas()
    assert len(table) == 3 * 45 * 4
    assert table.query("layer == 2 and position == 7 and rank == 2").token_id.item() == top.indices[2, 7, 1]
    assert_as_hooks_would(model, handle.generate([0] * 70, hidden_states=[0], **GREEDY))


def test_a_lens_that_is_preempted_is_the_same(handle, monkeypatch):
    expected, schedule, preempted = handle.lens(PROMPT), Scheduler.schedule, []

    def preempt_once(scheduler, budget, *arguments, **keywords):
        if not preempted and any(job.unreported and job.num_computed % 16 for job in scheduler.running):
            while scheduler.running:
                preempted.append(scheduler._preempt_last())
        return schedule(scheduler, (lambda *_: 7) if preempted else budget, *arguments, **keywords)

    monkeypatch.setattr(Scheduler, "schedule", preempt_once)
    assert_close(handle.lens(PROMPT).top_probs, expected.top_probs)
    assert preempted


def test_a_lens_leaves_a_chats_history_in_the_prefix_cache(folder, load):
    handle = load(folder, max_model_len=128, max_num_seqs=1, kv_cache_memory_bytes=256 * 3 * 48 * 4)
    handle.generate(PROMPT, max_tokens=1)
    handle.lens([7] * 100)
    assert handle.generate(PROMPT, max_tokens=1).num_cached_tokens == 32


def test_the_lens_shows_text_as_text(tiny):
    html = tiny.lens("<b>x", raw=True)._repr_html_()
    assert "<b>" not in html
    assert html.count("<td") == 2 * len(tiny.tokenizer.encode("<b>x"))


@pytest.mark.parametrize("runner", ["fused", slow("paged"), slow("native")])
def test_preemption_speculation_and_a_retried_step_lose_no_row(folder, model, load, runner, monkeypatch):
    preempt, preempted = Scheduler._preempt_last, []
    monkeypatch.setattr(Scheduler, "_preempt_last", lambda scheduler: preempted.append(preempt(scheduler)))
    handle = load(folder, runner=runner, max_model_len=128, kv_cache_memory_bytes=150 * 3 * 48 * 4)
    plans, steer = [], Steering(vector(1) / 9, 0)

    def fail_now_and_then(plan):
        plans.append(plan)
        if len(plans) % 7 == 0 and len(plan) > 1:
            raise RuntimeError

    inject(handle, fail_now_and_then)
    settings = GREEDY | {"max_tokens": 80, "hidden_states": [0, -1], "steer": steer}
    outputs = [future.result() for future in [handle.submit(PROMPT[i : i + 30], **settings) for i in range(4)]]
    for output in outputs:
        assert_as_hooks_would(model, output, steer)
    assert preempted
    if runner == "fused":
        looping = handle.generate([70, 71] * 9, allowed_token_ids=[70, 71], **settings | {"repetition_penalty": 1.01})
        assert any(chunk.verifications or chunk.extra_passes for plan in plans for chunk in plan)
        whole = handle.hidden_states([looping.prompt_token_ids + looping.token_ids[:-1]], [-1], None, steer=steer)
        assert np.array_equal(whole[-1][0], looping.hidden_states[-1])


def test_states_are_the_same_bits_however_a_prompt_is_cut_or_guessed(folder, load):
    prompt, found = [70, 71, 72] * 15, []
    for size, speculative in ((7, True), (512, False), (512, True)):
        handle = load(folder, max_num_batched_tokens=size, speculative=speculative)
        handle.generate(PROMPT, **GREEDY)  # from which it learns what guessing is worth
        output = handle.generate(prompt, hidden_states=[1], allowed_token_ids=[70, 71], **GREEDY | {"max_tokens": 99})
        found.append((handle.hidden_states([prompt], [1], "mean")[1].tobytes(), output.hidden_states[1].tobytes()))
    assert len(set(found)) == 1


def test_each_sample_of_an_adapted_and_started_reply_has_its_own_rows(tiny_folder, load, tmp_path):
    adapted, handle = adapt(tiny_folder, tmp_path), load(tiny_folder, max_num_batched_tokens=20)
    settings = {"lora": tmp_path, "steer": (steer := Steering(vector(1) / 4, 0)), "hidden_states": [0, -1]}
    output = handle.generate(PROMPT, n=3, reply_start=[70, 71, 72], temperature=1, seed=0, max_tokens=9, **settings)
    assert len({tuple(completion.token_ids) for completion in output.outputs}) == 3
    for completion in output.outputs:
        states = hooked(adapted, PROMPT + completion.token_ids[:-1], steer)[0]
        for layer, rows in completion.hidden_states.items():
            assert_close(rows, states[layer])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "successor"), [("llama", "paged"), ("lfm2", "native")])
def test_a_handover_loses_no_row_and_the_live_model_is_never_steered(tmp_path, load, family, successor):
    model = reference_model(save_model(tmp_path, family, **copy.deepcopy(SETTINGS.get(family, {}))))
    handle = load(model, tokenizer=tmp_path)
    steer, hooks_seen = Steering(vector(1, handle.hidden_size) / 4, 0), set()
    with Gate(handle) as gate:
        unfinished = handle.submit(PROMPT, hidden_states=[0, -1], steer=steer, **GREEDY)
        gate.wait()
        gate.step(3)
        own = model.model.layers[0]
        hook = own.register_forward_hook(lambda *_: hooks_seen.add(len(own._forward_hooks)))
        handle.update_weights()
    output = unfinished.result()
    assert (handle.runner, hooks_seen) == (successor, {1})
    hook.remove()
    assert_as_hooks_would(model, output, steer)


def test_a_cancelled_request_has_the_rows_of_its_tokens(tiny):
    with tiny.stream(PROMPT, hidden_states=[0], ignore_eos=True, max_tokens=10**5) as stream:
        eventually(lambda: len(stream.snapshot().token_ids) > 5)
        assert stream.snapshot().hidden_states is None
    assert len(stream.result().hidden_states[0]) == 45 + len(stream.result().token_ids) - 1
    with Gate(tiny), tiny.stream(PROMPT, hidden_states=[0]) as stream:
        stream.cancel()
    assert stream.result().hidden_states[0].shape == (0, 48)


def test_a_checkpoint_knows_a_steering_by_its_values(tiny, tmp_path):
    def rows_computed(**settings):
        before = tiny.stats().generated_tokens
        batch = tiny.batch(["Hi"], max_tokens=1, checkpoint=tmp_path / "run.jsonl", progress=False, **settings)
        return batch.results() and tiny.stats().generated_tokens - before

    steer = Steering(vector(1), 1)
    steers = [None, [], 0 * steer, steer, Steering(vector(1), -1), 2 * steer, [steer, steer]]
    assert [rows_computed(steer=each) for each in steers] == [1, 0, 0, 1, 0, 1, 0]
    assert [rows_computed(hidden_states=[0]) for _ in range(2)] == [1, 0]


def test_steerings_scale_add_and_save(tmp_path):
    a, b = Steering(torch.tensor(vector(1), requires_grad=True), layer=3), Steering(list(vector(2)), layer=-1)
    total = sum([np.float32(2) * a, -a / 2, b * torch.tensor(3)]) - b
    total.save(tmp_path / "steer.safetensors")
    for same in (total, Steering.load(tmp_path / "steer.safetensors"), pickle.loads(pickle.dumps(total))):
        assert list(same.vectors) == [-1, 3]
        np.testing.assert_allclose([same.vectors[3], same.vectors[-1]], [1.5 * vector(1), 2 * vector(2)], rtol=1e-6)
        assert not same.vectors[3].flags.writeable
    save_file({"weight": vector(1)}, tmp_path / "other.safetensors")
    (tmp_path / "text").write_text("Hello")
    for name in ("other.safetensors", "text"):
        with pytest.raises(sideloop.InvalidRequestError, match=name):
            Steering.load(tmp_path / name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: h.generate("Hi", hidden_states=[2]), "hidden_states is 2, and this model's layers are 0 to 1"),
        (lambda h: h.generate("Hi", hidden_states=True), "a list of layers"),
        (lambda h: h.hidden_states(["Hi"], layers=[-3]), "layers is -3"),
        (lambda h: h.hidden_states("Hi"), "a list of prompts"),
        (lambda h: h.hidden_states(["Hi", None]), r"prompts\[1\]"),
        (lambda h: h.hidden_states(["Hi"], pooling="max"), "pooling"),
        (lambda h: h.steering(["Hi"], [], layer=0), "negative"),
        (lambda h: h.batch(["Hi"], steer=Steering(vector(1), 2)), "steer's layer is 2"),
        (lambda h: h.embed(["Hi"], steer=Steering(vector(1, 47), 0)), "width 47, and this model's hidden size is 48"),
        (lambda h: h.generate("Hi", steer=vector(1)), "sideloop.Steering"),
        (lambda h: Steering([1, float("nan")], 0), "finite"),
        (lambda h: Steering([1e30], 0) * 1e30, "finite"),
        (lambda h: Steering(np.ones((2, 3)), 0), r"shape \(2, 3\)"),
        (lambda h: Steering("abc", 0), "numbers"),
        (lambda h: h.lens([5] * 2000), "a lens takes 1,024"),
        (lambda h: h.lens("Hi", top_k=0), "top_k"),
    ],
)
def test_what_is_wrong_is_refused_by_name(tiny, call, message):
    with pytest.raises(sideloop.InvalidRequestError, match=message):
        call(tiny)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (slow if name not in ("gemma4_text", "granitemoe") else pytest.param)(*case)
        for name, case in ({name: (name, settings) for name, settings in SETTINGS.items()} | VARIANTS).items()
    ],
)
def test_every_family_on_fused(tmp_path, load, family, settings):
    folder = save_model(tmp_path, family, **copy.deepcopy(settings))
    assert_all_three_work(load(folder, runner="fused", max_num_batched_tokens=32), reference_model(folder))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt2", "opt", "bloom", "falcon", "cohere", "mamba", "mamba2", "rwkv", "jamba"])
def test_other_architectures(load, model_type):
    model = architectures.build(model_type)
    assert_all_three_work(load(model, tokenizer=make_tokenizer(), max_num_batched_tokens=32), model)


@pytest.mark.slow
def test_prompts_with_pictures(tmp_path, load):
    handle = load(TinyVision(tmp_path, "llava").folder)
    prompts = ["Hi", [turn(disc("red"), "Hi")], [turn(disc("blue"), "Hi")], "Bye"]
    for ours, prompt in zip(handle.hidden_states(prompts)[-1], prompts, strict=True):
        assert np.array_equal(ours, handle.generate(prompt, hidden_states=[-1], max_tokens=1).hidden_states[-1][-1])
    assert handle.lens(prompts[1]).top_ids[-1, -1, 0] == handle.generate(prompts[1], **GREEDY).token_ids[0]


@pytest.mark.slow
def test_a_pipeline_refuses_all_of_it(folder, load):
    handle = load(folder, pipeline_parallel_size=2)
    for name, call in {
        "hidden_states": lambda: handle.generate("Hi", hidden_states=[0]),
        "steer": lambda: handle.score("Hi", ["a"], steer=Steering(vector(1), 0)),
        "lens": lambda: handle.lens("Hi"),
    }.items():
        with pytest.raises(sideloop.InvalidRequestError, match=f"{name} cannot.*pipeline_parallel_size"):
            call()
