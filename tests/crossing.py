"""Compiling the tiles for processors other than this one."""

import re

import llvmlite.binding as llvm
from llvmlite import ir

from sideloop_kernels.cpu.target import Target
from sideloop_kernels.cpu.tiles import Operands, emit_tiles

_AVX2 = "+avx,+avx2,+fma,+f16c"
PROCESSORS = {  # the machine, LLVM's name and the features that the tiles ask about
    "SSE2": ("x86_64", "x86-64", ""),
    "AVX2": ("x86_64", "haswell", _AVX2),
    "AVX-VNNI": ("x86_64", "alderlake", f"{_AVX2},+avxvnni"),
    "AVX-512": ("x86_64", "skylake-avx512", f"{_AVX2},+avx512f"),
    "AVX-512 VNNI": ("x86_64", "icelake-server", f"{_AVX2},+avx512f,+avx512vnni"),
    "NEON": ("aarch64", "cortex-a72", "+neon"),
    "NEON dotprod": ("aarch64", "neoverse-n1", "+neon,+dotprod"),
}


def target_of(processor):
    machine, _, features = PROCESSORS[processor]
    return Target.of(machine, features)


def compile_tile(processor, storage, rows, panels):
    """LLVM's machine and optimized module, whose one function is `tile(*Operands)`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine, cpu, features = PROCESSORS[processor]
    module, floats = ir.Module(), ir.FloatType().as_pointer()
    module.triple = f"{machine}-unknown-linux-gnu"
    pointers = {"x": floats, "start": floats, "out": floats, "panels": ir.IntType(8).as_pointer()}
    signature = ir.FunctionType(ir.VoidType(), [pointers.get(name, ir.IntType(64)) for name in Operands._fields])
    function = ir.Function(module, signature, "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_tiles(builder, target_of(processor), Operands(*function.args), storage, rows, panels)
    builder.ret_void()
    backend = llvm.Target.from_triple(module.triple).create_target_machine(cpu, features, opt=3, codemodel="small")
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    passes = llvm.create_pass_builder(backend, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return backend, parsed


def main_loop(processor, storage, rows, panels):
    """The instructions of the tile's longest loop."""
    backend, module = compile_tile(processor, storage, rows, panels)
    text = backend.emit_assembly(module)
    loops = [
        text[label.end() : jump.start()]
        for label in re.finditer(r"^(\.LBB\w+):", text, re.MULTILINE)
        for jump in re.finditer(rf"{re.escape(label[1])}$", text, re.MULTILINE)
    ]
    return re.findall(r"^\t([\w{].*)", max((loop for loop in loops if "\tret" not in loop), key=len), re.MULTILINE)
