"""`Rollouts` inside TRL's real `GRPOTrainer`."""

import gc

import datasets
import peft
import PIL.Image
import pytest
import torch
import transformers

import sideloop
from sideloop import InvalidRequestError, LoadError
from sideloop_engine.runners.eager.sampling import sample_on_device
from support import ENDLESS, eventually, is_idle, our_threads, reference_model, runner_of, slow
from tiny import EOS, VOCAB_SIZE, make_tokenizer

trl = pytest.importorskip("trl", reason="TRL needs Python 3.11")
pytestmark = pytest.mark.filterwarnings("ignore:You are using")

TEXTS = ["The quick brown fox", "Why is the sky blue? One two three", "Hello", "naïve café 🙂"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]


def lora(**settings):
    return peft.LoraConfig(r=4, target_modules="all-linear", **settings)


def reward(completion_ids, **_):
    return [sum(ids) / len(ids) / VOCAB_SIZE for ids in completion_ids]


def trainers_logprobs(trainer, prompt, completion):
    tokens = torch.tensor([prompt + completion])
    with torch.no_grad():
        scored = trainer._get_per_token_logps_and_entropies(
            trainer.model, tokens, torch.ones_like(tokens), len(completion)
        )
    return scored[0][0].tolist()


class Checked(sideloop.trl.Rollouts):
    """Holds every rollout against the model as it then is."""

    def __init__(self, tolerance=2e-4, **options):
        super().__init__(num_threads=1, **options)
        self.tolerance, self.made = tolerance, []

    def __call__(self, prompts, trainer):
        was_training, state = trainer.model.training, torch.get_rng_state()
        output = super().__call__(prompts, trainer)
        assert trainer.model.training == was_training and torch.equal(state, torch.get_rng_state())
        assert len(output["completion_ids"]) == len(prompts)
        for prompt, completion, logprobs in zip(*output.values(), strict=True):
            assert logprobs == pytest.approx(trainers_logprobs(trainer, prompt, completion), abs=self.tolerance)
        self.made.append((trainer.state.global_step, was_training, output["completion_ids"]))
        return output


@pytest.fixture
def make(tiny_folder, tmp_path, nothing_leaks):
    made = []

    def make(rollouts=None, *, model=tiny_folder, prompts=CHATS, adapter=None, tools=None, **settings):
        made.append(rollouts or Checked())
        defaults = {
            "use_cpu": True,
            "bf16": False,
            "report_to": "none",
            "save_strategy": "no",
            "disable_tqdm": True,
            "per_device_train_batch_size": 4,
            "per_device_eval_batch_size": 4,
            "num_generations": 2,
            "max_steps": 3,
            "max_completion_length": 6,
            "learning_rate": 0.01,
            "temperature": 0.7,
        }
        model = model if isinstance(model, torch.nn.Module) else str(model)
        data = datasets.Dataset.from_dict({"prompt": prompts})
        config = trl.GRPOConfig(str(tmp_path / "run"), **defaults | settings)
        return trl.GRPOTrainer(
            model, reward, config, data, data, peft_config=adapter, tools=tools, rollout_func=made[-1]
        )

    yield make
    for rollouts in made:
        rollouts.close()


def roll(trainer, prompts=CHATS):
    return trainer.rollout_func(prompts, trainer)


def trls_own(trainer, prompts=CHATS):
    prompt_ids, images, fields = trainer._tokenize_prompts(prompts)
    return prompt_ids, trainer._generate_single_turn(prompt_ids, images, fields, 1)[0]


@pytest.mark.parametrize(
    ("runner_name", "adapter", "settings"),
    [
        ("fused", lora(), {"gradient_accumulation_steps": 2, "top_p": 0.8, "repetition_penalty": 1.3}),
        ("fused", None, {"prompts": TEXTS, "off_policy_mask_threshold": 0.5}),
        ("paged", None, {}),
        slow("paged", lora(), {"beta": 0.1, "num_iterations": 2}),
        slow("native", None, {"optim": "adamw_torch"}),
        slow("native", lora(), {}),
        slow("fused", lora(), {"steps_per_generation": 1, "gradient_accumulation_steps": 2, "beta": 0.1}),
        slow("paged", lora(use_dora=True), {}),
        slow("paged", lora(modules_to_save=["norm"]), {}),
    ],
)
def test_rollouts_follow_each_step(make, runner_name, adapter, settings):
    trainer = make(Checked(runner=runner_name), adapter=adapter, **settings)
    prompt = [5, 6, 7]
    before = trainers_logprobs(trainer, prompt, [8, 9, 10])
    trainer.train()
    assert trainers_logprobs(trainer, prompt, [8, 9, 10]) != pytest.approx(before, abs=0.01)
    assert {step for step, *_ in trainer.rollout_func.made} >= {0, 2}
    assert trainer.rollout_func.handle.runner == runner_name


@pytest.mark.slow
@pytest.mark.parametrize("runner_name", ["fused", "paged"])
@pytest.mark.parametrize("adapter", [None, lora()], ids=["full", "lora"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mixed_precision(make, runner_name, adapter, dtype):
    rollouts = Checked(tolerance=0.3, runner=runner_name)
    make(rollouts, adapter=adapter, bf16=True, model_init_kwargs={"dtype": dtype}).train()
    assert len(rollouts.made) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "bf16", "tolerance"), [(4, False, 2e-4), (4, True, 0.3), (8, False, 0.3)])
def test_qlora(make, tiny_folder, bits, bf16, tolerance):
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = reference_model(tiny_folder, quantization_config=config, device_map="cpu").train()
    trainer = make(Checked(tolerance, runner="auto"), model=model, adapter=lora(), bf16=bf16)
    before = trainers_logprobs(trainer, [5, 6, 7], [8, 9, 10])
    trainer.train()
    assert trainers_logprobs(trainer, [5, 6, 7], [8, 9, 10]) != pytest.approx(before, abs=0.01)
    assert (len(trainer.rollout_func.made), trainer.rollout_func.handle.runner) == (3, "paged")


@pytest.mark.slow
def test_a_trained_adapter_is_served_and_not_its_reference_copy(make, tiny_folder):
    model = peft.get_peft_model(reference_model(tiny_folder), lora(init_lora_weights=False))
    trainer = make(Checked(runner="fused"), model=model, beta=0.1)
    trainer.train()
    assert "ref" in model.peft_config and len(trainer.rollout_func.made) == 3


@pytest.mark.parametrize("adapter", [None, lora(init_lora_weights=False)], ids=["full", "lora"])
def test_a_step_that_leaves_no_trace_is_followed(make, adapter):
    trainer = make(Checked(runner="fused"), adapter=adapter)
    roll(trainer)
    packed = runner_of(trainer.rollout_func.handle)._weights
    weight = next(p for name, p in trainer.model.named_parameters() if p.requires_grad and "down_proj" in name)
    weight.data[0, 1] += 5
    assert not trainer.rollout_func.handle._host.model().updater.is_stale()
    trainer.state.global_step += 1
    roll(trainer)
    assert (runner_of(trainer.rollout_func.handle)._weights is packed) == (adapter is not None)


def test_the_sampler_of_gpus_reports_the_same_logprobs(make):
    trainer = make(Checked(runner="paged", sleep=False), top_k=5)
    roll(trainer)
    runner_of(trainer.rollout_func.handle)._sample = sample_on_device
    assert roll(trainer)["logprobs"]


def test_a_frozen_weight_that_changes_beside_the_adapter_is_followed(make):
    trainer = make(adapter=lora())
    frozen = trainer.model.get_base_model().model.norm.weight
    roll(trainer)
    frozen.data.mul_(1.5)
    roll(trainer)
    with torch.no_grad():
        frozen[1] += 5
    trainer.state.global_step += 1
    assert roll(trainer)["logprobs"]


@pytest.mark.parametrize(
    ("prompts", "settings"),
    [
        (TEXTS, {"top_k": 1}),
        (CHATS, {"top_p": 1e-6, "chat_template_kwargs": {"opener": "Well,"}}),
        (TEXTS[:1] * 2, {"min_p": 1.0, "repetition_penalty": 5.0, "max_completion_length": 30}),
        (CHATS[:1] * 3, {"generation_kwargs": {"do_sample": False, "max_new_tokens": 3, "num_beams": 1}}),
        (CHATS, {"top_k": 1, "generation_kwargs": {"suppress_tokens": list(range(3, 400)), "min_new_tokens": 4}}),
    ],
)
def test_settings_mean_what_they_mean_to_trl(make, prompts, settings):
    trainer = make(**settings)
    output = roll(trainer, prompts)
    assert (output["prompt_ids"], output["completion_ids"]) == trls_own(trainer, prompts)


def test_the_models_defaults_do_not_leak_in(make, folder):
    plain = roll(make(), CHATS[:1] * 8)["completion_ids"]
    defaults = {"temperature": 0.1, "top_k": 2, "top_p": 0.1, "min_p": 0.9, "repetition_penalty": 9.0}
    transformers.GenerationConfig(do_sample=True, eos_token_id=EOS, **defaults).save_pretrained(folder)
    assert roll(make(model=folder), CHATS[:1] * 8)["completion_ids"] == plain
    assert len(set(map(tuple, plain))) == 8


def test_a_completion_ends_with_any_of_the_trainers_end_tokens(make, folder):
    ends = list(range(100, 200))
    transformers.GenerationConfig(eos_token_id=ends).save_pretrained(folder)
    for completion in roll(make(model=folder, max_completion_length=None), CHATS * 2)["completion_ids"]:
        assert [token in (EOS, *ends) for token in completion] == [False] * (len(completion) - 1) + [True]


def test_stop_strings_end_a_completion(make):
    trainer = make(max_completion_length=400, generation_kwargs={"stop_strings": ["e"], "suppress_tokens": [EOS]})
    decode = trainer.processing_class.decode
    assert all("e" in decode(ids) and "e" not in decode(ids[:-1]) for ids in roll(trainer)["completion_ids"])


def test_every_repeat_and_every_rollout_is_sampled_anew(make):
    trainer = make(sideloop.trl.Rollouts(), temperature=3.0, generation_kwargs={"min_new_tokens": 6})
    prompts = [CHATS[0]] * 300 + [CHATS[1], CHATS[0]]
    completions = [tuple(ids) for _ in range(2) for ids in roll(trainer, prompts)["completion_ids"]]
    assert len(set(completions)) == 2 * len(prompts)


@pytest.mark.slow
def test_a_seed_gives_one_run_whatever_is_evaluated_or_resumed(make, tmp_path):
    def run(resume=None, **settings):
        trainer = make(**settings)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.rollout_func.made

    plain = run(save_strategy="steps", save_steps=1)
    evaluated = run(eval_strategy="steps", eval_steps=1, num_generations_eval=1)
    assert [made for made in evaluated if made[1]] == plain != evaluated
    assert run(resume=str(tmp_path / "run" / "checkpoint-1")) == plain[1:]
    assert run(seed=1, data_seed=42)[0] != plain[0]


def test_tools_are_in_the_prompt_and_trl_goes_on_after_a_call(make, folder):
    def multiply(a: int, b: int) -> int:
        """Multiply two integers.

        Args:
            a: One.
            b: The other.
        """
        calls.append((a, b))
        return a * b

    # One token is a whole call, and the model may write no other.
    tokenizer = make_tokenizer(template=trl.chat_template_utils.qwen3_chat_template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.add_tokens('<tool_call>\n{"name": "multiply", "arguments": {"a": 37, "b": 41}}\n</tool_call>')
    tokenizer.save_pretrained(folder)
    calls, call = [], len(tokenizer) - 1
    only_calls = {"suppress_tokens": [token for token in range(VOCAB_SIZE) if token != call], "max_new_tokens": 1}
    settings = {"max_steps": 1, "max_completion_length": 200, "max_tool_calling_iterations": 1}
    trainer = make(sideloop.trl.Rollouts(), model=folder, tools=[multiply], generation_kwargs=only_calls, **settings)
    trainer.train()
    assert calls == [(37, 41)] * 4
    assert "Multiply two integers." in tokenizer.decode(roll(trainer)["prompt_ids"][0])


@pytest.mark.slow
def test_a_vision_model_takes_text_and_refuses_images(make):
    trainer = make(Checked(tolerance=2e-3), model="HuggingFaceTB/SmolVLM-256M-Instruct", max_completion_length=3)
    assert roll(trainer, CHATS[:1])["logprobs"]
    picture = {"type": "image", "image": PIL.Image.new("RGB", (8, 8))}
    with pytest.raises(InvalidRequestError, match="images"):
        roll(trainer, [[{"role": "user", "content": [picture, {"type": "text", "text": "What is this?"}]}]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams=2"),
        ({"generation_kwargs": {"typical_p": 0.5}}, "typical_p=0.5"),
        ({"generation_kwargs": {"max_length": 20}}, "max_length=20"),
        ({"generation_kwargs": {"top_q": 0.5}}, "top_q=0.5"),
        ({"vllm_structured_outputs_regex": "a+"}, "vllm_structured_outputs_regex='a"),
        ({"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32=True"),
        ({"temperature": 0.0}, "temperature=0.0.*do_sample"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        roll(make(**settings))


def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(sideloop.SideloopError, match="n_threads"):
        sideloop.trl.Rollouts(n_threads=1)


def test_a_prompt_that_is_too_long_leaves_nothing_running(make):
    trainer = make(sideloop.trl.Rollouts(max_model_len=2000), max_completion_length=None)
    with pytest.raises(InvalidRequestError, match="max_model_len"):
        roll(trainer, ["Hello", "Hello " * 3000])
    eventually(lambda: is_idle(trainer.rollout_func.handle))


def test_the_cache_is_given_back_unless_the_user_needs_it(make):
    trainer = make(Checked(runner="fused"))
    roll(trainer)
    handle = trainer.rollout_func.handle
    assert runner_of(handle)._built is None
    with handle.stream("Hi", **ENDLESS) as stream:
        roll(trainer)
        assert next(iter(stream))


def test_the_handle_closes_and_opens_again(make):
    with Checked() as rollouts:
        with pytest.raises(LoadError, match="before the first rollout"):
            rollouts.handle  # noqa: B018
        roll(make(rollouts))
        first, trainer = rollouts.handle, make(rollouts, adapter=lora(init_lora_weights=False))
        roll(trainer)
        assert first.closed and not rollouts.handle.closed
    assert rollouts.handle.closed
    assert roll(trainer)["logprobs"]


def test_a_dropped_rollout_func_ends_its_threads(make):
    before, trainer = our_threads(), make()
    trainer.rollout_func = sideloop.trl.Rollouts()
    roll(trainer)
    assert our_threads() > before
    trainer.rollout_func = None
    gc.collect()
    eventually(lambda: our_threads() <= before)


@pytest.mark.parametrize("runner_name", ["paged", "native"])
def test_a_trainers_own_modules_never_run_on_the_engines_thread(make, load, runner_name):
    trainer, callers = make(), []
    trainer.model.model.register_forward_hook(lambda module, *_: callers.append(module))
    load(trainer.model, tokenizer=trainer.processing_class, runner=runner_name).generate("Hi", max_tokens=2)
    assert callers and all(module is not trainer.model.model for module in callers)
