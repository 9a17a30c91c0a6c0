"""Against llama.cpp itself: files from its converter and quantizer, its tokenizers, and its results."""

import copy
import functools
import json
import pydoc_data.topics
import random

import numpy as np
import pytest
import torch
import transformers

import sideloop
from sideloop_engine.checkpoints.files import ModelFiles
from sideloop_engine.checkpoints.gguf.header import read_part
from sideloop_engine.families.registry import families
from sideloop_engine.loading.configs import gguf_tokenizer
from sideloop_engine.modules.gguf_source import GgufSource
from support import SMOL, assert_matches_transformers, gist, random_tokens, reference_model, run_python, runner_of
from tiny import edit_json, save_model
from tiny_families import FULL, GRANITE_4, SETTINGS, SLIDING, VARIANTS

pytestmark = pytest.mark.slow
SCORED = {"max_tokens": 8, "ignore_eos": True, "logprobs": 20, "temperature": 0}
_SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
MODELS = {name: (name, SETTINGS.get(name, {})) for name in sorted(families()) if "unified" not in name}
MODELS |= {name: VARIANTS[name] for name in ("gemma 4 with experts", "phi 3 with a window")}
MODELS |= {
    "llama 3": (
        "llama",
        {"rope_parameters": _SCALED | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
    ),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": _SCALED | {"rope_type": "yarn"}}),
    "fused tensors": ("qwen3_5_moe_text", SETTINGS["qwen3_5_moe_text"]),
}
# What a GGUF file has no place for is as in the published models.
PUBLISHED = {
    "gemma2": {"query_pre_attn_scalar": 20},
    "gemma3_text": {"query_pre_attn_scalar": 20, "num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]},
    "granitemoehybrid": GRANITE_4 | {"dtype": torch.float32, "mamba_d_head": 24},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen3_moe": {"mlp_only_layers": []},
}

# One process for them all. The converter knows a vocabulary by its hash, so it is told how ours splits text.
_CONVERT = """
    import json, runpy, sys
    source, jobs = sys.argv[1], json.loads(sys.argv[2])
    sys.path[:0] = [source, source + "/gguf-py"]
    from conversion import base, gemma, mamba, phi
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for own in (gemma.Gemma2Model, gemma.Gemma4Model, phi.Phi3MiniModel):
        own.set_vocab = base.TextModel._set_vocab_gpt2
    for arguments in jobs:
        sys.argv = ["convert", *arguments]
        runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def tools():
    import llama_tools

    llama_tools.start_llama_cpp()
    return llama_tools


def convert_all(tools, root, models, kind):
    jobs = []
    for name, (family, settings) in models.items():
        folder = save_model(root / name, family, **copy.deepcopy(settings))
        if family == "granitemoehybrid":
            edit_json(folder / "config.json", layer_types=GRANITE_4["layer_types"])
        if family.startswith("gemma"):  # the converter cuts the embeddings down to the tokenizer's size
            definition = json.loads((folder / "tokenizer.json").read_text())
            vocab = definition["model"]["vocab"]
            vocab |= {f"spare{i}": i for i in range(len(vocab), 411)}
            edit_json(folder / "tokenizer.json", model=definition["model"])
        options = ["--fuse-qkv", "--fuse-gate-up-exps"] * (name == "fused tensors") + ["--no-mtp"] * ("3_5" in family)
        jobs.append([str(folder), "--outtype", kind, "--outfile", str(root / f"{name}.gguf"), *options])
    done = run_python(_CONVERT, tools.SOURCE, json.dumps(jobs))
    assert done.returncode == 0, done.stderr.rpartition("Loading model")[2][:40] + done.stderr[-700:]
    return root


@pytest.fixture(scope="module")
def converted(tools, tmp_path_factory):
    models = {name: (family, own | PUBLISHED.get(family, {})) for name, (family, own) in MODELS.items()}
    return convert_all(tools, tmp_path_factory.mktemp("converted"), models, "f32")


@pytest.mark.parametrize("name", MODELS)
def test_each_familys_file_is_the_model_that_was_converted(name, converted, load):
    model, prompt = reference_model(converted / name, attn_implementation="eager"), random_tokens(150)
    fused = load(converted / f"{name}.gguf", kv_cache_dtype="float32")
    assert fused.runner == "fused"
    assert_matches_transformers(model, fused.generate(prompt, **SCORED))
    assert_matches_transformers(model, load(converted / f"{name}.gguf", runner="native").generate(prompt, **SCORED))


def test_a_vision_models_file_reads_text(tools, tmp_path, load):
    folder, prompt = save_model(tmp_path / "text", "qwen2"), random_tokens(50)
    model = reference_model(folder)
    edit_json(folder / "config.json", architectures=["Qwen2VLForConditionalGeneration"])
    done = run_python(
        _CONVERT,
        tools.SOURCE,
        json.dumps([[str(folder), "--outtype", "f32", "--outfile", str(path := tmp_path / "a.gguf")]]),
    )
    assert read_part(path).architecture == "qwen2vl", done.stderr
    assert_matches_transformers(model, load(path, kv_cache_dtype="float32").generate(prompt, **SCORED))


WIDE = {
    "llama": _WIDE,
    "qwen3_5_moe_text": SETTINGS["qwen3_5_moe_text"]
    | _WIDE
    | {"linear_value_head_dim": 64, "shared_expert_intermediate_size": 256},
    "gpt_oss": SETTINGS["gpt_oss"] | _WIDE,
    "gemma4_text": SETTINGS["gemma4_text"] | _WIDE | {"global_head_dim": 128, "hidden_size_per_layer_input": 32},
}
MIXES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "Q3_K_M", "Q2_K")


@pytest.fixture(scope="module")
def wide(tools, tmp_path_factory):
    models = {name: (name, settings | {"spread": 0.04}) for name, settings in WIDE.items()}
    return convert_all(tools, tmp_path_factory.mktemp("wide"), models, "f16")


@pytest.mark.parametrize(
    ("name", "mix"),
    [*(("llama", mix) for mix in MIXES), *((name, "Q4_K_M") for name in list(WIDE)[1:]), ("gpt_oss", "MXFP4_MOE")],
)
def test_the_quantizers_files(name, mix, wide, tools, load):
    path, text = tools.quantize(wide / f"{name}.gguf", mix), random_tokens(200)
    handles = load(path), load(path, runner="native"), load(wide / name), load(wide / name, quantization="int8")
    ours, widened, original, in_int8 = (np.array(handle.score([5], [text])[0].token_logprobs) for handle in handles)
    # Only the activations' rounding lies between the first two, and int8 shows what that does to this model.
    assert np.median(abs(ours - widened)) < 1.2 * np.median(abs(in_int8 - original))
    exact, rounded = (
        GgufSource.of(ModelFiles(wide, None, False, lambda: None), n).stored for n in (f"{name}.gguf", path.name)
    )
    for tensor, own in exact.tensors.items():
        error = np.linalg.norm(rounded.tensors[tensor].floats() - own.floats()) / np.linalg.norm(own.floats())
        assert error < (0.35 if mix in ("Q3_K_M", "Q2_K") else 0.15), tensor
    if mix not in ("Q3_K_M", "Q2_K"):
        assert runner_of(handles[0]).weight_bytes < 1.15 * path.stat().st_size  # tiny layers are mostly padding
    cut = load(path, num_threads=3, max_num_batched_tokens=7)
    assert gist(cut.generate(text, **SCORED)) == gist(handles[0].generate(text, **SCORED))


@functools.cache
def varied_texts():
    pieces = [
        *("Hello", " world", "I'LL", "we've", "camelCaseWord", "naïve", "e\u0301", "Straße", "ДРУГ", "привет", "नमस्ते"),
        *(
            "日本語の",
            "한국어",
            "🙂",
            "👩\u200d🚀",
            "ﬁ",
            "1",
            "12345678",
            "3.14",
            "½",
            "...",
            "==",
            "--",
            "**",
            "(x)",
            "_",
            "/",
        ),
        *(
            " ",
            "  ",
            " " * 9,
            " " * 37,
            "\n",
            "\n\n",
            "\r\n",
            "\t",
            "\xa0",
            "<s>",
            "</s>",
            "<|endoftext|>",
            "<|im_end|>",
        ),
    ]
    rng, chapters = random.Random(0), sorted(set(pydoc_data.topics.topics.values()))
    return ["", *pieces, *("".join(rng.choices(pieces, k=12)) for _ in range(300)), *(text[:1500] for text in chapters)]


def assert_same_ids(path, tokenizer):
    import llama_cpp

    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    # In Qwen's vocabulary this is ordinary text, as it is here, and llama.cpp takes it for an end token.
    misread = "</s>" in tokenizer.vocab and "</s>" not in tokenizer.get_added_vocab()
    for text in (text for text in varied_texts() if not (misread and "</s>" in text)):
        assert tokenizer.encode(text) == theirs.tokenize(text.encode(), special=True), text


VOCABULARIES = "llama-spm llama-bpe gemma-4 phi-3 qwen2 qwen35 gpt-2 falcon mpt refact starcoder command-r"
VOCABULARIES += " deepseek-coder"


@pytest.mark.parametrize("vocabulary", VOCABULARIES.split())
def test_token_ids_equal_llama_cpps(vocabulary, tools):
    path = tools.SOURCE / "models" / f"ggml-vocab-{vocabulary}.gguf"
    assert_same_ids(path, tokenizer := gguf_tokenizer(read_part(path)))
    text = " Two  spaces,\n\ta tab, 日本語 and 🙂."
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


@pytest.mark.parametrize("name", [SMOL, "ibm-granite/granite-4.0-350m"])
def test_a_real_file_is_as_good_here_as_on_llama_cpp(name, tools, tmp_path):
    from beside_llama import download
    from quantized import quality

    path = tools.write_models(folder := download(name), tmp_path, "Q4_K_M")["Q4_K_M"]
    with sideloop.load(path) as handle, sideloop.load(folder) as original:
        assert_same_ids(path, handle.tokenizer)
        ours, theirs = (each.generate("What is the capital of France?", temperature=0) for each in (handle, original))
        assert (ours.prompt_token_ids, ours.finish_reason) == (theirs.prompt_token_ids, "stop")
        assert "Paris" in ours.text
    figures = quality(folder, {"Q4_K_M": path}, threads=2)
    assert figures["Q4_K_M, against llama.cpp"] <= 1.1
    assert figures["Bytes of int4, against the Q4_K_M file"] <= 1
    if name != SMOL:  # whose rows are no multiple of 256, so that its Q4_K_M has 5 and 8 bits
        assert figures["int4, against Q4_K_M on llama.cpp"] <= 1.15


def test_another_architecture_loads_through_transformers(tools, tmp_path, load, capsys):
    import llama_cpp

    name = "distilbert/distilgpt2"  # saved again, since the converter does not know the buffers in its files
    for part in (reference_model(name), transformers.AutoTokenizer.from_pretrained(name)):
        part.save_pretrained(tmp_path / "saved")
    path = tools.write_models(tmp_path / "saved", tmp_path, "Q8_0")["Q8_0"]
    handle, theirs = load(path), llama_cpp.Llama(str(path), verbose=False)
    assert "MB of memory" in capsys.readouterr().err
    expected = theirs("One, two, three, four,", max_tokens=6, temperature=0)["choices"][0]["text"]
    assert (handle.runner, handle.generate("One, two, three, four,", max_tokens=6, temperature=0).text) == (
        "paged",
        expected,
    )
