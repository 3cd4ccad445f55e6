"""The argument X: an array or a frame, matched to a model's columns where there is a model."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gramfit._devices import HOST, Backend, run_within_memory, strides_of
from gramfit._inputs.arrays import Values, as_values
from gramfit._inputs.frames import Table, as_frame, is_series, read_table
from gramfit._inputs.limits import check_levels
from gramfit._inputs.schema import Column, Schema, ordered
from gramfit._passes.operand import Operand
from gramfit._types import Array, Data

Result = TypeVar("Result")


class _Indicators(Operand):
    """Reads category codes as indicators, a block at a time."""

    def __init__(self, table: Table, schema: Schema) -> None:
        columns = schema.spelled_out()
        names = tuple(column.name for column in columns for _ in range(column.width))
        super().__init__("X", table.array, HOST, has_features=True, column_names=names)
        self.n_features = schema.n_features
        self._features = schema.features_of()
        self._codes: list[Any] = []
        for column, found in zip(columns, table.categories, strict=True):
            place = {label: code for code, label in enumerate(found.labels)} if found else {}
            codes = [place.get(level, -1) for level in (column.levels or ())[1:]]
            self._codes.append(np.array(codes)[:, None, None] if found else None)

    def _decoded(self, block: Array) -> Array:
        out = np.empty((self.n_features, *block.shape[:2]))
        for j, (features, codes) in enumerate(zip(self._features, self._codes, strict=True)):
            target = out[features.start : features.stop]
            if codes is None:
                target[...] = block[..., j]
            else:
                np.equal(block[..., j], codes, out=target)
                target[:, np.isnan(block[..., j])] = np.nan
        return out.transpose(1, 2, 0)


class Features(NamedTuple):
    """X as (..., rows, columns)."""

    values: Values
    schema: Schema
    given_shape: tuple[int, ...]
    frame: Any = None
    table: Table | None = None

    def operand(self, *, as_codes: bool = False) -> Operand:
        """Return a reader of the features, or of the columns with categories left as codes."""
        if self.table is not None and self.schema.has_categories and not as_codes:
            return _Indicators(self.table, self.schema)
        names = None if self.schema.columns is None else tuple(self.schema.names)
        values = self.values
        return Operand(
            values.name, values.array, values.source, has_features=True, column_names=names
        )

    def transformed(
        self, home: Backend, job: Callable[[Backend, Operand], Result], refuse_gradient: str = ""
    ) -> Result:
        """Run a job that makes arrays of these rows, and can carry their gradient."""

        def run(array: Array) -> Result:
            operand = self._replace(values=self.values._replace(array=array)).operand()
            return run_within_memory(
                home, lambda bk: job(bk, operand), refuse_gradient=refuse_gradient
            )

        return home.differentiably(run, self.values.array)

    @property
    def memory_order(self) -> tuple[int, int, int]:
        """The order in memory of the axes (features, problems, rows), for a result to follow."""
        strides = strides_of(self.values.array)
        return (1, 0, 2) if strides and abs(strides[-1]) > abs(strides[-2]) else (1, 2, 0)

    def precision(self) -> Any:
        """Return the relative precision of each column."""
        if self.table is None:
            return np.full(self.schema.n_columns, self.values.rounding)
        return np.array(self.table.rounding)

    def _seen(self, j: int, in_use: Any) -> Column:
        """Return a category with the levels of the rows in use, which None means are all."""
        assert self.table is not None
        found = self.table.categories[j]
        assert found is not None
        levels = set(found.labels)
        if in_use is not None:
            codes = self.table.array[in_use, j]
            counts = np.bincount(codes[~np.isnan(codes)].astype(np.intp))
            levels = {found.labels[code] for code in np.flatnonzero(counts)}
        return Column(self.table.names[j] or "x0", ordered(levels, found.declared), found.declared)

    def with_levels(self, in_use: Any, known: Schema | None) -> "Features":
        """Give each category the levels of the rows in use, and those already known."""
        columns = list(self.schema.spelled_out())
        for j, column in enumerate(columns):
            if column.levels is not None:
                seen = self._seen(j, in_use)
                columns[j] = seen if known is None else column.united(seen)
                check_levels(columns[j])
        return self._replace(schema=self.schema._replace(columns=tuple(columns)))

    def check_levels_are_known(self, in_use: Any = None) -> None:
        """Raise if a row in use holds a level that the schema lacks."""
        for j, column in enumerate(self.schema.spelled_out()):
            if column.levels is None:
                continue
            if unseen := sorted(set(self._seen(j, in_use).levels or ()) - set(column.levels)):
                raise ValueError(
                    f"Column {column.name!r} of `X` holds levels that the model was not fitted on: "
                    f"{', '.join(map(repr, unseen[:5]))}{' and more' * (len(unseen) > 5)}. "
                    "Drop those rows, or fit on data that has them."
                )


def _from_frame(name: str, frame: Any, schema: Schema | None, *, numbers_only: bool) -> Features:
    if schema is not None and schema.columns is not None:
        categorical = [column.levels is not None for column in schema.columns]
        table = read_table(name, frame, schema.names, categorical)
    else:
        table = read_table(name, frame, None, False if numbers_only or schema else None)
    if schema is None and table.names != ("",):
        kinds = zip(table.names, table.categories, strict=True)
        schema = Schema(
            len(table.names), tuple(Column(n, found and ()) for n, found in kinds), table.flags
        )
    elif schema is None:
        schema = Schema(1, table.categories[0] and (Column("x0", ()),), table.flags)
    shape = table.array.shape[:1] if is_series(frame) else table.array.shape
    return Features(Values(name, table.array, HOST), schema, shape, frame, table)


def read_features(
    X: Data, schema: Schema | None = None, *, name: str = "X", numbers_only: bool = False
) -> Features:
    """Read X. Given the `schema` of a model, X must have its columns."""
    frame = as_frame(name, X)
    if frame is not None:
        features = _from_frame(name, frame, schema, numbers_only=numbers_only)
    else:
        if schema is not None and schema.has_categories:
            raise TypeError(
                f"The model has categorical columns, so `{name}` must be a data frame with the "
                f"columns {schema.names}."
            )
        values = as_values(name, X)
        shape = values.shape
        if not shape:
            raise ValueError(f"`{name}` must have rows, but it is a single value. Pass `[{name}]`.")
        if len(shape) == 1:
            values = values.indexed((slice(None), None))
        n_columns = values.shape[-1]
        flags = tuple(range(n_columns)) if values.array.dtype == values.source.xp.bool else ()
        features = Features(values, schema or Schema(n_columns, None, flags), shape)

    n_columns = features.values.shape[-1]
    if n_columns != features.schema.n_columns:
        wanted, shape = features.schema.n_columns, features.given_shape
        mend = "Its last axis must hold the features."
        if wanted == 1:
            mend = f"For a batch of one feature, pass `{name}[..., None]`."
        elif shape == (wanted,):
            mend = f"For a single row, pass `{name}[None, :]`."
        raise ValueError(
            f"`{name}` has shape {shape}, which is {n_columns} feature{'s' * (n_columns != 1)}, "
            f"but {wanted} {'was' if wanted == 1 else 'were'} fitted. {mend}"
        )
    if n_columns == 0:
        raise ValueError(f"`{name}` has shape {features.given_shape}, so it has no features.")
    return features
