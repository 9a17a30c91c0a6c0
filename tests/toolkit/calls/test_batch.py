import asyncio
import errno
import itertools
import json
import os
import queue
import shutil
import subprocess
import sys
import textwrap

import filelock
import pandas
import pytest

import sideloop
from support import ENDLESS, Gate, eventually, run_python
from tiny import save_model

SHORT = {"max_tokens": 6, "ignore_eos": True}
PROMPTS = [f"Row {i}" for i in range(150)]


def texts(outputs):
    return [output.text for output in outputs]


def test_results_come_in_input_order_with_a_progress_bar(tiny, capsys):
    batch = tiny.batch(iter(PROMPTS), **SHORT)
    assert texts(batch.results()) == [tiny.generate(prompt, **SHORT).text for prompt in PROMPTS]
    assert "150row" in capsys.readouterr().err

    async def collect():
        return [row async for row in batch.as_completed()]

    assert dict(batch.as_completed()) == dict(asyncio.run(collect())) == dict(enumerate(batch.results()))


def test_settings_for_each_prompt(tiny):
    params = [sideloop.SamplingParams(max_tokens=count) for count in (1, 2, 3)]
    assert [len(output.token_ids) for output in tiny.batch(["Hi"] * 3, params, ignore_eos=True).results()] == [1, 2, 3]


def test_a_series_keeps_its_index_and_bad_items_fail_alone(tiny):
    series = pandas.Series(["Hi", None, float("nan"), "word " * 10**7, "There"], index=list("edcba"), dtype=object)
    batch = tiny.batch(series, **SHORT)
    frame = batch.to_pandas()
    assert list(frame.index) == list("edcba")
    assert list(frame.finish_reason) == ["length", "error", "error", "error", "length"]
    assert frame.text["a"] == tiny.generate("There", **SHORT).text
    assert "too long" in frame.error["b"]
    assert list(batch.errors) == [1, 2, 3]
    assert batch.results(return_exceptions=True)[2] is batch.errors[2]
    with pytest.raises(sideloop.InvalidRequestError, match="None"):
        batch.results()


def test_what_is_wrong_with_the_whole_batch_is_refused_by_the_call(tiny, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"mine": 1}')
    (tmp_path / "newer.jsonl").write_text('{"format": "sideloop-batch", "version": 99}\n')
    for arguments, settings, message in (
        (["Hi"], {}, "iterable of prompts"),
        ([pandas.DataFrame({"a": ["Hi"]})], {}, "one column"),
        ([["Hi"], [sideloop.SamplingParams()] * 2], {}, "1 prompts and 2"),
        ([["Hi"]], {"top_p": 5}, "top_p"),
        ([["Hi"]], {"checkpoint": tmp_path / "data.jsonl"}, "not a sideloop checkpoint"),
        ([["Hi"]], {"checkpoint": tmp_path / "newer.jsonl"}, "version 99"),
        ([["Hi"]], {"checkpoint": tmp_path / "no" / "folder"}, "cannot be used"),
    ):
        with pytest.raises(sideloop.InvalidRequestError, match=message):
            tiny.batch(*arguments, **settings)
    assert (tmp_path / "data.jsonl").read_text() == '{"mine": 1}'


def test_an_endless_source_is_read_lazily_and_a_cancel_keeps_what_finished(tiny):
    counter = itertools.count()
    batch = tiny.batch((f"Row {i}" for i in counter), **SHORT)
    seen = dict(itertools.islice(batch.as_completed(), 100))
    batch.cancel()
    results = batch.results()
    assert all(results[position] == output for position, output in seen.items())
    assert results.count(None) <= 64 >= next(counter) - len(results)


def test_a_source_that_fails_is_reported_after_its_rows(tiny):
    def source():
        yield "Hi"
        raise KeyError("broken")

    rows = tiny.batch(source(), **SHORT).as_completed()
    assert next(rows)[0] == 0
    with pytest.raises(KeyError, match="broken"):
        next(rows)


def test_a_chat_starts_within_two_steps_and_waiting_rows_do_not_time_out(tiny_folder, load):
    handle = load(tiny_folder, max_num_seqs=4)
    with Gate(handle) as gate:
        batch = handle.batch(["Hi"] * 1000, timeout=1e6, **ENDLESS)
        gate.wait()
        eventually(lambda: handle.stats().running + handle.stats().waiting == 4)
        gate.step(3)
        assert handle.stats().waiting == 0  # the other rows, and their clocks, have not started
        chat = handle.stream([5], allowed_token_ids=[70], **ENDLESS)
        gate.step(2)
        assert chat.text
        chat.cancel()
        batch.cancel()
    assert set(batch.to_pandas().finish_reason) == {"abort"}


def test_closing_the_handle_ends_a_batch(tiny_folder, load):
    handle = load(tiny_folder)
    batch = handle.batch(itertools.repeat("Hi"), **ENDLESS)
    handle.close()
    with pytest.raises(sideloop.ClosedError):
        batch.results()
    assert set(batch.to_pandas().finish_reason) == {"error"}


def test_a_source_that_blocks_delays_no_result(tiny, tmp_path):
    source = queue.Queue()
    batch = tiny.batch(iter(source.get, None), checkpoint=tmp_path / "run", **SHORT)
    rows = batch.as_completed()
    for position in range(3):
        source.put("Hi")
        assert next(rows)[0] == position
    assert (tmp_path / "run").read_text().count("\n") == 4
    batch.cancel()
    assert None not in batch.results()
    source.put(None)


def test_a_rows_clock_starts_at_its_first_step(tiny_folder, load):
    handle = load(tiny_folder, max_num_seqs=1)
    with handle.stream("Hi", **ENDLESS):
        batch = handle.batch(["Hi"], timeout=0.05, **ENDLESS)
        eventually(lambda: handle.stats().waiting == 1 == handle.stats().running)
        with pytest.raises(sideloop.RequestTimeoutError):
            handle.generate("Hi", timeout=0.2)
        assert not batch.errors
    assert isinstance(batch.results(return_exceptions=True)[0], sideloop.RequestTimeoutError)


def work_for(handle, prompts, path, **settings):
    before = handle.stats().generated_tokens
    results = handle.batch(prompts, checkpoint=path, **SHORT | settings).results()
    return results, (handle.stats().generated_tokens - before) // 6


def test_rows_are_matched_by_model_prompt_and_settings(tiny, folder, tmp_path, load):
    path, settings = tmp_path / "run.jsonl", {"temperature": 2, "logprobs": 2}
    first, done = work_for(tiny, ["A", "B", "A"], path, **settings)
    assert (done, first[0] == first[2]) == (3, False)
    again, done = work_for(load(folder), ["C", "A", "A", "B"], path, timeout=99, **settings)  # the model has moved
    assert (done, again[1:]) == (1, [first[0], first[2], first[1]])
    assert work_for(tiny, ["A"], path, temperature=1)[1] == 1
    assert work_for(tiny, ["A"], path, system="S", **settings)[1] == 1
    (folder / "chat_template.jinja").write_text("In French: {{ messages[0].content }}")
    assert work_for(load(folder), ["A"], path, **settings)[1] == 1
    shutil.rmtree(folder)
    assert work_for(load(save_model(folder, mlp_bias=True)), ["A"], path, **settings)[1] == 1


@pytest.mark.parametrize(
    ("damage", "redone"),
    [
        (lambda content: content[:-40], 1),
        (lambda content: content[:-1], 0),
        (lambda content: content[:10], 4),
        (lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n") + b"\r\n", 0),
        (lambda content: content.replace(b'"outputs"', b"\0\0", 1), 1),
        (lambda content: content.replace(b'"index": 0, "text": "', b'"index": 0, "text": "?', 1), 1),
        (lambda content: content.replace(b'"crc32"', b'"crc33"', 1), 1),
    ],
    ids=[
        "torn",
        "no last newline",
        "torn header",
        "saved on Windows",
        "a damaged row",
        "a changed reply",
        "no checksum",
    ],
)
def test_a_damaged_checkpoint_loses_nothing_else(tiny, tmp_path, damage, redone):
    path = tmp_path / "run.jsonl"
    first, _ = work_for(tiny, PROMPTS[:4], path)
    path.write_bytes(damage(path.read_bytes()))
    for expected in (redone, 0):
        again, done = work_for(tiny, PROMPTS[:4], path)
        assert (texts(again), done) == (texts(first), expected)


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
@pytest.mark.slow
def test_a_full_disk_loses_nothing_earlier(tiny, tiny_folder, tmp_path):
    code = f"""
        import resource, sys, sideloop
        handle = sideloop.load(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        print(len(handle.batch({PROMPTS[:20]}, checkpoint=sys.argv[2], progress=False, **{SHORT}).results()))
    """
    done = run_python(code, tiny_folder, tmp_path / "run")
    assert (done.stdout, done.stderr.count("UserWarning: Rows are not being saved")) == ("20\n", 1)
    saved = (tmp_path / "run").read_bytes().count(b"\n") - 1
    assert work_for(tiny, PROMPTS[:20], tmp_path / "run")[1] == 20 - saved < 20


def test_another_process_is_refused_until_it_is_killed_and_nothing_saved_is_redone(tiny, tiny_folder, tmp_path):
    path, prompts = tmp_path / "run", [f"Row {i}" for i in range(1500)]
    code = (
        "import sys, sideloop; sideloop.load(sys.argv[1]).batch("
        f"(f'Row {{i}}' for i in range(10**9)), checkpoint=sys.argv[2], progress=False, **{SHORT}).results()"
    )
    with subprocess.Popen([sys.executable, "-c", code, tiny_folder, path]) as process:
        try:
            eventually(lambda: path.exists() and path.stat().st_size > 20_000)
            (tmp_path / "link").symlink_to(path)
            for name in (path, tmp_path / "link"):
                with pytest.raises(sideloop.InvalidRequestError, match="in use by a batch in another process"):
                    tiny.batch(prompts, checkpoint=name)
        finally:
            process.kill()
    assert {file.name for file in tmp_path.iterdir()} == {"run", "link"}
    saved = [json.loads(line)["position"] for line in path.read_bytes().split(b"\n")[1:-1]]
    results, done = work_for(tiny, prompts, path)
    assert done == len(set(range(1500)) - set(saved)) < 1500
    assert texts(results) == texts(tiny.batch(prompts, **SHORT).results())


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_only_its_owner_can_read_a_new_checkpoint(tiny, tmp_path):
    work_for(tiny, ["A"], tmp_path / "run")
    assert (tmp_path / "run").stat().st_mode & 0o077 == 0


def saved_keys(path):
    return [json.loads(line)["key"] for line in path.read_text().splitlines()[1:]]


def is_locked(path):
    with path.open("rb") as file:
        return not filelock.lock_descriptor(file.fileno(), blocking=False)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_batches_that_share_a_checkpoint_do_each_row_once(tiny, tmp_path, link):
    path, before = tmp_path / "run", tiny.stats().generated_tokens
    with Gate(tiny) as gate:
        first = tiny.batch(PROMPTS[:100], checkpoint=path, temperature=2, **SHORT)
        gate.wait()
        link(path, tmp_path / "link")
        second = tiny.batch(PROMPTS, checkpoint=tmp_path / "link", temperature=2, **SHORT)
        third = tiny.batch(PROMPTS[::-1], checkpoint=path, temperature=2, **SHORT)
        assert is_locked(path)
    assert texts(second.results()) == texts(third.results())[::-1]
    assert texts(first.results()) == texts(second.results())[:100]
    assert len(saved_keys(path)) == (tiny.stats().generated_tokens - before) / 6 == 150
    assert not is_locked(path)


def test_a_row_that_one_batch_gives_up_is_done_by_the_other(tiny, tmp_path):
    path = tmp_path / "run"
    with Gate(tiny) as gate:
        first = tiny.batch(["A", None], checkpoint=path, **SHORT)
        gate.wait()
        waiting, second = (tiny.batch(["A", None], checkpoint=path, **SHORT) for _ in range(2))
        for batch in (waiting, first):
            batch.cancel()
            assert batch.results(return_exceptions=True)[0] is None
    assert list(second.to_pandas().finish_reason) == ["length", "error"]
    assert len(saved_keys(path)) == 1


def test_a_refused_call_leaves_no_lock(tiny, tmp_path):
    path = tmp_path / "run"
    path.write_text("mine")
    for settings in ({}, {"progress": "no"}):
        with pytest.raises(sideloop.InvalidRequestError):
            tiny.batch(["Hi"], checkpoint=path, **settings)
        assert not is_locked(path)
        path.write_text("")


def test_a_file_system_without_locks_gets_a_warning(tiny, tmp_path, monkeypatch):
    def no_locks(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", no_locks)
    with pytest.warns(UserWarning, match="cannot be locked"):
        assert [work_for(tiny, ["A"], tmp_path / "run")[1] for _ in range(2)] == [1, 0]


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_forked_child_is_another_process_and_keeps_no_lock(tmp_path):
    code = """
        import os, signal, sys, sideloop
        from pathlib import Path
        from sideloop._calls.checkpoint_file import CheckpointFile
        rows = CheckpointFile.open(Path(sys.argv[1]), "a batch")
        if os.fork():
            signal.pause()
        try:
            CheckpointFile.open(Path(sys.argv[1]), "a batch")
        except sideloop.InvalidRequestError as error:
            print(error, flush=True)
            sys.stdin.read()
    """
    command = [sys.executable, "-c", textwrap.dedent(code), tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert "another process" in parent.stdout.readline()
            assert is_locked(tmp_path / "run")
        finally:
            parent.kill()
        parent.wait()
        assert not is_locked(tmp_path / "run")  # while the child lives on
