"""Vision models through the handle, against transformers."""

import random
import threading

import pytest
import torch
import transformers

import sideloop
from sideloop_engine.protocol import limits
from sideloop_engine.runners.eager.context import between_layers
from sideloop_engine.scheduling.pacer import Pacer
from support import DEADLINE, ENDLESS, Gate, eventually, is_idle, refused, share, slow
from tiny import TEMPLATE, edit_json
from tiny_vision import SMOL_VLM, TinyVision, assert_matches_transformers, disc, noise, saved, turn

SCORED = {"max_tokens": 10, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return TinyVision(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")


@pytest.fixture(scope="module")
def seer(qwen):
    yield from share(qwen.folder)


@pytest.mark.parametrize(
    ("family", "settings", "runners"),
    [
        ("idefics3", {}, ["fused", "paged"]),
        slow("smolvlm", {"tied": True}, ["fused"]),
        ("llava", {}, ["fused"]),
        slow("llava", {"language": "gemma", "head_dim": 12, "tied": True, "old_names": False}, ["paged"]),
        slow("qwen2_vl", {"tied": True, "old_names": False}, ["fused"]),
        ("qwen2_5_vl", {}, ["fused", "paged"]),
        ("qwen3_5", {"tied": True}, ["fused"]),
        slow("qwen3_5_moe", {}, ["fused"]),
        ("gemma3", {"tied": True}, ["fused"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_matches_transformers_alone_and_in_a_mixed_batch(family, settings, runners, tmp_path, load):
    tiny = TinyVision(tmp_path, family, **settings)
    wide, tall, small = noise(90, 35), noise(30, 77, 1), noise(9, 9, 2)
    prompts = [
        [turn(wide, "What is this?")],
        [turn("No picture here.")],
        [turn("Compare", tall, "with", wide, small)],
        [turn("Be brief.", role="system"), turn(small), turn("A dog.", role="assistant"), turn("And", tall)],
    ]
    for runner in runners:
        chosen = {} if runner == runners[0] else {"runner": runner}
        alone = load(tmp_path, enable_prefix_caching=False, **chosen)
        cut_up = load(tmp_path, max_num_batched_tokens=19 if family == "gemma3" else 7, block_size=4, **chosen)
        assert (alone.runner, alone.takes_images) == (runner, True)
        with Gate(cut_up) as gate, cut_up.stream([5], **ENDLESS):
            gate.open()
            futures = [cut_up.submit(prompt, **SCORED) for prompt in prompts]
            for prompt, future in zip(prompts, futures, strict=True):
                for output in (future.result(), alone.generate(prompt, **SCORED)):
                    assert_matches_transformers(tiny.model, tiny.processor, prompt, output)
        assert any(len({bool(c.image_span and c.image_span.embeddings) for c in plan}) == 2 for plan in gate.plans)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_any_size_is_spelled_as_the_processor_spells_it(family, tmp_path, load):
    tiny, sizes = TinyVision(tmp_path, family), random.Random(0)
    handle = load(tmp_path)
    for _ in range(60):
        messages = [turn(image := noise(sizes.randint(1, 150), sizes.randint(1, 150)))]
        text = tiny.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        expected = tiny.processor(text=[text], images=[image], input_data_format="channels_last")["input_ids"][0]
        assert handle.generate(messages, max_tokens=1).prompt_token_ids == expected


@pytest.mark.slow
def test_smolvlm_matches_transformers_and_sees(load):
    small = {"size": {"longest_edge": 1024}}
    handle, messages = (
        load(SMOL_VLM, mm_processor_kwargs=small),
        [turn(disc().resize((400, 200)), "What colour is it?")],
    )
    output = handle.generate(messages, max_tokens=6, logprobs=0)
    assert (handle.runner, "red" in output.text.lower()) == ("fused", True)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    assert_matches_transformers(model, transformers.AutoProcessor.from_pretrained(SMOL_VLM, **small), messages, output)


class Watch:
    """Counts the images that a handle encodes, and can hold the tower between its layers."""

    def __init__(self, handle, monkeypatch):
        self.encoded, self.held, self.go = [], threading.Event(), threading.Event()
        self.go.set()
        tower = handle._host.model().tower.get()
        features, encode = tower.encoder._model.get_image_features, tower.encode

        def slowly(*arguments, **keywords):
            while not self.go.wait(0.005):
                self.held.set()
                between_layers()
            return features(*arguments, **keywords)

        monkeypatch.setattr(tower.encoder._model, "get_image_features", slowly)
        monkeypatch.setattr(tower, "encode", lambda *a: (encode(*a), self.encoded.append(a[0]))[0])


def test_a_follow_up_encodes_nothing_and_two_images_share_no_prefix(seer, monkeypatch):
    watch, first = Watch(seer, monkeypatch), noise(48, 48, seed=10)
    chat = seer.conversation(**SCORED)
    opening = chat.generate("What is this?", images=[first])
    assert chat.generate("And why?").num_cached_tokens >= len(opening.prompt_token_ids) // 16 * 16 > 36
    assert seer.generate("Again?", images=[saved(first)], n=2, max_tokens=1).num_cached_tokens >= 32
    assert len(watch.encoded) == 1
    assert chat.messages[0]["content"][0]["image"].to_pil() == first
    assert "<img" in chat._repr_html_()
    assert (chat.fork().undo(), chat.undo(), chat.undo()) == ("And why?", "And why?", "What is this?")

    first.putpixel((47, 47), (1, 2, 3))
    other = seer.generate("What is this?", images=[first], **SCORED)
    assert (other.prompt_token_ids, other.num_cached_tokens) == (opening.prompt_token_ids, 0)
    assert seer.generate(opening.prompt_token_ids, max_tokens=1).num_cached_tokens == 0  # the tokens without the image


def test_an_images_embeddings_are_shared_only_with_the_same_salt(seer, monkeypatch):
    watch, image = Watch(seer, monkeypatch), noise(seed=11)
    for salt, encoded in [("a", 1), ("b", 2), (None, 3), ("a", 3)]:
        seer.generate("Hi", images=image, cache_salt=salt, max_tokens=1)
        assert len(watch.encoded) == encoded


def test_encoding_holds_up_nobody_and_can_be_stopped(qwen, load, monkeypatch):
    handle = load(qwen.folder)
    watch, known = Watch(handle, monkeypatch), noise(seed=1)
    handle.generate("Hi", images=known, max_tokens=1)
    watch.go.clear()
    stream, twin = (handle.stream("Hi", images=noise(seed=2), **SCORED) for _ in range(2))
    assert watch.held.wait(DEADLINE)
    assert handle.generate("Hi", max_tokens=5).finished
    assert handle.generate("Other", images=known, max_tokens=5).finished
    with pytest.raises(sideloop.RequestTimeoutError):
        handle.generate("Hi", images=noise(seed=3), timeout=0.05)
    stream.cancel()
    assert stream.result().finish_reason == "abort"
    watch.go.set()
    assert len(twin.result().token_ids) == 10  # it still wanted that image

    watch.go.clear(), watch.held.clear()
    with handle.stream("Hi", images=noise(seed=4)):
        assert watch.held.wait(DEADLINE)
    eventually(lambda: is_idle(handle) and not handle._host.loop_thread().engine.image_encoder._waiting)
    assert len(watch.encoded) == 2

    watch.held.clear()
    doomed = handle.submit("Hi", images=noise(seed=5))
    assert watch.held.wait(DEADLINE)
    handle.close()
    with pytest.raises(sideloop.ClosedError):
        doomed.result()


def test_a_large_image_is_encoded_in_slices_with_the_same_result(qwen, load, monkeypatch):
    tower, picture = (
        (handle := load(qwen.folder))._host.model().tower.get(),
        sideloop.Picture((48, 48), noise(48, 48).tobytes()),
    )
    handle.generate("Hi", images=picture, max_tokens=1)
    whole, sliced = [], []
    expected = tower.encode(picture, lambda: whole.append(1))
    monkeypatch.setattr("sideloop_engine.vision.slicing._MULTIPLICATIONS", 1)
    assert tower.encode(picture, lambda: sliced.append(1)) == pytest.approx(expected, abs=1e-5)
    assert (
        len(sliced) >= len(whole) + 2 * 12
    )  # 144 patches in three slices: 10 linear layers, a convolution and attention


def test_a_text_models_template_gets_the_image_token_in_its_text(tmp_path, load):
    TinyVision(tmp_path, "llava")
    edit_json(tmp_path / "chat_template.json", chat_template=TEMPLATE.replace("m.content", "m.content | trim"))
    handle = load(tmp_path)
    assert "user\nHi</s>" in handle.generate("Hi", max_tokens=1).prompt
    assert "user\n<image>\nHi</s>" in handle.generate("Hi", images=noise(), max_tokens=1).prompt


def test_size_overrules_qwens_stored_pixel_bounds(tmp_path, load):
    TinyVision(tmp_path, "qwen2_vl")
    edit_json(tmp_path / "preprocessor_config.json", min_pixels=256, max_pixels=2400)
    choices = [None, {"max_pixels": 640}, {"size": {"shortest_edge": 256, "longest_edge": 640}}]
    outputs = [load(tmp_path, mm_processor_kwargs=c).generate("Hi", images=noise(), max_tokens=1) for c in choices]
    usual, by_pixels, by_size = (len(output.prompt_token_ids) for output in outputs)
    assert by_size == by_pixels < usual


def test_a_conversation_drops_old_turns_to_stay_within_the_limits_on_images(seer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGES", 2)
    chat = seer.conversation(max_tokens=1)
    with pytest.warns(UserWarning, match="oldest"):
        for seed in range(4):
            chat.generate("Hi", images=noise(seed=seed))
    assert chat.messages[-2]["content"][0]["image"].to_pil() == noise(seed=3)


def test_a_tower_that_fails_fails_its_request_alone(seer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(seer._host.model().tower.get().encoder._model, "get_image_features", lambda **_: 1 / 0)
        with pytest.raises(sideloop.EngineError, match="on an image with ZeroDivisionError"):
            seer.generate("Hi", images=noise(seed=20))
    assert seer.generate("Hi", images=noise(seed=20), max_tokens=1).finished


@pytest.mark.parametrize("passes", [1, 4])
def test_preemption_and_looking_ahead_change_nothing(passes, qwen, seer, load, monkeypatch):
    monkeypatch.setattr(Pacer, "passes_worth_joining", lambda _: passes)
    settings = {"max_tokens": 60, "allowed_token_ids": [20, 21], "logprobs": 1, "seed": 0}
    tight = load(qwen.folder, kv_cache_memory_bytes=192 * 384, enable_prefix_caching=False, speculative=passes == 1)
    prompts = [[turn("See", noise(30 + 9 * seed, 30, seed))] for seed in range(4)]
    outputs = [future.result() for future in [tight.submit(prompt, **settings) for prompt in prompts]]
    monkeypatch.setattr("sideloop_engine.serving.core.look_ahead", lambda *_: None)
    assert [o.logprobs for o in outputs] == [seer.generate(prompt, **settings).logprobs for prompt in prompts]


def test_scores_labels_and_batches_take_images(seer, tmp_path):
    image, path = noise(seed=30), tmp_path / "picture.png"
    reply = seer.generate("Hi", images=image, **SCORED)
    assert seer.score("Hi", [reply.token_ids], images=image)[0].logprob == pytest.approx(
        reply.outputs[0].cumulative_logprob
    )
    assert seer.classify("Hi", ["a", "dog"], images=image).probs != seer.classify("Hi", ["a", "dog"]).probs

    def newly_generated(rows, **settings):
        before = seer.stats().generated_tokens
        seer.batch(rows, checkpoint=tmp_path / "run", progress=False, **SCORED, **settings).results()
        return seer.stats().generated_tokens - before

    rows = [[{"role": "user", "content": [{"type": "image", "path": str(path)}]}]]
    for seed in (31, 32):  # the file changes, and its name does not
        noise(seed=seed).save(path)
        assert [newly_generated(rows), newly_generated([[turn(noise(seed=seed))]])] == [10, 0]
        assert [newly_generated(["Hi"], images=path) for _ in range(2)] == [10, 0]


def test_a_typed_image_token_stays_text_and_a_raw_prompt_needs_one(seer):
    image, token = noise(), seer.tokenizer.convert_tokens_to_ids("<|image_pad|>")
    plain, typed = (seer.generate(text, images=image, **SCORED) for text in ("Hi", "Hi <|image_pad|>"))
    assert plain.prompt_token_ids.count(token) == typed.prompt_token_ids.count(token) > 1
    assert seer.generate(plain.prompt, raw=True, images=image, **SCORED).logprobs == plain.logprobs
    with pytest.raises(sideloop.InvalidRequestError, match=r"1 images, and the prompt has 0 of <\|image_pad"):
        seer.generate("Hi", raw=True, images=image)


def test_an_adapter_that_peft_saved_from_the_whole_model_applies(tmp_path, load):
    import peft

    tiny = TinyVision(tmp_path / "model", "idefics3")
    config = peft.LoraConfig(target_modules=r".*text_model.*\.(q|down)_proj", init_lora_weights=False)
    adapted, messages = peft.get_peft_model(tiny.model, config), [turn(noise(), "Hi")]
    adapted.save_pretrained(tmp_path / "adapter")
    output = load(tiny.folder).generate(messages, lora=tmp_path / "adapter", **SCORED)
    assert_matches_transformers(adapted, tiny.processor, messages, output)


def test_loading_leaves_the_random_state_alone_and_int8_works(qwen, seer, load):
    state = torch.get_rng_state()
    small = load(qwen.folder, quantization="int8")
    assert torch.equal(state, torch.get_rng_state())
    ours, exact = (h.score("Hi", ["a"], images=noise())[0].logprob for h in (small, seer))
    assert ours == pytest.approx(exact, abs=0.25)


def test_what_is_not_supported_is_refused_by_name(qwen, tiny_folder, tmp_path, load):
    refused("a pipeline lacks images", qwen.folder, pipeline_parallel_size=2)
    refused("native runner lacks images", qwen.folder, runner="native")
    refused("mm_processor_kwargs has 'max_pixel'", qwen.folder, mm_processor_kwargs={"max_pixel": 5})
    refused("mm_processor_kwargs is for images", tiny_folder, mm_processor_kwargs={"max_pixels": 5})
    refused("list of host names", qwen.folder, allowed_media_domains="example.com")
    tiny = TinyVision(tmp_path, "llava")
    live = load(tiny.model, tokenizer=tiny.processor.tokenizer)
    with pytest.raises(sideloop.InvalidRequestError, match="in memory reads only text"):
        live.generate("Hi", images=noise())
    edit_json(tmp_path / "config.json", model_type="llava_next")
    refused("vision model of model_type='llava_next'.*Qwen2.5-VL", tmp_path)
    edit_json(tmp_path / "config.json", model_type="llava")
    (tmp_path / "preprocessor_config.json").unlink()
    refused("image processor .* could not be loaded", tmp_path)
