"""Folders as transformers, PEFT and people's editors leave them."""

import codecs
import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import sideloop
from support import assert_matches_transformers, force, gist, reference_model, refused
from tiny import EOS, TEMPLATE, TURN, edit_json, make_tokenizer, save_model
from tiny_lora import PROMPT, SCORED, adapt, assert_serves
from tiny_vision import TinyVision, noise

BOTH = pytest.mark.parametrize("runner", ["fused", "paged"])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.bfloat16, {"quantization": "int8"}),
        (torch.float32, {"dtype": "bfloat16"}),
        (torch.bfloat16, {"runner": "paged"}),
        (torch.bfloat16, {"runner": "native"}),
    ],
    ids=str,
)
def test_a_loaded_handle_needs_neither_its_files_nor_the_working_directory(
    tmp_path, load, monkeypatch, stored, options, tied
):
    def scores(handle):
        return [entry.logprob for step in handle.generate(PROMPT, **SCORED).logprobs for entry in step.values()]

    # Off `fused`, the last bits depend on where the pacer, which goes by the clock, cuts the prompt.
    tolerance = {"abs": 1e-4 if "runner" in options else 0, "rel": 0}
    folder = save_model(tmp_path / "model", "qwen2", dtype=stored, tie_word_embeddings=tied)
    model = reference_model(folder)
    monkeypatch.chdir(tmp_path)
    handle = load("model", **options)
    before = scores(handle)
    model.save_pretrained(folder)  # as float32, so that every tensor moves
    handle.update_weights({"model.norm.weight": model.model.norm.weight.clone()})
    assert scores(handle) == pytest.approx(before, **tolerance)

    shutil.rmtree(folder)
    monkeypatch.chdir(tmp_path.parent)
    for name in ("model.layers.0.self_attn.k_proj.weight", "model.embed_tokens.weight"):  # one of a stack, in float32
        model.get_parameter(name).data.mul_(1.1)
        handle.update_weights({name: model.get_parameter(name).detach().clone()})
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    assert scores(handle) == pytest.approx(scores(load(folder, **options)), **tolerance) != before


def test_a_batch_outlives_its_working_directory(tiny_folder, tmp_path, load, monkeypatch):
    handle = load(tiny_folder)
    adapt(tiny_folder, tmp_path / "adapter")

    def prompts():
        yield "One"
        monkeypatch.chdir(tmp_path.parent)
        yield "Two"

    for expected in (4, 4):
        monkeypatch.chdir(tmp_path)
        settings = {"max_tokens": 2, "ignore_eos": True, "lora": "adapter", "progress": False}
        assert len(handle.batch(prompts(), checkpoint="rows", **settings).results()) == 2
        assert handle.stats().generated_tokens == expected


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {"variant": "fp16"},
        {"variant": "a.b", "max_shard_size": "50KB"},
        {"save_original_format": False},
        {"dtype": torch.float64},
    ],
    ids=str,
)
def test_a_model_however_it_was_saved(tiny_folder, tmp_path, load, options, runner):
    model, options = reference_model(tiny_folder), dict(options)
    model.to(options.pop("dtype", torch.float32)).save_pretrained(tmp_path, **options)
    make_tokenizer().save_pretrained(tmp_path, save_jinja_files=False)
    assert_serves(load(tmp_path), model.float())


def test_plain_weights_go_before_a_variant_and_two_variants_are_refused(tiny_folder, folder, load):
    other = reference_model(tiny_folder)
    other.model.norm.weight.data.neg_()
    for variant in ("a", "b"):
        other.save_pretrained(folder, variant=variant)
    assert_serves(load(folder), reference_model(tiny_folder))
    (folder / "model.safetensors").unlink()
    refused(r"variants \['a', 'b'\]", folder)


@pytest.fixture(scope="module")
def adapted(tiny_folder):
    return adapt(tiny_folder)


@BOTH
@pytest.mark.parametrize("options", [{"safe_serialization": False}, {"save_embedding_layers": True}], ids=str)
def test_an_adapter_however_peft_saved_it(tiny_folder, adapted, tmp_path, load, options, runner):
    adapted.save_pretrained(tmp_path, **options)
    assert_serves(load(tiny_folder), adapted, lora=tmp_path)
    assert_serves(load(tmp_path), adapted)
    assert_serves(load(reference_model(tiny_folder), tokenizer=tiny_folder), adapted, lora=tmp_path)


@pytest.mark.parametrize("options", [{"save_peft_format": False}, {"variant": "x"}, {"max_shard_size": "5KB"}], ids=str)
def test_an_adapter_however_transformers_saved_it(tiny_folder, tmp_path, load, options):
    model = reference_model(tiny_folder)
    model.add_adapter(peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path, **options)
    assert_serves(load(tiny_folder), model.eval(), lora=tmp_path)
    assert_serves(load(tmp_path), model)


def test_saved_embeddings_that_were_trained_are_refused(tiny_folder, tiny, tmp_path):
    model = adapt(tiny_folder)
    model.get_input_embeddings().weight.data[300] += 0.01
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(sideloop.LoadError, match=r"embed_tokens\.weight that differs"):
        tiny.stream("Hi", lora=tmp_path)


def test_an_adapter_with_a_name_lies_in_a_subfolder(tiny_folder, tmp_path, load):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(reference_model(tiny_folder), config, adapter_name="sailor").eval()
    model.save_pretrained(tmp_path)
    assert_serves(load(tmp_path), model)
    assert_serves(load(tiny_folder), model, lora=tmp_path)
    shutil.copytree(tmp_path / "sailor", tmp_path / "pirate")
    refused("'pirate', 'sailor'", tmp_path)


def test_a_newer_pefts_options_that_change_nothing(tiny_folder, adapted, tmp_path, load):
    adapted.save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", ensure_weight_tying=True, use_later=False, later_group_size=16)
    with pytest.warns(UserWarning, match="later_group_size=16"):
        assert_serves(load(tiny_folder), adapted, lora=tmp_path)


@BOTH
def test_a_whole_model_with_an_adapter_beside_it(tiny_folder, folder, adapted, load, runner):
    adapted.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone")
    handle = load(folder)
    assert_serves(handle, adapted)
    assert_serves(handle, reference_model(tiny_folder), lora=False)
    (folder / "adapter_model.safetensors").unlink()
    with pytest.warns(UserWarning, match="no adapter's weights"):
        assert_serves(load(folder), reference_model(tiny_folder))


def test_an_adapter_with_a_copy_of_the_config_and_no_model(tiny_folder, adapted, tmp_path, load):
    adapted.save_pretrained(tmp_path)
    shutil.copy(tiny_folder / "config.json", tmp_path)
    assert_serves(load(tmp_path), adapted)


YARN = {"factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize("runner", ["fused", "paged", "native"])
@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_a_pasted_rope_scaling_keeps_the_base(tmp_path, load, runner, key):
    base = {"rope_type": "default", "rope_theta": 1e6}
    meant = save_model(tmp_path / "meant", "qwen3", head_dim=12, rope_parameters=base | YARN | {"rope_type": "yarn"})
    folder = save_model(tmp_path / "pasted", "qwen3", head_dim=12, rope_parameters=base)
    edit_json(folder / "config.json", rope_scaling={key: "yarn", **YARN})
    assert_serves(load(folder), reference_model(meant))


@pytest.mark.parametrize("generation_config", [None, {"eos_token_id": 0}])
@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        TEMPLATE + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
        "{% for m in messages %}{{ '</s>' if m.role == 'user' else '<|turn|>' }}{{ m.content }}{% endfor %}",
    ],
    ids=["ChatML", "a mark for the end of the chat too", "only the next turn's opening"],
)
def test_a_reply_ends_with_the_templates_own_end_of_turn(tmp_path, load, generation_config, template):
    tokenizer = make_tokenizer(template=template)
    tokenizer.eos_token = "<unk>"
    tokenizer.add_special_tokens({"additional_special_tokens": ["</s>"]})
    (save_model(tmp_path, tokenizer=tokenizer, eos_token_id=0) / "generation_config.json").unlink()
    if generation_config:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation_config))
    force(handle := load(tmp_path), [70, TURN, EOS, 71])
    output = handle.generate("Hi")
    assert (output.token_ids, output.finish_reason) == ([70, TURN, EOS], "stop")


def test_an_empty_template_refuses_chats_and_nothing_else(tiny, folder, load):
    (folder / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + b"\r\n")
    handle = load(folder)
    with pytest.raises(sideloop.InvalidRequestError, match=r"chat_template\.jinja is empty"):
        handle.stream("Hi")
    assert handle.generate("Hi", raw=True, max_tokens=3).text == tiny.generate("Hi", raw=True, max_tokens=3).text
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    assert load(folder).generate("Hi", max_tokens=1).prompt == tiny.generate("Hi", max_tokens=1).prompt


@BOTH
def test_every_text_file_may_start_with_a_byte_order_mark(tmp_path, load, runner):
    folder = TinyVision(tmp_path / "vision", "llava").folder
    adapt(save_model(text := tmp_path / "text"), text)
    sharded = save_model(tmp_path / "sharded", shard_size="50KB")
    for model, settings in ((folder, {"images": noise()}), (text, {}), (sharded, {})):
        expected = load(model).generate("Hi", **SCORED, **settings)
        for path in [*model.glob("*.json"), *model.glob("*.jinja")]:
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
        output = load(model).generate("Hi", **SCORED, **settings)
        assert (output.prompt, output.token_ids) == (expected.prompt, expected.token_ids)


def test_a_mark_in_a_given_tokenizers_template(tiny, tiny_folder, load):
    handle = load(tiny_folder, tokenizer=make_tokenizer(template="\ufeff" + TEMPLATE))
    assert handle.generate("Hi", max_tokens=1).prompt == tiny.generate("Hi", max_tokens=1).prompt


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer_config", "tokenizer", "adapter_config"])
def test_bad_json_is_placed(folder, adapted, name):
    adapted.save_pretrained(folder)
    (folder / f"{name}.json").write_text('{\n  "a": 1\n  "b": 2\n}')
    refused(rf"{name}\.json.*line 3 column 3", folder)


@pytest.mark.parametrize("gone", ["tok*", "tokenizer.json"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_a_folder_with_no_tokenizer(tmp_path, family, gone):
    for path in save_model(tmp_path, family).glob(gone):
        path.unlink()
    refused("has no tokenizer files.*tokenizer=", tmp_path)


def test_an_unknown_activation(folder):
    edit_json(folder / "config.json", hidden_act="sparkle")
    refused(f"hidden_act='sparkle', which transformers {transformers.__version__} does not know", folder)


@pytest.mark.parametrize("hooked", ["before loading", "after loading"])
def test_a_hook_that_reads_a_changing_value_gets_no_stale_prefix(tiny_folder, load, hooked):
    model, strength = reference_model(tiny_folder), [0.0]
    handles = [load(model, tokenizer=tiny_folder, runner="paged")] if hooked == "after loading" else []
    hook = model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + strength[0])
    handle = handles[0] if handles else load(model, tokenizer=tiny_folder)
    for strength[0] in (0.0, 3.0):
        assert_matches_transformers(model, output := handle.generate(PROMPT, **SCORED))
        assert output.num_cached_tokens == 0
    asked = load(model, tokenizer=tiny_folder, enable_prefix_caching=True)
    assert [assert_serves(asked, model).num_cached_tokens for _ in range(2)] == [0, 32]
    hook.remove()
    assert [assert_serves(handle, model).num_cached_tokens for _ in range(2)] == [0, 32]
    with torch.nn.modules.module.register_module_forward_hook(lambda *arguments: None):
        assert assert_serves(handle, model).num_cached_tokens == 0


@pytest.mark.parametrize("runner", ["fused", "paged", "native"])
@pytest.mark.parametrize("way", ["state dict", "save_pretrained"])
def test_weights_saved_without_the_head_load_if_it_is_tied(way, runner, tmp_path, load):
    for tied in (True, False):
        model = reference_model(folder := save_model(tmp_path / str(tied), tie_word_embeddings=tied))
        model = copy.deepcopy(model)  # off the file, which is about to be replaced
        if way == "state dict":
            save_file(model.model.state_dict(), folder / "model.safetensors", {"format": "pt"})
        else:
            model.model.save_pretrained(folder)
        if tied:
            assert_matches_transformers(model, load(folder, runner=runner).generate(PROMPT, **SCORED))
        else:
            refused("lack lm_head.weight|LlamaModel", folder, runner=runner)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
def test_a_vision_model_saved_without_its_head_loads_too(family, tmp_path, load):
    model = TinyVision(tmp_path, family, tied=True).model
    expected = gist(load(tmp_path).generate("Hi", images=noise(), **SCORED))
    save_file({n: t.clone() for n, t in model.model.state_dict().items()}, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    assert gist(load(tmp_path).generate("Hi", images=noise(), **SCORED)) == expected


@pytest.mark.parametrize(
    ("family", "settings"), [("bert", {}), ("gemma3_text", {"use_bidirectional_attention": True, "head_dim": 12})]
)
def test_an_encoder_is_not_taken_for_a_decoder_without_its_head(family, settings, tmp_path):
    reference_model(save_model(tmp_path / "whole", family, **settings)).base_model.save_pretrained(tmp_path)
    refused("is a .*Model, which is not a causal language model", tmp_path, tokenizer=tmp_path / "whole")
