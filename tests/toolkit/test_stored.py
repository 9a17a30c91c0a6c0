"""What users stored with an earlier release still opens. Commit d102659 wrote the first samples from `JOBS`."""

import json
import pickle
import shutil
import sys

import pytest
import transformers

import sideloop
import stored_jobs
import tiny_tools
from sideloop_apps.terminal.saved import read_chat
from support import TESTS
from tiny_tools import LAMP, Pet

SAMPLES = TESTS / "samples"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
JOBS = {
    "prompts of each form": (["Hi", "Hi", CHAT, [5, 6, 7]], {"max_tokens": 3, "logprobs": 1}),
    "a class": (["Hi"], {"json_schema": Pet}),
    "a dict": (["Hi"], {"json_schema": {"type": "boolean"}}),
    "tools": (["Hi"], {"tools": [LAMP, {"name": "ping"}], "max_tokens": 3}),
    "labels": (["Hi"], {"labels": ["a", "b"]}),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_checkpoint_resumes_and_its_pickled_results_open(job, tmp_path, load, monkeypatch):
    monkeypatch.setitem(sys.modules, "test_structure", tiny_tools)  # where the pickles say that `Pet` is
    handle, (prompts, settings) = load(SAMPLES / "model"), JOBS[job]
    checkpoint = shutil.copy(SAMPLES / "checkpoint.jsonl", tmp_path)
    results = handle.batch(prompts, checkpoint=checkpoint, progress=False, **settings).results()
    assert handle.stats().steps == 0
    assert all(isinstance(result, sideloop.RequestOutput | sideloop.Classification) for result in results)
    assert results == pickle.loads((SAMPLES / "results.pickle").read_bytes())[job]


@pytest.mark.parametrize("kind", stored_jobs.KINDS)
def test_each_version_of_a_checkpoint_resumes_on_each_kind_of_model(kind, tmp_path):
    if kind == "live" and not transformers.__version__.startswith(stored_jobs.LIVE_TRANSFORMERS):
        pytest.skip("another release of transformers makes another live model")
    with stored_jobs.KINDS[kind]() as handle:
        for sample in sorted((SAMPLES / "checkpoints").iterdir()):
            checkpoint = tmp_path / sample.name
            checkpoint.write_bytes(sample.read_bytes())
            results = stored_jobs.run(handle, checkpoint)
            header, *rows = sample.read_text().splitlines()
            own = rows[2 * list(stored_jobs.KINDS).index(kind) :][:2]
            stored = sorted(map(json.loads, own), key=lambda row: row["position"])
            assert [result.to_dict() for result in results] == [
                sideloop.RequestOutput.from_dict(row["output"]).to_dict() for row in stored
            ]
            migrated = checkpoint.read_text()
            assert migrated.splitlines()[: 1 + len(rows)] == [header.replace("1", "2"), *rows]
            assert (stored_jobs.run(handle, checkpoint), checkpoint.read_text()) == (results, migrated)
        assert handle.stats().steps == 0


def test_a_terminals_chat_and_a_steering_from_a5b1abd_open():
    messages, settings = read_chat(SAMPLES / "terminal_chat.json")
    turns = [("system", "Be brief."), ("user", "Caf\u00e9?\n\u65e5\u672c"), ("assistant", "Yes.")]
    assert [(message["role"], message["content"]) for message in messages] == turns
    assert settings == {"temperature": 0.5, "stop": ["END"]}
    vectors = sideloop.Steering.load(SAMPLES / "steering.safetensors").vectors
    assert {layer: vector.tolist() for layer, vector in vectors.items()} == {0: [1, 2.5], 2: [-3, 4]}
