"""Machine code on disk runs only if it is as it was written."""

import importlib.util
import random
import struct

import numba
import pytest

from sideloop_kernels.cpu.jit import Native
from support import TESTS, run_python

ANSWER = 0x1122334455667788
KERNEL = f"""
from sideloop_kernels.cpu.pointers import as_ints, prefetch

def answer(address):
    prefetch(address)
    as_ints(address)[0] = {ANSWER}
"""
START = """
    import array, sys
    sys.path[:0] = sys.argv[1:3]
    import renaming
    met = renaming.rename(*sys.argv[3:]) if sys.argv[3:] else set()
    from own_kernel import answer
    from sideloop_kernels.cpu.jit import Native
    kernel, out = Native(answer), array.array("q", [0])
    kernel.releasing_gil()(out.buffer_info()[0])
    assert met == set(sys.argv[3:]), met
    print(out[0], "loaded" if kernel._compiled.was_on_disk else "compiled")
"""


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "own_kernel.py").write_text(KERNEL)
    return tmp_path / "cache"


def start(cache, *renamed):
    done = run_python(START, cache.parent, TESTS, *renamed, env={"NUMBA_CACHE_DIR": str(cache)})
    assert done.stderr == ""
    answer, origin = done.stdout.split()
    assert int(answer) == ANSWER
    return origin


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_a_flipped_bit_in_machine_code_is_rebuilt_and_never_run(cache):
    assert start(cache) == "compiled"
    (path,) = cache.rglob("*.nbc")
    content = path.read_bytes()
    place = content.find(struct.pack("<q", ANSWER))  # Arm builds a constant from several instructions
    flip(path, place if place >= 0 else len(content) // 2)
    assert [start(cache), start(cache)] == ["compiled", "loaded"]


def test_damage_anywhere_in_any_file_is_noticed(cache, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(cache))
    spec = importlib.util.spec_from_file_location("own_kernel", cache.parent / "own_kernel.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert Native(module.answer).address
    later, paths = Native(module.answer), sorted(cache.rglob("*.nb?"))
    assert [path.suffix for path in paths] == [".nbc", ".nbi", ".nbs"]
    for path in paths:
        content = path.read_bytes()
        for place in random.Random(0).sample(range(len(content)), 10):
            flip(path, place)
            assert later.needs_compiling()
            flip(path, place)
        path.unlink()
        assert later.needs_compiling()
        path.write_bytes(content)
        assert not later.needs_compiling()


def test_kernels_compile_and_load_when_numbas_internals_are_renamed(cache):
    names = ["FunctionCache", "global_compiler_lock", "cpu_target", "rtsys", "_nrt", "get_or_insert_function"]
    assert [start(cache, *names), start(cache, *names)] == ["compiled", "loaded"]


@pytest.mark.slow
def test_no_cache_is_used_if_numba_does_not_say_where_it_is(cache):
    assert [start(cache), start(cache, "cache_path")] == ["compiled", "compiled"]
