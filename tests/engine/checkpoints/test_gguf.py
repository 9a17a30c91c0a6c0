"""GGUF files: finding them, serving them, and refusing damaged ones."""

import itertools
import json
import random
import re
import struct

import gguf
import numpy as np
import peft
import pytest
import torch

import sideloop
from mock_hub import MockHub
from sideloop_engine.checkpoints.gguf.architectures import config_settings
from sideloop_engine.checkpoints.gguf.choosing import model_files
from sideloop_engine.checkpoints.gguf.header import GgufFile, read_part
from sideloop_engine.checkpoints.gguf.ollama import in_llama_cpps_form
from sideloop_engine.scheduling.pacer import Pacer
from sideloop_engine.system import hardware
from support import Gate, assert_matches_transformers, gist, random_tokens, refused, run_python, runner_of, share
from tiny import EOS, TURN, make_tokenizer
from tiny_gguf import MIX, save_gguf

SCORED = {"max_tokens": 8, "ignore_eos": True, "logprobs": 20, "temperature": 0}
PROMPT = random_tokens(70)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny.Q4_K_M.gguf"
    return path, save_gguf(path)


@pytest.fixture(scope="module")
def path(saved):
    return saved[0]


@pytest.fixture(scope="module")
def alone(path):
    yield from share(path, num_threads=1, enable_prefix_caching=False, speculative=False)


def distance(handle, model, **options):
    with torch.no_grad():
        logprobs = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    expected = logprobs.gather(1, torch.tensor(PROMPT)[1:, None]).flatten().numpy()
    return np.median(abs(handle.score(PROMPT[:1], [PROMPT[1:]], **options)[0].token_logprobs - expected))


def same_reply(handle, other):
    return gist(handle.generate(PROMPT, **SCORED)) == gist(other.generate(PROMPT, **SCORED))


def test_a_mix_of_types_stays_at_its_size(saved, alone):
    assert (alone.runner, alone.runner_reason) == ("fused", None)
    assert distance(alone, saved[1]) < 0.04  # activations have 8 bits, and logprobs spread over several nats
    assert runner_of(alone).weight_bytes < saved[0].stat().st_size


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_floats_match_transformers(kind, tmp_path, load):
    model = save_gguf(path := tmp_path / "a.gguf", {"": kind})
    assert_matches_transformers(model, load(path, kv_cache_dtype="float32").generate(PROMPT, **SCORED))
    assert distance(load(path, quantization="int4"), model) < 0.5


def test_other_runners_get_the_exact_values_after_a_notice(saved, load, capsys):
    handle = load(saved[0], runner="paged")
    assert re.search(r"become float32. It takes 5\.\d+ MB of memory", capsys.readouterr().err)
    assert_matches_transformers(saved[1], handle.generate(PROMPT, **SCORED))


def test_other_types_become_floats_after_a_notice(tmp_path, load, capsys):
    model = save_gguf(path := tmp_path / "a.gguf", {"ffn": "TQ2_0", "": "F16"})
    handle = load(path, kv_cache_dtype="float32")
    assert re.search(r"lack TQ2_0.*It takes 2\.\d+ MB of memory", capsys.readouterr().err)
    assert_matches_transformers(model, handle.generate(PROMPT, **SCORED))


def test_the_cache_has_16_bits_unless_asked(path, alone, load):
    assert same_reply(load(path, kv_cache_dtype="float16"), alone)
    assert not same_reply(load(path, kv_cache_dtype="float32"), alone)


def test_results_are_bit_identical_however_the_work_is_cut(path, alone, load, monkeypatch):
    sampled = SCORED | {"max_tokens": 30, "temperature": 1, "seed": 3, "allowed_token_ids": [20, 21]}
    prompts = [PROMPT + random_tokens(length, seed=length) for length in (0, 9, 30, 70)]
    expected = [gist(alone.generate(prompt, **sampled)) for prompt in prompts]
    monkeypatch.setattr(Pacer, "seconds", lambda _, rows, passes=1, *rest: passes)  # so speculation always pays
    handle = load(path, num_threads=3, max_num_batched_tokens=23, block_size=5)
    for first_position in (0, 65):
        with Gate(handle) as gate:
            futures = [handle.submit(prompt, **sampled) for prompt in prompts]
            gate.open()
            assert [gist(future.result()) for future in futures] == expected
        chunks = [chunk for plan in gate.plans for chunk in plan]
        assert any(chunk.verifications for chunk in chunks)
        assert min(chunk.first_position for chunk in chunks) == first_position


def test_adapters_structure_and_updates(tmp_path, load):
    model, handle = save_gguf(path := tmp_path / "a.gguf"), load(path)
    assert handle.generate("Hi", choices=["the", "dog"]).text in ("the", "dog")
    assert json.loads(handle.generate("Hi", json_schema={"type": "boolean"}).text) in (True, False)
    with torch.no_grad():
        changed = {"model.layers.0.self_attn.k_proj.weight": model.model.layers[0].self_attn.k_proj.weight.neg_()}
    assert distance(handle, model) > 0.3
    handle.update_weights(changed)
    assert distance(handle, model) < 0.04
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules="all-linear", lora_alpha=16, init_lora_weights=False)
    (adapted := peft.get_peft_model(model, settings)).save_pretrained(tmp_path / "adapter")
    assert distance(handle, adapted, lora=tmp_path / "adapter") < 0.04 < 0.3 < distance(handle, adapted)


def test_a_batch_checkpoint_knows_its_file(path, alone, tmp_path, load):
    prompts, options = ["One", "Two"], {"max_tokens": 5, "checkpoint": tmp_path / "run.jsonl"}
    texts = [output.text for output in alone.batch(prompts, **options).results()]
    (moved := tmp_path / "moved.gguf").write_bytes(path.read_bytes())
    with Gate(again := load(moved)):  # which computes nothing
        assert [output.text for output in again.batch(prompts, **options).results()] == texts
    save_gguf(other := tmp_path / "other.gguf", MIX | {"ffn_up": "Q8_0"})
    assert [output.text for output in load(other).batch(prompts, **options).results()] != texts


@pytest.mark.slow
def test_two_stages_are_bit_identical_to_one(path, alone, load):
    assert same_reply(load(path, pipeline_parallel_size=2), alone)


def test_the_tokenizer_template_and_defaults_come_from_the_file(alone, tmp_path, load):
    original, text = make_tokenizer(), "The  dog, naïve 日本語 🙂</s>\n"
    assert alone.tokenizer.encode(text) == original.encode(text)
    chat = original.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    assert alone.generate("Hi", max_tokens=1).prompt_token_ids == chat

    def edit(writer):
        writer.add_eot_token_id(TURN)
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(7)

    save_gguf(path := tmp_path / "a.gguf", edit=edit)
    rules = load(path)._host.model().rules
    assert (rules.eos_token_ids, rules.samples_by_default) == ({EOS, TURN}, True)
    assert rules.defaults.given() == {"temperature": 0.6, "top_k": 7, "top_p": 0.95, "min_p": 0.05}


def test_a_file_without_sampling_settings_samples_as_llama_cpp_does(tmp_path, load):
    def tokens(handle, **settings):
        return tuple(handle.generate("Hi", max_tokens=16, ignore_eos=True, **settings).token_ids)

    save_gguf(tmp_path / "usual.gguf")
    save_gguf(tmp_path / "greedy.gguf", edit=lambda writer: writer.add_sampling_temp(0.0))
    usual, greedy = load(tmp_path / "usual.gguf"), load(tmp_path / "greedy.gguf")
    assert usual._host.model().rules.defaults.given() == {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    assert len({tokens(usual) for _ in range(8)}) > 1
    assert tokens(greedy) == tokens(greedy) == tokens(usual, temperature=0)


def test_a_template_renders_in_the_sandbox(tmp_path, load):
    template = "{{ cycler.__init__.__globals__.os.mkdir(" + repr(str(tmp_path / "made")) + ") }}"
    save_gguf(path := tmp_path / "a.gguf", template=template)
    with pytest.raises(sideloop.InvalidRequestError, match="unsafe"):
        load(path).generate("Hi")
    assert not (tmp_path / "made").exists()


def test_a_file_is_known_by_its_content_and_a_folder_by_its_tags(path, alone, tmp_path, load):
    for name in ("sha256-0f3a", "m.Q4_K_M.gguf"):
        (tmp_path / name).write_bytes(path.read_bytes())
    (tmp_path / "mmproj-m-Q4_K_M.gguf").write_text("not this one")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # as some publishers add
    save_gguf(tmp_path / "m-q8_0.gguf", {"": "Q8_0"})
    for source in (tmp_path / "sha256-0f3a", str(tmp_path / "m.Q4_K_M.gguf"), tmp_path, f"{tmp_path}:q4_k_m"):
        assert same_reply(load(source), alone)
    assert same_reply(tagged := load(f"{tmp_path}:Q8_0"), load(tmp_path, gguf_file="m-q8_0.gguf"))
    assert not same_reply(tagged, alone)
    refused("no Q5_K_M file. It has Q4_K_M, q8_0", f"{tmp_path}:Q5_K_M")
    refused("no file 'x.gguf'.*m-q8_0.gguf, m.Q4_K_M.gguf", tmp_path, gguf_file="x.gguf")
    refused("Pass only one", path, gguf_file="x.gguf")
    refused("does not exist", tmp_path / "x.gguf")
    refused("is a file", path, revision="main")
    refused("quantized already. Drop quantization='int4'", path, quantization="int4")


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("", "m-MXFP4.gguf eagle3-m-Q8_0.gguf eagle3-m-BF16.gguf model_info.json"),
        (":Q8_0", "m-Q8_0.gguf MTP/m-Q8_0-MTP.gguf mtp-m-Q8_0.gguf ._m-Q8_0.gguf"),
        ("", "m-Q4_K_M-imatrix.gguf m-Q4_K_S-imatrix.gguf"),
        ("", "m-Q4_K_M_imat.gguf m-Q4_K_S_imat.gguf"),
        ("", "m-Q5_0.gguf imatrix.gguf m.imatrix.gguf m-mmproj-F16.gguf"),
        (":Q4_K_M", "Q4_K_M/m-00001-of-00002.gguf Q4_K_M/m-00002-of-00002.gguf Q8_0/m.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf m-Q4_K_M.gguf"),
        (":Q4_0", "m-Q4_0.gguf m-Q4_0_4_8.gguf model.safetensors"),
        (":f16", "m.F16.gguf m.BF16.gguf"),
    ],
)
def test_publishers_names(tag, names, tmp_path):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert model_files(f"{tmp_path}{tag}", None, None, False, lambda: None).chosen == names.split()[0]


def test_offline_a_file_is_found_in_an_older_snapshot_and_a_stand_in_is_announced(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    older, newer, reference = (
        tmp_path / "models--o--r" / name
        for name in ("snapshots/a/m-Q4_K_M.gguf", "snapshots/b/m-Q2_K.gguf", "refs/main")
    )
    for path in (older, newer, reference):
        path.parent.mkdir(parents=True)
        path.write_text("b")

    def found(name):
        return (files := model_files(name, None, None, False, lambda: None)).folder / files.chosen

    assert (found("o/r"), found("o/r:Q4_K_M"), found("o/r:Q2_K"), capsys.readouterr().err) == (older, older, newer, "")
    older.unlink()
    assert found("o/r") == newer
    assert "is m-Q2_K.gguf, the only one" in capsys.readouterr().err
    refused("It has Q2_K.*in the cache, since the Hub is out of reach", "o/r:Q4_K_M")


def test_ollamas_own_conversions(path):
    file = read_part(path)
    tower = file.entries | {"v.blk.0.attn_q.weight": file.entries["output_norm.weight"]}

    def gemma(entries, **changes):
        own = {key.replace("llama.", "gemma3."): value for key, value in file.settings.items() if "epsilon" not in key}
        own |= {f"gemma3.{key}": value for key, value in changes.items()} | {"general.architecture": "gemma3"}
        own["tokenizer.ggml.tokens"] = [*own["tokenizer.ggml.tokens"], "<image_soft_token>"]
        usual = in_llama_cpps_form(GgufFile(path, own, entries))
        assert (usual.entries, usual.settings["tokenizer.ggml.tokens"]) == (
            file.entries,
            file.settings["tokenizer.ggml.tokens"],
        )
        return config_settings(usual)["rope_parameters"]["full_attention"]

    assert gemma(file.entries, **{"rope.global.freq_base": 5e5}) == {"rope_type": "default", "rope_theta": 5e5}
    assert gemma(tower, context_length=2**17) == {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
    for architecture, entries in (("gptoss", file.entries), ("mistral3", tower)):
        with pytest.raises(sideloop.LoadError, match=f"ollama's own form of {architecture}"):
            in_llama_cpps_form(GgufFile(path, {"general.architecture": architecture}, entries))


def test_biases_on_the_queries_keys_and_values_alone(tmp_path, load):
    def edit(writer):
        for block, (name, size) in itertools.product(range(2), (("q", 256), ("k", 128), ("v", 128))):
            writer.add_tensor(f"blk.{block}.attn_{name}.bias", np.full(size, 0.5, np.float32))

    model = save_gguf(path := tmp_path / "a.gguf", edit=edit)
    for layer, name in itertools.product(model.model.layers, "qkv"):
        linear = getattr(layer.self_attn, f"{name}_proj")
        linear.bias = torch.nn.Parameter(torch.full((linear.out_features,), 0.5))
    assert distance(load(path), model) < 0.04


def test_an_old_tokenizer_is_announced_and_a_gguf_adapter_refused(path, tmp_path, load, capsys):
    (old := tmp_path / "a.gguf").write_bytes(path.read_bytes().replace(b"ggml.pre", b"ggml.xyz"))
    handle = load(old)
    assert "does not say how to split words" in capsys.readouterr().err
    with pytest.raises(sideloop.SideloopError, match="GGUF file, which serves only as a model"):
        handle.generate("Hi", lora=old)


def test_a_file_in_parts(alone, tmp_path, load):
    save_gguf(tmp_path / "Q4_K_M" / "m-Q4_K_M.gguf", split_max_tensors=8)
    first, second, third = sorted((tmp_path / "Q4_K_M").iterdir())
    for source in (tmp_path, first, third):
        assert same_reply(load(source), alone)
    second.unlink()
    refused(f"lacks the part .*{second.name}", tmp_path)
    refused("one of 3 parts", first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.slow
def test_only_the_chosen_file_is_downloaded_and_then_it_loads_offline(path, tmp_path):
    save_gguf(tmp_path / "repo" / "Q8_0" / "m-Q8_0.gguf", {"": "Q8_0"}, split_max_tensors=12)
    for name in ("m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-F16.gguf", "config.json"):
        (tmp_path / "repo" / name).write_bytes(path.read_bytes())
    files = {p.relative_to(tmp_path / "repo").as_posix(): p.read_bytes() for p in (tmp_path / "repo").rglob("*.*")}
    code = """
        import huggingface_hub.constants, sideloop
        for huggingface_hub.constants.HF_HUB_OFFLINE in (False, True):
            for tag, options in (("", {}), (":q8_0", {}), ("", {"gguf_file": "m-Q4_K_M.gguf"})):
                with sideloop.load("org/model" + tag, **options) as handle:
                    print(handle.generate("Hi", max_tokens=3, logprobs=0, temperature=0).logprobs)
            try:
                sideloop.load("org/model:Q9")
            except sideloop.LoadError as error:
                print(error)
    """
    with MockHub() as hub:
        hub.publish(files)
        done = run_python(code, env={"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    default, tagged, named, wrong, *offline = done.stdout.splitlines()
    assert default == named != tagged
    assert offline[:3] == [default, tagged, named]
    assert "It has Q4_K_M, Q4_K_S, Q8_0" in wrong
    assert hub.downloaded() == ["m-Q4_K_M.gguf", *(f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2))]


def test_a_file_that_cannot_fit_is_refused(path, monkeypatch):
    monkeypatch.setattr(hardware, "obtainable_memory", lambda: 300_000)
    refused(r"need 0\.894 MB of memory, and 0\.3 MB is free", path)
    monkeypatch.setattr(hardware, "obtainable_memory", lambda: 2_000_000)
    refused('With runner="fused" on the CPU they need 0.899 MB', path, runner="paged")


def after(content, key, skipped, layout, value):
    start = content.index(key) + len(key) + skipped
    return content[:start] + struct.pack(layout, value) + content[start + struct.calcsize(layout) :]


DAMAGE = {
    "does not start with GGUF": lambda content: b"<html>" + content,
    "does not start": lambda content: b"",
    "header runs past its end": lambda content: content[:900],
    r"cut short, with [\d,]+ of": lambda content: content[:-100],
    "version 7": lambda content: after(content, b"GGUF", 0, "<I", 7),
    "big-endian": lambda content: after(content, b"GGUF", 0, ">I", 3),
    "counts 1,099,511,627,776 tensors": lambda content: after(content, b"GGUF", 4, "<Q", 2**40),
    "counts .* settings": lambda content: after(content, b"GGUF", 12, "<Q", 2**63),
    "counts .* items in tokenizer.ggml.tokens": lambda content: after(content, b"ggml.tokens", 8, "<Q", 2**33),
    "counts 2,000,000,000 blocks": lambda content: after(content, b"block_count", 4, "<I", 2 * 10**9),
    "lacks the tensor blk.2.": lambda content: after(content, b"block_count", 4, "<I", 3),
    "has the tensor blk.1.": lambda content: after(content, b"block_count", 4, "<I", 1),
    "has the shape": lambda content: after(content, b"feed_forward_length", 4, "<I", 10**9),
    "its llama.attention.layer_norm_rms_epsilon is nan": lambda c: after(c, b"epsilon", 4, "<f", float("nan")),
    "lacks the setting llama.context_length": lambda content: content.replace(b"context_length", b"context_lengtH"),
    "token_embd.weight .* has the unknown type 99": lambda content: after(content, b"token_embd.weight", 20, "<I", 99),
    "overlaps": lambda content: after(content, b"blk.0.attn_q.weight", 24, "<Q", 0),
    "architecture 'alpac'": lambda content: content.replace(b"llama", b"alpac"),
    "unknown tokenizer 'gpt-9'.*tokenizer=": lambda content: content.replace(b"gpt-2", b"gpt-9"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message, path, tmp_path):
    (damaged := tmp_path / "a.gguf").write_bytes(DAMAGE[message](path.read_bytes()))
    refused(message, damaged)


@pytest.mark.parametrize(
    ("architecture", "kind", "message"), [("clip", "model", "projector"), ("llama", "adapter", "LoRA")]
)
def test_a_file_that_is_no_model_is_named(architecture, kind, message, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", architecture)
    writer.add_type(kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    refused(f"{message}.*not a language model", tmp_path / "a.gguf")


@pytest.mark.slow
def test_any_damage_to_a_header_is_refused_or_harmless(path, tmp_path):
    content, rng, outcomes = path.read_bytes(), random.Random(0), set()
    end = min(entry.offset for entry in read_part(path).entries.values())
    # Most of a header is its vocabulary, so aim just after the names of settings and tensors too.
    aimed = [match.end() for match in re.finditer(rb"GGUF|[a-z]+\.[a-z_.\d]+", content[:end])]
    for _ in range(200):
        start = rng.choice(aimed) + rng.randrange(24) if rng.random() < 0.8 else rng.randrange(end)
        junk = rng.choice([b"\0", b"\xff" * 4, b"\0" * 4, b"\x7f", rng.randbytes(1), rng.randbytes(8)])
        (damaged := tmp_path / "a.gguf").write_bytes(content[:start] + junk + content[start + len(junk) :])
        try:
            with sideloop.load(damaged) as handle:
                outcomes.add(len(handle.generate([5], max_tokens=1, ignore_eos=True).token_ids))
        except sideloop.LoadError as error:
            assert "a.gguf" in str(error) and "could not be loaded" not in str(error)
            outcomes.add("refused")
    assert outcomes == {1, "refused"}
