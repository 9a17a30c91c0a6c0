"""A checkpoint gives a row only to the model and the settings that would write it again, and gives every such row."""

import json
import shutil
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

import sideloop
from sideloop._calls.row_keys import RowKeys
from sideloop_engine.loading import version_1
from support import Gate, eventually, force, gist, reference_model
from tiny import EOS, edit_json, make_tokenizer, save_model
from tiny_gguf import save_gguf
from tiny_vision import TinyVision, noise

SHORT = {"max_tokens": 4, "ignore_eos": True, "logprobs": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.fixture
def run(path):
    def run(handle, prompts=("Hi",), params=None, **settings):
        """The results, and the positions of the rows that were computed."""
        label = str(len(runs))
        runs.append(label)
        results = handle.batch(prompts, params, checkpoint=path, progress=False, request_id=label, **settings).results()
        return results, [position for position, output in enumerate(results) if output.request_id == label]

    runs = []
    return run


def train_one_token(folder):
    """Version 1 looked at the first, the middle and the last 1,024 bytes of each tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][43] *= -2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def swap_two_tokens(folder):
    definition = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["H"], vocabulary["Q"] = vocabulary["Q"], vocabulary["H"]
    edit_json(folder / "tokenizer.json", model=definition["model"])


def lower_case(folder):
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})


@pytest.mark.parametrize("edit", [train_one_token, swap_two_tokens, lower_case])
def test_the_least_change_makes_another_model(edit, folder, load, run):
    (before,), _ = run(load(folder), **SHORT)
    edit(folder)
    (after,), computed = run(load(folder), **SHORT)
    assert (computed, gist(after) != gist(before)) == ([0], True)
    assert run(load(folder, cache=False), **SHORT) == ([after], [])


def test_so_does_one_byte_of_a_gguf_file_or_its_caches_type(tmp_path, load, run):
    save_gguf(file := tmp_path / "model.gguf")
    assert [run(load(file), **SHORT)[1] for _ in range(2)] == [[0], []]
    assert [run(load(file, kv_cache_dtype=dtype), **SHORT)[1] for dtype in ("float16", "float32")] == [[], [0]]
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content)
    assert run(load(file), **SHORT)[1] == [0]


def test_an_image_processors_settings_count_only_for_rows_with_pictures(tmp_path, load, run):
    folder = TinyVision(tmp_path / "model", "gemma3", tied=True).folder
    rows = ["Hi", [{"role": "user", "content": [{"type": "image", "image": noise()}]}]]
    assert run(load(folder), rows, **SHORT)[1] == [0, 1]
    edit_json(folder / "preprocessor_config.json", do_normalize=False)
    assert run(load(folder), rows, **SHORT)[1] == [1]


def test_a_models_own_code_counts(folder, load, run):
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Own"})
    computed = []
    for epsilon in (0.5, 0.5, 0.25):
        (folder / "own.py").write_text(
            "import transformers\n"
            "class Own(transformers.LlamaConfig):\n"
            "    def __init__(self, **given):\n"
            f"        super().__init__(**given | {{'rms_norm_eps': {epsilon}}})\n"
        )
        computed.append(run(load(folder, trust_remote_code=True), **SHORT)[1])
    assert computed == [[0], [], [0]]


def test_a_live_model_is_known_as_it_is_served_and_one_with_hooks_is_refused(tiny_folder, load, run):
    handle = load(model := reference_model(tiny_folder), tokenizer=tiny_folder)
    (before,), _ = run(handle, **SHORT)
    model.model.embed_tokens.weight.data[43] *= -2
    (after,), computed = run(handle, **SHORT)
    assert (computed, gist(after) != gist(before)) == ([0], True)
    model.model.norm.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(sideloop.InvalidRequestError, match="forward hooks"):
        run(handle, **SHORT)


@pytest.mark.parametrize("how", ["update_weights", "training shared weights"])
def test_rows_go_under_the_weights_that_wrote_them(how, tiny_folder, load, path, run):
    def serve(model):
        return load(
            model, tokenizer=tiny_folder, max_num_seqs=2, runner="fused" if how == "update_weights" else "paged"
        )

    def retrained(model):
        model.model.norm.weight.data.neg_()
        return model

    prompts, handle = [f"Row {i}" for i in range(8)], serve(model := reference_model(tiny_folder))
    run(handle, prompts[:2], **SHORT)
    with Gate(handle) as gate:
        batch = handle.batch(prompts, checkpoint=path, progress=False, **SHORT)
        gate.wait()
        eventually(lambda: handle.stats().running + handle.stats().waiting == 2)
        gate.step(2)  # rows 2 and 3 are half written
        retrained(model)
        if how == "update_weights":
            handle.update_weights()
    assert len(batch.results()) == 8
    for each, saved in ((reference_model(tiny_folder), {0, 1}), (retrained(reference_model(tiny_folder)), {6, 7})):
        results, computed = run(fresh := serve(each), prompts, **SHORT)
        assert [r.token_ids for r in results] == [fresh.generate(prompt, **SHORT).token_ids for prompt in prompts]
        assert saved.isdisjoint(computed) and {2, 3} <= set(computed)


def test_rows_that_met_a_hidden_edit_of_shared_weights_are_not_saved(tiny_folder, load, path):
    handle = load(model := reference_model(tiny_folder), tokenizer=tiny_folder, runner="paged")
    with Gate(handle) as gate:
        batch = handle.batch(["A", "B"], checkpoint=path, progress=False, **SHORT)
        gate.wait()
        eventually(lambda: handle.stats().running + handle.stats().waiting == 2)
        model.model.layers[0].self_attn.v_proj.weight.data[0, 1] += 5
    assert (len(batch.results()), len(path.read_text().splitlines())) == (2, 1)


def ending_after(*lengths):
    """Settings under which each row writes so many tokens, if its limits let it."""
    return [sideloop.SamplingParams(min_tokens=0, stop=["c" * length], allowed_token_ids=[70]) for length in lengths]


def lengths(results):
    return [(len(output.token_ids), output.finish_reason) for output in results]


def test_a_new_max_tokens_redoes_only_the_rows_that_it_changes(tiny, run):
    def attempt(**settings):
        results, computed = run(tiny, ["Hi"] * 3, ending_after(2, 6, 12), **settings)
        return lengths(results), computed

    whole = [(2, "stop"), (6, "stop"), (12, "stop")]
    assert attempt(max_tokens=6) == ([*whole[:2], (6, "length")], [0, 1, 2])
    assert attempt(max_tokens=8) == ([*whole[:2], (8, "length")], [2])
    assert attempt() == (whole, [2])
    assert attempt(max_tokens=99) == (whole, [])
    assert attempt(max_tokens=3) == ([whole[0], (3, "length"), (3, "length")], [1, 2])
    assert attempt(max_tokens=6) == ([*whole[:2], (6, "length")], [])


def test_so_does_a_new_context(tiny_folder, load, run):
    def attempt(max_model_len):
        results, computed = run(load(tiny_folder, max_model_len=max_model_len), [[5] * 20] * 2, ending_after(2, 30))
        return lengths(results), computed

    assert attempt(32) == ([(2, "stop"), (12, "length")], [0, 1])
    assert attempt(512) == ([(2, "stop"), (30, "stop")], [1])
    assert attempt(40) == ([(2, "stop"), (20, "length")], [1])


def test_a_reply_whose_thinking_a_limit_could_close_is_done_again(tmp_path, load, run):
    tokenizer = make_tokenizer(template=make_tokenizer().chat_template + "{# </think> #}")
    tokenizer.add_tokens(["<think>", "</think>"])
    folder = save_model(tmp_path / "model", tokenizer=tokenizer)
    opening, closing = tokenizer.convert_tokens_to_ids(["<think>", "</think>"])

    def computed(prompt, thoughts, max_model_len):
        force(handle := load(folder, max_model_len=max_model_len), [opening, *[70] * thoughts, closing, 71])
        (output,), positions = run(handle, [prompt])
        assert output.reasoning and output.finish_reason == "stop"
        return positions

    # Of a context of 64, the prompt leaves about 50 tokens, and thinking may take three quarters of those.
    assert [computed("A", 5, 512), computed("A", 5, 64)] == [[0], []]
    assert [computed("B", 42, 512), computed("B", 42, 256), computed("B", 42, 64)] == [[0], [], [0]]


def write_version_1(path, handle, prompts, settings, outputs):
    keys = RowKeys(version_1.fingerprint(handle._host.model(), lambda: None))
    rows = [
        {"key": keys.next_key(prompt, own.given()), "position": 0, "output": output.to_dict()}
        for prompt, own, output in zip(prompts, settings, outputs, strict=True)
    ]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in [{"format": "sideloop-batch", "version": 1}, *rows]))


def test_version_1_rows_belong_to_the_first_model_that_resumes_them(folder, tmp_path, load, path, run):
    handle, params = load(folder), [sideloop.SamplingParams(**SHORT)] * 2
    write_version_1(path, handle, "AB", params, [handle.generate(prompt, **SHORT) for prompt in "AB"])
    assert run(handle, ["A"], **SHORT)[1] == []
    train_one_token(trained := shutil.copytree(folder, tmp_path / "trained"))
    other = load(trained)
    assert len({version_1.fingerprint(each._host.model(), lambda: None) for each in (handle, other)}) == 1
    assert run(other, ["A", "B"], **SHORT)[1] == [0, 1]
    shutil.rmtree(folder)  # the checkpoint has recorded what it needed of the files
    assert run(handle, ["A", "B"], **SHORT)[1] == []


def test_a_migration_that_lacks_the_models_files_says_so_and_loses_nothing(folder, tiny, load, path, run):
    handle = load(folder)
    write_version_1(path, handle, ["Hi"], [sideloop.SamplingParams(**SHORT)], [handle.generate("Hi", **SHORT)])
    train_one_token(folder)
    with pytest.raises(sideloop.InvalidRequestError, match=r"have changed or gone.*Load the model again"):
        run(handle, **SHORT)
    assert run(tiny, **SHORT)[1] == []


def test_version_1_rows_that_a_context_cut_are_redone_and_the_rest_outlast_a_new_limit(tiny_folder, load, path, run):
    small, prompts, params = load(tiny_folder, max_model_len=32), [[5] * 20] * 2, ending_after(2, 30)
    write_version_1(path, small, prompts, params, list(map(small.generate, prompts, params)))
    results, computed = run(large := load(tiny_folder, max_model_len=512), prompts, params)
    assert (lengths(results), computed) == ([(2, "stop"), (30, "stop")], [1])
    assert run(large, prompts, params, max_tokens=99) == (results, [])


def test_version_1_rows_that_ran_past_the_end_of_their_turn_are_redone(tiny, path, run):
    params = [sideloop.SamplingParams(max_tokens=3, allowed_token_ids=[token]) for token in (70, EOS)]
    write_version_1(path, tiny, ["Hi"] * 2, params, [tiny.generate("Hi", own, ignore_eos=True) for own in params])
    results, computed = run(tiny, ["Hi"] * 2, params)
    assert ([output.token_ids for output in results], computed) == ([[70] * 3, [EOS]], [1])


def test_a_version_1_row_that_breaks_its_schema_is_a_failure(tiny, path, run):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    unchecked = tiny.generate("Hi", json_schema=schema)
    unchecked.outputs[0].schema_error = None
    settings = SimpleNamespace(given=lambda: {"json_schema": repr(schema)})
    write_version_1(path, tiny, ["Hi"], [settings], [unchecked])
    for _ in ("as it is taken over", "afterwards"):
        (output,), computed = run(tiny, json_schema=schema)
        assert (output.text, computed) == ("[1, 1]", [])
        with pytest.raises(sideloop.InvalidOutputError, match="uniqueItems"):
            _ = output.parsed
