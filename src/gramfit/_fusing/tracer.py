"""A backend whose batch is one problem, and whose tile is one row."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._basis.gram_plan import ProductPlan, all_products
from gramfit._devices import Backend
from gramfit._fusing.arguments import Field, OperandSignature, RowsSignature, Source
from gramfit._fusing.graph import NEUTRAL, Graph, Node, Scalar, UntraceableError, check_size
from gramfit._fusing.symbols import SymbolNamespace, Symbols, refusing
from gramfit._passes.operand import Operand, View, features_from_columns
from gramfit._passes.records import map_fields
from gramfit._passes.rows import Rows, Tile
from gramfit._types import Array, Indices, Selection

MOST_SUMS = 120
"""A kernel keeps up to this many sums as separate variables, and can go on to compute with them."""
# Once the terms lie in a tile, longer lists of sums than this are quicker to take from there.
_MOST_SUMS_BESIDE_A_TILE = 16
_MOST_PRODUCTS = 600_000


class _RowCount:
    """Stands for the number of rows, which one kernel must serve whatever it is. It is not 0."""

    __index__ = __float__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = refusing("the row count")
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __index__
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __array__ = __index__
    dtype = property(__index__)


class ProductSums:
    """Stands for many sums of products over the rows. They can only be returned."""

    __array__ = __getitem__ = __getattr__ = refusing(f"over {MOST_SUMS} sums in further arithmetic")
    __add__ = __sub__ = __mul__ = __truediv__ = __neg__ = __array__

    def __init__(self, left: Symbols, right: Symbols, plan: ProductPlan, loop: int) -> None:
        self.left: list[Scalar] = left.values.ravel().tolist()
        self.right: list[Scalar] = right.values.ravel().tolist()
        self.plan, self.loop = plan, loop


class _TracedOperand(Operand):
    def __init__(self, signature: OperandSignature, tracer: Tracer) -> None:
        self.signature, self.source = signature, tracer
        self.has_features = signature.n_features is not None
        self.n_features = signature.n_features or 0
        self.n_rows, self.count = _RowCount(), 1  # type: ignore[assignment]

    def read(self, ids: Selection, rows: slice | Indices, bk: Backend) -> Array:
        assert isinstance(bk, Tracer)
        columns = [column for source in self.signature.sources for column in bk.loaded(source)]
        if self.signature.codes:
            codes = [field and bk.symbols_for(field)[..., None] for field in self.signature.codes]
            row = features_from_columns(columns, codes, bk)
        else:
            row = bk.xp.stack(columns) if columns else bk.empty((0, 1, 1))
        return bk.xp.permute_dims(row, (1, 2, 0)) if self.has_features else row[0, ...]


class Tracer(Backend):
    """Records what a function computes."""

    def __init__(self) -> None:
        super().__init__("tracer", SymbolNamespace(), None)
        self.tracer, self.graph = self, Graph()
        self.loops: list[RowsSignature] = []
        self._signatures: dict[Operand, RowsSignature] = {}
        self._room_for_sums = MOST_SUMS

    def _has(self, dtype: Any) -> bool:
        return True

    def to_numpy(self, array: Array) -> Any:
        """Refuse, as a kernel cannot wait for the host."""
        raise UntraceableError("it reads a value back to the host")

    def symbols_for(self, form: Any) -> Any:
        """Return what stands for an argument with this signature."""
        if isinstance(form, Field):
            facts = {"varies": form.varies, "is_truth": form.dtype == bool}
            check_size(size := math.prod(form.lead))
            nodes = [self.graph.node("field", form, k, **facts) for k in range(size)]
            return Symbols(np.array(nodes, object).reshape(*form.lead, 1), form.dtype)
        if not isinstance(form, RowsSignature):
            return self if isinstance(form, Backend) else form
        x, y, w, *masks = (
            View(_TracedOperand(each, self), range(1)) if each else None for each in form.operands
        )
        assert x is not None
        self._signatures[x.operand] = form
        options: Any = {
            "gaps": form.gaps,
            "unit_weights": form.unit_weights,
            "fits_ones": form.fits_ones,
        }
        return Rows(self, 1, x.operand.n_rows, x, y, w, tuple(filter(None, masks)), **options)

    def loaded(self, source: Source) -> list[Symbols]:
        """Return each of a source's columns in the current row: (1, 1)."""
        loop, dtype = len(self.loops) - 1, bool if source.dtype == bool else float
        facts = {"loop": loop, "varies": source.varies or self.loops[loop].is_ordered}
        return [
            Symbols(
                [[self.graph.node("load", source, j, loop, is_truth=dtype is bool, **facts)]], dtype
            )
            for j in range(source.n_columns)
        ]

    def any_row(self, rows: Rows) -> Tile:
        """Start a loop over rows, and return the tile that stands for each."""
        if self.graph.open_loop is not None:
            raise UntraceableError("it starts a pass over the rows inside another")
        self.graph.open_loop, self._room_for_sums = len(self.loops), MOST_SUMS
        self.loops.append(self._signatures[rows.x.operand])
        return rows.read(range(1), range(1))

    def sum_products(self, left: Symbols, right: Symbols, plan: ProductPlan | None) -> Any:
        """Record the products that a plan lists. `_sums/products.py` defines them."""
        sizes = left.shape[0], right.shape[0]
        if (len(plan.distinct) if plan else math.prod(sizes) // 2) > _MOST_PRODUCTS:
            raise UntraceableError("it has so many sums that BLAS is faster")
        plan = plan or all_products(*sizes, symmetric=left is right)
        if len(plan.distinct) > self._room_for_sums:
            self._room_for_sums = _MOST_SUMS_BESIDE_A_TILE
            return ProductSums(self.floats(left), self.floats(right), plan, len(self.loops) - 1)
        first, second = plan.distinct_pairs
        products = self.xp.multiply(left[first, :, 0], right[second, :, 0])
        return products[plan.among_distinct.reshape(plan.layout.shape)]

    def over_rows(self, record: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """End the loop, and return what combining `record` for all its rows gives."""
        loop, graph = len(self.loops) - 1, self.graph
        # Combining two unknowns shows which operation each field takes.
        unknowns = [graph.node("unknown", k) for k in range(2)]
        a, b = (Symbols([node], float) for node in unknowns)
        probes = combine(map_fields(lambda _: a, record), map_fields(lambda _: b, record))

        def reduced(field: Any, probe: Symbols) -> Any:
            op, is_products = probe.values[0].op, isinstance(field, ProductSums)
            if probe.values[0].inputs != unknowns or op not in (
                ["add"] if is_products else NEUTRAL
            ):
                raise UntraceableError("it combines rows by other than a sum, minimum or maximum")
            if is_products:
                return field
            if field.dtype not in (np.float64, np.int64):
                raise UntraceableError(f"it reduces {field.dtype} over the rows")

            def total(value: Scalar) -> Node:
                varies = getattr(value, "varies", False) or self.loops[loop].is_ordered
                return graph.node(
                    "reduce", op, value, loop, loop=None, loops_before=loop + 1, varies=varies
                )

            return Symbols(np.frompyfunc(total, 1, 1)(field.values), field.dtype)

        totals = map_fields(reduced, record, probes)
        graph.open_loop = None
        return totals
