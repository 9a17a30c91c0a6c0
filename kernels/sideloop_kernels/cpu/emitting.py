"""Variables, loops and calls in LLVM IR. Numba has such helpers too, but only among its internals."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from llvmlite import ir


def emit_variable(b: ir.IRBuilder, kind: ir.Type, count: int | None = None) -> ir.Value:
    """A pointer to `count` values, or to one. LLVM keeps it in registers only if it is made in the entry block."""
    with b.goto_entry_block():
        pointer = b.alloca(kind, None if count is None else ir.IntType(64)(count))
        b.store(kind(None), pointer)
    return pointer


def emit_variable_holding(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    pointer = emit_variable(b, value.type)
    b.store(value, pointer)
    return pointer


@contextlib.contextmanager
def emit_loop(b: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """What is emitted within runs `count` times. Yields the index."""
    before = b.block
    test, body, after = (b.append_basic_block(f"loop.{name}") for name in ("test", "body", "after"))
    b.branch(test)

    b.position_at_end(test)
    index = b.phi(count.type)
    index.add_incoming(count.type(0), before)
    b.cbranch(b.icmp_signed("<", index, count), body, after)

    b.position_at_end(body)
    yield index
    index.add_incoming(b.add(index, count.type(1), flags=["nsw"]), b.block)
    b.branch(test)

    b.position_at_end(after)


def declared(b: ir.IRBuilder, signature: ir.FunctionType, name: str) -> ir.Function:
    """The function of that name, such as one of LLVM's intrinsics. A module may declare each only once."""
    return b.module.globals[name] if name in b.module.globals else ir.Function(b.module, signature, name)


def members(b: ir.IRBuilder, aggregate: ir.Value) -> list[ir.Value]:
    return [b.extract_value(aggregate, index) for index in range(len(aggregate.type.elements))]
