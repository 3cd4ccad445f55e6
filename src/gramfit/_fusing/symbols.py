"""Arrays of symbols, and the part of the Array API that they support.

An operation either gives what NumPy would or raises `UntraceableError`. A kernel computes in
float64, so float32 results are rounded after each step. Integers must stay below 2**53, as counts
and codes do.
"""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from gramfit._devices import Namespace
from gramfit._fusing.graph import Node, Scalar, UntraceableError, check_size, computed

# Each step of a sum waits for the last, so a long one is taken as several that can overlap.
_CHAINS = 4
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_EXACT_ON_INTEGERS = (*_COMPARISONS, "minimum", "maximum")


def refusing(what: str) -> Callable[..., NoReturn]:
    """Return a function that stops the trace."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UntraceableError(f"it uses {what}, which a kernel cannot express")

    return refuse


class Symbols:
    """An array whose values are nodes or constants."""

    device = None
    memory_order: tuple[int, ...] | None = None
    """That of the axes (outputs, problems, rows), if this is a result for each row."""
    __array_ufunc__ = None
    __array__ = __float__ = __index__ = refusing("a value on the host")
    __bool__ = refusing("a branch on a value")

    def __init__(self, values: Any, dtype: Any) -> None:
        self.values, self.dtype = np.asarray(values, object), np.dtype(dtype)
        self.shape, self.ndim = self.values.shape, self.values.ndim

    def __getitem__(self, key: Any) -> Symbols:
        return Symbols(self.values[key], self.dtype)

    def __setitem__(self, key: Any, values: Any) -> None:
        values = _astype(values, self.dtype).values
        self.values[key] = values if values.ndim else values.item()

    @property
    def T(self) -> Symbols:
        """The transpose."""
        return Symbols(self.values.T, self.dtype)

    @property
    def mT(self) -> Symbols:
        """The transpose of each matrix."""
        return Symbols(self.values.mT, self.dtype)


def _asarray(values: Any, device: None = None) -> Symbols:
    if isinstance(values, Symbols):
        return values
    array = np.asarray(values)
    return Symbols(array if array.dtype == bool else array.astype(float), array.dtype)


@functools.cache
def _scalar_function(op: str, n_args: int) -> Any:
    return np.frompyfunc(functools.partial(computed, op), n_args, 1, identity=None)


def _applied(op: str, dtype: Any, *args: Any) -> Symbols:
    return Symbols(_scalar_function(op, len(args))(*(_asarray(a).values for a in args)), dtype)


def _astype(array: Any, dtype: Any, copy: bool = False) -> Symbols:
    array, dtype = _asarray(array), np.dtype(dtype)
    if not any(isinstance(value, Node) for value in array.values.flat):
        return _asarray(array.values.astype(array.dtype).astype(dtype))
    if array.dtype != dtype and dtype.kind == "b":
        return _applied("not_equal", dtype, array, 0.0)
    if array.dtype != dtype and array.dtype.kind == "b":
        return _applied("where", dtype, array, 1.0, 0.0)
    if np.can_cast(array.dtype, dtype):
        return Symbols(array.values.copy() if copy else array.values, dtype)
    if dtype == np.float32:
        return _applied("float32", dtype, array)
    if dtype == np.int64 and array.dtype.kind == "f":
        # Adding zero turns the -0.0 that truncation can leave into the integer 0.
        return _applied("add", dtype, _applied("trunc", dtype, array), 0.0)
    return refusing(f"a cast from {array.dtype} to {dtype}")()


def _common_type(*args: Any) -> Any:
    """Promote as NumPy does, under which a Python number takes the type of an array."""
    return np.result_type(*(getattr(arg, "dtype", arg) for arg in args))


def _each(op: str, *args: Any) -> Symbols:
    """Apply a NumPy function to each element, with NumPy's rules for types."""
    dtype = _common_type(*args)
    if dtype.kind in "iu" and op == "divide":
        dtype = np.dtype(float)
    if op.startswith("logical") or dtype.kind == "b":
        is_supported = op.startswith("logical") and dtype.kind == "b"
    elif dtype.kind == "f":
        is_supported = dtype.itemsize in (4, 8)
    else:
        is_supported = op in _EXACT_ON_INTEGERS or (op in ("add", "subtract") and dtype == np.int64)
    if not is_supported:
        refusing(f"{op} on {dtype}")()
    # Narrow integers are compared with a Python integer as they are, whatever its size.
    operands = (_astype(arg, dtype if dtype.kind in "bf" else float) for arg in args)
    result = _applied(op, bool if op in _COMPARISONS else dtype, *operands)
    return _applied("float32", dtype, result) if result.dtype == np.float32 else result


def _where(condition: Any, *branches: Any) -> Symbols:
    dtype = _common_type(*branches)
    return _applied(
        "where", dtype, _astype(condition, bool), *(_astype(a, dtype) for a in branches)
    )


def _reduced(
    op: str, start: Scalar, array: Symbols, axis: Any = None, keepdims: bool = False
) -> Symbols:
    if op.startswith("logical"):
        array = _astype(array, bool)
    elif array.dtype != np.float64:
        refusing(f"a reduction of {array.dtype}")()
    reduce, values = _scalar_function(op, 2).reduce, array.values
    if op == "add" and not values.size:
        start = 0.0
    if isinstance(axis, int) and values.shape[axis] > 2 * _CHAINS:
        chains = (np.moveaxis(values, axis, 0)[k::_CHAINS] for k in range(_CHAINS))
        values = np.concatenate([reduce(c, 0, keepdims=True, initial=start) for c in chains])
        values = np.moveaxis(values, 0, axis)
    return Symbols(reduce(values, axis, keepdims=keepdims, initial=start), array.dtype)


def _sum(array: Symbols, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Symbols:
    if array.dtype.kind not in "bi" or dtype not in (None, np.int64):
        return _reduced("add", -0.0, _astype(array, dtype or array.dtype), axis, keepdims)
    return Symbols(_sum(_astype(array, float), axis, keepdims).values, np.int64)


def _matmul(a: Symbols, b: Symbols) -> Symbols:
    if b.ndim == 1:
        return _matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return _matmul(a[None, :], b)[..., 0, :]
    check_size(a.values.size * b.shape[-1])
    return _sum(_each("multiply", a[..., None], b[..., None, :, :]), -2)


def _full(shape: tuple[int, ...], value: float, dtype: Any, device: None = None) -> Symbols:
    check_size(math.prod(shape))
    return _asarray(np.full(shape, value, dtype))


def _rearranging(function: Callable[..., Any]) -> Callable[..., Symbols]:
    return lambda a, *args, **options: Symbols(function(a.values, *args, **options), a.dtype)


def _joined(function: Callable[..., Any], parts: list[Symbols], axis: int = 0) -> Symbols:
    dtype = _common_type(*parts)
    return Symbols(function([_astype(part, dtype).values for part in parts], axis), dtype)


def _take(array: Symbols, positions: Symbols, axis: int = 0) -> Symbols:
    if any(isinstance(value, Node) for value in positions.values.flat):
        refusing("an index that depends on the data")()
    return Symbols(array.values.take(positions.values.astype(int), axis), array.dtype)


def _power(array: Symbols, exponent: float) -> Symbols:
    return _each("multiply", array, array) if exponent == 2 else refusing("a power")()


_ELEMENTWISE = ("add", "subtract", "multiply", "divide", "minimum", "maximum", "sqrt", "abs", "log")
_LIBRARY: dict[str, Any] = {
    **{op: functools.partial(_each, op) for op in _ELEMENTWISE},
    **{name: getattr(np, name) for name in ("bool", "int8", "int64", "float32", "float64", "inf")},
    **{f.__name__: _rearranging(f) for f in (np.reshape, np.moveaxis, np.broadcast_to)},
    "where": _where,
    "permute_dims": _rearranging(np.transpose),
    "triu": lambda a: _where(np.triu(np.ones(a.shape[-2:], bool)), a, a.dtype.type(0)),
    "take": _take,
    "concat": functools.partial(_joined, np.concatenate),
    "stack": functools.partial(_joined, np.stack),
    "isnan": lambda a: a != a,
    "isfinite": lambda a: _each("less", _each("abs", _astype(a, float)), np.inf),
    "sum": _sum,
    "min": functools.partial(_reduced, "minimum", np.inf),
    "max": functools.partial(_reduced, "maximum", -np.inf),
    "all": functools.partial(_reduced, "logical_and", True),
    "any": functools.partial(_reduced, "logical_or", False),
    "matmul": _matmul,
    "asarray": _asarray,
    "astype": lambda array, dtype, copy=True: _astype(array, dtype, copy),
    "full": _full,
    "empty": lambda shape, dtype, device: _full(shape, 0, dtype),
    "zeros": lambda shape, dtype, device: _full(shape, 0, dtype),
    "zeros_like": lambda a: _full(a.shape, 0, a.dtype),
    "ones_like": lambda a: _full(a.shape, 1, a.dtype),
    "eye": lambda size, dtype, device: _astype(np.eye(size), dtype),
}
_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
_OPERATORS |= {"and": "logical_and", "or": "logical_or"}
for _name in _OPERATORS:
    # Python would otherwise rebind the name, and leave other views of the array unchanged.
    setattr(Symbols, f"__i{_name}__", refusing("an update in place"))
_OPERATORS |= {"lt": "less", "le": "less_equal"}
_MIRRORED = {{"lt": "gt", "le": "ge"}.get(name, f"r{name}"): op for name, op in _OPERATORS.items()}
_OPERATORS |= {"eq": "equal", "ne": "not_equal", "neg": "negative", "invert": "logical_not"}
for _name, _op in _OPERATORS.items():
    setattr(Symbols, f"__{_name}__", functools.partialmethod(lambda *a, op: _each(op, *a), op=_op))
for _name, _op in _MIRRORED.items():
    setattr(Symbols, f"__{_name}__", lambda a, b, op=_op: _each(op, b, a))
for _name, _method in (("pow", _power), ("matmul", _matmul)):
    setattr(Symbols, f"__{_name}__", _method)
for _name in ("floordiv", "mod", "xor", "rpow"):
    setattr(Symbols, f"__{_name}__", refusing(f"the operator {_name}"))


class SymbolNamespace(Namespace):
    """The `xp` of a trace."""

    many_matrices = 1

    def __init__(self) -> None:
        diagonal = _rearranging(functools.partial(np.diagonal, axis1=-2, axis2=-1))
        factoring = refusing("a library's factorization")
        self.linalg = SimpleNamespace(diagonal=diagonal, cholesky=factoring, inv=factoring)
        vars(self).update(_LIBRARY)

    def __getattr__(self, name: str) -> Any:
        refusing(f"xp.{name}")()
