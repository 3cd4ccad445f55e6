"""Device arrays, and the functions on them."""

import collections
import math

import numpy as np

from support.stand_in.cuda import Device

counts = collections.Counter()
"""Launches, waits, uploads, overlap copies and factorizations, and the bytes moved each way."""

# Some of the exponents at which CUDA's pow(2, n) is one unit in the last place too low.
_INEXACT_POWERS = [-67, -60, -57, -52, -32, -19, -17, -14, -12, -9, -4, 11, 21, 29, 31, 39, 44, 54]


def unwrapped(value):
    """Return what NumPy should work on. Host arrays are refused, as CuPy's kernels refuse them."""
    if isinstance(value, ndarray):
        return value.values
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(unwrapped, value)) if type(value) in (list, tuple) else value


def _bytes(value):
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    if not isinstance(value, np.ndarray):
        return 0
    lengths = (n for n, stride in zip(value.shape, value.strides, strict=True) if stride)
    return value.itemsize * math.prod(lengths)


def launched(result, *reads, order="C"):
    """Count one kernel, and return its result in new memory."""
    result = np.array(result, order=order)
    counts.update(launches=1, bytes=_bytes([result, *reads]))
    return ndarray(result)


def _kernel(function):
    def call(*args, **options):
        args, options = unwrapped(args), {k: unwrapped(v) for k, v in options.items()}
        with np.errstate(all="ignore"):
            return launched(function(*args, **options), args)

    return call


def _ufunc(function):
    kernel = _kernel(function)

    def call(*args, out=None):
        if out is None:
            return kernel(*args)
        if any(isinstance(a, list | tuple) for a in args):
            raise TypeError("Unsupported type <class 'list'>")
        for a in args:
            if (
                isinstance(a, ndarray)
                and a is not out
                and np.may_share_memory(a.values, out.values)
            ):
                counts.update(overlap_copies=1, launches=1, bytes=2 * a.nbytes)
        np.copyto(out.values, kernel(*args).values, casting="same_kind")
        return out

    return call


def _view(function):
    def call(array, *args, **options):
        result = function(array.values, *args, **options)
        is_view = not result.size or np.may_share_memory(result, array.values)
        return ndarray(result) if is_view else launched(result, array.values)

    return call


def _power(base, exponent):
    exact = np.power(base, exponent)
    if exact.dtype != np.float64:
        return exact
    return np.where((base == 2) & np.isin(exponent, _INEXACT_POWERS), np.nextafter(exact, 0), exact)


def _matmul(a, b):
    """Stacks are made contiguous first, and so are plain matrices that are strided."""
    for operand in (unwrapped(a), unwrapped(b)):
        if not (operand.flags.forc if a.ndim == b.ndim == 2 else operand.flags.c_contiguous):
            counts.update(launches=1, bytes=2 * operand.nbytes)
    return _kernel(np.matmul)(a, b)


def _asarray(data, dtype=None):
    if isinstance(data, ndarray):
        return data if dtype is None else data.astype(dtype, copy=False)
    host = np.asarray(data, dtype)
    counts.update(uploads=1, uploaded=host.nbytes)
    return ndarray(host.astype(host.dtype.newbyteorder("="), "F" if host.flags.fnc else "C"))


def _nonzero(array):
    counts.update(waits=1)
    return tuple(launched(places, array.values) for places in np.nonzero(array.values))


def _empty(shape, dtype=float):
    # Memory from the pool holds anything, so a read before a write must show.
    return ndarray(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 1, dtype))


def _key(key):
    """Index arrays may come from the host. A mask makes the device report its count."""
    parts = [
        k.values if isinstance(k, ndarray) else k for k in (key if type(key) is tuple else [key])
    ]
    arrays = [k for k in parts if isinstance(k, np.ndarray | list)]
    counts.update(waits=sum(np.asarray(k).dtype == bool for k in arrays))
    return (*parts, *[...] * (not any(k is ... for k in parts))), bool(arrays)


class ndarray:
    __module__, __hash__, __array_priority__, __array_ufunc__ = "cupy", None, 100, None
    device = Device(0)

    def __init__(self, values):
        if values.dtype.char not in "?bhilqBHILQefdFD":
            raise ValueError(f"Unsupported dtype {values.dtype}")
        self.values = values

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "strides", "nbytes", "itemsize", "flags"):
            return getattr(self.values, name)
        if name in ("T", "mT"):
            return ndarray(getattr(self.values, name))
        if name in ("reshape", "transpose", "view", "ravel"):
            return lambda *args: _view(getattr(np.ndarray, name))(self, *args)
        if name in (*_REDUCTIONS, "copy"):
            return lambda *args, **options: FUNCTIONS[name](self, *args, **options)
        raise AttributeError(name)

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, function, types, args, options):
        return FUNCTIONS[function.__name__](*args, **options)

    def __len__(self):
        return len(self.values)

    def __reduce__(self):
        return ndarray, (self.get(),)

    def __getitem__(self, key):
        key, gathers = _key(key)
        part = self.values[key]
        return launched(part, part) if gathers else ndarray(part)

    def __setitem__(self, key, value):
        key, _ = _key(key)
        with np.errstate(all="ignore"):
            self.values[key] = unwrapped(value)
        counts.update(launches=1, bytes=_bytes([self.values[key], unwrapped(value)]))

    def astype(self, dtype, copy=True):
        if self.dtype == dtype and not copy:
            return self
        with np.errstate(all="ignore"):
            return launched(self.values.astype(dtype), self.values, order="K")

    def get(self):
        counts.update(waits=1, downloaded=self.nbytes)
        return self.values.copy()

    def set(self, host, stream=None):
        assert (host.shape, host.dtype, self.flags.forc) == (self.shape, self.dtype, True)
        counts.update(uploads=1, uploaded=host.nbytes)
        self.values[...] = host

    __matmul__ = _matmul


_UFUNCS = """abs add bitwise_and bitwise_or ceil divide equal exp expm1 floor greater greater_equal
    hypot invert isfinite isinf isnan less less_equal log log1p log2 maximum minimum multiply
    negative not_equal sign sqrt square subtract""".split()  # noqa: SIM905
_REDUCTIONS = ["all", "any", "argmax", "max", "mean", "min", "sum"]
_KERNELS = """arange argsort searchsorted unique
    concatenate copy cumsum eye full full_like ones ones_like round sort stack take
    take_along_axis tile tril triu where zeros zeros_like""".split()  # noqa: SIM905
_VIEWS = ["broadcast_to", "diagonal", "expand_dims", "flip", "moveaxis", "reshape", "transpose"]
CONSTANTS = """bool_ complex64 complex128 complexfloating dtype finfo float16 float32 float64
    floating iinfo inf int8 int16 int32 int64 integer intp issubdtype nan number signedinteger
    uint8 uint16 uint32 uint64 unsignedinteger""".split()  # noqa: SIM905

FUNCTIONS = {
    **{name: _ufunc(getattr(np, name)) for name in _UFUNCS},
    **{name: _kernel(getattr(np, name)) for name in _REDUCTIONS + _KERNELS},
    **{name: _view(getattr(np, name)) for name in _VIEWS},
    "power": _ufunc(_power),
    "matmul": _matmul,
    "asarray": _asarray,
    "nonzero": _nonzero,
    "broadcast_arrays": lambda *parts: [*map(ndarray, np.broadcast_arrays(*unwrapped(parts)))],
    "asnumpy": lambda array: array.get() if isinstance(array, ndarray) else np.asarray(array),
    "empty": _empty,
    "empty_like": lambda like, dtype: ndarray(np.full_like(like.values, np.nan, dtype)),
    "shape": lambda array: array.shape,
    "ndim": lambda array: array.ndim,
    "result_type": lambda *given: np.result_type(*unwrapped(given)),
}

_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
_ARITHMETIC |= {"pow": "power", "and": "bitwise_and", "or": "bitwise_or"}
for _operator, _name in _ARITHMETIC.items():
    _function = FUNCTIONS[_name]
    setattr(ndarray, f"__{_operator}__", _function)
    setattr(ndarray, f"__r{_operator}__", lambda a, b, f=_function: f(b, a))
    setattr(ndarray, f"__i{_operator}__", lambda a, b, f=_function: f(a, b, out=a))
_OTHERS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_OTHERS |= {"ge": "greater_equal", "neg": "negative", "invert": "invert", "abs": "abs"}
for _operator, _name in _OTHERS.items():
    setattr(ndarray, f"__{_operator}__", FUNCTIONS[_name])
for _kind in (bool, int, float, repr, str, format):
    setattr(ndarray, f"__{_kind.__name__}__", lambda a, *rest, kind=_kind: kind(a.get(), *rest))
