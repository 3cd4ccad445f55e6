"""Arrays of symbols, and the part of the Array API that they support."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from gramfit._devices import Namespace
from gramfit._fusing.graph import MOST_TRACED, Scalar, UntraceableError, computed

# Each step of a sum waits for the last, so a long one is taken as several that can overlap.
_CHAINS = 4


class Symbols:
    """An array whose values are nodes or constants."""

    device = None
    memory_order: tuple[int, ...] | None = None
    """That of the axes (outputs, problems, rows), if this is a result for each row."""

    def __init__(self, values: Any, dtype: Any) -> None:
        self.values, self.dtype = np.asarray(values, object), np.dtype(dtype)
        self.shape, self.ndim = self.values.shape, self.values.ndim

    def __getitem__(self, key: Any) -> "Symbols":
        return Symbols(self.values[key], self.dtype)

    def __setitem__(self, key: Any, values: Any) -> None:
        self.values[key] = _astype(values, self.dtype).values

    def __bool__(self) -> bool:
        raise UntraceableError

    @property
    def T(self) -> "Symbols":
        """The transpose."""
        return Symbols(self.values.T, self.dtype)

    @property
    def mT(self) -> "Symbols":
        """The transpose of each matrix."""
        return Symbols(self.values.mT, self.dtype)


def _asarray(values: Any, **_: Any) -> Symbols:
    if isinstance(values, Symbols):
        return values
    array = np.asarray(values)
    return Symbols(array if array.dtype == bool else array.astype(float), array.dtype)


def _astype(array: Any, dtype: Any, copy: bool = False) -> Symbols:
    array, dtype = _asarray(array), np.dtype(dtype)
    if (array.dtype == bool) == (dtype.kind == "b"):
        return Symbols(array.values, dtype)
    return _astype(array != 0 if dtype.kind == "b" else _each("where", array, 1.0, 0.0), dtype)


def _scalar_function(op: str, n_args: int) -> Any:
    return np.frompyfunc(functools.partial(computed, op), n_args, 1, identity=None)


def _each(op: str, *args: Any) -> Symbols:
    """Apply a NumPy function to each element, with NumPy's rules for types."""
    like = [np.ones(1, a.dtype) if isinstance(a, Symbols) else a for a in args]
    if not op.startswith("logical") and op != "where":
        args = tuple(_astype(arg, float) for arg in args)
    values = _scalar_function(op, len(args))(*(_asarray(arg).values for arg in args))
    return Symbols(values, getattr(np, op)(*like).dtype)


def _reduced(op: str, start: Scalar, array: Symbols, axis: Any = None, **options: Any) -> Symbols:
    reduce, keepdims = _scalar_function(op, 2).reduce, options.get("keepdims", False)
    values = array.values
    if isinstance(axis, int) and values.shape[axis] > 2 * _CHAINS:
        chains = (np.moveaxis(values, axis, 0)[k::_CHAINS] for k in range(_CHAINS))
        values = np.concatenate([reduce(c, 0, keepdims=True, initial=start) for c in chains])
        values = np.moveaxis(values, 0, axis)
    return Symbols(reduce(values, axis, keepdims=keepdims, initial=start), array.dtype)


def _matmul(a: Symbols, b: Symbols) -> Symbols:
    if b.ndim == 1:
        return _matmul(a, b[:, None])[..., 0]
    if a.values.size * b.shape[-1] > MOST_TRACED:
        raise UntraceableError
    return _reduced("add", 0.0, _each("multiply", a[..., None], b[..., None, :, :]), -2)


def _full(shape: tuple[int, ...], value: float, dtype: Any, device: None = None) -> Symbols:
    if math.prod(shape) > MOST_TRACED:
        raise UntraceableError
    return _astype(np.full(shape, value, dtype), dtype)


def _rearranging(function: Callable[..., Any]) -> Callable[..., Symbols]:
    return lambda a, *args, **options: Symbols(function(a.values, *args, **options), a.dtype)


def _joining(function: Callable[..., Any]) -> Callable[..., Symbols]:
    return lambda parts, axis=0: Symbols(function([p.values for p in parts], axis), parts[0].dtype)


def _power(array: Symbols, exponent: float) -> Symbols:
    if exponent != 2:
        raise UntraceableError
    return _each("multiply", array, array)


_ELEMENTWISE = ("add", "subtract", "multiply", "divide", "minimum", "maximum", "sqrt", "abs")
_LIBRARY: dict[str, Any] = {
    **{op: functools.partial(_each, op) for op in (*_ELEMENTWISE, "where", "log")},
    **{name: getattr(np, name) for name in ("bool", "int8", "int64", "float64", "inf")},
    **{f.__name__: _rearranging(f) for f in (np.reshape, np.moveaxis, np.broadcast_to)},
    "permute_dims": _rearranging(np.transpose),
    "triu": lambda a: _each("where", np.triu(np.ones(a.shape[-2:], bool)), a, 0.0),
    "take": lambda a, at, axis=0: Symbols(a.values.take(at.values.astype(int), axis), a.dtype),
    "concat": _joining(np.concatenate),
    "stack": _joining(np.stack),
    "isnan": lambda a: a != a,
    "isfinite": lambda a: _each("less", _each("abs", a), np.inf),
    "sum": functools.partial(_reduced, "add", 0.0),
    "min": functools.partial(_reduced, "minimum", np.inf),
    "max": functools.partial(_reduced, "maximum", -np.inf),
    "all": functools.partial(_reduced, "logical_and", True),
    "any": functools.partial(_reduced, "logical_or", False),
    "matmul": _matmul,
    "asarray": _asarray,
    "astype": _astype,
    "full": _full,
    "empty": lambda shape, dtype, device: _full(shape, 0, dtype),
    "zeros": lambda shape, dtype, device: _full(shape, 0, dtype),
    "zeros_like": lambda a: _full(a.shape, 0, a.dtype),
    "ones_like": lambda a: _full(a.shape, 1, a.dtype),
    "eye": lambda size, dtype, device: _astype(np.eye(size), dtype),
}

_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
_OPERATORS |= {"and": "logical_and", "or": "logical_or", "lt": "less", "le": "less_equal"}
_MIRRORED = {{"lt": "gt", "le": "ge"}.get(name, f"r{name}"): op for name, op in _OPERATORS.items()}
_OPERATORS |= {"eq": "equal", "ne": "not_equal", "neg": "negative", "invert": "logical_not"}
for _name, _op in _OPERATORS.items():
    setattr(Symbols, f"__{_name}__", functools.partialmethod(lambda *a, op: _each(op, *a), op=_op))
for _name, _op in _MIRRORED.items():
    setattr(Symbols, f"__{_name}__", lambda a, b, op=_op: _each(op, b, a))
for _name, _method in (("pow", _power), ("matmul", _matmul)):
    setattr(Symbols, f"__{_name}__", _method)


def _too_large(_: Symbols) -> None:
    raise UntraceableError


class SymbolNamespace(Namespace):
    """The `xp` of a trace."""

    many_matrices = 1

    def __init__(self) -> None:
        diagonal = _rearranging(functools.partial(np.diagonal, axis1=-2, axis2=-1))
        self.linalg = SimpleNamespace(diagonal=diagonal, cholesky=_too_large, inv=_too_large)
        vars(self).update(_LIBRARY)

    def __getattr__(self, name: str) -> Any:
        raise UntraceableError(name)
