"""What generated Python calls. Each primitive is one machine instruction."""

from collections.abc import Callable
from math import fabs, inf, nan, sqrt
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_NUMBER = types.float64


def _instruction(signature: Callable[..., Any], emit: Callable[..., Any]) -> Any:
    """Make a primitive of two arguments, from its signature and what it tells LLVM's builder."""
    return intrinsic(
        lambda _, a, b: (signature(a, b), lambda _, builder, __, args: emit(builder, *args))
    )


def _on_floats(emit: Callable[..., Any]) -> Any:
    return _instruction(lambda *_: _NUMBER(_NUMBER, _NUMBER), emit)


def _extreme(name: str) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        kind = ir.FunctionType(a.type, [a.type, b.type])
        return builder.call(builder.module.declare_intrinsic(name, [a.type], kind), [a, b])

    return _on_floats(emit)


def _prefetch(builder: Any, array: Any, place: Any) -> None:
    address = builder.bitcast(builder.gep(array, [place]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
    # The three numbers ask for a read of data into every level of the cache.
    hint = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
    builder.call(hint, [address, *map(cgutils.int32_t, (0, 3, 1))])


def _choose(_: Any, condition: Any, a: Any, b: Any) -> Any:
    kind = types.unliteral(a)
    return kind(types.boolean, kind, kind), lambda _, builder, __, args: builder.select(*args)


def _on_stack(_: Any, size: Any) -> Any:
    def emit(_: Any, builder: Any, *__: Any) -> Any:
        return cgutils.alloca_once(builder, ir.DoubleType(), size.literal_value)

    return types.CPointer(_NUMBER)(size), emit


PRIMITIVES = {
    # Only these sums may be reordered. Elsewhere that would undo the centring.
    "accumulate": _on_floats(
        lambda builder, a, b: builder.fadd(a, b, flags=["reassoc", "contract"])
    ),
    "plus": _on_floats(lambda builder, a, b: builder.fadd(a, b, flags=["contract"])),
    "minimum": _extreme("llvm.minimum"),
    "maximum": _extreme("llvm.maximum"),
    "quotient": _instruction(lambda *_: types.int64(types.int64, types.int64), ir.IRBuilder.sdiv),
    "pointer": _instruction(
        lambda _, like: types.CPointer(like)(types.int64, like),
        lambda builder, address, like: builder.inttoptr(address, like.type.as_pointer()),
    ),
    "prefetch": _instruction(lambda array, _: types.void(array, types.int64), _prefetch),
    "choose": intrinsic(_choose),
    "on_stack": intrinsic(prefer_literal=True)(_on_stack),
    "sqrt": sqrt,
    "fabs": fabs,
    "inf": inf,
    "nan": nan,
    **{str(kind): kind for kind in types.real_domain | types.integer_domain},
}
