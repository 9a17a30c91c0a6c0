"""Adapters per request, against PEFT."""

import asyncio
import gc
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

import sideloop
import sweep
from sideloop._calls.saved_rows import SavedRows
from sideloop_engine.adapters import extraction
from support import DEADLINE, ENDLESS, SMOL, Gate, assert_matches_transformers, reference_model
from tiny import edit_json, save_model
from tiny_lora import PROMPT, SCORED, adapt, assert_serves


@pytest.fixture(params=["fused", "paged"])
def runner(request):
    return request.param


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


OPTIONS = [
    {"r": 1, "lora_alpha": 3, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
    {"r": 256, "use_rslora": True, "init_lora_weights": "gaussian"},
    {"r": 17, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": 1, "layers_pattern": "layers"},
    {"rank_pattern": {"q_proj": 9, r"^model\.layers\.1\.mlp\.down_proj": 2}, "alpha_pattern": {"v_proj": 30}},
    {"target_modules": r".*\.0\.self_attn\.._proj", "exclude_modules": ["o_proj"], "init_lora_weights": "orthogonal"},
]


def test_adapters_of_every_kind_and_the_base_model_share_one_step(base, tmp_path, load):
    handle, paths = load(base), [tmp_path / f"adapter {i}" for i in range(len(OPTIONS))]
    models = [adapt(base, path, **options) for path, options in zip(paths, OPTIONS, strict=True)]
    handle.load_lora("named", paths[0])
    asyncio.run(handle.aload_lora("live", models[1]))
    loras = [
        "named",
        "live",
        paths[2],
        str(paths[3]),
        sideloop.LoRARequest("any", 1, str(paths[4])),
        None,
        "named",
        False,
    ]
    models += [reference_model(base), models[0], reference_model(base)]
    with Gate(handle) as gate:
        futures = [handle.submit(PROMPT[: 33 + i], lora=lora, **SCORED) for i, lora in enumerate(loras)]
        gate.open()
        outputs = [future.result() for future in futures]
    for model, output in zip(models, outputs, strict=True):
        assert_matches_transformers(model, output)
    assert max(len({chunk.adapter for chunk in plan}) for plan in gate.plans) == 6
    assert handle.loras == ["named", "live"]
    if handle.runner == "fused":
        alone = load(base, num_threads=1, max_num_batched_tokens=7).generate(PROMPT[:34], lora=paths[1], **SCORED)
        assert alone.logprobs == outputs[1].logprobs


@pytest.mark.parametrize("runner", ["auto"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "targets"), [("gpt2", "all-linear"), ("mixtral", ["q_proj"]), ("opt", "all-linear")]
)
def test_other_architectures(family, targets, tmp_path, load, runner):
    folder = sweep.save(sweep.build(family), tmp_path / "base")
    assert_serves(
        load(folder, runner="paged"),
        adapt(folder, tmp_path / "adapter", target_modules=targets),
        lora=tmp_path / "adapter",
    )


@pytest.mark.slow
def test_smollm(tmp_path, load):
    model = adapt(SMOL, tmp_path, r=16, lora_alpha=4)
    assert_matches_transformers(model, load(SMOL).generate("Why is the sky blue?", lora=tmp_path, **SCORED))


@pytest.mark.parametrize("how", ["name", "path", "request", "live"])
def test_an_adapter_that_was_retrained_gives_new_results_and_no_stale_prefix(base, tmp_path, load, how):
    handle = load(base)
    lora = {"path": str(tmp_path), "request": sideloop.LoRARequest("a", 1, str(tmp_path))}.get(how, "a")
    for seed in (0, 1):
        model = adapt(base, tmp_path, seed)
        if lora == "a":
            handle.load_lora("a", model if how == "live" else tmp_path)
        assert [assert_serves(handle, model, lora=lora).num_cached_tokens for _ in range(2)] == [0, 32]
    assert assert_serves(handle, reference_model(base)).num_cached_tokens == 0


def test_a_snapshot_and_a_running_request_keep_their_adapter(base, load):
    handle, model = load(base), adapt(base)
    handle.load_lora("a", model)
    for parameter in model.parameters():
        parameter.data.zero_()
    with Gate(handle):
        future = handle.submit(PROMPT, lora="a", **SCORED)
        handle.unload_lora("a")
    assert_matches_transformers(adapt(base), future.result())
    for call in (
        lambda: handle.stream("Hi", lora="a"),
        lambda: handle.unload_lora("a"),
        lambda: handle.batch([], lora="a"),
    ):
        with pytest.raises(sideloop.InvalidRequestError, match="'a'"):
            call()


@pytest.mark.parametrize("source", ["folder", "live"])
def test_an_adapter_loaded_as_the_model_is_the_default(base, tmp_path, load, source):
    model, other = adapt(base, tmp_path / "a"), adapt(base, tmp_path / "b", seed=1)
    handle = load(tmp_path / "a") if source == "folder" else load(model, tokenizer=base)
    assert_serves(handle, model)
    assert_serves(handle, reference_model(base), lora=False)
    assert_serves(handle, other, lora=tmp_path / "b")
    if source == "live":
        model.merge_adapter()
        with pytest.raises(sideloop.InvalidRequestError, match="merged"):
            handle.stream("Hi", lora=False)
    else:
        edit_json(tmp_path / "a/adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
        with pytest.raises(sideloop.LoadError, match=r"base model.*gone"):
            load(tmp_path / "a")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({name: value}, name) for name, value in {
            "use_dora": True, "lora_bias": True, "bias": "all", "modules_to_save": ["norm"], "peft_type": "IA3",
            "init_lora_weights": "pissa", "layer_replication": [[0, 1]], "trainable_token_indices": [1],
            "alora_invocation_tokens": [1], "target_parameters": ["w"], "task_type": "SEQ_CLS", "use_the_future": True,
        }.items()),
        ({"r": 8}, "rank 8"),
        ({"target_modules": ["c_attn"]}, "matches no module"),
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("runner", ["fused"])
def test_an_option_that_is_not_honoured_is_refused_by_name(base, tmp_path, load, changes, message, runner):
    adapt(base, tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(sideloop.LoadError, match=message):
        load(base).stream("Hi", lora=tmp_path)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_does_not_fit_is_an_error_and_nothing_is_lost(base, tmp_path, load):
    def refused(message, source):
        with pytest.raises(sideloop.LoadError, match=message):
            handle.load_lora("a", source)

    handle, folder, model = load(base), tmp_path / "adapter", adapt(base)
    handle.load_lora("a", model)
    for settings in ({"hidden_size": 64}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}):
        adapt(save_model(tmp_path / "other", **settings), folder, target_modules=["q_proj"])
        refused("another model", folder)
    refused("rank 257", adapt(base, folder, r=257) and folder)
    refused("lm_head", adapt(base, folder, target_modules=["lm_head"]) and folder)
    refused("use_dora", adapt(base, use_dora=True))
    refused("matches no module", reference_model(base))
    refused("no adapter_config.json", base)
    refused("PEFT folder", 5)
    adapt(base, folder)
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(dict(list(tensors.items())[1:]), path)
    refused("lacks a lora_A", folder)
    path.write_bytes(path.read_bytes()[:-9])
    refused("adapter_model.safetensors", folder)
    assert_serves(handle, model, lora="a")
    path.unlink()
    torch.save(tensors, folder / "adapter_model.bin")
    assert_serves(handle, model, lora=folder)


def test_adapters_in_memory_are_bounded(base, tmp_path, load):
    handle, paths = load(base, max_loras=2), [tmp_path / str(seed) for seed in range(4)]
    models, kept = [adapt(base, path, seed) for seed, path in enumerate(paths)], []
    gc.disable()  # nothing may depend on a collection
    try:
        for path, model in [*zip(paths, models, strict=True)] * 2:
            kept.append(handle.stream(PROMPT, lora=path, **SCORED))
            assert_matches_transformers(model, kept[-1].result())
            assert len(handle._host.model().adapters._in_memory) <= 2
        handle.load_lora("a", paths[0])
        with Gate(handle), handle.stream("Hi", lora=paths[1], **ENDLESS), pytest.raises(sideloop.OverloadedError):
            handle.stream("Hi", lora=paths[2])
        handle.sleep()
        handle.load_lora("b", paths[1])
        handle.load_lora("b", paths[2])
        with pytest.raises(sideloop.LoadError, match=r"unload_lora.*max_loras"):
            handle.load_lora("c", paths[3])
    finally:
        gc.enable()


def test_loading_an_adapter_holds_up_no_other_stream(base, tmp_path, load, monkeypatch):
    handle, model, resume, read = load(base), adapt(base, tmp_path), threading.Event(), extraction.read_files
    monkeypatch.setattr(extraction, "read_files", lambda *arguments: (resume.wait(DEADLINE), read(*arguments))[1])
    loader = threading.Thread(target=handle.load_lora, args=("a", tmp_path))
    loader.start()
    assert_serves(handle, reference_model(base))
    with pytest.raises(sideloop.RequestTimeoutError):
        handle.generate("Hi", lora=tmp_path, timeout=0.05)
    resume.set()
    loader.join(DEADLINE)
    assert_serves(handle, model, lora="a")


def test_a_checkpoint_goes_by_the_adapters_content(base, tmp_path, load):
    def tokens_generated():
        before = handle.stats().generated_tokens
        handle.batch([PROMPT], checkpoint=tmp_path / "rows.jsonl", progress=False, lora="a", **SCORED).results()
        return handle.stats().generated_tokens - before

    handle = load(base)
    for seed, expected in [(0, 8), (0, 0), (1, 8)]:
        handle.load_lora("a", adapt(base, seed=seed))
        assert tokens_generated() == expected


def test_a_row_runs_on_the_adapter_that_its_key_names(base, tmp_path, load, monkeypatch):
    def run():
        (output,) = handle.batch([PROMPT], checkpoint=tmp_path / "rows", progress=False, lora="a", **SCORED).results()
        return output

    handle, first, second = load(base), adapt(base, seed=0), adapt(base, seed=1)
    handle.load_lora("a", first)
    with monkeypatch.context() as patch:  # the name moves on between the making of the key and the row's start
        patch.setattr(SavedRows, "find", lambda *_: (handle.load_lora("a", second), ())[1])
        run()
    handle.load_lora("a", first)
    assert_matches_transformers(first, run())


@pytest.mark.parametrize("runner", ["native"])
def test_native_refuses_by_name(base, load, runner):
    with pytest.raises(sideloop.LoadError, match="native runner lacks LoRA"):
        load(base).load_lora("a", adapt(base))
    with pytest.raises(sideloop.InvalidRequestError, match="native runner lacks embed"):
        load(base).embed(["Hi"])
