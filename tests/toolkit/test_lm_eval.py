"""`sideloop.lm_eval.Model` against lm-eval's own `hf` backend in float32, on local tasks."""

import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import sideloop
from support import DEADLINE, SMOL, Gate, eventually, inject, is_idle, reference_model, share
from tiny import CORPUS, EOS, TEMPLATE, TURN, edit_json, make_tokenizer, save_model
from tiny_gguf import save_gguf
from tiny_lora import adapt

pytestmark = pytest.mark.slow

WORDS = " ".join(CORPUS[:3]).split()
LENGTH = 96  # of the tiny models' context


@pytest.fixture(scope="module", autouse=True)
def lm_eval():
    return pytest.importorskip("lm_eval", reason="`make test-slow` installs it")


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def short_folder(request, tmp_path_factory):
    tokenizer = make_tokenizer(request.param)
    return save_model(tmp_path_factory.mktemp("short"), tokenizer=tokenizer, max_position_embeddings=LENGTH)


@pytest.fixture(scope="module")
def short(short_folder):
    yield from share(short_folder, num_threads=1)


def ours(handle, **options):
    return sideloop.lm_eval.Model(handle, progress=False, **options)


def theirs(source, **options):
    from lm_eval.models.huggingface import HFLM

    model = HFLM(str(source), device="cpu", dtype="float32", **options)
    model.get_model_info = dict  # it would ask the Hub
    return model


def asking(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def unfinished(handle):
    return [mailbox for mailbox in handle._host.loop_thread().engine._open.copy() if not mailbox.ending.is_set()]


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def assert_same_likelihoods(model, reference, pairs):
    found, expected = (each.loglikelihood(asking(*pairs)) for each in (model, reference))
    assert [logprob for logprob, _ in found] == pytest.approx([logprob for logprob, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    return found


def assert_same_replies(model, reference, requests):
    found, expected = (each.generate_until(asking(*requests)) for each in (model, reference))
    assert found == expected
    return found


PAIRS = [
    *((words(12), f" {choice}") for choice in ("dog", "the lazy dog", "sun", words(9, 1), "dog")),
    *((words(200), f" {words(count, 2)}") for count in (1, 2, 7)),  # cut from the left, each at its own place
    *(("", f"{words(3, seed)}.") for seed in range(20)),
    ("", "<s>The quick"),
    ("<s>The quick", " brown"),
    ("The quick \n ", "brown"),
    ("The quick bro", "wn fox jumps"),
    ("naïve", " café 日本語 🙂</s>"),
]


@pytest.mark.parametrize(
    "options", [{}, {"add_bos_token": False}, {"add_bos_token": True}, {"prefix_token_id": TURN, "max_length": 50}]
)
def test_likelihoods_and_rolling_likelihoods(short, short_folder, options):
    model, reference = ours(short, **options), theirs(short_folder, **options)
    assert_same_likelihoods(model, reference, PAIRS)
    texts = asking(("",), ("The",), (words(20),), (words(150),), ("<s>" + words(70),), (words(150),))
    assert model.loglikelihood_rolling(texts) == pytest.approx(reference.loglikelihood_rolling(texts), rel=1e-5)
    assert short.tokenizer.encode("a")[0] == short.tokenizer.bos_token_id


@pytest.mark.parametrize("runner_name", ["paged", "native"])
def test_the_other_runners(short_folder, load, runner_name):
    assert_same_likelihoods(ours(load(short_folder, runner=runner_name, num_threads=1)), theirs(short_folder), PAIRS)


def test_a_model_with_a_window(tmp_path, load):
    folder = save_model(tmp_path, "mistral", sliding_window=8, max_position_embeddings=LENGTH)
    assert_same_likelihoods(ours(load(folder, num_threads=1)), theirs(folder), PAIRS)


def test_choices_keep_their_scores_when_a_chat_takes_their_seat(tiny_folder, tiny, load):
    handle = load(tiny_folder, num_threads=1, max_num_seqs=1, max_num_batched_tokens=16)
    requests = asking(*((words(12), f" {words(count, count)}") for count in (19, 1, 22, 5, 30, 14)))
    with ThreadPoolExecutor(1) as pool, Gate(handle) as gate:
        done = pool.submit(ours(handle).loglikelihood, requests)
        gate.wait()
        for _ in range(3):
            gate.step(2)
            chat = handle.submit([5], max_tokens=1)
            gate.step(2)
            assert chat.result(DEADLINE).token_ids
        gate.open()
        assert done.result() == ours(tiny).loglikelihood(requests)


def test_bos_is_added_on_request_to_a_tokenizer_that_adds_none(tmp_path, load):
    tokenizer = make_tokenizer()
    tokenizer.add_bos_token = False
    handle = load(save_model(tmp_path, tokenizer=tokenizer), num_threads=1)
    plain, added = (
        assert_same_likelihoods(ours(handle, **options), theirs(tmp_path, **options), PAIRS[:2])
        for options in ({}, {"add_bos_token": True})
    )
    assert plain != added


def test_is_greedy_needs_every_token(short, short_folder):
    context = short.tokenizer.encode("The quick")
    best = short.generate(context, max_tokens=3, ignore_eos=True).token_ids
    requests = [(None, context, tokens) for tokens in (best, best[:1], [*best[:2], best[2] + 1], [best[0] + 1])]
    for model in (ours(short), theirs(short_folder, logits_cache=False)):
        assert [greedy for _, greedy in model._loglikelihood_tokens(requests)] == [True, True, False, False]


def test_generation(short, short_folder):
    model, reference = ours(short), theirs(short_folder)
    contexts = [words(count, count) for count in (1, 5, 9, 200)] + ["<s>Hello", ""]
    whole = assert_same_replies(model, reference, [(context, {"max_gen_toks": 30}) for context in contexts])
    stopping = [
        (context, {"max_gen_toks": 30, "until": [text[9:11], "<|turn|>", "never"]})
        for context, text in zip(contexts, whole, strict=True)
    ]
    assert assert_same_replies(model, reference, stopping) != whole
    variants = [
        {"until": "e", "max_new_tokens": 20},
        {"until": [""], "max_tokens": 20},
        {"max_gen_toks": 40, "repetition_penalty": 1.8, "num_beams": 1},
        {"max_gen_toks": 9, "do_sample": False, "temperature": 0.7, "top_p": 0.5},
        {"max_gen_toks": 9, "temperature": 0.7, "top_k": 1},
        {"max_gen_toks": 3, "max_length": 50},
    ]
    assert_same_replies(model, reference, [(context, each) for context in contexts[:2] for each in variants])


def test_the_models_own_defaults_and_ends(tmp_path, load):
    folder, request = save_model(tmp_path), ("The quick", {"max_gen_toks": 40})
    plain = load(folder, num_threads=1).generate("The quick", raw=True, max_tokens=40, repetition_penalty=1.5)
    defaults = {"do_sample": True, "temperature": 2.0, "repetition_penalty": 1.5, "presence_penalty": -2.0}
    edit_json(folder / "generation_config.json", **defaults, eos_token_id=[EOS, plain.token_ids[20]])
    edit_json(folder / "config.json", eos_token_id=plain.token_ids[3])  # which `generate` does not read
    model, reference = ours(load(folder, num_threads=1)), theirs(folder)
    (reply,) = assert_same_replies(model, reference, [request])
    assert reply == model.tokenizer.decode(plain.token_ids[:21], skip_special_tokens=True)
    (longer,) = assert_same_replies(model, reference, [(request[0], request[1] | {"min_new_tokens": 30})])
    assert len(longer) > len(reply)


def test_sampling_follows_torchs_seed_and_transformers_top_k(short):
    model, requests = ours(short), asking(*[("The", {"max_gen_toks": 1, "temperature": 100.0})] * 400)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = model.generate_until(requests), model.generate_until(requests)
        torch.manual_seed(0)
        assert model.generate_until(requests) == first != second
    likeliest = short.generate("The", raw=True, max_tokens=1, logprobs=50).logprobs[0]
    assert len(set(first)) > 10
    assert set(first) <= {short.tokenizer.decode(token, skip_special_tokens=True) for token in likeliest}


def test_a_gguf_file_samples_with_hfs_filters_and_not_llama_cpps(tmp_path, load):
    save_gguf(tmp_path / "model.gguf")
    handle, requests = load(tmp_path / "model.gguf"), asking(*[("The", {"max_gen_toks": 1, "temperature": 100.0})] * 50)
    seen, submit = [], (engine := handle._host.loop_thread().engine).submit
    engine.submit = lambda mailbox: (seen.append(mailbox.request.sampling), submit(mailbox))
    ours(handle).generate_until(requests)
    assert {(each.top_k, each.top_p, each.min_p) for each in seen} == {(50, 1.0, 0.0)}


def test_thinking_is_cut_from_a_reply(short, short_folder):
    request = ("The quick", {"max_gen_toks": 30})
    output = short.generate(request[0], raw=True, max_tokens=30)
    for end in (output.token_ids[10], str(output.token_ids[10]), output.text[12:15]):
        options = {"think_end_token": end, "enable_thinking": True}
        (reply,) = assert_same_replies(ours(short, **options), theirs(short_folder, **options), [request])
        assert len(reply) < len(output.text)


def test_chat_templates(tmp_path, load):
    refusing = "{{ raise_exception('no system role') if messages[0].role == 'system' }}{{ enable_thinking }}"
    folder = save_model(tmp_path, tokenizer=make_tokenizer(template=refusing + TEMPLATE))
    handle, options = load(folder, num_threads=1), {"chat_template_args": {"opener": "So"}, "enable_thinking": False}
    model, reference = ours(handle, **options), theirs(folder, **options)
    chat = [{"role": role, "content": f"{role} text"} for role in ("system", "user", "assistant")]
    for messages, opens in ((chat[:2], True), (chat[1:], False)):
        assert model.apply_chat_template(messages, opens) == reference.apply_chat_template(messages, opens)
    assert model.tokenizer_name == ours(handle, **options).tokenizer_name != ours(handle).tokenizer_name


def local_tasks():
    import datasets

    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo", "India": "New Delhi"}
    rows = [
        {"country": country, "city": city, "choices": list(capitals.values()), "label": index}
        for index, (country, city) in enumerate(capitals.items())
    ]
    splits = {"train": datasets.Dataset.from_list(rows[:3]), "test": datasets.Dataset.from_list(rows[3:])}
    common = {"custom_dataset": lambda **_: splits, "test_split": "test", "doc_to_target": "{{city}}"}
    asked = common | {"fewshot_split": "train", "num_fewshot": 2, "doc_to_text": "The capital of {{country}}?"}
    kinds = {
        "multiple_choice": asked | {"doc_to_choice": "choices", "doc_to_target": "label"},
        "loglikelihood": asked,
        "loglikelihood_rolling": common | {"doc_to_text": "", "doc_to_target": "{{city}} is in {{country}}."},
        "generate_until": asked | {"generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8}},
    }
    return [config | {"task": f"local_{kind}", "output_type": kind} for kind, config in kinds.items()]


def evaluate(lm_eval, model, **options):
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=local_tasks(), task_manager=manager, bootstrap_iters=0, **options)


CHAT = {"apply_chat_template": True, "system_instruction": "Name the city."}


@pytest.mark.parametrize("options", [{}, CHAT | {"fewshot_as_multiturn": True}, CHAT | {"fewshot_as_multiturn": False}])
def test_tasks_of_each_kind_on_smollm(lm_eval, load, options):
    model = ours(load(SMOL, num_threads=1))
    found, expected = (evaluate(lm_eval, each, **options) for each in (model, theirs(SMOL)))
    assert len(found["results"]) == 4
    for task, figures in expected["results"].items():
        close = {name: pytest.approx(value, rel=1e-3) for name, value in figures.items() if isinstance(value, float)}
        assert close
        assert found["results"][task] == figures | close
        for own, other in zip(found["samples"][task], expected["samples"][task], strict=True):
            assert own["arguments"] == other["arguments"]
            for response, wanted in zip(own["filtered_resps"], other["filtered_resps"], strict=True):
                assert response == (wanted if isinstance(wanted, str) else pytest.approx(wanted, abs=1e-3))
    assert found["config"]["model"] == SMOL
    json.dumps(model.get_model_info())


def test_the_request_cache_keeps_what_ended_before_a_failure(short_folder, load, tmp_path):
    from lm_eval.api.model import CachingLM

    handle = load(short_folder, num_threads=1, max_num_seqs=1)
    cached = CachingLM(ours(handle), str(tmp_path / "cache.db"))
    good = [(f"{seed}. {words(3, seed)} ", "dog") for seed in range(8)]
    with pytest.raises(ValueError, match="adds 0"):
        cached.loglikelihood(asking(*good, ("🙂", "")))
    assert len(cached.dbdict) >= 1 + 6  # the model's own entry; two requests may have been running
    calls = {
        "loglikelihood": asking(*good),
        "loglikelihood_rolling": asking((words(99),)),
        "generate_until": asking(("The", {"until": ["x"], "max_gen_toks": 5})),
    }
    direct = {name: getattr(cached.lm, name)(requests) for name, requests in calls.items()}
    handle.close()
    assert {name: getattr(cached, name)(requests) for name, requests in calls.items()} == direct
    cached.dbdict.close()


def test_the_request_cache_serves_only_the_model_that_filled_it(tiny_folder, tiny, tmp_path, load):
    from lm_eval.api.model import CachingLM

    path, adapter = str(tmp_path / "cache.db"), tmp_path / "adapter"
    adapt(tiny_folder, adapter)
    other = load(save_model(tmp_path / "other", spread=0.3, max_position_embeddings=2**17))
    for handle in (tiny, load(tiny_folder)):
        CachingLM(ours(handle), path).dbdict.close()
    changes = [
        {"lora": adapter},
        {"steer": sideloop.Steering([1.0] * 48, 0)},
        {"max_length": 9},
        {"add_bos_token": False},
    ]
    for model in (ours(other), *(ours(tiny, **change) for change in changes)):
        with pytest.raises(sideloop.InvalidRequestError, match="use_cache"):
            CachingLM(model, path)


def test_an_adapter_and_steering(tiny_folder, tiny, tmp_path):
    from lm_eval.models.huggingface import HFLM

    adapted, vector = adapt(tiny_folder, tmp_path), torch.linspace(-1, 1, 48)
    steered = reference_model(tiny_folder)
    steered.model.layers[0].register_forward_hook(lambda module, inputs, output: output + vector)
    for settings, weights in (({"lora": tmp_path}, adapted), ({"steer": sideloop.Steering(vector, 0)}, steered)):
        model = ours(tiny, **settings)
        reference = HFLM(weights, tokenizer=transformers.AutoTokenizer.from_pretrained(tiny_folder))
        assert assert_same_likelihoods(model, reference, PAIRS[:5]) != ours(tiny).loglikelihood(asking(*PAIRS[:5]))
        assert_same_replies(model, reference, [("The", {"max_gen_toks": 10})])


def test_a_context_is_computed_once_and_contexts_share_steps(tiny_folder, load):
    handle = load(tiny_folder, num_threads=1)
    model, choices = ours(handle), [" dog", " sun", " the lazy dog", " quick brown fox jumps"]
    pairs = [(f"{index}. {words(20, index)}", choice) for choice in choices for index in range(30)]
    with ThreadPoolExecutor(1) as pool, Gate(handle) as gate:
        done = pool.submit(model.loglikelihood, asking(*pairs))
        eventually(lambda: len(unfinished(handle)) == 30)
        gate.open()
        done.result()
    split = [model._encode_pair(*pair) for pair in pairs]
    needed = sum(len(context) - 1 for context, _ in split[:30]) + sum(len(choice) for _, choice in split)
    assert sum(len(chunk.token_ids) for plan in gate.plans for chunk in plan) == needed
    assert len(gate.plans) < 30


@pytest.mark.parametrize("options", [{"max_num_seqs": 2}, {"max_queued_requests": 2}])
def test_only_a_few_requests_exist_at_a_time(tiny_folder, load, options):
    handle, counts = load(tiny_folder, num_threads=1, **options), []
    inject(handle, lambda plan: counts.append(len(unfinished(handle))))
    assert_same_likelihoods(ours(handle), theirs(tiny_folder), [(words(5, seed), " dog") for seed in range(40)])
    assert max(counts) <= 4


def test_an_interrupt_ends_every_request(tiny):
    def interrupt():
        eventually(lambda: len(unfinished(tiny)) == 20)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with Gate(tiny), ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            ours(tiny).loglikelihood(asking(*((words(9, seed), end) for seed in range(20) for end in (" a", " b"))))
        assert not unfinished(tiny)
    eventually(lambda: is_idle(tiny))


def generating(**options):
    return lambda handle: ours(handle).generate_until(asking(("The", {"max_gen_toks": 5} | options)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: ours(SMOL), "what sideloop.load returns"),
        (lambda h: ours(h, max_length=LENGTH + 1), "max_length must be"),
        (lambda h: ours(h, prefix_token_id=10**6), "prefix_token_id must be"),
        (lambda h: ours(h, temperature=1), "gen_kwargs"),
        (lambda h: ours(h, batch_size=8), "max_num_seqs"),
        (lambda h: ours(h, enable_thinking=True), "needs think_end_token"),
        (lambda h: ours(h, enable_thinking=True, think_end_token="x").loglikelihood([]), "only tasks that generate"),
        (lambda h: ours(h).loglikelihood(asking(("The", f" {words(200)}"))), "at most 96"),
        (lambda h: ours(h).loglikelihood(asking(("", ""))), "adds 0"),
        (lambda h: ours(h, lora="missing").loglikelihood(asking(("The", " dog"))), "lora='missing'"),
        (generating(num_beams=4), "num_beams=4"),
        (generating(max_gen_toks=LENGTH), "max_gen_toks must be"),
        (generating(do_sample=True), "temperature must be"),
    ],
)
def test_refusals(short, call, message):
    with pytest.raises(sideloop.SideloopError, match=message):
        call(short)
