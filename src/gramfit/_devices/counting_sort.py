"""A stable counting sort of rows by small codes, compiled and in threads. NumPy has none."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._devices import llvm
from gramfit._types import Indices

# For each row, this adds 1 to the counter of its code. The second pass also writes the row's
# number at the place that the counter held.
_PASS = """
define void @kernel(ptr %parameters, i64 %first, i64 %last, ptr noalias %counters) nounwind {{
entry:
  %codes = load ptr, ptr %parameters
  %second = getelementptr ptr, ptr %parameters, i64 1
  %order = load ptr, ptr %second
  br label %loop
loop:
  %row = phi i64 [%first, %entry], [%next, %loop]
  %of_row = getelementptr i64, ptr %codes, i64 %row
  %code = load i64, ptr %of_row, align 1
  %counter = getelementptr i64, ptr %counters, i64 %code
  %count = load i64, ptr %counter
  %more = add i64 %count, 1
  store i64 %more, ptr %counter
  %place = getelementptr i64, ptr %order, i64 %count
  {}
  %next = add i64 %row, 1
  %goes_on = icmp slt i64 %next, %last
  br i1 %goes_on, label %loop, label %end
end:
  ret void
}}
"""
_COUNT, _PLACE = _PASS.format(""), _PASS.format("store i64 %row, ptr %place")
# These spare counters keep threads off each other's cache lines.
_PADDING = 16


def order_by_code(
    codes: Indices,
    n_codes: int,
    processor: llvm.Processor,
    n_threads: int,
    each: Callable[..., Any],
) -> tuple[Indices, Indices]:
    """Sort rows by codes from -1 up, and count the rows of each. `each` maps in threads."""
    codes, order = np.ascontiguousarray(codes, np.int64), np.empty(len(codes), np.int64)
    n_shares = min(n_threads, len(codes))
    ends = [len(codes) * k // n_shares for k in range(n_shares + 1)]
    parameters = np.array([codes.ctypes.data, order.ctypes.data], np.int64)

    def run(source: str, counters: Indices) -> None:
        kernel = llvm.compile_kernel(source, processor)
        each(
            lambda k: kernel(parameters.ctypes.data, *ends[k : k + 2], counters[k, 1:].ctypes.data),
            range(n_shares),
        )

    run(_COUNT, counts := np.zeros((n_shares, 1 + n_codes + _PADDING), np.int64))
    run(_PLACE, np.ascontiguousarray(counts.T.cumsum().reshape(counts.T.shape).T - counts))
    return order, counts.sum(axis=0)[: 1 + n_codes]
