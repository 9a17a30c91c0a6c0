"""What can be known about the Triton kernels without a GPU: they are right when interpreted, and they compile."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from support import ROOT, run_python, slow

triton = pytest.importorskip("triton")

from cross_compiling import SHARED_MEMORY, compile_for  # noqa: E402
from sideloop_kernels import cuda  # noqa: E402
from sideloop_kernels.cuda.cases import Case  # noqa: E402
from sideloop_kernels.paging import AttentionLayer  # noqa: E402


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "selection",
    [
        *(slow(path.stem) for path in sorted((ROOT / "tests/gpu").glob("test_*.py"))),
        "test_the_self_check_passes_and or planned_a_step_ahead",
    ],
)
def test_the_gpu_tests_pass_under_the_interpreter(tmp_path, selection):
    report = tmp_path / "report.xml"
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            f"--junitxml={report}",
            "tests/gpu",
            "-k",
            selection,
        ],
        cwd=ROOT,
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=1780,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    cases = list(ElementTree.parse(report).iter("testcase"))
    passed = [case for case in cases if case.find("skipped") is None]
    assert len(passed) > len(cases) / 2, run.stdout
    assert {case.get("classname") for case in passed} == {case.get("classname") for case in cases}, run.stdout


def launch_the_rest(case, rows):
    attention, count = case.attention, len(case.queries)
    keys = case.random(count, attention.kv_heads, attention.key_size)
    table, x = case.random(count, attention.key_size), case.random(count, 2048)
    cuda.store(keys, keys, case.cache, rows)
    cuda.rotate_and_store(case.queries, keys, keys, table, table, case.cache, rows, table[0], table[0], 1e-6)
    cuda.add_and_norm(x, x, x[0], 1e-6)
    cuda.swiglu(x, x)
    cuda.add_adapters(x, x, torch.zeros(count, dtype=torch.int64), count)


@pytest.mark.parametrize(
    ("architecture", "dtype", "size"),
    [
        (75, torch.float16, 256),
        (80, torch.bfloat16, 128),
        (80, torch.float32, 16),
        (90, torch.bfloat16, 128),
    ],
    ids=str,
)
def test_attention_compiles_within_shared_memory(architecture, dtype, size, monkeypatch):
    compiled = compile_for(architecture, monkeypatch)
    attention = AttentionLayer(64, 1, size, size, 0.1, softcap=30)  # a group that fills the decoder's largest tile
    assert cuda.supports(attention, dtype, divmod(architecture, 10))
    case = Case(attention, dtype, "cpu", 16, [1], [(2, 2)])
    cuda.attend(case.queries, case.cache, case.rows, attention, case.random(64))
    assert [kernel.name for kernel in compiled] == ["decode_kernel", "merge_kernel", "prefill_kernel"]
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_MEMORY[architecture], kernel.name
        assert ".tf32" not in kernel.asm["ptx"]


@pytest.mark.parametrize(("architecture", "dtype"), [(75, torch.float16), (80, torch.bfloat16), (90, torch.float32)])
def test_the_other_kernels_compile(architecture, dtype, monkeypatch):
    compiled = compile_for(architecture, monkeypatch)
    case = Case(AttentionLayer(16, 8, 128, 128, 0.1), dtype, "cpu", 16, [1])
    launch_the_rest(case, case.rows)
    assert len(compiled) == 6
    assert all(kernel.metadata.shared <= SHARED_MEMORY[architecture] for kernel in compiled)


def test_no_step_needs_another_compilation(monkeypatch):
    compiled = compile_for(80, monkeypatch)
    for decodes, window, offset in [(1, None, 0), (16, 1, 1), (37, 4096, 0), (400, 17, 1)]:
        attention = AttentionLayer(16, 8, 128, 128, 0.1, window=window, chunk=window)
        case = Case(attention, torch.bfloat16, "cpu", 16, [1] * decodes, [(decodes, decodes)])
        # The tensors of `Rows` may be cut from one buffer, at any alignment.
        shifted = (torch.cat([x.new_zeros(offset), x.flatten()])[offset:].view_as(x) for x in case.rows[:5])
        rows = type(case.rows)(*shifted, *case.rows[5:])
        cuda.attend(case.queries, case.cache, rows, attention)
        launch_the_rest(case, rows)
    assert len({kernel.hash for kernel in compiled}) == len({kernel.name for kernel in compiled}) == 9


@pytest.mark.parametrize(
    ("size", "dtype", "capability", "supported"),
    [
        (256, torch.float32, (7, 5), True),
        (64, torch.float16, (7, 0), False),
        (64, torch.bfloat16, (7, 5), False),
        (64, torch.float64, (9, 0), False),
        (512, torch.bfloat16, (12, 0), True),
        (512, torch.float16, (7, 5), False),
        (512, torch.float32, (9, 0), False),
        (576, torch.bfloat16, (9, 0), False),
    ],
)
def test_supports(size, dtype, capability, supported):
    assert cuda.supports(AttentionLayer(8, 2, size, 64, 0.1), dtype, capability) == supported


@pytest.mark.slow
def test_the_gpu_benchmark_runs_offline_and_without_gradio():
    code = """
        import runpy, sys
        sys.modules.update(dict.fromkeys(["gradio", "ipywidgets", "fastapi", "llama_cpp"]))
        sys.path.insert(0, sys.argv.pop(1))
        runpy.run_module("gpu", run_name="__main__")
    """
    done = run_python(code, ROOT / "benchmarks", "--smoke", "--rounds=1", env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    assert all(row in done.stdout for row in ("| generate |", "| sideloop int4 |", "| continuous batching", "GB/s"))
