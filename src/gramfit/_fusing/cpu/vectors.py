"""Vectors of float64 in LLVM IR: arithmetic, shuffles, and conversion from other types."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gramfit._fusing.cpu.builder import Function

_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {"less": "olt", "less_equal": "ole", "equal": "oeq", "not_equal": "une"}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "trunc": "trunc"}
_BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD


def element_type(dtype: Any) -> str:
    """Return LLVM's name for a NumPy type."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return f"i{8 * dtype.itemsize}"


class Vectors:
    """Adds operations on vectors of one width to a function."""

    def __init__(self, function: Function, width: int) -> None:
        self.function, self.width, self._let = function, width, function.let
        self.kind, self.truth = self.of("double"), self.of("i1")

    def of(self, element: str, width: int = 0) -> str:
        """Return the type of a vector."""
        return f"<{width or self.width} x {element}>"

    def constant(self, value: float | bool) -> str:
        """Return a vector that holds one value throughout."""
        if isinstance(value, bool):
            return f"splat (i1 {str(value).lower()})"
        return f"splat (double 0x{struct.pack('>d', value).hex()})"

    def splat(self, value: Any, element: str = "double") -> str:
        """Repeat a scalar."""
        kind = self.of(element)
        first = self._let(f"insertelement {kind} poison, {element} {value}, i32 0")
        return self.shuffle(first, first, [0] * self.width, kind)

    def shuffle(self, a: str, b: str, places: Iterable[int], kind: str = "") -> str:
        """Pick elements from two vectors, which are counted as one."""
        listed, kind = [f"i32 {place}" for place in places], kind or self.kind
        mask = f"<{len(listed)} x i32> <{', '.join(listed)}>"
        return self._let(f"shufflevector {kind} {a}, {kind} {b}, {mask}")

    def select(self, condition: str, a: str, b: str, kind: str = "") -> str:
        """Take `a` where the condition holds, and `b` elsewhere."""
        kind = kind or self.kind
        return self._let(f"select {self.truth} {condition}, {kind} {a}, {kind} {b}")

    def to_number(self, truth: str) -> str:
        """Turn truth values into 0 and 1."""
        return self.select(truth, self.constant(1.0), self.constant(0.0))

    def to_truth(self, number: str) -> str:
        """Tell which numbers are not 0."""
        return self.apply("not_equal", number, self.constant(0.0))

    def apply(self, op: str, a: str, b: str = "") -> str:
        """Apply one of the graph's operations, other than "where"."""
        kind, let = self.kind, self._let
        if op in _ARITHMETIC:
            # A product and a sum may be fused. Any other reordering would undo the centring.
            return let(f"{_ARITHMETIC[op]} contract {kind} {a}, {b}")
        if op in _COMPARISONS:
            return let(f"fcmp {_COMPARISONS[op]} {kind} {a}, {b}")
        if op in _INTRINSICS:
            return let(f"call {kind} @llvm.{_INTRINSICS[op]}.v{self.width}f64({kind} {a})")
        if op in ("minimum", "maximum"):
            wins = self.apply("less", *((a, b) if op == "minimum" else (b, a)))
            return self.select(self.apply("not_equal", a, a), a, self.select(wins, a, b))
        if op in ("logical_and", "logical_or"):
            return let(f"{op.removeprefix('logical_')} {self.truth} {a}, {b}")
        others = {
            "logical_not": lambda: let(f"xor {self.truth} {a}, {self.constant(True)}"),
            "negative": lambda: let(f"fneg {kind} {a}"),
            "float32": lambda: self.widened(self.narrowed(a, np.float32), np.float32),
            "log": lambda: self._log(a),
        }
        return others[op]()

    def _log(self, x: str) -> str:
        """Take logarithms as vectors, which the C library would do one at a time.

        With x = m 2**e, and m within a factor of sqrt(2) of 1, log x = e log 2 + 2 atanh(r) for
        r = (m - 1) / (m + 1). As |r| < 0.172, eleven terms of the series reach 1e-18.
        """
        let, apply, number, whole = self._let, self.apply, self.constant, self.of("i64")
        is_tiny = apply("less", x, number(1e-300))
        normal = apply("multiply", x, self.select(is_tiny, number(2.0**64), number(1.0)))
        bits = let(f"bitcast {self.kind} {normal} to {whole}")
        exponent = let(f"sub {whole} {bits}, splat (i64 {_BITS_OF_ROOT_HALF})")
        exponent = let(f"ashr {whole} {exponent}, splat (i64 52)")
        rest = let(f"sub {whole} {bits}, {let(f'shl {whole} {exponent}, splat (i64 52)')}")
        m = let(f"bitcast {whole} {rest} to {self.kind}")
        r = apply("divide", apply("subtract", m, number(1.0)), apply("add", m, number(1.0)))
        square, series = apply("multiply", r, r), number(2 / 21)
        for odd in range(19, 0, -2):
            series = apply("add", apply("multiply", series, square), number(2 / odd))
        lift = self.select(is_tiny, number(64.0), number(0.0))
        e = apply("subtract", self.widened(exponent, np.int64), lift)
        log = apply("add", apply("multiply", r, series), apply("multiply", e, number(math.log(2))))
        special = self.select(apply("equal", x, number(0.0)), number(-math.inf), number(math.nan))
        log = self.select(apply("less", number(0.0), x), log, special)
        return self.select(apply("equal", x, number(math.inf)), x, log)

    def widened(self, stored: str, dtype: Any) -> str:
        """Convert a vector of a NumPy type to float64."""
        if dtype == np.float64:
            return stored
        cast = {"f": "fpext", "i": "sitofp"}.get(np.dtype(dtype).kind, "uitofp")
        return self._let(f"{cast} {self.of(element_type(dtype))} {stored} to {self.kind}")

    def narrowed(self, value: str, dtype: Any) -> str:
        """Convert float64 to a NumPy type."""
        if dtype == np.float64:
            return value
        cast = {"f": "fptrunc", "i": "fptosi"}.get(np.dtype(dtype).kind, "fptoui")
        kind = self.of(element_type(dtype))
        # LLVM leaves a conversion that is out of range undefined. This makes it merely arbitrary.
        return self._let(f"freeze {kind} {self._let(f'{cast} {self.kind} {value} to {kind}')}")

    def load(self, pointer: str, dtype: Any = np.float64) -> str:
        """Read consecutive values."""
        kind = self.of(element_type(dtype))
        return self.widened(self._let(f"load {kind}, ptr {pointer}, align 1"), dtype)

    def broadcast(self, pointer: str, dtype: Any = np.float64) -> str:
        """Read one value into every element."""
        element = element_type(dtype)
        value = self._let(f"load {element}, ptr {pointer}, align 1")
        return self.widened(self.splat(value, element), dtype)

    def store(self, value: str, pointer: str, dtype: Any = np.float64) -> None:
        """Write consecutive values."""
        kind = self.of(element_type(dtype))
        self.function.do(f"store {kind} {self.narrowed(value, dtype)}, ptr {pointer}, align 1")

    def load_transposed(self, pointers: Sequence[str], count: int, dtype: Any) -> list[str]:
        """Read `count` consecutive values at each element's pointer, as `count` vectors.

        `count` is a power of two, and no more than the width.
        """
        element, length = element_type(dtype), count
        parts = [self._let(f"load {self.of(element, count)}, ptr {p}, align 1") for p in pointers]
        while length < self.width:
            pairs, kind = zip(parts[::2], parts[1::2], strict=True), self.of(element, length)
            parts = [self.shuffle(a, b, range(2 * length), kind) for a, b in pairs]
            length *= 2
        vectors = [self.widened(part, dtype) for part in parts]
        for _ in range(count.bit_length() - 1):
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            halves = [self._even_and_odd(a, b) for a, b in pairs]
            vectors = [half[side] for side in (0, 1) for half in halves]
        return vectors

    def _even_and_odd(self, a: str, b: str) -> list[str]:
        return [self.shuffle(a, b, range(first, 2 * self.width, 2)) for first in (0, 1)]

    def store_transposed(self, vectors: list[str], pointers: Sequence[str], dtype: Any) -> None:
        """Write what `load_transposed` would read."""
        count, width, element = len(vectors), self.width, element_type(dtype)
        zipped = [place for k in range(width) for place in (k, width + k)]
        for _ in range(count.bit_length() - 1):
            vectors = [
                self.shuffle(a, b, places)
                for a, b in zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
                for places in (zipped[:width], zipped[width:])
            ]
        stored = [self.narrowed(vector, dtype) for vector in vectors]
        for k, pointer in enumerate(pointers):
            which, first = divmod(k * count, width)
            part = self.shuffle(
                stored[which], "poison", range(first, first + count), self.of(element)
            )
            self.function.do(f"store {self.of(element, count)} {part}, ptr {pointer}, align 1")

    def reduce_each(self, op: str, vectors: Sequence[str]) -> str:
        """Reduce as many vectors as the width, each to one element of the result."""
        run = 1
        while len(vectors) > 1:
            # Runs of elements alternate between the two vectors, which needs only cheap shuffles.
            low = [k + (self.width - run) * (k // run % 2) for k in range(self.width)]
            vectors = [
                self.apply(op, self.shuffle(a, b, low), self.shuffle(a, b, [k + run for k in low]))
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
            run *= 2
        return vectors[0]

    def between(self, low: Any, high: Any) -> str:
        """Tell which elements have a number from `low` up to `high`."""
        kind = self.of("i64")
        numbers = f"<{', '.join(f'i64 {k}' for k in range(self.width))}>"
        above = self._let(f"icmp sge {kind} {numbers}, {self.splat(low, 'i64')}")
        below = self._let(f"icmp slt {kind} {numbers}, {self.splat(high, 'i64')}")
        return self.apply("logical_and", above, below)
