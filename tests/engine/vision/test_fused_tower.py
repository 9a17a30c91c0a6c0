"""SmolVLM's tower on the CPU kernels, against transformers."""

import os
import threading
import time

import numpy as np
import pytest
import torch
import transformers

import sideloop
from sideloop_engine.vision.eager import EagerEncoder
from sideloop_engine.vision.fused.encoder import FusedEncoder
from sideloop_kernels.cpu.team import Team
from support import DEADLINE, eventually, our_threads, run_python, slow
from tiny_vision import ONE_TILE, SMOL_VLM, TinyVision, assert_matches_transformers, disc, noise, turn

# Nothing is a whole vector, and a tile of 56 has 324 patches, which is two segments, and two pixels left over.
AWKWARD = {"hidden_size": 42, "num_attention_heads": 2, "intermediate_size": 75, "patch_size": 3, "image_size": 56}


def tiles_of(side):
    return {"max_image_size": {"longest_edge": side}, "size": {"longest_edge": 2 * side}}


def tower_of(handle):
    return handle._host.model().tower.get()


def embed(handle, image):
    handle.generate("Hi", images=image, max_tokens=1)
    assert isinstance(tower_of(handle).encoder, FusedEncoder)
    (entry,) = handle._host.loop_thread().engine.image_encoder._cache.values()
    return entry.embeddings


@torch.no_grad()
def expected(model, handle, image):
    inputs = tower_of(handle).processor(images=[image], return_tensors="pt")
    features = model.float().get_image_features(**inputs, return_dict=True).pooler_output
    return torch.cat(list(features)).numpy()


def error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("dtype", "side"),
    [("bfloat16", 56), ("float32", 30), slow("float16", 56), slow("float32", 78), slow("mixed", 56)],
)
def test_it_matches_transformers_whatever_the_threads(dtype, side, tmp_path, load):
    model, image = TinyVision(tmp_path, "idefics3", tower=AWKWARD).model, noise(90, 35)
    if dtype == "mixed":
        model.model.connector.bfloat16()
    else:
        model.to(getattr(torch, dtype))
    model.save_pretrained(tmp_path)
    alone, shared = (load(tmp_path, num_threads=count, mm_processor_kwargs=tiles_of(side)) for count in (1, 3))
    assert error(ours := embed(alone, image), expected(model, alone, image)) < 1e-5
    assert np.array_equal(ours, embed(shared, image))
    assert tower_of(alone).encoder._weights.layers[0].up.panels.itemsize == (2 if "16" in dtype else 4)


@pytest.mark.parametrize("quantization", ["int8", slow("int4")])
def test_quantization_rounds_its_layers_to_int8(quantization, tmp_path, load):
    model, image = TinyVision(tmp_path, "idefics3", tower=AWKWARD).model, noise()
    options = {"quantization": quantization, "mm_processor_kwargs": tiles_of(56)}
    alone, shared = (load(tmp_path, num_threads=count, **options) for count in (1, 3))
    assert 1e-4 < error(ours := embed(alone, image), expected(model, alone, image)) < 0.03
    assert np.array_equal(ours, embed(shared, image))


def test_another_activation_or_runner_stays_in_torch(tmp_path, load):
    tiny, messages = TinyVision(tmp_path / "relu", "idefics3", tower={"hidden_act": "relu"}), [turn(noise(), "Hi")]
    handle = load(tiny.folder)
    assert (handle.runner, type(tower_of(handle).encoder)) == ("fused", EagerEncoder)
    output = handle.generate(messages, max_tokens=3, ignore_eos=True, logprobs=0)
    assert_matches_transformers(tiny.model, tiny.processor, messages, output)
    paged = load(TinyVision(tmp_path / "usual", "idefics3").folder, runner="paged")
    assert isinstance(tower_of(paged).encoder, EagerEncoder)


def test_it_holds_up_nobody_stops_within_a_layer_and_leaves_no_thread(tmp_path, load, monkeypatch):
    before, handle = our_threads(), load(TinyVision(tmp_path, "idefics3").folder, num_threads=2)
    held, go, runs = threading.Event(), threading.Event(), []
    handle.generate("Hi", images=noise(), max_tokens=1)
    team, waiting = tower_of(handle).encoder._team, handle._host.loop_thread().engine.image_encoder

    def run(*work):
        runs.append(held.set())
        assert go.wait(DEADLINE)
        Team.run(team, *work)

    monkeypatch.setattr(team, "run", run)
    with handle.stream("Hi", images=noise(seed=1)) as stream:
        assert held.wait(DEADLINE)
        assert handle.generate("Hi", max_tokens=5).finished
    assert stream.result().finish_reason == "abort"
    go.set()
    eventually(lambda: not waiting._waiting and team._resting == {1})
    assert len(runs) == 1

    held.clear()
    monkeypatch.setattr(team, "run", lambda *work: (held.set(), time.sleep(0.05), Team.run(team, *work)))
    doomed = handle.submit("Hi", images=noise(seed=2))
    assert held.wait(DEADLINE)
    handle.close()
    assert our_threads() <= before
    with pytest.raises(sideloop.ClosedError):
        doomed.result()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_works_after_a_sleep_and_in_a_forked_child(tmp_path):
    code = """
        import os, sys, numpy as np, sideloop
        handle = sideloop.load(sys.argv[1], num_threads=2)
        ask = lambda shade: handle.score("Hi", ["a"], images=np.full((40, 50, 3), shade, np.uint8))[0].logprob
        ask(1), handle.sleep()
        if pid := os.fork():
            os.waitpid(pid, 0)
        print(ask(2), flush=True)
        handle.close()
        pid or os._exit(0)
    """
    child, parent = run_python(code, TinyVision(tmp_path, "idefics3").folder).stdout.split()
    assert child == parent


@pytest.mark.slow
def test_smolvlms_own_weights(load):
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    exact, rounded = load(SMOL_VLM, **ONE_TILE), load(SMOL_VLM, quantization="int8", **ONE_TILE)
    theirs = expected(model, exact, disc())
    assert error(embed(exact, disc()), theirs) < 1e-4
    assert error(embed(rounded, disc()), theirs) < 0.06
