"""A backend whose batch is one problem, and whose tile is one row."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._devices import Backend
from gramfit._fusing.arguments import Field, RowsForm, Source
from gramfit._fusing.graph import NEUTRAL, Graph, Node, Scalar, UntraceableError
from gramfit._fusing.symbols import SymbolNamespace, Symbols
from gramfit._passes.operand import Operand, View
from gramfit._passes.records import map_fields
from gramfit._passes.rows import Rows, Tile
from gramfit._types import Array, Indices, Selection


class _TracedOperand(Operand):
    def __init__(self, form: Source, tracer: "Tracer") -> None:
        self.form, self.source = form, tracer
        self.has_features, self.n_features = form.n_features is not None, form.n_features or 0
        self.n_rows = self.count = 1

    def read(self, ids: Selection, rows: slice | Indices, bk: Backend) -> Array:
        assert isinstance(bk, Tracer)
        form, loop = self.form, len(bk.loops) - 1
        facts = {"loop": loop, "varies": form.varies or bk.loops[loop].is_ordered}
        values = [
            bk.graph.node("load", form, j, loop, is_truth=form.dtype == bool, **facts)
            for j in range(self.n_features if self.has_features else 1)
        ]
        row = Symbols(values, form.dtype or float)
        return row[None, None, :] if self.has_features else row[None, :]


class Tracer(Backend):
    """Records what a function computes."""

    def __init__(self) -> None:
        super().__init__("tracer", SymbolNamespace(), None)
        self.tracer, self.graph = self, Graph()
        self.loops: list[RowsForm] = []
        self._forms: dict[Operand, RowsForm] = {}

    def _has(self, dtype: Any) -> bool:
        return True

    def to_numpy(self, array: Array) -> Any:
        """Refuse, as a kernel cannot wait for the host."""
        raise UntraceableError

    def symbols_for(self, form: Any) -> Any:
        """Return what stands for an argument of this form."""
        if isinstance(form, Field):
            facts = {"varies": form.varies, "is_truth": form.dtype == bool}
            size = math.prod(form.lead)
            nodes = [self.graph.node("field", form, k, **facts) for k in range(size)]
            return Symbols(np.array(nodes, object).reshape(*form.lead, 1), form.dtype)
        if not isinstance(form, RowsForm):
            return self if isinstance(form, Backend) else form
        x, y, w, *masks = (
            View(_TracedOperand(s, self), range(1)) if s else None for s in form.sources
        )
        assert x is not None
        self._forms[x.operand] = form
        options = {"gaps": form.gaps, "evenly": form.evenly, "fits_ones": form.fits_ones}
        return Rows(self, 1, 1, x, y, w, tuple(filter(None, masks)), **options)  # type: ignore[arg-type]

    def any_row(self, rows: Rows) -> Tile:
        """Start a loop over rows, and return the tile that stands for each."""
        self.loops.append(self._forms[rows.x.operand])
        return rows.read(range(1), range(1))

    def over_rows(self, record: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """End the loop, and return what combining `record` for all its rows gives."""
        loop, graph = len(self.loops) - 1, self.graph
        # Combining two unknowns shows which operation each field takes.
        a, b = (Symbols([graph.node("unknown", k)], float) for k in range(2))
        probes = combine(map_fields(lambda _: a, record), map_fields(lambda _: b, record))

        def reduced(field: Symbols, probe: Symbols) -> Symbols:
            if (op := probe.values[0].op) not in NEUTRAL:
                raise UntraceableError

            def total(value: Scalar) -> Node:
                varies = getattr(value, "varies", False) or self.loops[loop].is_ordered
                return graph.node(
                    "reduce", op, value, loop, loop=None, loops_before=loop + 1, varies=varies
                )

            return Symbols(np.frompyfunc(total, 1, 1)(field.values), field.dtype)

        return map_fields(reduced, record, probes)
