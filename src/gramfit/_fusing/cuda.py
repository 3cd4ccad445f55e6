"""Programs as CUDA C. A thread takes one lane of one problem, and shares nothing with others."""

from typing import Any, ClassVar

import numpy as np

from gramfit._devices.cuda_source import FLOAT32_CONVERSIONS
from gramfit._fusing.graph import Node, Scalar
from gramfit._fusing.printing import Printer, indented

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_PRELUDE = """\
typedef long long Index;
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)
#define UNDEFINED __longlong_as_double(0x7ff8000000000000LL)
#define choose(condition, a, b) ((condition) ? (a) : (b))
#define accumulate(a, b) ((a) + (b))
#define plus accumulate
#define quotient(a, b) ((a) / (b))
static __device__ double minimum(double a, double b) { return a < b || a != a ? a : b; }
static __device__ double maximum(double a, double b) { return a > b || a != a ? a : b; }
"""


def _c_type(dtype: Any) -> str:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


class CudaPrinter(Printer):
    """CUDA C."""

    constants: ClassVar = {"True": "true", "False": "false", "inf": "INFINITE", "nan": "UNDEFINED"}

    @property
    def _takes_steps(self) -> bool:
        return "n_steps" not in self.known

    def let(self, name: str, value: str, kind: str = "float") -> str:
        return f"{ {'float': 'double', 'int': 'Index'}.get(kind, kind) } {name} = {value}"

    def converted(self, value: str, dtype: Any) -> str:
        return f"to_float32({value})" if dtype == np.float32 else f"({_c_type(dtype)})({value})"

    def loaded(self, name: str, dtype: Any, place: str) -> str:
        if dtype == np.float32:
            return f"to_float64({name}[{place}])"
        return super().loaded(name, dtype, place)

    def for_rows(self, body: list[str]) -> list[str]:
        # With one row to a thread, a loop would only tempt the compiler to hoist every coefficient.
        if self.program.fills and self.program.splits:
            return ["if (start < stop) {", "    Index i = start", *indented(body), "}"]
        return ["for (Index i = start; i < stop; i += row_gap) {", *indented(body), "}"]

    def text(self, value: Scalar) -> str:
        if isinstance(value, Node) and value.op == "field":
            field, entry = value.args
            if field.by_value:
                return str(field.name)
            return self.loaded(field.name, field.dtype, self.place_in(field.name, entry))
        return super().text(value)

    def body(self) -> list[str]:
        program, lines = self.program, ["Index share, start, stop"]
        for loop in range(len(program.loops) + 1):
            lines += map(self.defined, program.before(loop))
            lines += self.row_loop(loop) if loop < len(program.loops) else []
        for output in program.outputs:
            lines += self.stored(output, "lane") if output.loop is None else []
        if self._takes_steps:
            lines = ["for (; lane < n_steps; lane++) {", *indented(lines), "}"]
        return [
            "Index item = blockIdx.x * (Index)blockDim.x + threadIdx.x",
            "if (item >= n_problems * n_lanes) return",
            # Neighbouring threads should read neighbouring memory.
            "Index b = problems_lie_together ? item % n_problems : item / n_lanes",
            "Index lane = problems_lie_together ? item / n_problems : item % n_lanes",
            *lines,
        ]

    def _declared(self, name: str, value: Any) -> str:
        if np.isscalar(value):
            return f"{'double' if isinstance(value, float) else 'Index'} {name}"
        is_output = any(name == output.name for output in self.program.outputs)
        # A step reads the state that the one before it wrote, so those two arrays overlap.
        may_overlap = self.known.get("lane_rows") != 0 or self._takes_steps
        pointer = "*" if may_overlap else "*__restrict__ "
        return f"{'const ' * (not is_output)}{_c_type(value.dtype)} {pointer}{name}"

    def source(self, body: list[str], parameters: dict[str, Any]) -> str:
        declared = ", ".join(self._declared(*parameter) for parameter in parameters.items())
        statements = (line if line.endswith(("{", "}")) else f"{line};" for line in body)
        head = f'extern "C" __global__ void kernel({declared}) {{'
        return "\n".join([FLOAT32_CONVERSIONS, _PRELUDE, head, *indented(statements), "}", ""])
