"""The prepared cache changes no result, and nothing that befalls it costs more than time."""

import errno
import gc
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
import time
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sideloop
from mock_hub import REPO
from sideloop_engine.loading.prepared import entry, keys, stamps, store
from sideloop_engine.runners.packed import reading
from sideloop_engine.system import digests, hardware
from support import DEADLINE, gist, in_threads, is_from_cache, reference_model, refused, run_python
from tiny import edit_json, make_tokenizer, save_model
from tiny_gguf import save_gguf
from tiny_lora import adapt
from tiny_vision import TinyVision, noise

SCORED = {"max_tokens": 6, "ignore_eos": True, "logprobs": 20, "temperature": 0}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi, caf\u00e9 <|end|>"}]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SIDELOOP_CACHE", str(folder := tmp_path / "our cache"))
    return folder


def reply(handle, **settings):
    output = handle.generate(CHAT, **SCORED | settings)
    return output.prompt_token_ids, gist(output), handle._starter.fingerprint()


def answer(source, **options):
    """A load's reply, and whether the cache served it."""
    with sideloop.load(source, **options) as handle:
        return reply(handle), is_from_cache(handle)


def assert_recovers(source, **options):
    expected, _ = answer(source, cache=False, **options)
    assert [answer(source, **options), answer(source, **options)] == [(expected, False), (expected, True)]
    return expected


def kinds(cache):
    suffixes = [path.suffix for path in (cache.iterdir() if cache.exists() else ())]
    return sorted(suffix for suffix in suffixes if suffix not in (".lock", ".digest"))


@pytest.fixture
def packings(monkeypatch):
    calls, read = [], reading.read_weights
    monkeypatch.setattr(reading, "read_weights", lambda *arguments: calls.append(1) or read(*arguments))
    return calls


def test_a_second_process_imports_neither_torch_nor_transformers(folder, tmp_path, load):
    save_gguf(gguf := tmp_path / "tiny.gguf")
    seer = TinyVision(tmp_path / "seer", "gemma3", tied=True).folder
    expected = [load(source).generate("Hi", max_tokens=6, temperature=0).token_ids for source in (folder, gguf, seer)]
    code = """
        import asyncio, contextlib, io, json, sys
        import sideloop
        from sideloop_apps.cli import main

        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            main(["--help"])
        assert not {"numpy", "rich"} & sys.modules.keys()
        handles = list(map(sideloop.load, sys.argv[1:]))
        print(json.dumps([handle.generate("Hi", max_tokens=6, temperature=0).token_ids for handle in handles]))
        handle = handles[0]
        list(handle.stream("Hi", max_tokens=3))
        asyncio.run(handle.agenerate("Hi", max_tokens=3))
        handle.conversation(max_tokens=3).generate("Hi")
        handle.batch(["a", "b"], max_tokens=3, checkpoint=sys.argv[1] + ".jsonl").results()
        assert handle.generate("Hi", json_schema={"type": "boolean"}).parsed in (True, False)
        handle.classify("Hi", ["a", "b"]), handle.embed(["a"]), handle.sleep(), repr(handle)
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["run", sys.argv[1], "Hi", "--max-tokens", "2"]) == main(["list"]) == main(["cache"]) == 0
        print(sorted({"torch", "transformers", "scipy.linalg", "httpx"} & sys.modules.keys()))
    """
    done = run_python(code, folder, gguf, seer)
    assert done.stdout.splitlines() == [json.dumps(expected), "[]"], done.stderr


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "float16"}],
    ids=str,
)
def test_each_precision_has_its_own_entry(folder, options):
    answer(folder, dtype="float16")
    assert_recovers(folder, **options)


def test_a_gguf_file_in_parts_is_prepared_and_each_part_counts(tmp_path):
    save_gguf(tmp_path / "m.gguf", split_max_tensors=8)
    first, *_, last = sorted(tmp_path.glob("m-*.gguf"))
    before = assert_recovers(first)
    content = bytearray(last.read_bytes())
    content[-400:-100] = bytes(300)
    last.write_bytes(content)
    assert assert_recovers(first) != before


def test_sizes_come_from_each_load_and_refusals_stay(folder, load, monkeypatch):
    load(folder, max_model_len=100, num_threads=1)
    handle = load(folder, max_model_len=300, block_size=4)
    assert is_from_cache(handle)
    assert len(handle.generate([5] * 290, max_tokens=99, ignore_eos=True).token_ids) == 10
    refused("max_model_len.*131,072", folder, max_model_len=2**18)
    assert load(folder, runner="paged").runner == "paged"
    monkeypatch.setattr(hardware, "obtainable_memory", lambda: 1000)
    refused("need .* of memory", folder)


def test_a_gpu_that_appears_later_is_not_passed_over(folder, load, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    load(folder)
    assert is_from_cache(load(folder))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert is_from_cache(load(folder, device="cpu"))
    refused("device is 'cuda'", folder)


def edit_in_place(folder):
    """At the same size and time of modification."""
    path = folder / "model.safetensors"
    status, tensors = path.stat(), load_file(path)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.layers.0.mlp.up_proj.weight"][20] *= -3
    save_file(tensors, folder.parent / "edited", {"format": "pt"})
    with path.open("r+b") as file:
        file.write((folder.parent / "edited").read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


EDITS = {
    "weights": edit_in_place,
    "config": lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.5),
    "defaults": lambda folder: edit_json(folder / "generation_config.json", repetition_penalty=2.0),
    "template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages | join }}"),
    "tokenizer": lambda folder: make_tokenizer("sentencepiece").save_pretrained(folder),
    "removal": lambda folder: (
        edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
        or (folder / "chat_template.jinja").unlink()
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_file_replaces_its_entry(folder, cache, edit):
    before, _ = answer(folder)
    EDITS[edit](folder)
    assert assert_recovers(folder) != before
    assert kinds(cache) == [".summary", ".weights"]


def test_an_edit_during_the_load_is_not_stored_as_the_new_file(folder, monkeypatch):
    read = reading.read_weights
    with monkeypatch.context() as patch:
        patch.setattr(reading, "read_weights", lambda *arguments: (read(*arguments), edit_in_place(folder))[0])
        before, _ = answer(folder)
    after = assert_recovers(folder)
    assert before[1] != after[1] and before[2] != after[2]  # its replies, and its name in a batch's checkpoint


def test_logs_change_nothing_and_an_upgrade_replaces_the_entry(folder, cache, monkeypatch):
    answer(folder)
    (folder / "trainer_state.json").write_text("{}")
    assert answer(folder)[1]
    monkeypatch.setattr(keys, "software", lambda: "newer")
    assert_recovers(folder)
    assert kinds(cache) == [".summary", ".weights"]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_new_revision_arrives_with_pull_and_the_network_is_otherwise_left_alone(folder, hub):
    first = hub.publish(files_of(folder))
    old = answer(REPO)[0]
    edit_in_place(folder)
    hub.publish(files_of(folder))
    hub.requests.clear()
    assert (answer(REPO), hub.requests) == ((old, True), [])
    assert sideloop.models.pull(REPO).why_unprepared is None
    assert answer(REPO) == (answer(folder, cache=False)[0], True) != (old, True)
    assert answer(REPO, revision=first)[0] == old


@pytest.mark.parametrize("kind", ["weights", "summary"])
def test_a_cut_or_damaged_entry_is_rebuilt(folder, cache, kind):
    expected, _ = answer(folder)
    (path,) = cache.glob(f"*.{kind}")
    whole = path.read_bytes()
    for damaged in (b"", whole[:5], whole[:-1], whole[64:], whole + b"\0", whole[:-99] + b"?" + whole[-98:]):
        path.unlink()
        path.write_bytes(damaged)
        assert [answer(folder), answer(folder)] == [(expected, False), (expected, True)]


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[place // 8] ^= 1 << place % 8
    path.unlink()
    path.write_bytes(content)


@pytest.mark.parametrize("kind", ["weights", "summary"])
def test_no_flipped_bit_reaches_a_reply_and_a_load_or_a_pull_mends_it(folder, cache, kind, monkeypatch):
    monkeypatch.setattr(digests, "PIECE_BYTES", 2**12)  # so that threads share the work, as for a large model
    monkeypatch.setattr(digests, "_READ_BYTES", 2**10)
    expected, _ = answer(folder)
    (path,) = cache.glob(f"*.{kind}")
    num_bits = 8 * path.stat().st_size
    for place in [0, num_bits - 1, *random.Random(0).sample(range(num_bits), 8)]:
        flip_a_bit(path, place)
        assert [answer(folder), answer(folder)] == [(expected, False), (expected, True)]
    flip_a_bit(path, 1000)
    assert sideloop.models.pull(folder).why_unprepared is None
    assert answer(folder) == (expected, True)


@pytest.mark.parametrize("fault", ["cannot be removed", "is damaged as it is written"])
def test_a_bad_entry_that_cannot_be_mended_is_never_used(folder, cache, fault, monkeypatch):
    expected, _ = answer(folder)
    (path,) = cache.glob("*.weights")
    flip_a_bit(path, 1000)
    write = store.Store.write

    def write_badly(self, name, *arguments):
        if fault == "cannot be removed":
            raise OSError(errno.EROFS, "Read-only file system")
        write(self, name, *arguments)
        flip_a_bit(cache / name, 1000)

    monkeypatch.setattr(store.Store, "write", write_badly)
    if fault == "cannot be removed":
        monkeypatch.setattr(store.Store, "remove", lambda *_: 0)
    assert answer(folder) == answer(folder) == (expected, False)
    assert sideloop.models.pull(folder).why_unprepared


def test_entries_are_read_only_and_private(folder, cache):
    answer(folder)
    modes = {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in cache.iterdir() if path.suffix != ".lock"}
    assert modes == dict.fromkeys([".weights", ".summary", ".digest"], 0o444 if os.name == "nt" else 0o400)


def test_the_digest_of_the_weights_is_taken_once_on_any_runner(folder, cache, monkeypatch):
    reads, of_files = [], digests.of_files
    monkeypatch.setattr(digests, "of_files", lambda paths, check: reads.extend(paths) or of_files(paths, check))
    first, second = (answer(folder, runner="paged")[0][2] for _ in range(2))
    assert sideloop.models.cache().entries == []
    assert first == second == answer(folder)[0][2]
    assert reads == [folder / "model.safetensors"]
    edit_in_place(folder)
    assert answer(folder, runner="paged")[0][2] != first
    assert sideloop.models.clear_cache(folder) > 0
    assert kinds(cache) == list(cache.glob("*.digest")) == []


def test_a_file_too_new_for_its_clock_is_not_stored_and_is_still_the_same_model(folder, cache, monkeypatch):
    monkeypatch.setattr(stamps, "_COARSEST_CLOCK_SECONDS", DEADLINE)
    os.utime(folder / "model.safetensors", (int(time.time()),) * 2)
    assert answer(folder) == answer(folder) == answer(folder, cache=False)
    assert kinds(cache) == list(cache.glob("*.digest")) == []


@pytest.mark.parametrize("fault", ["full disk", "read-only", "out of reach", "a file in the way", "over the limit"])
def test_a_cache_that_cannot_be_written_costs_nothing_else(folder, cache, fault, monkeypatch):
    def refuse(*arguments, **options):
        code = errno.ENOSPC if fault == "full disk" else errno.EROFS
        raise OSError(code, os.strerror(code))

    expected, _ = answer(folder, cache=False)
    assert not cache.exists()
    if fault == "full disk":
        monkeypatch.setattr(entry.os, "fsync", refuse)
    elif fault == "read-only":  # by permissions it would not be, for root
        opener = os.open
        monkeypatch.setattr(os, "open", lambda p, *a, **k: (refuse if str(cache) in str(p) else opener)(p, *a, **k))
    elif fault == "out of reach":
        for name in ("glob", "mkdir"):
            own = getattr(type(cache), name)
            monkeypatch.setattr(
                type(cache), name, lambda p, *a, own=own, **k: (refuse if p == cache else own)(p, *a, **k)
            )
    elif fault == "a file in the way":
        cache.write_text("mine")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert answer(folder) == answer(folder) == (expected, False)
    assert sideloop.models.pull(folder).why_unprepared
    assert cache.read_text() == "mine" if cache.is_file() else kinds(cache) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and the list of a process's maps")
@pytest.mark.slow
def test_a_kill_while_writing_and_then_two_processes_at_once(folder, cache):
    code = """
        import os, signal, sys, traceback
        import sideloop
        from sideloop_engine.runners.packed import reading

        def child(kills):
            if pid := os.fork():
                return pid
            try:
                read = reading.read_weights
                reading.read_weights = lambda *arguments: os.write(1, b"packs\\n") and read(*arguments)
                if kills:
                    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
                handle = sideloop.load(sys.argv[1])
                os.write(1, f"{os.getpid()} {handle.generate('Hi', max_tokens=6).token_ids}\\n".encode())
                sys.stdin.read()
            except BaseException:
                traceback.print_exc()
            os._exit(0)

        print(os.waitstatus_to_exitcode(os.waitpid(child(True), 0)[1]), flush=True)
        sys.stdin.readline()
        for pid in [child(False), child(False)]:
            os.waitpid(pid, 0)
    """
    with sideloop.load(folder, cache=False) as handle:
        expected = f"{handle.generate('Hi', max_tokens=6).token_ids}\n"
    command = [sys.executable, "-c", textwrap.dedent(code), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["packs\n", f"{-signal.SIGKILL}\n"]
        assert kinds(cache) == [".part"]
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "packs\n"
        pids, replies = zip(*(process.stdout.readline().split(" ", 1) for _ in range(2)), strict=True)
        assert replies == (expected, expected)
        assert kinds(cache) == [".summary", ".weights"]
        (weights,) = cache.glob("*.weights")
        for pid in pids:
            (region,) = [each for each in psutil.Process(int(pid)).memory_maps() if each.path == str(weights)]
            assert region.shared_clean + region.shared_dirty == region.rss >= weights.stat().st_size
        process.communicate(timeout=DEADLINE)


def test_threads_take_turns_and_a_stuck_holder_is_passed(folder, cache, packings, monkeypatch):
    results = in_threads(answer, [folder] * 3)
    assert (len(packings), len({str(result) for result, _ in results})) == (1, 1)
    (weights,) = cache.glob("*.weights")
    weights.unlink()
    monkeypatch.setattr(store, "_PATIENCE_SECONDS", 0.1)
    with store.Store().taking_turns(weights.stem, "", lambda: None):
        assert answer(folder) == (results[0][0], False)


def test_the_least_recently_used_goes_and_a_handle_outlives_its_entry_and_its_files(folder, cache, load, monkeypatch):
    second, third = (shutil.copytree(folder, folder.with_name(name)) for name in "23")
    expected, _ = answer(second)
    evicted, model = load(second), reference_model(folder)
    (cache / "notes.weights").write_text("mine")
    monkeypatch.setattr(store, "MOST_BYTES", int(2.5 * sideloop.models.cache().entries[0].num_bytes))
    for source in (folder, second, folder, third):
        answer(source)
    assert [each.model for each in sideloop.models.cache().entries] == [str(third), str(folder)]
    shutil.rmtree(second)
    evicted.sleep()
    assert is_from_cache(evicted) and reply(evicted) == expected
    assert evicted.tokenizer.apply_chat_template(CHAT[:1]) == make_tokenizer().apply_chat_template(CHAT[:1])
    for handle in (evicted, plain := load(folder, cache=False)):
        handle.update_weights({"model.norm.weight": -model.model.norm.weight})
    assert reply(evicted) == reply(plain) != expected
    assert sideloop.models.clear_cache() > 0
    assert os.listdir(cache) == ["notes.weights"]


@pytest.mark.parametrize("style", ["byte_level", "sentencepiece"])
def test_what_was_put_off_comes_when_it_is_needed(style, tmp_path, load):
    make_tokenizer(style).save_pretrained(folder := save_model(tmp_path / "model"))
    plain, handle = load(folder), load(folder)
    assert is_from_cache(handle)
    ours, theirs = handle.tokenizer, plain.tokenizer
    assert (type(ours), ours.backend_tokenizer.to_str()) == (type(theirs), theirs.backend_tokenizer.to_str())
    for name in ("special_tokens_map", "chat_template", "model_max_length", "name_or_path", "padding_side"):
        assert getattr(ours, name) == getattr(theirs, name)
    adapt(folder, tmp_path / "adapter")
    for settings in ({"lora": tmp_path / "adapter"}, {"logits_processors": [lambda _, logits: -logits]}):
        assert reply(handle, **settings) == reply(plain, **settings) != reply(plain)
    model = reference_model(folder)
    model.model.norm.register_forward_hook(lambda module, inputs, output: -output)
    for each in (handle, plain):
        each.update_weights(model)
    assert (handle.runner, reply(handle)) == ("paged", reply(plain))


def test_other_tokenizers_and_adapters_share_the_weights(folder, tmp_path, packings):
    answer(folder)
    make_tokenizer("sentencepiece").save_pretrained(other := tmp_path / "tokenizer")
    adapt(folder, adapter := tmp_path / "adapter")
    answers = [answer(folder, tokenizer=other), answer(folder, tokenizer=other), answer(adapter)]
    answers.append(answer(folder, tokenizer=transformers.AutoTokenizer.from_pretrained(other)))
    assert ([is_cached for _, is_cached in answers], len(packings)) == ([False, True, True, False], 1)
    assert answers[0][0] == answers[1][0] == answers[3][0] == answer(folder, tokenizer=other, cache=False)[0]
    assert answers[2][0] == answer(adapter, cache=False)[0]
    EDITS["template"](other)
    assert assert_recovers(folder, tokenizer=other) != answers[0][0]


def test_a_config_with_code_of_its_own_is_never_stored(folder, cache):
    (folder / "own.py").write_text(
        "import transformers\n"
        "class Own(transformers.LlamaConfig):\n"
        "    def __init__(self, **given):\n"
        "        super().__init__(**given | {'rms_norm_eps': 0.5})\n"
    )
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Own"})
    trusted, _ = answer(folder, trust_remote_code=True)
    assert kinds(cache) == []
    assert assert_recovers(folder) != trusted == answer(folder, trust_remote_code=True)[0]


def test_a_commit_that_did_not_load_is_not_kept_to(folder, hub):
    hub.publish({name: content for name, content in files_of(folder).items() if "safetensors" not in name})
    refused("no weights", REPO)
    hub.publish(files_of(folder))
    assert answer(REPO)[0] == answer(folder)[0]


def test_mapped_weights_count_once_against_a_containers_limit(monkeypatch):
    monkeypatch.setattr(hardware, "total_memory", lambda: psutil.Process().memory_info().rss + 10**8)
    assert hardware.available_memory(mapped_bytes=9 * 10**7) > 5 * 10**7


def test_the_packed_copy_is_freed_before_the_mapped_one_comes_in(folder, load, monkeypatch):
    read, panels, alive = reading.read_weights, [], []

    def watched(*arguments):
        weights = read(*arguments)
        panels.extend(weakref.ref(pieces[0].panels.base) for pieces in weights.matrices.values())
        return weights

    def count_alive():
        alive.append(sum(each() is not None for each in panels))

    is_sound = entry.Entry.is_sound
    monkeypatch.setattr(reading, "read_weights", watched)
    monkeypatch.setattr(entry.Entry, "is_sound", lambda *given: count_alive() or is_sound(*given))
    gc.disable()
    try:
        load(folder)
    finally:
        gc.enable()
    assert panels and alive == [0]


def test_a_live_model_leaves_nothing(folder, cache, load):
    load(reference_model(folder), tokenizer=folder)
    assert not cache.exists()


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "gemma3"])
def test_a_tower_opens_at_the_first_image_and_needs_no_files(family, tmp_path, load):
    TinyVision(folder := tmp_path / "seer", family, tied=True).model.bfloat16().save_pretrained(folder)
    plain, handle = load(folder), load(folder)
    shutil.rmtree(folder)
    assert handle.takes_images and reply(handle) == reply(plain)
    assert handle._host.model().tower.value is None
    assert reply(handle, images=noise()) == reply(plain, images=noise())
