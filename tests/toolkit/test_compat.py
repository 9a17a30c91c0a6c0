"""Scripts written for vLLM. The first five tests are the situations of docs/vllm.md."""

import argparse
import asyncio
import contextlib
import dataclasses
import http.client
import logging
import uuid
from concurrent.futures import ThreadPoolExecutor

import fastapi
import grpc
import httpx
import pytest
import torch
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

import sideloop
from sideloop.compat import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    EngineArgs,
    GuidedDecodingParams,
    LLMEngine,
    LoRARequest,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from support import DEADLINE, ENDLESS, Gate, eventually, force, is_idle, random_tokens, runner_of, running_app
from tiny import TEMPLATE, edit_json, make_tokenizer, save_model
from tiny_lora import adapt

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def make(tiny_folder):
    """Builds an engine or an LLM, and closes it afterwards."""
    with contextlib.ExitStack() as stack:

        def make(kind, model=tiny_folder, **options):
            made = LLM(model, **options) if kind is LLM else kind.from_engine_args(AsyncEngineArgs(model, **options))
            stack.enter_context(made.handle)
            return made

        yield make


def expected_text(tiny, prompt):
    return tiny.generate(prompt, raw=True, max_tokens=16, **GREEDY).text


@pytest.mark.slow
def test_the_sync_engine_with_a_pipeline(tiny, tiny_folder):
    args = EngineArgs(str(tiny_folder))
    args.pipeline_parallel_size = 2
    args.gpu_memory_utilization = 0.1
    engine = LLMEngine.from_engine_args(args)
    with engine.handle:
        engine.add_request(inputs="Hello", params=SamplingParams(**GREEDY), request_id="1")
        while engine.has_unfinished_requests():
            outputs = engine.step()
        assert engine.handle.device == "cpu, cpu"
        runner_of(engine.handle)._links.links[1].local.process.kill()
        eventually(lambda: engine.handle.closed, "an idle pipeline noticing")
    (output,) = outputs
    assert (output.request_id, output.finished, output.outputs[0].text) == ("1", True, expected_text(tiny, "Hello"))


def test_a_sync_grpc_server_with_a_new_loop_for_each_request(tiny, make):
    engine = make(AsyncLLMEngine)

    async def generate(prompt):
        async for output in await engine.add_request(uuid.uuid4().hex, prompt, SamplingParams(**GREEDY)):
            text = output.outputs[0].text
        return text.encode()

    def handler(request, context):
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(generate(request.decode()))

    server = grpc.server(ThreadPoolExecutor(4))
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("S", {"M": grpc.unary_unary_rpc_method_handler(handler)})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            for prompt in ("one", "two", "three"):
                assert channel.unary_unary("/S/M")(prompt.encode(), timeout=DEADLINE).decode() == expected_text(
                    tiny, prompt
                )
    finally:
        server.stop(None).wait()


def test_the_sync_and_async_engines_give_the_same_outputs(make):
    requests = {
        "sampled": ("Hello", SamplingParams(n=2, logprobs=2, prompt_logprobs=1, stop="e")),
        "refused": (random_tokens(200), SamplingParams()),
        "aborted": ("Hi", SamplingParams(**ENDLESS)),
        "final": (TokensPrompt(prompt_token_ids=[5, 6]), SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY)),
    }
    sync, engine, ours, theirs = make(LLMEngine, max_model_len=99), make(AsyncLLM, max_model_len=99), {}, {}
    assert sync.step() == asyncio.run(sync.step_async()) == []
    with Gate(sync.handle):
        for name, request in requests.items():
            try:
                sync.add_request(name, *request)
            except ValueError as error:
                ours[name] = str(error)
        sync.abort_request("aborted")
    while sync.has_unfinished_requests():
        ours |= {output.request_id: output for output in sync.step()}

    async def main():
        readers = {}
        with Gate(engine.handle):
            for name, request in requests.items():
                try:
                    readers[name] = engine.generate(*request, name)
                except ValueError as error:
                    theirs[name] = str(error)
            await engine.abort("aborted")
        for name, reader in readers.items():
            theirs[name] = [output async for output in reader][-1]

    asyncio.run(main())
    for output in (*ours.values(), *theirs.values()):
        if not isinstance(output, str):
            output.metrics = None
    assert ours == theirs
    assert (ours["aborted"].outputs[0].finish_reason, "too long" in ours["refused"]) == ("abort", True)
    assert (sync.step(), sync.has_unfinished_requests(), engine.has_unfinished_requests()) == ([], False, False)


def test_a_fastapi_app_that_classifies_with_an_adapter(tmp_path):
    folder = save_model(tmp_path / "qwen3", "qwen3", head_dim=16, dtype=torch.bfloat16)
    tuned = adapt(folder, tmp_path / "adapter", r=64)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        args = AsyncEngineArgs(
            model=str(folder), dtype="bfloat16", enable_lora=True, max_lora_rank=64, max_logprobs=25, max_model_len=256,
            enforce_eager=True, trust_remote_code=True, disable_log_requests=True,
        )  # fmt: skip
        app.state.engine = AsyncLLMEngine.from_engine_args(args)
        yield
        app.state.engine.shutdown()

    app = fastapi.FastAPI(lifespan=lifespan)

    @app.get("/classify")
    async def classify(text: str):
        params = SamplingParams(max_tokens=1, logprobs=25, temperature=0, top_k=1, seed=7, skip_special_tokens=False)
        request_id, lora = uuid.uuid4(), LoRARequest("classifier", 1, str(tmp_path / "adapter"))
        async for output in app.state.engine.generate(text, params, request_id, lora_request=lora):
            assert (output.request_id, output.lora_request) == (request_id, lora)
        return {token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()}

    with running_app(app) as port:
        for text in ("one", "two"):
            got = httpx.get(f"http://127.0.0.1:{port}/classify", params={"text": text}, timeout=DEADLINE).json()
            top = tuned(torch.tensor([make_tokenizer().encode(text)])).logits[0, -1].log_softmax(-1).topk(25)
            assert got == pytest.approx(
                dict(zip(map(str, top.indices.tolist()), top.values.tolist(), strict=True)), abs=1e-3
            )


def test_a_starlette_stream_whose_client_leaves(make, caplog):
    engine = make(AsyncLLMEngine)
    with pytest.raises(TypeError, match=r"'intpus'.*'inputs'"):
        engine.generate(intpus={"prompt_token_ids": [5]}, sampling_params=SamplingParams(), request_id="1")

    async def endpoint(request):
        outputs = engine.generate(
            inputs={"prompt_token_ids": [5]}, sampling_params=SamplingParams(**ENDLESS), request_id="1"
        )
        return StreamingResponse(f"{len(output.outputs[0].token_ids)}\n" async for output in outputs)

    with running_app(Starlette(routes=[Route("/", endpoint)])) as port:
        for _ in range(3):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE)) as connection:
                connection.request("GET", "/")
                with connection.getresponse() as response:
                    assert int(response.readline()) > 0
            eventually(lambda: is_idle(engine.handle))
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_llm_keeps_vllms_meaning(tiny, make):
    llm, params = make(LLM), SamplingParams(**GREEDY)
    tokens = llm.get_tokenizer().encode("Hello")
    for call in (
        lambda: llm.generate("Hello", params),
        lambda: llm.generate(prompts=[TextPrompt(prompt="Hello")], sampling_params=[params], use_tqdm=False),
        lambda: llm.generate(TokensPrompt(prompt_token_ids=tokens), params=params),
        lambda: llm.generate(prompt_token_ids=[tokens], sampling_params=params),
        lambda: llm.generate(inputs="Hello", params=params),
    ):
        (output,) = call()
        assert (output.prompt_token_ids, output.outputs[0].text) == (tokens, expected_text(tiny, "Hello"))
        assert (len(output.outputs[0].token_ids), output.outputs[0].finished(), output.finished) == (16, True, True)
    params.max_tokens, params.truncate_prompt_tokens = 3, 2
    assert [o.prompt_token_ids for o in llm.generate([[5, 6, 7], "Hello"], params)] == [[6, 7], tokens[-2:]]
    assert llm.generate([]) == []

    def sampled(llm):
        return [output.outputs[0].token_ids for output in llm.generate(["Hi", "Hi"], SamplingParams(ignore_eos=True))]

    first, second = sampled(make(LLM))
    assert [first, second] == sampled(make(LLM)) != sampled(make(LLM, seed=1))
    assert first != second


def test_the_models_defaults_apply_only_without_params(tiny, folder, make):
    edit_json(folder / "generation_config.json", top_k=1, do_sample=True)
    llm, greedy = make(LLM, folder), tiny.generate("Hi", raw=True, max_tokens=16).text
    assert llm.generate("Hi")[0].outputs[0].text == greedy != llm.generate("Hi", SamplingParams())[0].outputs[0].text


def test_chat_leaves_thinking_in_the_text(tmp_path, make):
    llm = make(LLM, save_model(tmp_path, tokenizer=make_tokenizer(template=TEMPLATE + "{# </think> #}")))
    force(llm.handle, llm.get_tokenizer().encode("<think>the</think>dog", add_special_tokens=False))
    outputs = llm.chat([[{"role": "user", "content": "Hi"}]] * 2, SamplingParams(max_tokens=None))
    assert [output.outputs[0].text for output in outputs] == ["<think>the</think>dog"] * 2


def test_deltas_join_up_and_cumulative_outputs_grow(make):
    engine, seen = make(LLMEngine), {kind.name: [] for kind in RequestOutputKind}
    with Gate(engine.handle) as gate:
        for kind in RequestOutputKind:
            engine.add_request(
                kind.name, "Hi", SamplingParams(n=2, seed=1, logprobs=0, ignore_eos=True, output_kind=kind)
            )
        with pytest.raises(ValueError, match="unfinished"):
            engine.add_request("DELTA", "Hi", SamplingParams())
        gate.wait()
        gate.step(3)
        outputs = engine.step()
    while outputs:
        for output in outputs:
            seen[output.request_id].append(output)
        outputs = engine.step()
    (final,) = seen["FINAL_ONLY"]
    assert seen["CUMULATIVE"][-1].outputs == final.outputs != seen["CUMULATIVE"][0].outputs
    for whole in final.outputs:
        pieces = [piece for output in seen["DELTA"] for piece in output.outputs if piece.index == whole.index]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [step for piece in pieces for step in piece.logprobs] == whole.logprobs
        assert sum(piece.finished() for piece in pieces) == 1


def test_an_aborted_requests_id_is_free_at_once(make):
    engine, reasons = make(LLMEngine), []
    engine.add_request("1", "Hi", SamplingParams(**ENDLESS))
    engine.abort_request("1")
    engine.add_request("1", "Hi", SamplingParams(**GREEDY))
    while engine.has_unfinished_requests():
        reasons += [output.outputs[0].finish_reason for output in engine.step() if output.finished]
    assert reasons == ["abort", "length"]


def test_a_failed_request_raises_once_and_loses_no_other_output(make):
    engine, finished, errors = make(LLMEngine), [], 0
    for name, processors in [("a", None), ("b", [lambda ids, logits: 1 / 0]), ("c", None)]:
        engine.add_request(name, "Hi", SamplingParams(logits_processors=processors))
    eventually(lambda: is_idle(engine.handle))
    while engine.has_unfinished_requests():
        try:
            finished += [output.request_id for output in engine.step() if output.finished]
        except sideloop.EngineError:
            errors += 1
    assert (sorted(finished), errors) == (["a", "c"], 1)


def test_constraints_bad_words_and_adapters(tiny_folder, tmp_path, make):
    def text(**fields):
        return llm.generate("Hi", SamplingParams(**fields))[0].outputs[0].text

    llm, the = make(LLM), make_tokenizer().encode(" the", add_special_tokens=False)
    assert text(structured_outputs=StructuredOutputsParams(choice=["a", "b"])) in "ab"
    assert text(guided_decoding=GuidedDecodingParams(json={"const": 1})) == "1"
    assert " the" in text(logit_bias={the[0]: 50}) and " the" not in text(logit_bias={the[0]: 50}, bad_words=["the"])
    assert text(detokenize=False) == ""
    adapt(tiny_folder, tmp_path)
    assert llm.llm_engine.add_lora(LoRARequest("a", 3, lora_local_path=str(tmp_path)))
    assert (llm.llm_engine.list_loras(), llm.llm_engine.remove_lora(3), llm.handle.loras) == ({3}, True, [])
    for reset in (False, True):
        llm.generate(random_tokens(40))
        assert not reset or llm.reset_prefix_cache()
        assert llm.generate(random_tokens(40))[0].num_cached_tokens == (0 if reset else 32)


def test_what_is_refused(tiny, tiny_folder, make):
    llm = make(LLM)
    for call, error, message in [
        (
            lambda: llm.generate("Hi", sideloop.SamplingParams()),
            ValueError,
            "from sideloop.compat import SamplingParams",
        ),
        (lambda: tiny.generate("Hi", SamplingParams()), ValueError, "from sideloop import SamplingParams"),
        (lambda: tiny.batch(["Hi"], SamplingParams()), ValueError, "from sideloop import SamplingParams"),
        (lambda: llm.generate(["Hi", ""], SamplingParams(**ENDLESS)), ValueError, "empty"),
        (lambda: llm.generate("Hi", SamplingParams(logprobs=21)), ValueError, "max_logprobs"),
        (lambda: llm.generate({"prompt": "Hi", "prompt_embeds": 1}), ValueError, "prompt_embeds"),
        (lambda: llm.generate(["a", "b"], [SamplingParams()]), ValueError, "2 prompts"),
        (lambda: SamplingParams(top_p=2), ValueError, "top_p"),
        (lambda: SamplingParams(best_of=3), ValueError, "best_of"),
        (lambda: SamplingParams(temprature=1), TypeError, "'temperature'"),
        (lambda: setattr(EngineArgs(), "max_model_length", 1), TypeError, "'max_model_len'"),
        (lambda: LLM(tiny_folder, kv_cache_dtype="fp8"), sideloop.LoadError, "kv_cache_dtype.*fp8"),
        (lambda: LLM(tiny_folder, tensor_parallel_size=2), sideloop.LoadError, "pipeline_parallel_size"),
    ]:
        with pytest.raises(error, match=message):
            call()
    eventually(lambda: is_idle(llm.handle))


def test_engine_args_from_the_command_line():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    args = EngineArgs.from_cli_args(parser.parse_args(["--model", "m", "--max-model-len", "9", "--enforce-eager"]))
    assert args == EngineArgs(**dataclasses.asdict(args)) == EngineArgs("m", max_model_len=9, enforce_eager=True)
