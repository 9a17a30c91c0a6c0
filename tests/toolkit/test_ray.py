"""sideloop.ray, on a real cluster of two nodes with two CPUs each."""

import contextlib
import os
import signal
import sys
import time

import pyarrow as pa
import pyarrow.parquet
import pytest

import sideloop
from ray_cluster import local_cluster
from support import DEADLINE, run_python

slow = pytest.mark.slow
TEMPLATE = "{the title}: {body}"
SAMPLED = {"max_tokens": 8, "temperature": 1.0, "seed": 7}


def tickets(count):
    bodies = [None if row == 5 else f"number {row} " * (1 + row % 7) for row in range(count)]
    return pa.table({"id": range(count), "the title": [f"{{t}} {row}" for row in range(count)], "body": bodies})


def collect(dataset):
    return pa.concat_tables(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))


def on_one_handle(handle, table, **settings):
    return handle.batch(table, template=TEMPLATE, progress=False, **settings).to_frame()


def watching(action):
    """A logits processor that changes nothing. Like the actions, it is local, so that Ray sends it by value."""

    def processor(token_ids, logits):
        action()
        return logits

    return [processor]


def once(marker, action, after_calls):
    calls = []

    def maybe():
        calls.append(None)
        if len(calls) > after_calls:
            with contextlib.suppress(FileExistsError):
                marker.touch(exist_ok=False)
                action()

    return maybe


def stopping_the_engine(how):
    def stop():
        import gc

        from sideloop_engine.serving.mailbox import Ending

        for handle in [found for found in gc.get_objects() if type(found) is sideloop.Handle and not found.closed]:
            if how == "closed":
                handle._host.close()
            else:
                handle._host.loop_thread().engine.stop(Ending(False, sideloop.EngineError, "The engine died."))

    return stop


@pytest.fixture(scope="module")
def ray():
    if sys.version_info < (3, 11):
        pytest.skip("Ray has no build for Python 3.10")
    with local_cluster(num_nodes=2, cpus_per_node=2):
        yield sys.modules["ray"]


@pytest.fixture
def map_dataset(ray, tiny_folder):
    def call(rows, model=tiny_folder, **keywords):
        dataset = ray.data.from_arrow(rows) if isinstance(rows, pa.Table) else rows
        return sideloop.ray.map_dataset(dataset, model, **({"template": TEMPLATE} | keywords))

    return call


def test_ray_is_imported_on_first_use_and_named_if_it_is_missing():
    code = """
        import sys, sideloop
        assert "ray" not in sys.modules
        sys.modules["ray"] = None
        sideloop.ray
    """
    assert "ImportError: sideloop.ray needs Ray Data: pip install 'sideloop[ray]'" in run_python(code).stderr


@slow
@pytest.mark.parametrize("settings", [SAMPLED, {"labels": ["yes", "no"]}], ids=["text", "labels"])
def test_results_equal_one_handles(map_dataset, tiny, settings):
    table = tickets(300)
    expected = on_one_handle(tiny, table, **settings)
    assert tiny.runner == "fused" and expected["error"].null_count == 299
    assert collect(map_dataset(table, replicas=2, runner="fused", **settings)).equals(expected)


@slow
def test_one_small_block_reaches_both_nodes_and_each_runs_its_batches_together(map_dataset, tmp_path):
    def meet():
        import gc

        import ray

        mine = tmp_path / ray.get_runtime_context().get_node_id()
        if not mine.exists():
            [replica] = [found for found in gc.get_objects() if type(found).__name__ == "SideloopReplica"]
            deadline = time.monotonic() + 3 * DEADLINE
            while len(replica._handle._host.loop_thread().engine._unfinished) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            requests = len(replica._handle._host.loop_thread().engine._unfinished)
            mine.write_text(f"{requests} requests, {replica._options['num_threads']} threads")
            while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)

    labelled = map_dataset(tickets(4), replicas=2, num_cpus=2, max_tokens=2, logits_processors=watching(meet))
    assert collect(labelled)["error"].null_count == 4
    assert [path.read_text() for path in tmp_path.iterdir()] == ["2 requests, 2 threads"] * 2


@slow
def test_replicas_that_take_every_cpu_still_read_and_write_files(ray, map_dataset, tiny, tmp_path):
    table = tickets(100)
    pa.parquet.write_table(table, tmp_path / "in.parquet")
    dataset = ray.data.read_parquet(tmp_path / "in.parquet")
    labelled = map_dataset(dataset, replicas=2, num_threads=2, **SAMPLED)
    assert isinstance(labelled, ray.data.dataset.MaterializedDataset)  # or a large result would block its own writing
    labelled.write_parquet(tmp_path / "out", min_rows_per_file=1000)
    written = pa.parquet.read_table(tmp_path / "out").sort_by("id")
    assert written.to_pylist() == on_one_handle(tiny, table, **SAMPLED).to_pylist()


@slow
@pytest.mark.parametrize("fault", ["killed", "closed", "died"])
def test_a_lost_actor_or_engine_loses_and_repeats_no_row(map_dataset, tiny, tmp_path, fault):
    action = (lambda: os.kill(os.getpid(), signal.SIGKILL)) if fault == "killed" else stopping_the_engine(fault)
    table, processors = tickets(300), watching(once(tmp_path / "struck", action, after_calls=500))
    labelled = collect(map_dataset(table, replicas=2, max_num_seqs=16, logits_processors=processors, **SAMPLED))
    assert (tmp_path / "struck").exists()
    assert labelled.equals(on_one_handle(tiny, table, logits_processors=watching(bool), **SAMPLED))


@slow
def test_an_engine_that_always_dies_fails_the_job(map_dataset):
    labelled = map_dataset(tickets(1), logits_processors=watching(stopping_the_engine("died")))
    with pytest.raises(Exception, match="The engine of a sideloop replica stopped: The engine died"):
        labelled.materialize()


@slow
def test_a_wrong_model_fails_the_job(map_dataset, tmp_path):
    with pytest.raises(sideloop.LoadError) as on_the_driver:
        sideloop.load(tmp_path / "missing")
    with pytest.raises(Exception, match="LoadError") as in_an_actor:
        map_dataset(tickets(4), tmp_path / "missing", replicas=2).materialize()
    assert str(on_the_driver.value) in str(in_an_actor.value)


@slow
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"template": "{bdy}"}, "The nearest is 'body'"),
        ({"max_token": 3}, "Did you mean 'max_tokens'"),
        ({"quantisation": "int8"}, "Did you mean 'quantization'"),
        ({"temperature": -1}, "temperature must be"),
        ({"dtype": "int3"}, "dtype must be"),
        ({"labels": ["a", "b"], "max_tokens": 3}, "writes no reply"),
        ({"checkpoint": "run.jsonl"}, "replicas share no file"),
        ({"n": 2}, "no column for"),
        ({"hidden_states": [0]}, "no column for"),
        ({"replicas": 0}, "replicas must be"),
        ({"num_cpus": 0.5}, "num_cpus must be"),
        ({"model": object()}, "a name or a path"),
        ({"pipeline_parallel_size": 2, "pipeline_address": "127.0.0.1:1"}, "cannot share one pipeline_address"),
    ],
)
def test_the_call_itself_refuses(map_dataset, keywords, message):
    with pytest.raises(sideloop.SideloopError, match=message):
        map_dataset(tickets(4), **keywords)


@slow
def test_a_table_that_is_no_ray_dataset_is_refused(map_dataset):
    with pytest.raises(sideloop.InvalidRequestError, match="from_pandas"):
        map_dataset(tickets(4).to_pandas())


@slow
def test_the_users_dataset_keeps_its_context(ray, map_dataset):
    dataset = ray.data.from_arrow(tickets(4))
    assert map_dataset(dataset).context.execution_options.preserve_order
    assert not map_dataset(dataset, preserve_order=False).context.execution_options.preserve_order
    for context in (dataset.context, ray.data.DataContext.get_current()):
        assert not (context.execution_options.preserve_order or context.retried_map_errors or context.max_map_retries)


@slow
@pytest.mark.parametrize(
    ("options", "asked", "reserved", "filled_in"),
    [
        ({}, (None, None), (1, 0), {"num_threads": 1, "device": "cpu"}),
        ({"num_threads": 4}, (None, None), (4, 0), {"device": "cpu"}),
        ({"pipeline_parallel_size": 2}, (8, None), (8, 0), {"num_threads": 4, "device": "cpu"}),
        ({"device": "cuda"}, (2, None), (2, 1), {"num_threads": 2}),
        ({}, (None, 0.5), (1, 0.5), {"num_threads": 1, "device": "cuda", "gpu_memory_utilization": 0.475}),
    ],
)
def test_a_replica_keeps_within_what_it_reserves(ray, options, asked, reserved, filled_in):
    used = dict(options)
    assert tuple(sideloop.ray._match_resources(used, *asked).values()) == reserved
    assert used == options | filled_in


@slow
def test_a_notebooks_class_a_pandas_frame_and_a_relative_path(ray, tiny_folder):
    code = """
        import enum, os, sys
        import pandas, pydantic, ray, sideloop

        class Mood(enum.Enum):
            GLAD = "glad"
            CROSS = "cross"

        class Ticket(pydantic.BaseModel):
            mood: Mood
            urgent: bool

            @pydantic.field_validator("urgent")
            @classmethod
            def always(cls, value):
                return True

        ray.init(address=sys.argv[1], _node_ip_address="127.0.0.1")
        os.chdir(os.path.dirname(sys.argv[2]))
        frame, model = pandas.DataFrame({"text": ["a", None, "c"]}), os.path.basename(sys.argv[2])
        job = {"template": "{text}", "json_schema": Ticket, "max_tokens": 200}
        rows = sideloop.ray.map_dataset(ray.data.from_pandas(frame), model, **job).take_all()
        print([(list(row), row["mood"] in ("glad", "cross"), row["urgent"]) for row in rows])
    """
    done = run_python(code, ray.get_runtime_context().gcs_address, tiny_folder)
    names = ["text", "mood", "urgent", "error"]
    assert str([(names, True, True), (names, False, None), (names, True, True)]) in done.stdout, done.stderr
