"""What generated Python calls."""

from collections.abc import Callable
from math import fabs, inf, nan, sqrt
from typing import Any

from llvmlite import ir
from numba import njit, types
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


def _reinterpreted(source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(target))

    return intrinsic(lambda _, value: (target(source), emit))


_bits_of, _float_of = _reinterpreted(_NUMBER, types.int64), _reinterpreted(types.int64, _NUMBER)


def _log(x: float) -> float:
    """Take the logarithm of a positive number. The C library's would stop a loop using vectors."""
    lift = 64 if x < 1e-300 else 0
    bits = _bits_of(x * _float_of((1023 + lift) << 52))
    # These are the bits of sqrt(1 / 2), so the rest lies within a factor of sqrt(2) of 1.
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52
    rest = _float_of(bits - (exponent << 52))
    ratio, series = (rest - 1) / (rest + 1), 0.0
    for odd in range(21, 0, -2):
        series = series * (ratio * ratio) + 2 / odd
    return float(ratio * series + (exponent - lift) * 0.6931471805599453)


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
    "log": njit(_log, error_model="numpy", fastmath={"contract"}, forceinline=True),
    "sqrt": sqrt,
    "fabs": fabs,
    "inf": inf,
    "nan": nan,
    **{str(kind): kind for kind in types.real_domain | types.integer_domain},
}
