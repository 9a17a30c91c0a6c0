"""Each way for Triton to fail has its own way out. Where it can, the installed Triton makes the error."""

import sys

import pytest
import torch

from sideloop_engine.runners import triton_support
from sideloop_engine.runners.triton_support import UnfitHeadsError, how_to_get_triton

MISSING = ModuleNotFoundError("No module named 'triton'", name="triton")


@pytest.fixture
def advise(monkeypatch):
    def advise(error, capability=(8, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return how_to_get_triton(torch.device("cuda", 0), error)

    return advise


@pytest.mark.parametrize(
    ("error", "capability", "advice"),
    [
        (RuntimeError("anything"), (7, 0), "7.5 or more, and this has 7.0"),
        (UnfitHeadsError("torch.bfloat16 heads of size 64"), (7, 5), 'dtype="float16"'),
        (UnfitHeadsError("torch.bfloat16 heads of size 576"), (9, 0), "up to 256 wide"),
        (torch.OutOfMemoryError(), (7, 5), "Free some"),
        (AssertionError("libcuda.so cannot found!"), (7, 5), "TRITON_LIBCUDA_PATH"),
        (RuntimeError("swiglu disagrees with its reference"), (7, 5), "that your torch asks for"),
    ],
)
def test_the_advice_fits_the_error_and_the_gpu(advise, error, capability, advice):
    assert advice in advise(error, capability)


@pytest.mark.parametrize(("platform", "advice"), [("linux", "`pip install triton`"), ("win32", "triton-windows")])
def test_a_missing_triton(advise, monkeypatch, platform, advice):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        given = advise(MISSING)
    assert advice in given


def test_an_old_triton(advise, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "3.2.0+git1")
    assert "3.6 or later" in advise(TypeError())


@pytest.mark.parametrize(
    ("compiler", "has_headers", "advice"),
    [
        (None, True, "needs a C compiler"),
        ("no-such-compiler", True, "needs a C compiler"),
        ("/bin/false", False, "Python's headers"),
        ("/bin/false", True, "C compiler failed"),
    ],
)
def test_a_build_that_fails(advise, monkeypatch, tmp_path, compiler, has_headers, advice):
    build = pytest.importorskip("triton.runtime.build")
    if hasattr(build, "_find_compiler"):
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC", raising=False)
    with pytest.raises(Exception) as caught:
        build.compile_module_from_src("", "nothing")
    if has_headers:
        (tmp_path / "Python.h").touch()
    monkeypatch.setattr(triton_support.sysconfig, "get_config_var", lambda name: str(tmp_path))
    assert advice in advise(caught.value, (7, 5))


def test_a_failure_within_triton_is_put_down_to_an_old_gpu_only_on_one(advise):
    triton = pytest.importorskip("triton")
    with pytest.raises(Exception) as caught:
        triton.compile("no kernel", target="no target")
    assert "triton==3.9" in advise(caught.value, (7, 5))
    assert "triton==3.9" not in advise(caught.value, (8, 6))


def test_the_warning_of_a_load_without_triton_says_how_to_get_it(tiny_folder, load, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for name in [name for name in sys.modules if name.startswith("sideloop_kernels.cuda") or "triton_forward" in name]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("sideloop_kernels.cuda", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(RuntimeWarning, match="Triton kernels are not used.*pip install triton"):
        assert load(tiny_folder, runner="paged", device="cpu").generate([5], max_tokens=2).finished
