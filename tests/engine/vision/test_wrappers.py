"""Language models that come beside a vision tower, and Gemma 3's images, whose tokens see ahead."""

import copy

import peft
import pytest
import torch
import transformers

import sideloop
import tiny_vision
from support import assert_matches_transformers, gist, inject, random_tokens, refused
from tiny import make_tokenizer, shake_the_rest
from tiny_families import LAYER_INPUTS, SETTINGS
from tiny_vision import TinyVision, noise, turn

SCORED = {"max_tokens": 6, "ignore_eos": True, "logprobs": 5}
PROMPT = random_tokens(41)
_PIXTRAL = tiny_vision._TOWER | {"model_type": "pixtral", "head_dim": 12}
TEXT_ONLY = {
    "mistral3": {"text_config": {"model_type": "ministral3"} | SETTINGS["ministral3"], "vision_config": _PIXTRAL},
    "gemma4": {"text_config": LAYER_INPUTS},
}


def save_wrapper(folder, family):
    if family not in TEXT_ONLY:
        return TinyVision(folder, family, tied=True).model
    settings = copy.deepcopy(TEXT_ONLY[family])
    settings["text_config"] = tiny_vision._TEXT | {"max_position_embeddings": 512} | settings["text_config"]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(family, **settings)
        )
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
        shake_the_rest(model)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_5"])
def test_the_text_model_runs_on_fused_from_files_and_live_and_with_an_adapter(family, tmp_path, load):
    model = save_wrapper(tmp_path, family)
    stored, live = load(tmp_path), load(model, tokenizer=tmp_path)
    assert (stored.runner, live.runner, stored.takes_images) == ("fused", "fused", family not in TEXT_ONLY)
    assert_matches_transformers(model, output := stored.generate(PROMPT, **SCORED))
    assert gist(live.generate(PROMPT, **SCORED)) == gist(output)
    other = load(tmp_path, runner="native" if family == "qwen3_5" else "paged")
    assert_matches_transformers(model, other.generate(PROMPT, **SCORED))

    model.model.language_model.norm.weight.data.neg_()
    stored.update_weights({k: v for k, v in model.state_dict().items() if family != "mistral3" or "language" in k})
    assert_matches_transformers(model, stored.generate(PROMPT, **SCORED))

    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    assert_matches_transformers(adapted, stored.generate(PROMPT, lora=tmp_path / "adapter", **SCORED))
    assert_matches_transformers(adapted, live.generate(PROMPT, **SCORED))
    if family == "gemma3":  # its tower has a q_proj too
        with pytest.raises(sideloop.InvalidRequestError, match=r"vision_tower.*takes no adapter"):
            stored.generate("Hi", images=noise(), lora=tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_5"])
def test_the_text_model_is_cut_into_stages(family, tmp_path, load):
    save_wrapper(tmp_path, family)
    staged = load(tmp_path, pipeline_parallel_size=2)
    assert (staged.runner, staged.takes_images) == ("fused", False)
    assert gist(staged.generate(PROMPT, **SCORED)) == gist(load(tmp_path).generate(PROMPT, **SCORED))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return TinyVision(tmp_path_factory.mktemp("gemma"), "gemma3", tied=True)


def test_without_its_tower_it_reads_text_and_is_the_same_model_to_a_stored_batch(tmp_path, load):
    TinyVision(tmp_path, "gemma3")
    seeing, paged = load(tmp_path), load(tmp_path, runner="paged")
    (tmp_path / "preprocessor_config.json").unlink()
    bare = load(tmp_path)
    for handle, reason in ((paged, "only on the fused runner"), (bare, "image processor")):
        with pytest.raises(sideloop.InvalidRequestError, match=reason):
            handle.generate("Hi", images=noise())
        assert handle._starter.fingerprint().model == seeing._starter.fingerprint().model
        assert handle.generate(PROMPT, **SCORED).token_ids == seeing.generate(PROMPT, **SCORED).token_ids


def test_an_image_is_never_cut_even_by_a_retry_and_may_be_resumed_within(gemma, load):
    handle, messages = load(gemma.folder, block_size=4), [turn("Say <start_of_image>", noise(), "Why?")]
    expected = load(gemma.folder, enable_prefix_caching=False).generate(messages, **SCORED)

    def too_long(plan):
        if sum(len(chunk.token_ids) for chunk in plan) > 17:
            raise MemoryError

    inject(handle, too_long)
    for _ in ("cold", "warm"):
        assert gist(handle.generate(messages, **SCORED)) == gist(expected)
    ending = [turn("Say <start_of_image>", noise(), "")]
    assert handle.score(ending, ["a"])[0].logprob == load(gemma.folder).score(ending, ["a"])[0].logprob


def test_a_raw_prompt_gets_the_margins_too(gemma, load):
    handle = load(gemma.folder)
    chat = handle.generate("Hi", images=noise(), **SCORED)
    assert gist(handle.generate(chat.prompt, raw=True, images=noise(), **SCORED)) == gist(chat)


def test_what_cannot_go_with_its_images_is_refused(gemma, load):
    refused("do_pan_and_scan", gemma.folder, mm_processor_kwargs={"do_pan_and_scan": True})
    with pytest.raises(sideloop.InvalidRequestError, match="16 tokens must fit one step"):
        load(gemma.folder, max_num_batched_tokens=15).generate("Hi", images=noise())
    with pytest.raises(sideloop.InvalidRequestError, match="no prompt_logprobs"):
        load(gemma.folder).generate("Hi", images=noise(), prompt_logprobs=0)


def test_an_adapter_is_the_same_one_on_every_runner_and_its_patterns_use_its_own_names(gemma, tmp_path, load):
    config = peft.LoraConfig(target_modules=["q_proj"], exclude_modules=r".*language_model\.layers\.0\..*")
    peft.get_peft_model(copy.deepcopy(gemma.model), config).save_pretrained(tmp_path)
    stores = [load(gemma.folder, runner=runner)._host.model().adapters for runner in ("fused", "paged")]
    assert len({store.load(tmp_path, None, lambda: None).identity for store in stores}) == 1  # stored batches go by it


def test_a_tower_changes_nothing_for_a_chat_without_images(gemma, load):
    tokenizer = copy.deepcopy(gemma.processor.tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content + '!' }}{% endfor %}"  # only strings, and no <s>
    seeing, blind = (load(gemma.folder, tokenizer=tokenizer, runner=runner) for runner in ("fused", "paged"))
    assert seeing.generate("Hi", max_tokens=1).prompt_token_ids == blind.generate("Hi", max_tokens=1).prompt_token_ids


def test_a_hooked_model_takes_the_place_of_the_files_and_then_reads_only_text(gemma, load):
    handle, model = load(gemma.folder), copy.deepcopy(gemma.model)
    model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    handle.update_weights(model)
    assert_matches_transformers(model, handle.generate(PROMPT, **SCORED))
    with pytest.raises(sideloop.InvalidRequestError, match="only on the fused runner"):
        handle.generate("Hi", images=noise())
