"""Which precision a GPU gets, how weights are converted to it, and what an overflow of float16 says."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sideloop
from sideloop_engine.checkpoints.files import ModelFiles
from sideloop_engine.modules import conversion
from sideloop_engine.modules.devices import choose_dtypes
from sideloop_engine.modules.source import FileSource
from sideloop_engine.protocol.options import LoadOptions
from tiny import save_model

T4, A100 = (7, 5), (8, 0)
HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture
def choose(monkeypatch):
    def choose(family, stored, capability, dtype="auto", **keywords):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        tensors = {"weight": SimpleNamespace(shape=(10**9,))}
        source = FileSource(SimpleNamespace(name="it"), transformers.AutoConfig.for_model(family), False)
        vars(source)["stored"] = SimpleNamespace(tensors=tensors, main_dtype=lambda: str(stored).partition(".")[2])
        return choose_dtypes(source, torch.device("cuda", 0), LoadOptions(dtype=dtype), **keywords)

    return choose


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gemma3_text", "glm4"])
@pytest.mark.parametrize("stored", [BRAIN, HALF])
def test_a_family_that_overflows_float16_never_gets_it_by_default(choose, capsys, family, stored):
    assert choose(family, stored, A100) == [BRAIN]
    assert choose(family, stored, T4) == choose(family, stored, T4, quiet=True) == [FULL]
    (line,) = capsys.readouterr().err.splitlines()
    assert "float32, which takes twice the memory, 4.0 GB" in line


@pytest.mark.filterwarnings("error")
def test_other_families_get_float16_in_silence(choose, capsys):
    assert choose("llama", BRAIN, T4) == [HALF, FULL]
    assert choose("llama", HALF, T4) == choose("llama", HALF, A100) == choose("llama", BRAIN, T4, "float16") == [HALF]
    assert choose("llama", BRAIN, A100) == [BRAIN]
    assert choose("gemma2", FULL, T4) == [FULL]
    assert not capsys.readouterr().err


def test_float16_is_given_to_whoever_asks_with_a_warning(choose):
    with pytest.warns(RuntimeWarning, match="overflows float16"):
        assert choose("gemma2", BRAIN, T4, "float16") == [HALF]


def source_of(folder):
    return FileSource(
        ModelFiles(folder, None, False, lambda: None), transformers.AutoConfig.from_pretrained(folder), False
    )


@pytest.mark.parametrize("dtype", [HALF, FULL])
def test_the_host_never_holds_the_converted_weights(tmp_path, monkeypatch, dtype):
    source, build, built = source_of(save_model(tmp_path, dtype=BRAIN)), FileSource.build, set()

    def watched(self, dtype):
        model = build(self, dtype)
        built.update(parameter.dtype for parameter in model.parameters())
        return model

    monkeypatch.setattr(FileSource, "build", watched)
    module = source.model_copy(torch.device("meta"), dtype, None).module
    assert built == {BRAIN}
    assert {(p.dtype, p.device.type) for p in module.parameters()} == {(dtype, "meta")}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("gpt_oss", {"num_local_experts": 4, "head_dim": 12})],
)
def test_converting_late_gives_what_transformers_builds(tmp_path, monkeypatch, family, settings):
    monkeypatch.setattr(conversion, "_SLAB_WEIGHTS", 1000)
    source = source_of(save_model(tmp_path, family, dtype=BRAIN, **settings))
    ours, theirs = source.build(BRAIN), source.build(HALF)
    conversion.move_converted(ours, BRAIN, HALF, torch.device("cpu"))
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(ours)), dict(tensors(theirs)), atol=0, rtol=0)
    assert ours.config.dtype == HALF


@pytest.mark.parametrize("runner", ["paged", "native"])
def test_a_request_that_overflows_float16_is_told_the_way_out(folder, load, runner):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][400] = 1e5
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(sideloop.EngineError, match=r'overflows float16\. Load it with dtype="bfloat16"'):
        load(folder, runner=runner, dtype="float16").generate([5, 400], max_tokens=1)
    assert load(folder, runner=runner, dtype="bfloat16").generate([5, 400], max_tokens=1).finished
