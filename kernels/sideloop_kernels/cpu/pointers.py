"""Typed pointers and flat records: all that passes between Python and the kernels.

Addresses, unlike arrays, can be handed to a thread that is already inside compiled code, without the GIL.
"""

from __future__ import annotations

import functools
import operator
import struct
import typing
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from .emitting import declared
from .jit import overloads, primitive

I32, I64 = ir.IntType(32), ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()
WORD_BYTES = 8
P = TypeVar("P", bound="Pointer")
Record = TypeVar("Record", bound=tuple[Any, ...])


class Pointer(int):
    """In Python, an address. In a kernel, a C pointer: `p[i]` and `p + i` count in elements."""

    element: ClassVar[Any]

    @classmethod
    def to(cls: type[P], buffer: Any) -> P:
        """Point at a NumPy array or an `array.array`. The caller keeps it alive."""
        return cls(buffer.buffer_info()[0] if isinstance(buffer, array) else buffer.ctypes.data)

    if TYPE_CHECKING:

        def __add__(self: P, count: int) -> P: ...
        def __getitem__(self, index: int) -> Any: ...
        def __setitem__(self, index: int, value: Any) -> None: ...


class Floats(Pointer):
    element = types.float32


class Doubles(Pointer):
    element = types.float64


class Halves(Pointer):
    element = types.uint16  # the bits of a float16


class Ints(Pointer):
    element = types.int64


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"sideloop.Pointer[{element}]")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, manager.lookup(pointer.element).get_data_type().as_pointer())


@primitive
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, b, signature, args: b.gep(args[0], [args[1]])


@primitive
def _get(_: Any, pointer: Any) -> Any:
    return pointer.element(pointer), lambda context, b, signature, args: b.load(args[0])


@primitive
def _set(_: Any, pointer: Any, value: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        b.store(args[1], args[0])

    return types.void(pointer, pointer.element), emit


@overloads(operator.add)
def _overload_add(pointer: Any, count: Any) -> Any:
    return (lambda pointer, count: _advance(pointer, count)) if isinstance(pointer, PointerType) else None


@overloads(operator.getitem)
def _overload_getitem(pointer: Any, index: Any) -> Any:
    return (lambda pointer, index: _get(_advance(pointer, index))) if isinstance(pointer, PointerType) else None


@overloads(operator.setitem)
def _overload_setitem(pointer: Any, index: Any, value: Any) -> Any:
    if isinstance(pointer, PointerType):
        return lambda pointer, index, value: _set(_advance(pointer, index), value)
    return None


def _caster(kind: type[P]) -> Callable[[int], P]:
    target = PointerType(kind.element)

    @primitive
    def cast(_: Any, address: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            return b.inttoptr(args[0], context.get_value_type(target))

        return target(types.int64), emit

    return cast


@primitive
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, b, signature, args: b.ptrtoint(args[0], I64)


def emit_prefetch(b: Any, pointer: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [BYTES, I32, I32, I32])
    function = declared(b, signature, "llvm.prefetch.p0")
    b.call(function, [pointer, I32(0), I32(3), I32(1)])


@primitive
def prefetch(_: Any, address: Any) -> Any:
    return types.void(types.int64), lambda context, b, signature, args: emit_prefetch(b, b.inttoptr(args[0], BYTES))


as_floats, as_doubles, as_halves, as_ints = _caster(Floats), _caster(Doubles), _caster(Halves), _caster(Ints)


@functools.cache
def _field_types(record: type) -> tuple[type, ...]:
    return tuple(typing.get_type_hints(record).values())


@functools.cache
def _layout(record: type) -> struct.Struct:
    return struct.Struct("".join("d" if field is float else "q" for field in _field_types(record)))


def pack_records(*records: tuple[Any, ...]) -> array[int]:
    """Lay out named tuples of pointers, ints and floats end to end, one 64-bit word a field."""
    return array("q", b"".join([_layout(type(record)).pack(*record) for record in records]))


@primitive
def _read(_: Any, record: Any, address: Any, index: Any) -> Any:
    scalars = {int: types.int64, float: types.float64}
    fields: Any = _field_types(record.instance_class)
    members = [scalars[field] if field in scalars else PointerType(field.element) for field in fields]
    result = types.BaseTuple.from_types(members, record.instance_class)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.load(b.gep(b.inttoptr(args[1], context.get_value_type(result).as_pointer()), [args[2]]))

    return result(record, types.int64, types.int64), emit


if TYPE_CHECKING:

    def read(record: type[Record], address: int, index: int) -> Record:
        """In a kernel, fetch one of the records that `pack_records` laid out."""

else:
    read = _read
