"""The tiles on other processors: compiled for each, and run where this one can stand in."""

import platform
import re
from pathlib import Path

import llvmlite.binding as llvm
import numba
import pytest

from crossing import PROCESSORS, main_loop, target_of
from sideloop_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from sideloop_kernels.cpu.codings import GROUP, INT8
from sideloop_kernels.cpu.decoding import Unpacked, storage_number
from sideloop_kernels.cpu.panels import BFLOAT16, FLOAT16, FLOAT32
from sideloop_kernels.cpu.target import HOST, has_sdot
from sideloop_kernels.cpu.tiles import shape_for
from support import run_python

# The multiplying instruction, and how many of them one vector of 16 takes.
FLOAT_PRODUCTS = {"AVX2": ("vfmadd.*ymm", 2), "AVX-512": ("vfmadd.*zmm", 1), "NEON": ("fmla", 4)}
BYTE_PRODUCTS = {
    "AVX2": ("vpmaddubsw.*ymm", 2),
    "AVX-VNNI": ("{vex}.*vpdpbusd.*ymm", 2),
    "AVX-512": ("vpmaddubsw.*ymm", 2),
    "AVX-512 VNNI": ("vpdpbusd.*zmm", 1),
    "NEON dotprod": ("sdot", 4),
}


def tallest_tile(processor, storage, panels=2):
    """Its number of sums, its loop, and how often that moves a vector to or from the stack."""
    shape = shape_for(target_of(processor), storage)
    rows = shape.rows if panels == 2 else shape.most_rows(panels)
    loop = main_loop(processor, storage, rows, panels)
    spills = sum(bool(re.search(r"%rsp|\[sp", line) and re.search(r"mm\d|\b[qv]\d", line)) for line in loop)
    return rows * shape.width(rows, panels), loop, spills


def count(pattern, loop):
    return sum(bool(re.match(pattern, line)) for line in loop)


@pytest.mark.parametrize("storage", [FLOAT32, BFLOAT16, FLOAT16])
@pytest.mark.parametrize(("processor", "panels"), [*((name, 2) for name in FLOAT_PRODUCTS), ("AVX-512", 4)])
def test_a_float_tile_uses_the_full_width_and_stays_in_registers(processor, panels, storage):
    if processor == "NEON" and numba.version_info.short < (0, 62):
        pytest.skip("pyproject.toml allows this Numba only on x86-64")
    sums, loop, spills = tallest_tile(processor, storage, panels)
    pattern, per_vector = FLOAT_PRODUCTS[processor]
    assert count(pattern, loop) == sums * per_vector * (1 if storage == FLOAT32 else 2)
    assert spills == 0


@pytest.mark.parametrize("form", [INT8, Unpacked(BLOCK_TYPES["Q4_K"].coding)], ids=["int8", "Q4_K"])
@pytest.mark.parametrize("processor", BYTE_PRODUCTS)
def test_a_byte_tile_uses_the_dot_product_and_its_integer_sums_stay_in_registers(processor, form):
    sums, loop, spills = tallest_tile(processor, storage_number(form))
    pattern, per_vector = BYTE_PRODUCTS[processor]
    products = count(pattern, loop)
    if processor == "AVX-512":  # some releases of LLVM merge each two into one of twice the width
        products += 2 * count("vpmaddubsw.*zmm", loop)
    assert products == sums * per_vector * GROUP // 4
    assert spills <= 3 * sums * per_vector  # the float sums may wait on the stack from one group to the next


@pytest.mark.parametrize("processor", PROCESSORS)
def test_no_tile_calls_a_routine_that_the_jit_lacks(processor):
    codings = [INT8, *(BLOCK_TYPES[kind].coding for kind in ("Q6_K", "IQ4_XS", "MXFP4"))]
    for storage, panels in [(FLOAT16, 4), *((storage_number(coding), 1) for coding in codings)]:
        assert not count(r"call|bl\b", main_loop(processor, storage, 1, panels))


def test_an_arm_processors_dot_product_is_found_from_its_name():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    names = ("neoverse-n1", "cortex-a76", "apple-m1", "cortex-a72", "generic")
    assert [name for name in names if has_sdot("aarch64-unknown-linux-gnu", name, "+neon")] == list(names[:3])


@pytest.mark.skipif("avx2" not in HOST.features, reason=f"needs AVX2, and this is {platform.machine()} without it")
@pytest.mark.parametrize("processor", ["SSE2", "AVX2"])
@pytest.mark.slow
def test_the_kernels_are_right_on_narrower_processors(processor, tmp_path):
    _, cpu, features = PROCESSORS[processor]
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    chosen = "int8_is_right or each_gguf_type or with_zeros or nearest_finite"
    chosen += " or 101-bfloat16 or heads1-5-300" * bool(features)
    tests = str(Path(__file__).parent)
    code = f"""
        import sys, pytest
        from sideloop_kernels.cpu.target import HOST
        assert HOST.byte_product == {target_of(processor).byte_product!r}
        sys.exit(pytest.main([{tests!r}, "-k", {chosen!r}, "-p", "no:cacheprovider"]))
    """
    done = run_python(code, env=settings)
    assert done.returncode == 0, done.stdout + done.stderr
