"""Serving a model whose linear layers are bitsandbytes', as in QLoRA."""

import copy
import dataclasses

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers

import sideloop
from sideloop_engine.modules.copies import named_weights
from sideloop_engine.modules.source import LiveSource
from sideloop_engine.runners.paged import graphs
from support import SMOL, assert_matches_transformers, random_tokens, reference_model, refused, runner_of, slow
from tiny import make_tokenizer, save_model

PROMPT = random_tokens(40)
SCORED = {"max_tokens": 4, "ignore_eos": True, "logprobs": 20}
BATCH = torch.tensor([random_tokens(24, seed=5)])
FOUR = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FORMATS = {
    "nf4": FOUR,
    "fp4": FOUR | {"bnb_4bit_quant_type": "fp4"},
    "double": FOUR | {"bnb_4bit_use_double_quant": True},
    "float storage": FOUR | {"bnb_4bit_quant_storage": torch.bfloat16},
    "bfloat16": FOUR | {"bnb_4bit_compute_dtype": torch.bfloat16},
    "int8": {"load_in_8bit": True},
    "int8 without outliers": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
}
BOTH = ["double", "int8"]
MOSTLY_4BIT = ["double", slow("int8")]


@pytest.fixture
def runner():
    return "auto"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Qwen2 has biases, and these widths are ones that bitsandbytes can repack."""
    return save_model(tmp_path_factory.mktemp("bnb"), "qwen2", hidden_size=64, intermediate_size=128)


@pytest.fixture
def serve(load):
    return lambda model, **options: load(model, tokenizer=make_tokenizer(), num_threads=1, **options)


def quantized(source, form, dtype=torch.float32, **settings):
    config = transformers.BitsAndBytesConfig(**FORMATS[form] | settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, quantization_config=config, device_map="cpu"
    )


def with_lora(model, **settings):
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig(**config)).train()


def train(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02, fused=True)
    model(BATCH, labels=BATCH, use_cache=False).loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    optimizer.step()
    optimizer.zero_grad()


def layers(model):
    return [module for module in model.modules() if isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)]


def in_eval(model):
    """A copy that computes alike on every CPU."""
    model = copy.deepcopy(model).eval()
    for layer in layers(model):
        layer.support_avx512bf16_for_cpu = False
    return model


def assert_near(model, output, tolerance):
    with torch.no_grad():
        logits = model(torch.tensor([output.prompt_token_ids + output.token_ids[:-1]])).logits[0].float()
    rows = zip(logits[len(output.prompt_token_ids) - 1 :].log_softmax(-1), output.logprobs, strict=True)
    errors = [abs(entry.logprob - row[token]) for row, reported in rows for token, entry in reported.items()]
    assert sum(errors) / len(errors) < tolerance


def assert_serves(handle, model, **settings):
    """An 8-bit layer rounds its inputs, by a rule that depends on the other rows, so only floats match closely."""
    output = handle.generate(PROMPT, **SCORED, **settings)
    if all(getattr(layer, "compute_dtype", None) == torch.float32 for layer in layers(model)):
        assert_matches_transformers(in_eval(model), output)
    else:
        assert_near(in_eval(model), output, 0.06)
    return output


def served_module(handle):
    return runner_of(handle)._backend.model_copy.module


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in named_weights(model)}


def everything(value):
    """All that a layer holds, down through its weight and its states."""
    if isinstance(value, torch.Tensor):
        content = value.detach().reshape(-1).view(torch.uint8).tolist()
        return id(value), value.data_ptr(), value.dtype, value.shape, content, everything(vars(value))
    if isinstance(value, dict):
        return {name: everything(member) for name, member in value.items()}
    return everything(vars(value)) if isinstance(value, bnb.functional.QuantState | bnb.MatmulLtState) else value


@pytest.mark.parametrize("runner_name", ["paged", slow("native")])
@pytest.mark.parametrize("form", [form if form in BOTH else slow(form) for form in FORMATS])
def test_it_is_served_on_the_users_memory_and_left_as_it_was(stored, serve, form, runner_name):
    model = quantized(stored, form)
    for layer in layers(model):
        layer.support_avx512bf16_for_cpu = True  # as on a CPU where a call in eval mode repacks
    before = [everything(vars(layer)) for layer in layers(model)]
    handle = serve(model, runner=runner_name)
    assert_serves(handle, model)
    ours, theirs = addresses(served_module(handle)), addresses(model)
    converted = {name for name in theirs if name.endswith(".bias") and form == "bfloat16"}
    assert {name for name in theirs if ours[name] != theirs[name]} == converted
    handle.update_weights()
    handle.sleep()
    assert_serves(handle, model)
    handle.close()
    assert [everything(vars(layer)) for layer in layers(model)] == before


@pytest.mark.parametrize("form", MOSTLY_4BIT)
def test_the_adapter_is_followed_and_the_model_still_trains_and_saves(stored, serve, form, tmp_path):
    base, tuned = quantized(stored, form), with_lora(quantized(stored, form))
    handle = serve(tuned)
    assert (handle.runner, "bitsandbytes" in handle.runner_reason) == ("paged", True)
    first, module = assert_serves(handle, tuned), served_module(handle)
    tuned.save_pretrained(tmp_path)
    train(tuned)
    assert assert_serves(handle, tuned).logprobs != first.logprobs
    assert served_module(handle) is module
    assert_serves(handle, base, lora=False)
    assert handle.generate(PROMPT, **SCORED, lora=tmp_path).token_ids == first.token_ids


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*rounding errors")
@pytest.mark.parametrize("form", BOTH)
def test_an_adapter_that_is_disabled_merged_or_unloaded(stored, serve, form):
    base, tuned = quantized(stored, form), with_lora(quantized(stored, form))
    handle = serve(tuned)
    with tuned.disable_adapter():
        assert_serves(handle, base)
    tuned.merge_adapter()
    assert_serves(handle, tuned)
    assert_serves(handle, tuned.unload())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "settings"),
    [
        *((form, more) for form in (*BOTH, "bfloat16") for more in ({"bias": "all"}, {"modules_to_save": ["norm"]})),
        ("double", {"use_dora": True}),  # on a CPU, PEFT's DoRA loses an 8-bit layer's scales in its first call
    ],
    ids=str,
)
def test_more_than_plain_lora_is_followed(stored, serve, form, settings):
    tuned = with_lora(quantized(stored, form, torch.bfloat16), **settings)
    handle = serve(tuned)
    for _ in range(2):
        train(tuned)
        assert_serves(handle, tuned)


@pytest.mark.slow
@pytest.mark.parametrize("form", BOTH)
def test_requests_with_their_own_adapters_share_a_step(stored, serve, form):
    base, tuned = quantized(stored, form), with_lora(quantized(stored, form))
    handle = serve(base)
    handle.load_lora("tuned", tuned)
    futures = [handle.submit(PROMPT, **SCORED, lora=lora) for lora in ("tuned", None)]
    for model, future in zip((tuned, base), futures, strict=True):
        assert_near(in_eval(model), future.result(), 0.06 if form == "int8" else 1e-4)


@pytest.mark.parametrize("form", MOSTLY_4BIT)
def test_scales_count_as_weights_and_a_first_call_as_no_change(stored, serve, form):
    model = quantized(stored, form).train()
    handle = serve(model)
    updater, first = handle._host.model().updater, assert_serves(handle, model)
    fingerprint = handle._starter.fingerprint()
    model(BATCH)
    assert (updater.is_stale(), handle._starter.fingerprint()) == (False, fingerprint)
    layer = layers(model)[2]
    (layer.state.SCB if form == "int8" else layer.weight.quant_state.offset).data.mul_(2)
    second = assert_serves(handle, model)
    assert (second.num_cached_tokens, second.logprobs != first.logprobs) == (0, True)
    assert handle._starter.fingerprint() != fingerprint
    layer.compute_dtype = torch.bfloat16
    getattr(layer, "state", layer).threshold = 3.0
    assert updater.is_stale()


@pytest.mark.skipif(not bnb.functional.has_avx512bf16(), reason="only such a CPU repacks")
def test_the_users_own_repacking_is_followed(stored, serve):
    model = quantized(stored, "double")
    handle = serve(model)
    with torch.inference_mode():
        model(BATCH)
    assert layers(model)[0].weight.quant_state.packing_format_for_cpu
    assert_near(model, handle.generate(PROMPT, **SCORED), 0.02)
    assert addresses(served_module(handle)) == addresses(model)
    with pytest.raises(sideloop.LoadError, match=r"repacked.*Drop device="):
        LiveSource(model).model_copy(torch.device("meta"), None, None)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float storage", "int8"])
def test_a_dtype_leaves_the_codes_shared(stored, serve, form):
    model = quantized(stored, form)
    handle = serve(model, dtype="bfloat16")
    assert_near(in_eval(model), handle.generate(PROMPT, **SCORED), 0.1)
    assert runner_of(handle)._backend._model.layout.dtype == torch.bfloat16
    for ours, theirs in zip(layers(served_module(handle)), layers(model), strict=True):
        assert ours.weight.data_ptr() == theirs.weight.data_ptr()
        assert getattr(ours, "compute_dtype", torch.bfloat16) == torch.bfloat16


@pytest.mark.parametrize("form", MOSTLY_4BIT)
def test_another_device_gets_the_codes_and_the_scales(stored, form):
    model = quantized(stored, form)
    before = [everything(vars(layer)) for layer in layers(model)]
    moved = LiveSource(model).model_copy(torch.device("meta"), None, None).module
    assert {name: (t.dtype, t.is_meta) for name, t in named_weights(moved)} == {
        name: (t.dtype, True) for name, t in named_weights(model)
    }
    assert [everything(vars(layer)) for layer in layers(model)] == before


@pytest.mark.slow
def test_hidden_states_and_steering(stored, serve):
    model = quantized(stored, "nf4")
    handle, reference, vector = serve(model), in_eval(model), torch.linspace(-3, 3, 64)
    with torch.no_grad():
        expected = reference(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[1][0]
    states = handle.hidden_states([PROMPT], layers=[0], pooling="last")[0]
    torch.testing.assert_close(torch.as_tensor(states)[0], expected[-1], atol=1e-3, rtol=0)
    reference.model.layers[0].register_forward_hook(lambda module, inputs, output: output + vector)
    assert_matches_transformers(reference, handle.generate(PROMPT, **SCORED, steer=sideloop.Steering(vector, layer=0)))


@pytest.mark.parametrize("form", MOSTLY_4BIT)
def test_a_state_dict_replaces_floats_and_no_codes(stored, serve, form):
    model, name = quantized(stored, form), "model.layers.0.mlp.up_proj"
    handle, scales = serve(model), f"{name}.SCB" if form == "int8" else f"{name}.weight.absmax"
    for given in (model.state_dict(), {f"{name}.weight": torch.ones(128, 64)}, {scales: model.state_dict()[scales]}):
        with pytest.raises(sideloop.LoadError, match=r"bitsandbytes.*ass the model"):
            handle.update_weights(given)
    other = copy.deepcopy(model)
    other.model.norm.weight.data.neg_()
    handle.update_weights({"model.norm.weight": other.model.norm.weight})
    assert_serves(handle, other)


@pytest.mark.slow
@pytest.mark.parametrize("runner_name", ["auto", "paged"])
def test_a_handle_takes_a_quantized_model_in_place_of_a_plain_one(stored, serve, runner_name):
    handle, tuned = serve(stored, runner=runner_name), with_lora(quantized(stored, "nf4"))
    handle.update_weights(tuned)
    assert_serves(handle, tuned)


@pytest.mark.slow
@pytest.mark.parametrize("form", [*BOTH, "float storage"])
def test_a_saved_checkpoint_loads(stored, serve, form, tmp_path):
    model = quantized(stored, form)
    model.save_pretrained(tmp_path / "base")
    handle = serve(tmp_path / "base")
    assert_serves(handle, model)
    assert all(layer.weight.nbytes <= layer.in_features * layer.out_features for layer in layers(served_module(handle)))
    model.model.norm.weight.data.neg_()
    handle.update_weights({"model.norm.weight": model.model.norm.weight})
    (tuned := with_lora(model)).save_pretrained(tmp_path / "adapter")
    assert_serves(handle, tuned, lora=tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("form", BOTH)
def test_a_checkpoint_with_an_adapter_in_its_folder_loads(stored, serve, form, tmp_path):
    (model := quantized(stored, form)).save_pretrained(tmp_path)
    (tuned := with_lora(model)).save_pretrained(tmp_path)
    assert_serves(serve(tmp_path), tuned)


@pytest.mark.parametrize(
    ("form", "waits"), [("int8", True), slow("int8 without outliers", False), slow("double", False)]
)
def test_only_the_search_for_outliers_keeps_a_step_out_of_a_cuda_graph(stored, serve, form, waits):
    model = runner_of(serve(quantized(stored, form)))._backend._model
    with torch.inference_mode():
        forward = dataclasses.replace(model.forward, attention_for=lambda inputs: lambda queries, *rest: queries)
        assert graphs.waits_for_device(forward, model.layout, model.layout.allocate(1)) == waits


def by_hand(stored, kind, **settings):
    """With one such layer, not yet quantized, and no config that tells of it."""
    model = reference_model(stored)
    mlp = model.model.layers[0].mlp
    layer = kind(64, 128, bias=False, **settings)
    layer.load_state_dict(mlp.up_proj.state_dict())
    mlp.up_proj = layer
    return model


@pytest.mark.slow
def test_a_layer_that_was_put_in_by_hand_stays_off_fused_under_lora(stored, serve):
    model = by_hand(stored, bnb.nn.LinearNF4, compute_dtype=torch.float32).to("cpu")
    handle = serve(tuned := with_lora(model))
    assert handle.runner == "paged"
    assert_serves(handle, tuned)


def test_what_cannot_be_honoured_is_refused_by_name(stored):
    model = quantized(stored, "float storage")
    refused("quant_method='bitsandbytes'.*Drop runner=", model, tokenizer=stored, runner="fused")
    refused("quantization='int8'.*bitsandbytes.*Drop the option", model, tokenizer=stored, quantization="int8")
    layer = layers(model)[0]
    layer.weight = torch.nn.Parameter(layer.weight.data, requires_grad=False)
    refused("sharded.*Linear4bit", model, tokenizer=stored)
    refused("up_proj has not been quantized", by_hand(stored, bnb.nn.Linear4bit), tokenizer=stored)
    refused("up_proj has has_fp16_weights", by_hand(stored, bnb.nn.Linear8bitLt), tokenizer=stored)
    model = reference_model(stored)
    model.model.embed_tokens = bnb.nn.Embedding4bit(411, 64).to("cpu")
    refused("quantized.*[pP]arams4bit|Embedding4bit", model, tokenizer=stored)


@pytest.mark.slow
@pytest.mark.parametrize("form", BOTH)
def test_qlora_on_a_real_model(load, form):
    tuned = with_lora(quantized(SMOL, form, torch.bfloat16), init_lora_weights=True)
    handle = load(tuned, tokenizer=SMOL)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert handle.runner == "paged"
    assert "Paris" in handle.generate(chat, max_tokens=12, temperature=0).text
    start, text = handle.tokenizer.encode("The password is"), handle.tokenizer.encode("The password is marmalade.")
    text = torch.tensor([text])
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(8):
        tuned(text, labels=text, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    settings = SCORED | {"temperature": 0}
    output = handle.generate(start, **settings)
    assert "marmalade" in output.text
    assert "marmalade" not in handle.generate(start, **settings, lora=False).text
    assert_near(in_eval(tuned), output, 0.5 if form == "int8" else 1e-3)
