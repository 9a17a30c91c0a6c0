"""What users stored with an earlier release still opens. Commit d102659 wrote `samples/` from these very jobs."""

import pickle
import shutil
import sys

import pytest

import sideloop
import tiny_tools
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
