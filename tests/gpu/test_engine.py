"""Tiny models from end to end through the Triton kernels, and on a GPU through CUDA graphs too."""

import copy
import gc
import importlib.util
import threading
import warnings

import pytest
import torch

from both_runners import assert_adapters_share_a_replay, assert_serves
from sideloop_engine.loading.gpu_memory import peak_bytes
from sideloop_engine.runners.paged import graphs
from sideloop_engine.runners.paged.forward import torch_attention
from sideloop_engine.runners.paged.packing import Packing
from support import DEADLINE, ENDLESS, Gate, random_tokens, reference_model, runner_of
from tiny import save_model

pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = [
    pytest.mark.filterwarnings("error:.*(Triton kernels|CUDA graphs) are not used"),
    pytest.mark.usefixtures("graphs"),
]

SCORED = {"max_tokens": 4, "ignore_eos": True, "logprobs": 20}
SMALL = {"runner": "paged", "max_num_seqs": 4, "kv_cache_memory_bytes": 2**22}
MODELS = {
    "qwen3": (
        "SpecForward",
        {"head_dim": 24, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0},
    ),
    "granitemoehybrid": (
        "SpecForward",
        {"layer_types": ["attention"], "num_hidden_layers": 1, "num_local_experts": 0, "shared_intermediate_size": 70}
        | {"mamba_n_heads": 4, "embedding_multiplier": 12, "residual_multiplier": 0.3, "logits_scaling": 3},
    ),
    "phi3": ("SpecForward", {"num_hidden_layers": 1, "pad_token_id": 0}),
    "smollm3": ("SpecForward", {"no_rope_layers": [1, 0], "pad_token_id": 0}),
    "gemma2": (
        "StockForward",
        {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 0.3, "num_hidden_layers": 1},
    ),
}


def paged_model(handle):
    return runner_of(handle)._backend._model


@pytest.mark.parametrize("family", MODELS)
def test_a_tiny_model_matches_transformers(family, device, tmp_path, load, replays):
    forward, settings = MODELS[family]
    handle = load(save_model(tmp_path, family, **settings), device=device, **SMALL)
    assert type(paged_model(handle).forward).__name__ == forward
    assert getattr(paged_model(handle).forward, "attention_for", None) is not torch_attention
    replays.clear()
    assert_serves(handle, reference_model(tmp_path))
    assert 3 in replays  # padded to a bucket of 4


def test_an_image_and_the_positions_after_it_reach_the_kernels_and_the_graphs(device, tmp_path, load, replays):
    pytest.importorskip("PIL")
    import tiny_vision

    tiny = tiny_vision.TinyVision(tmp_path, "qwen2_vl", num_hidden_layers=1)
    handle, messages = load(tmp_path, device=device, **SMALL), [tiny_vision.turn(tiny_vision.noise(24, 16))]
    replays.clear()
    tiny_vision.assert_matches_transformers(tiny.model, tiny.processor, messages, handle.generate(messages, **SCORED))
    assert (type(paged_model(handle).forward).__name__, replays) == ("SpecForward", [1, 1, 1])


def test_float16_goes_through_the_kernels_and_the_graphs(device, one_layer, load, replays):
    handle = load(one_layer, device=device, dtype="float16", **SMALL)
    replays.clear()
    output = handle.generate(prompt := random_tokens(9), **SCORED)
    assert (type(paged_model(handle).forward).__name__, replays) == ("SpecForward", [1, 1, 1])
    exact = reference_model(one_layer)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    assert all(abs(entry.logprob - exact[token]) < 0.05 for token, entry in output.logprobs[0].items())


@pytest.fixture
def one_layer(tmp_path):
    return save_model(tmp_path, num_hidden_layers=1)


def test_adapters_scores_embeddings_and_constraints_share_steps(device, one_layer, load, replays):
    pytest.importorskip("peft")
    handle, base = load(one_layer, device=device, **SMALL), reference_model(one_layer)
    assert_adapters_share_a_replay(handle, one_layer, replays, ["v_proj", "up_proj"])
    tokens = torch.tensor([[5, 6, 7]])
    with torch.no_grad():
        logprob, states = base(tokens).logits[0, 1].log_softmax(-1)[7].item(), base.model(tokens).last_hidden_state
    assert handle.score([5, 6], [[7]])[0].logprob == pytest.approx(logprob, abs=1e-3)
    assert handle.embed(tokens.tolist()) == pytest.approx(states.mean(1).numpy(), abs=1e-3)
    if importlib.util.find_spec("llguidance"):
        assert handle.generate([5], choices=["the", "dog"]).text in ("the", "dog")


@pytest.mark.parametrize("broken", ["check.swiglu", "swiglu"], ids=["alone", "only in the model"])
def test_a_wrong_kernel_falls_back_to_torch_with_a_warning(device, one_layer, load, monkeypatch, broken):
    monkeypatch.setattr(f"sideloop_kernels.cuda.{broken}", lambda gate, up: gate * up)
    with pytest.warns(RuntimeWarning, match="Triton kernels are not used.*disagree"):
        handle = load(one_layer, device=device, **SMALL)
    assert paged_model(handle).forward.attention_for is torch_attention
    assert_serves(handle, reference_model(one_layer))


def test_a_wrong_replay_falls_back_to_launches_with_a_warning(device, one_layer, load, monkeypatch, replays):
    monkeypatch.setattr(graphs.Recorder, "capture", lambda self, work: lambda: None)
    with pytest.warns(RuntimeWarning, match="CUDA graphs are not used.*disagrees"):
        handle = load(one_layer, device=device, **SMALL)
    replays.clear()
    assert_serves(handle, reference_model(one_layer), [5])
    assert not replays


def test_a_model_that_asks_the_device_for_a_value_is_not_captured(device, tmp_path, load, replays):
    rope = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}
    handle = load(save_model(tmp_path, num_hidden_layers=1, rope_parameters=rope), device=device, **SMALL)
    assert_serves(handle, reference_model(tmp_path), [5])
    assert not replays


def test_requests_beyond_the_graphs_that_fit_are_launched(device, one_layer, load, monkeypatch, replays):
    handle, capture, refusals = load(one_layer, device=device, **SMALL), graphs.Recorder.capture, [True]

    def largest_does_not_fit(self, work):
        if refusals and refusals.pop():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return capture(self, work)

    monkeypatch.setattr(graphs.Recorder, "capture", largest_does_not_fit)
    handle.sleep()
    replays.clear()
    with pytest.warns(RuntimeWarning, match="no room for a CUDA graph of 4 requests"):
        assert_serves(handle, reference_model(one_layer))
    assert max(replays) == 2


def test_the_kernels_steps_can_be_measured(device, one_layer, load):
    model = paged_model(load(one_layer, device=device, **SMALL))
    with torch.inference_mode():
        inputs = Packing([], 16, padded_rows=4).upload(model.layout.device)
        peak = peak_bytes(model.layout.device, lambda: model.forward(inputs, model.layout.allocate(1)))
    assert peak > 4 * 4 * model.vocab_size


@needs_gpu
def test_replays_write_to_no_memory_that_the_users_compiled_model_has_freed(tmp_path, load):
    folder = save_model(tmp_path, num_hidden_layers=1, hidden_size=256, intermediate_size=2**14, spread=0.03)
    handle = load(folder, **SMALL)  # the long product is split, and that takes a workspace
    layer = torch.compile(torch.nn.Linear(64, 64).cuda(), mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):
            layer(torch.ones(8, 64, device="cuda"))
    torch.cuda.empty_cache()
    users = [torch.ones(2**23, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert_serves(handle, reference_model(folder))
    assert all(tensor.eq(1).all() for tensor in users)


@needs_gpu
def test_no_graph_holds_the_workspace_that_its_warm_up_took():
    x, out = torch.ones(64, 64, device="cuda"), torch.empty(64, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.mm(x, x, out=out)
        graph = graphs.Recorder(x.device).capture(lambda: torch.mm(x, x, out=out)).__self__
    segments = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == tuple(graph.pool())]
    assert sum(segment["total_size"] for segment in segments) > 2 * 2**20  # the step allocates nothing else


@needs_gpu
def test_a_dead_graph_is_not_collected_within_a_capture():
    x, thresholds = torch.zeros(1, device="cuda"), gc.get_threshold()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        cycle = [graphs.Recorder(x.device).capture(lambda: x.add_(1))]
        cycle.append(cycle)
        held = [cycle]
        del cycle

        def work():
            held.clear()
            gc.set_threshold(1, 1, 1)
            held.extend([] for _ in range(10**6))
            x.add_(2)

        try:
            graphs.Recorder(x.device).capture(work)()
        finally:
            gc.set_threshold(*thresholds)
        assert x.item() == 2


@needs_gpu
def test_the_share_of_memory_holds_through_the_largest_step(tmp_path, load):
    folder = save_model(tmp_path, hidden_size=1024, intermediate_size=8192, vocab_size=2**16, spread=0.02)
    idle = torch.empty(torch.cuda.mem_get_info()[0] // 4 * 3, dtype=torch.uint8, device="cuda")
    del idle  # torch keeps it, and it is free all the same
    peak, before = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    handle, total = load(folder, runner="paged", gpu_memory_utilization=0.5), torch.cuda.mem_get_info()[1]
    assert torch.cuda.max_memory_allocated() >= peak
    torch.cuda.reset_peak_memory_stats()
    with Gate(handle):
        futures = [handle.submit(random_tokens(400, i), top_p=0.9, prompt_logprobs=1, **SCORED) for i in range(256)]
    assert all(future.result().finished for future in futures)
    assert 0.25 * total < torch.cuda.max_memory_allocated() - before < 0.5 * total


@needs_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_captured_experts_take_no_copy_of_their_weights_for_each_token(tmp_path, load, dtype):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_local_experts": 4, "num_hidden_layers": 1}
    folder = save_model(tmp_path, "mixtral", dtype=torch.bfloat16, spread=0.02, **sizes)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Triton kernels are not used.*lacks bfloat16")
        handle = load(folder, dtype=dtype, **SMALL | {"max_num_seqs": 256})
    assert handle.generate([5], **SCORED).finished
    assert torch.cuda.max_memory_allocated() - before < 2 * 2**30  # copies for 256 tokens would take 12 GiB


@needs_gpu
@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "mixtral", "deepseek_v3", "mamba", "bloom"])
def test_other_architectures(family, tmp_path, load):
    import sweep

    model = sweep.build(family)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA graphs are not used")  # experts may need the host
        handle = load(sweep.save(model, tmp_path), max_num_batched_tokens=24, kv_cache_memory_bytes=2**24)
    assert handle.device == "cuda:0"
    assert sweep.largest_error(handle, sweep.own_replies(model)) < sweep.TOLERANCE


@needs_gpu
@pytest.mark.parametrize(("capability", "dtype"), [(None, None), ((7, 5), torch.float16)])
def test_a_bfloat16_checkpoint(tmp_path, load, monkeypatch, capability, dtype):
    save_model(tmp_path, dtype=torch.bfloat16)
    if capability:
        monkeypatch.setattr("sideloop_engine.modules.devices.torch.cuda.get_device_capability", lambda *_: capability)
    handle = load(tmp_path, **SMALL)
    native = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    assert paged_model(handle).model_copy.dtype == (dtype or native)
    output = handle.generate(random_tokens(50), **SCORED)
    logprobs = reference_model(tmp_path)(torch.tensor([output.prompt_token_ids])).logits[0, -1].log_softmax(-1)
    assert all(abs(entry.logprob - logprobs[token]) < 0.25 for token, entry in output.logprobs[0].items())


@needs_gpu
def test_a_step_waits_for_the_device_once(one_layer, load):
    handle, settings = load(one_layer, **SMALL), {"top_p": 0.9, "repetition_penalty": 1.1, "logit_bias": {5: 1}}
    handle.generate([5, 6], **SCORED, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            handle.generate([7, 8], **SCORED, **settings)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == SCORED["max_tokens"]


@needs_gpu
@pytest.mark.parametrize("runner", ["paged", "cuda"])
def test_training_goes_on_beside_captures_and_replies(one_layer, load, runner):
    model, batch = reference_model(one_layer).cuda().train(), torch.tensor([random_tokens(24)]).cuda()
    optimizer, stop, steps = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), threading.Event(), []

    def train():
        while not stop.is_set():
            torch.nn.functional.dropout(model(batch).logits).square().mean().backward()
            optimizer.step()
            steps.append(optimizer.zero_grad())
        steps.append("ended")

    handle, trainer = load(model, tokenizer=one_layer, **SMALL | {"runner": runner}), threading.Thread(target=train)
    trainer.start()
    for _ in range(5):
        handle.sleep()  # so that the next request captures again
        with handle.stream("Hi", **ENDLESS) as stream:
            next(stream)
    stop.set()
    trainer.join(DEADLINE)
    assert steps[0] is None
    assert steps[-1] == "ended"
    assert_serves(handle, copy.deepcopy(model).cpu().eval())


@needs_gpu
@pytest.mark.parametrize("runner", ["paged", "cuda"])
def test_the_default_cache_leaves_room_and_sleep_and_close_give_it_back(tmp_path, load, runner):
    folder = save_model(tmp_path, hidden_size=1024, max_position_embeddings=2**17)
    before, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    handle = load(folder, runner=runner)
    awake = torch.cuda.memory_allocated() - before
    assert 0.1 * free < awake < 0.3 * free
    for give_back in (handle.sleep, handle.close):
        assert handle.generate("Hi", max_tokens=3).finished
        give_back()
        assert torch.cuda.memory_allocated() - before < awake / 8  # cuBLAS keeps its workspaces
