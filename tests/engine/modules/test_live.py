"""Serving a model that the user is training."""

import copy
import gc
import threading
import weakref

import peft
import pytest
import torch
import transformers

import sideloop
from architectures import build
from sideloop_engine.modules import live
from sideloop_engine.modules.checksums import sums_on_device
from support import (
    DEADLINE,
    ENDLESS,
    Gate,
    assert_matches_transformers,
    eventually,
    gist,
    in_threads,
    is_from_cache,
    model_memory,
    random_tokens,
    reference_model,
    refused,
    runner_of,
    slow,
)
from tiny import make_tokenizer, save_model

PROMPT = random_tokens(40)
SCORED = {"max_tokens": 6, "ignore_eos": True, "logprobs": 20}
BATCH = torch.tensor([random_tokens(24, seed=5)])


@pytest.fixture(params=["fused", "paged", "native"])
def runner(request):
    return request.param


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("live"), attention_dropout=0.5, tie_word_embeddings=True)


@pytest.fixture
def model(stored):
    return reference_model(stored).train()


@pytest.fixture
def serve(load):
    return lambda model, **options: load(model, tokenizer=make_tokenizer(), **options)


def assert_serves(handle, model):
    output = handle.generate(PROMPT, **SCORED)
    assert_matches_transformers(copy.deepcopy(model).eval(), output)
    return output


def train(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02, fused=True)
    model(BATCH, labels=BATCH).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def with_lora(model, **settings):
    config = {"r": 4, "lora_dropout": 0.3, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**config))


def test_the_users_model_is_left_as_it_was(model, serve):
    def state():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model.zero_grad()
            loss = model(BATCH, labels=BATCH, use_cache=False).loss
            loss.backward()
        return {
            "loss": loss.item(),
            "tensors": [(p.tolist(), p.grad.tolist(), p.requires_grad, p.data_ptr()) for p in model.parameters()],
            "modules": [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
            "configs": (model.config._attn_implementation, model.config.to_dict(), model.generation_config.to_dict()),
        }

    model.config.use_cache = False
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    before, handle = state(), serve(model)
    assert_serves(handle, model)
    with handle.stream("Hi", **ENDLESS):
        assert state() == before
    handle.update_weights()
    handle.sleep()
    handle.close()
    assert state() == before


@pytest.mark.parametrize("told", [True, False])
@pytest.mark.parametrize("change", ["fused optimizer", ".data", "one row", "one value through .data", "a new tensor"])
def test_replies_follow_the_weights_with_no_stale_prefix(model, serve, change, told):
    handle = serve(model)
    before = assert_serves(handle, model)
    assert handle.generate(PROMPT, **SCORED).num_cached_tokens == (0 if handle.runner == "native" else 32)
    weight = model.model.layers[0].self_attn.v_proj.weight
    if change == "fused optimizer":
        train(model)
    elif change == ".data":
        weight.data.mul_(2)
    elif change == "one row":
        with torch.no_grad():
            model.model.embed_tokens.weight[PROMPT[30], 1:] *= -3
    elif change == "one value through .data":  # which no version counter and no sample shows
        weight.data[0, 1] += 5
    else:
        weight.data = weight.data.flip(0)
    if told:
        handle.update_weights()
    after = assert_serves(handle, model)
    assert (after.num_cached_tokens, after.logprobs != before.logprobs) == (0, True)


def test_a_hidden_edit_is_also_found_beside_a_running_request(model, serve):
    handle = serve(model)
    with handle.stream("Hi", **ENDLESS):
        model.model.layers[0].self_attn.v_proj.weight.data[0, 1] += 5
        eventually(lambda: handle.generate([5], max_tokens=1) and handle._host.model().updater.revision == 1)
        assert_serves(handle, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_a_gpus_checksums_see_any_value_and_swapped_rows(dtype):
    def checksum(tensor):
        return sums_on_device([tensor.view(-1).view(torch.uint8)])

    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(100, (1 + 5 * 1027,), generator=generator).to(dtype)[1:].view(5, 1027)  # not aligned
    seen = [checksum(weight)]
    assert checksum(weight) == seen[0]
    whole_words = torch.randn(4, 512, generator=generator)
    for _ in range(2):
        seen.append(checksum(whole_words))
        whole_words[1].neg_()
    for place in (0, 1, 2000, 5 * 1027 - 1):
        weight.view(-1)[place] += 1
        seen.append(checksum(weight))
    seen.append(checksum(weight[[1, 0, 2, 3, 4]]))
    seen.append(checksum(weight[:, [1, 0, *range(2, 1027)]].contiguous()))
    assert len(set(map(tuple, seen))) == len(seen)


def test_a_reply_that_overlaps_an_update_goes_on_and_leaves_no_prefix(model, serve):
    handle = serve(model, max_num_batched_tokens=16)
    with Gate(handle) as gate:
        overlapping = handle.submit(PROMPT, **SCORED)
        gate.wait()
        gate.step()
        train(model)
        handle.update_weights()
    assert len(overlapping.result().token_ids) == 6
    assert assert_serves(handle, model).num_cached_tokens == 0


def test_many_threads_that_notice_a_change_update_once(model, serve):
    handle = serve(model)
    train(model)
    outputs = in_threads(lambda _: handle.generate(PROMPT, **SCORED), range(8))
    assert {tuple(output.token_ids) for output in outputs} == {tuple(assert_serves(handle, model).token_ids)}
    assert handle._host.model().updater.revision == 1


def test_the_callers_torch_modes_play_no_part(model, serve):
    with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
        handle = serve(model)
    train(model)
    with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
        handle.stream("Hi").cancel()
    assert_serves(handle, model)


def test_a_peft_model_serves_its_active_adapter(model, serve):
    base, tuned = copy.deepcopy(model), with_lora(model)
    handle = serve(tuned)
    first = assert_serves(handle, tuned)
    train(tuned)
    assert assert_serves(handle, tuned).logprobs != first.logprobs
    with tuned.disable_adapter():
        assert_serves(handle, base)
    tuned.add_adapter("other", peft.LoraConfig(use_rslora=True, target_modules=["q_proj"], init_lora_weights=False))
    tuned.set_adapter("other")
    assert_serves(handle, tuned)
    tuned.merge_adapter()
    assert_serves(handle, tuned)
    assert_serves(handle, tuned.unload())


@pytest.mark.parametrize("source", ["live", "files"])
@pytest.mark.parametrize(
    "form", ["model", "compiled", "peft", "state dict", "no prefix", "one tensor", "tied tensor", "bfloat16"]
)
def test_rebinding_never_writes_to_the_users_tensors(model, stored, serve, source, form):
    other = copy.deepcopy(model)
    handle, first = serve(model if source == "live" else stored), copy.deepcopy(model.state_dict())
    assert_serves(handle, model)
    if form.endswith("tensor"):
        name = "model.norm.weight" if form == "one tensor" else "model.embed_tokens.weight"
        other.get_parameter(name).data.mul_(-1.5)
        given = {name: other.get_parameter(name)}
    else:
        train(other)
        other = with_lora(other) if form == "peft" else other
        given = other.state_dict() if form == "state dict" else torch.compile(other) if form == "compiled" else other
    if form == "no prefix":
        given = other.model.state_dict()
    if form == "bfloat16":
        given = {name: tensor.bfloat16() for name, tensor in other.state_dict().items()}
        other.load_state_dict(given)
    second = copy.deepcopy(other.state_dict())
    handle.update_weights(given)
    assert assert_serves(handle, other).num_cached_tokens == 0
    torch.testing.assert_close([model.state_dict(), other.state_dict()], [first, second], rtol=0, atol=0)


@pytest.mark.parametrize("runner", ["fused"])
@pytest.mark.parametrize(
    ("tied", "quantization"), [(False, None), (True, None), slow(False, "int4"), slow(True, "int4")]
)
def test_an_update_may_tie_or_untie_the_head(tied, quantization, tmp_path, load):
    old, new = (save_model(tmp_path / str(each), tie_word_embeddings=each) for each in (not tied, tied))
    handle, fresh = (load(folder, quantization=quantization, cache=False) for folder in (old, new))
    handle.update_weights(reference_model(new))
    assert gist(handle.generate(PROMPT, **SCORED)) == gist(fresh.generate(PROMPT, **SCORED))
    assert runner_of(handle)._weights.num_bytes == runner_of(fresh)._weights.num_bytes


@pytest.mark.parametrize("runner", ["fused"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("llama", {}), ("mixtral", {"num_local_experts": 2})],
)
def test_after_new_norms_int4_equals_a_fresh_load(family, settings, tmp_path, load):
    old = save_model(tmp_path / "old", family, **settings)
    handles, model = [load(old, quantization="int4") for _ in range(2)], reference_model(old)
    assert is_from_cache(handles[1])
    for name in ("model.layers.0.input_layernorm", "model.layers.1.post_attention_layernorm", "model.norm"):
        weight = model.get_parameter(f"{name}.weight")
        weight.data[::3] *= 4
        for handle in handles:
            handle.update_weights({f"{name}.weight": weight.detach().clone()})
    model.save_pretrained(tmp_path / "new")
    expected = gist(load(tmp_path / "new", tokenizer=old, quantization="int4").generate(PROMPT, **SCORED))
    assert [gist(handle.generate(PROMPT, **SCORED)) for handle in handles] == [expected] * 2

    model.save_pretrained(old)  # the floats that were rounded are now gone
    weight.data[1::3] *= 2
    with pytest.raises(sideloop.LoadError, match=r"changes a norm.*have changed or gone.*Add those layers"):
        handle.update_weights({"model.norm.weight": weight})
    assert gist(handle.generate(PROMPT, **SCORED)) == expected
    handle.update_weights(model.state_dict())
    fresh = load(model, tokenizer=old, quantization="int4")
    assert gist(handle.generate(PROMPT, **SCORED)) == gist(fresh.generate(PROMPT, **SCORED))


@pytest.mark.parametrize("source", ["live", "files"])
def test_one_state_dict_after_another_and_then_the_live_model_again(model, stored, serve, source):
    handle, other = serve(model if source == "live" else stored), copy.deepcopy(model)
    for entries in (other.state_dict().items, other.named_parameters):  # the second leaves out the tied head
        train(other)
        handle.update_weights({name: tensor.detach().clone() for name, tensor in entries()})
        assert_serves(handle, other)
    handle.update_weights()
    assert_serves(handle, model if source == "live" else other)


def test_a_state_dict_without_the_prefix_replaces_an_earlier_tied_head(model, stored, serve):
    handle = serve(stored)
    handle.update_weights({name: 1.5 * tensor for name, tensor in model.state_dict().items()})
    handle.update_weights(model.model.state_dict())
    assert_serves(handle, model)


def test_a_slow_update_obeys_the_timeout_and_close_and_does_not_land_later(model, serve, monkeypatch):
    handle, resume = serve(model), threading.Event()
    weights, check = handle._host.model().updater, live.check_servable
    monkeypatch.setattr(live, "check_servable", lambda model: (resume.wait(DEADLINE), check(model)))
    train(model)
    with pytest.raises(sideloop.RequestTimeoutError):
        handle.generate("Hi", timeout=0.05)
    threading.Timer(0.05, handle.close).start()
    with pytest.raises(sideloop.ClosedError):
        handle.generate("Hi")
    resume.set()
    eventually(lambda: not any(thread.name == "sideloop-load" for thread in threading.enumerate()))
    assert weights.revision == 0


def test_weights_that_do_not_fit_are_refused_and_the_old_ones_stay(model, stored, serve, tmp_path):
    handle = serve(stored)
    for given, message in [
        (None, "loaded from files"),
        (5, "a model or a state dict, not 5"),
        ({}, "empty"),
        ({"model.norm.weight": [1.0]}, "plain tensors"),
        ({"model.nrom.weight": torch.ones(48)}, "model.nrom.weight"),
        ({"model.norm.weight": torch.ones(47)}, r"model.norm.weight.*\(47,\)"),
        (reference_model(save_model(tmp_path, num_hidden_layers=3)), "another model"),
        (torch.nn.Linear(2, 2), "cannot generate"),
    ]:
        with pytest.raises(sideloop.LoadError, match=message):
            handle.update_weights(given)
    assert_serves(handle, model)


def test_a_checkpoint_knows_when_the_weights_have_changed(model, serve, tmp_path):
    def tokens_generated():
        before = handle.stats().generated_tokens
        handle.batch([PROMPT], checkpoint=tmp_path / "rows.jsonl", progress=False, **SCORED).results()
        return handle.stats().generated_tokens - before

    handle = serve(model)
    assert [tokens_generated(), tokens_generated()] == [6, 0]
    train(model)
    assert [tokens_generated(), tokens_generated()] == [6, 0]


def test_sleep_waits_for_requests_frees_the_cache_and_the_next_request_wakes_it(model, stored, load):
    handle = load(stored)
    assert_serves(handle, model)
    memory = model_memory(handle)
    with Gate(handle), handle.stream("Hi", **ENDLESS):
        with pytest.raises(TimeoutError, match="stays awake"):
            handle.sleep(timeout=0.05)
        sleeper = threading.Thread(target=handle.sleep)
        sleeper.start()
        assert all(reference() is not None for reference in memory)
    sleeper.join(DEADLINE)
    assert handle.runner == "native" or any(reference() is None for reference in memory)
    handle.sleep()
    assert assert_serves(handle, model).num_cached_tokens == 0
    handle.close()
    for call in (handle.sleep, handle.update_weights):
        with pytest.raises(sideloop.ClosedError):
            call()


def test_a_closed_handle_lets_go_of_the_model(stored, serve):
    model = reference_model(stored)
    handle, storage = serve(model), weakref.ref(model.lm_head.weight.untyped_storage())
    handle.generate("Hi", max_tokens=1)
    handle.close()
    del model
    gc.collect()
    assert storage() is None


class TestChoice:
    @pytest.fixture
    def runner(self):
        return "auto"

    def test_a_stock_llama_is_fused_and_a_changed_one_is_not(self, model, serve):
        assert serve(model).runner == serve(with_lora(copy.deepcopy(model))).runner == "fused"
        assert serve(copy.deepcopy(model).bfloat16()).runner == serve(copy.deepcopy(model).half()).runner == "fused"
        dora = with_lora(copy.deepcopy(model), use_dora=True, modules_to_save=["norm"])
        hooked, swapped, pruned, stretched, sharpened = (copy.deepcopy(model) for _ in range(5))
        stretched.model.rotary_emb.inv_freq /= 4
        sharpened.model.layers[1].self_attn.scaling *= 3
        hooked.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 1)
        swapped.model.layers[0].mlp.act_fn = torch.nn.Tanh()
        del pruned.model.layers[1]
        for changed in (dora, hooked, swapped, pruned, stretched, sharpened):
            handle = serve(changed)
            assert handle.runner == "paged"
            assert_serves(handle, changed)

    def test_paged_shares_the_weights_unless_they_must_be_converted(self, model, serve):
        def addresses(module):
            return [parameter.data_ptr() for parameter in module.parameters()]

        assert addresses(runner_of(serve(model, runner="paged"))._backend.model_copy.module) == addresses(model)
        handle = serve(model.bfloat16(), runner="paged", dtype="float32")
        train(model)
        assert_serves(handle, copy.deepcopy(model).float())

    def test_edits_to_the_config_and_to_unsaved_buffers_are_followed(self, serve):
        model = build("gemma2")
        handle = serve(model)
        model.config.final_logit_softcapping = 1.0
        assert_serves(handle, model)
        model.model.rotary_emb.inv_freq /= 4
        assert_serves(handle, model)

    def test_a_change_that_the_runner_cannot_follow_is_an_error_until_it_is_undone(self, model, serve):
        handle = serve(model, runner="fused")
        hook = model.model.norm.register_forward_hook(lambda module, inputs, output: -output)
        with pytest.raises(sideloop.LoadError, match=r"model\.norm.*hooked"):
            handle.stream("Hi")
        hook.remove()
        assert_serves(handle, model)

    def test_a_model_that_rescales_its_own_weights_gets_a_copy(self, serve):
        model = build("rwkv", rescale_every=1).train()
        before = copy.deepcopy(model.state_dict())
        assert_serves(serve(model), model)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    def test_in_a_trainer_with_mixed_precision(self, model, serve, tmp_path):
        class Sample(transformers.TrainerCallback):
            def on_step_end(self, *arguments, **others):
                outputs.append([handle.generate(PROMPT, **SCORED) for handle in handles])

        handles, outputs = [serve(model, runner=runner) for runner in ("fused", "paged", "native")], []
        settings = {"max_steps": 2, "learning_rate": 0.02, "bf16": True, "use_cpu": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **settings)
        rows = [{"input_ids": BATCH[0], "labels": BATCH[0]}] * 4
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Sample()]).train()
        model.save_pretrained(tmp_path)
        for earlier, last in zip(*outputs, strict=True):
            assert earlier.logprobs != last.logprobs
            assert_matches_transformers(reference_model(tmp_path), last)

    @pytest.mark.filterwarnings("ignore")
    def test_what_cannot_be_served_is_refused_by_name(self, model, stored):
        refused("tokenizer=", model)
        refused("revision.*in memory", model, tokenizer=stored, revision="main")
        refused("LlamaModel cannot generate", model.model, tokenizer=stored)
        refused("meta device", copy.deepcopy(model).to("meta"), tokenizer=stored)
        quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
        refused("quantized.*torch.ao", quantized, tokenizer=stored)
        prompted = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
        refused("PROMPT_TUNING", prompted, tokenizer=stored)
        model.model.norm.forward = lambda hidden: hidden
        refused("model.norm has its forward replaced", model, tokenizer=stored)
