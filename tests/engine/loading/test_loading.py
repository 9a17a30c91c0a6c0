import socket

import pytest
import torch
from safetensors.torch import load_file, save_file

import sideloop
from sideloop_engine.system import hardware
from support import SMOL, assert_matches_transformers, reference_model, refused, run_python
from tiny import edit_json, save_model


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": -1}, "sliding_window below 1"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "attn_factor": 0.8}}, "attn_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"intermediate_size": 64}, "gate_proj.*shape"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
    ids=str,
)
def test_fused_declines_a_config_that_it_cannot_honour(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    refused(message, folder, runner="fused")


def test_a_tensor_that_would_be_ignored_is_declined(folder):
    edit_weights(folder, lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": torch.ones(100)}))
    refused("up_proj.bias", folder)


@pytest.mark.parametrize("stored", ["both", "different", "head only"])
def test_tied_embeddings_however_they_are_stored(stored, tmp_path, load):
    def change(tensors):
        embeddings = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = embeddings.flip(0) if stored == "different" else embeddings
        if stored == "head only":
            del tensors["model.embed_tokens.weight"]

    edit_weights(save_model(tmp_path, tie_word_embeddings=True), change)
    output = load(tmp_path).generate("Hello", max_tokens=5, logprobs=5)
    assert_matches_transformers(reference_model(tmp_path), output)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    refused(name, folder)


@pytest.mark.parametrize(("name", "message"), [("config.json",) * 2, ("model.safetensors",) * 2, ("tok*", "tokenizer")])
def test_a_missing_file_is_named(folder, name, message):
    for path in folder.glob(name):
        path.unlink()
    refused(message, folder)


def test_what_is_no_model(folder):
    refused("does not exist", folder / "nowhere")
    refused("is a file", folder / "config.json")
    refused("not found", "no such model")
    refused("Hub name or a folder", 42)


@pytest.mark.slow
def test_a_download_shows_progress_and_then_works_offline_and_on_a_stalled_network(tmp_path, tiny):
    code = f"import sideloop; print(sideloop.load({SMOL!r}).generate('Hi', max_tokens=3))"
    online = run_python(code, env={"HF_HOME": str(tmp_path)})
    assert "model.safetensors: 100%" in online.stderr
    offline = run_python(code, env={"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    assert offline.stderr == ""
    assert offline.stdout == online.stdout != ""

    next(tmp_path.rglob("merges.txt")).unlink()  # a file that the model can do without
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert run_python(code, env={"HF_HOME": str(tmp_path), "HF_ENDPOINT": endpoint}).stdout == online.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int3"}, "dtype.*'int3'"),
        ({"device": "tpu"}, "device.*'tpu'"),
        ({"runner": "other"}, "runner.*'other'"),
        ({"quantization": "awq"}, "quantization.*'awq'"),
        ({"num_threads": 0}, "num_threads"),
        ({"max_num_seqs": 1.5}, "max_num_seqs"),
        ({"max_model_len": 2**18}, "max_model_len.*131,072"),
        ({"kv_cache_memory_bytes": 10}, "kv_cache_memory_bytes"),
        ({"kv_cache_memory_bytes": 2**60}, "kv_cache_memory_bytes"),
        ({"kv_cache_memory_bytes": 10**5, "max_model_len": 5000}, "max_model_len=5,000 needs"),
        ({"gpu_memory_utilization": float("nan")}, "gpu_memory_utilization"),
        ({"revision": "main"}, "revision.*folder"),
        ({"tokenizer": 5}, "tokenizer"),
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_raises(tiny_folder, options, message):
    refused(message, tiny_folder, **options)


def test_a_misspelt_option_suggests_the_right_one():
    with pytest.raises(TypeError, match="'max_model_len'"):
        sideloop.load(max_model_length=5)


def test_memory_options_size_the_cache(tiny_folder, load):
    block_bytes = 16 * 2 * 2 * 2 * 12 * 4
    small = load(tiny_folder, kv_cache_memory_bytes=10 * block_bytes)
    assert (small.stats().total_blocks, small.max_model_len) == (10, 160)
    share = load(tiny_folder, gpu_memory_utilization=0.01).stats().total_blocks * block_bytes
    assert share == pytest.approx(0.01 * hardware.total_memory(), rel=0.02)


def test_container_limits_are_respected(tmp_path, monkeypatch):
    (tmp_path / "pod/box").mkdir(parents=True)
    (tmp_path / "self").write_text("0::/pod/box\n")
    (tmp_path / "pod/box/cpu.max").write_text("max 100000\n")
    (tmp_path / "pod/cpu.max").write_text("150000 100000\n")
    (tmp_path / "pod/box/memory.max").write_text("1000000\n")
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "_CGROUP_MEMBERSHIP", tmp_path / "self")
    assert (hardware.usable_cores(), hardware.total_memory()) == (1, 1_000_000)
