"""The argument X: an array or a frame, matched to a model's columns where there is a model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gramfit._devices import HOST, Backend, run_within_memory, strides_of
from gramfit._inputs.arrays import Values, as_values, is_labelled
from gramfit._inputs.frames import (
    WORTH_KEEPING_APART,
    Table,
    as_frame,
    column_names,
    is_series,
    read_table,
    rows_as_frame,
    subject_of,
)
from gramfit._inputs.kinds import check_dates_differ, check_kinds
from gramfit._inputs.labels import subsets_by_code
from gramfit._inputs.limits import check_levels
from gramfit._inputs.named import by_feature_names, feature_kinds
from gramfit._inputs.schema import Column, Schema, ordered
from gramfit._inputs.shapes import Layout
from gramfit._inputs.terms import columns_used, parsed
from gramfit._inputs.text import refuse_untidy
from gramfit._passes.operand import Columns, FrameOperand, Operand, as_days, column_of
from gramfit._passes.rows import Category
from gramfit._types import Array, Data

_LONG_CHUNK = 1000
_MANY_LEVELS = 32


class UnseenLevelError(ValueError):
    """A category holds a level that a model was not fitted on."""

    @property
    def found(self) -> str:
        """Which levels, in which column."""
        return str(self.args[0])

    def __str__(self) -> str:
        return f'{self.found} Drop those rows, or pass unseen="nan" to `predict`.'


class _Indicators(FrameOperand):
    """Reads category codes as indicators, a block at a time."""

    def __init__(self, table: Table, schema: Schema) -> None:
        columns, codes = schema.spelled_out(), []
        for column, found in zip(columns, table.categories, strict=True):
            place = {label: code for code, label in enumerate(found.labels)} if found else {}
            codes.append(found and np.array([place.get(a, -1) for a in column.indicated], float))
        names = tuple(column.name for column in columns for _ in range(column.width))
        super().__init__("X", table.array, codes, names)
        self._table, self._schema, self._features = table, schema, schema.features_of()

    @functools.cached_property
    def largest_category(self) -> Category | None:
        j = int(np.argmax([len(features) for features in self._features]))
        if len(features := self._features[j]) < _MANY_LEVELS:
            return None
        found = self._table.categories[j]
        columns = list(self._schema.spelled_out())
        wanted = np.asarray(self._codes[j], np.intp)
        assert found is not None
        places = np.zeros(len(found.labels) + 1, np.intp)
        places[wanted], places[-1] = 1 + np.arange(len(wanted)), -1
        codes = places[np.nan_to_num(self._vectors[j], nan=-1).astype(np.intp)]
        columns[j] = columns[j]._replace(levels=())
        rest = _Indicators(self._table, self._schema._replace(columns=tuple(columns)))
        return Category(
            features,
            codes,
            codes.min(initial=0) < 0,
            subsets_by_code(codes, 1 + len(features)),
            rest,
        )


class Features(NamedTuple):
    """X as (..., rows, columns)."""

    values: Values
    schema: Schema
    given_shape: tuple[int, ...]
    frame: Any = None
    table: Table | None = None
    labelled: Any = None
    """X, if it is a DataArray."""

    def paired(self, layout: Layout, n_model_axes: int | None = None) -> Features:
        """Add axes of length 1 for the targets that each problem of a batch has."""
        if not layout.target_axes or len(self.values.shape) < 3:
            return self
        index = layout.pairing(len(self.values.shape) - 2, n_model_axes)
        return self._replace(values=self.values.indexed(index))

    def operand(self, *, as_codes: bool = False) -> Operand:
        """Return a reader of the features, or of the columns with categories left as codes."""
        if self.table is not None and self.schema.has_categories and not as_codes:
            return _Indicators(self.table, self.schema)
        names = tuple(self.schema.names) if self.schema.columns or self.schema.picked else None
        values = self.values
        if isinstance(values.array, Columns):
            return FrameOperand(values.name, values.array, [None] * values.shape[1], names)
        return Operand(
            values.name, values.array, values.source, has_features=True, column_names=names
        )

    def transformed[Result](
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
            codes = column_of(self.table.array, j)[in_use]
            counts = np.bincount(codes[~np.isnan(codes)].astype(np.intp))
            levels = {found.labels[code] for code in np.flatnonzero(counts)}
        return Column(self.table.names[j] or "x0", ordered(levels, found.declared), found.declared)

    def with_levels(
        self, in_use: Any, known: Schema | None, *, intercept: bool, terms: Any, whole: bool
    ) -> Features:
        """Give each category the levels of the rows in use, and those already known.

        Unless these are the `whole` of the rows, few of them may well have a label each.
        """
        assert self.table is not None
        columns, n_rows = list(self.schema.spelled_out()), self.table.array.shape[0]
        n_rows = n_rows if in_use is None else int(in_use.sum())
        alone = [column.name for column in columns]
        categories = {column.name for column in columns if column.levels is not None}
        if terms is not None:
            listed = sorted(parsed(terms, self.schema.given or alone), key=len)
            alone = [
                term[0].column
                for term in listed
                if len(term) == 1 or all(p.column in categories and not p.level for p in term)
            ]
        # With no intercept, the first category that is a term by itself takes its place. So does
        # one in a product of categories, whose cells add up to the constant too.
        first = None if intercept else next(filter(categories.__contains__, alone), None)
        for j, column in enumerate(columns):
            if column.levels is not None:
                seen = self._seen(j, in_use)
                columns[j] = seen if known is None else column.united(seen)
                columns[j] = columns[j]._replace(has_baseline=column.name != first)
                check_levels(columns[j])
                if (found := self.table.categories[j]) and found.is_text and not column.declared:
                    counted = n_rows if whole or (known is None and n_rows > _LONG_CHUNK) else 0
                    refuse_untidy(subject_of("X", column.name), columns[j].levels or (), counted)
        return self._replace(schema=self.schema._replace(columns=tuple(columns)))

    def check_levels_are_known(self, in_use: Any = None) -> None:
        """Raise if a row in use holds a level that the schema lacks."""
        for j, column in enumerate(self.schema.spelled_out()):
            if column.levels is None:
                continue
            if unseen := sorted(set(self._seen(j, in_use).levels or ()) - set(column.levels)):
                raise UnseenLevelError(
                    f"Column {column.name!r} of `X` holds levels that the model was not fitted on: "
                    f"{', '.join(map(repr, unseen[:5]))}{' and more' * (len(unseen) > 5)}."
                )

    def _dates(self) -> tuple[tuple[int, Any], ...]:
        array = self.values.array
        if self.table is None and self.values.source is HOST and array.dtype.kind == "M":
            return tuple((j, array[..., j]) for j in range(array.shape[-1]))
        return self.table.dates if self.table else ()

    def times(self) -> tuple[str, Any] | None:
        """Return the name and the values (..., rows) of the only column of dates, or None."""
        if (j := self.schema.time_column) is None or not self.values.source.same_place(HOST):
            return None
        return self.schema.names[j], self._column(j)

    def _column(self, j: int) -> Array:
        array = self.values.array
        return column_of(array, j) if isinstance(array, Columns) else array[..., j]

    def with_true_flags(self) -> Features:
        """Stop calling a column boolean if it holds other values than 0 and 1 here."""
        xp, bk = self.values.source.xp, self.values.source

        def is_boolean(column: Array) -> bool:
            if column.dtype == xp.bool:
                return True
            return not bk.any_true((column != 0) & (column != 1) & (column == column))

        booleans = tuple(j for j in self.schema.booleans if is_boolean(self._column(j)))
        return self._replace(schema=self.schema._replace(booleans=booleans))

    def near_origins(self, *, may_move: bool) -> Features:
        """Count dates that lie within a day from that day, so that floats can tell them apart."""
        if not (columns := self._dates()):
            return self
        origins = [0] * self.schema.n_columns
        for j, dates in columns:
            known = dates[~np.isnat(dates)]
            span = as_days(known.max() - known.min()) if known.size else 0
            if may_move and 0 < span < 1:
                origins[j] = int(known.min().astype("M8[D]").astype(int))
            else:
                check_dates_differ(self.schema.names[j], span)
        moved = self._replace(schema=self.schema._replace(origins=tuple(origins)))
        return moved.from_origins() if any(origins) else self

    def from_origins(self) -> Features:
        """Count dates from the schema's origins."""
        if not (dates := self._dates()):
            return self
        array = np.array(self.table.array) if self.table else np.empty(self.values.shape)
        for j, values in dates:
            array[..., j] = as_days(values - np.datetime64(self.schema.origins[j], "D"))
        table = self.table and self.table._replace(array=array)
        return self._replace(values=self.values._replace(array=array), table=table)

    def check_columns_have_values(self) -> None:
        """Raise if a column of one table on the host is all gaps, which would leave no rows."""
        array = self.values.array
        if not self.values.source.same_place(HOST) or array.ndim > 2 or array.shape[1] < 2:
            return
        for j in range(array.shape[1]):
            if np.isnan((column := column_of(array, j))[0]) and np.isnan(column).all():
                raise ValueError(
                    f"Column {self.schema.names[j]!r} of `X` has no values, so every row would be "
                    "left out. Drop that column."
                )

    def hidden_gaps(self) -> Any:
        """Return a mask for the gaps of categories that have no indicator to show them, or None."""
        lone = [j for j, column in enumerate(self.schema.columns or ()) if not column.width]
        return np.isnan([column_of(self.values.array, j) for j in lone]).T if lone else None

    def without_unseen(self, *, as_first: bool = False) -> Features:
        """Turn levels that the schema lacks into gaps, or into the first level."""
        assert self.table is not None
        array, categories = np.array(self.table.array), list(self.table.categories)
        for j, (column, found) in enumerate(
            zip(self.schema.spelled_out(), categories, strict=True)
        ):
            if found and column.levels:
                place = {level: code for code, level in enumerate(column.levels)}
                codes = [place.get(label, 0 if as_first else np.nan) for label in found.labels]
                array[:, j] = np.array([*codes, np.nan])[
                    np.nan_to_num(array[:, j], nan=-1).astype(int)
                ]
                categories[j] = found._replace(labels=column.levels)
        table = self.table._replace(array=array, categories=tuple(categories))
        return self._replace(values=self.values._replace(array=array), table=table)


def _from_frame(
    name: str, frame: Any, schema: Schema | None, terms: Any, *, numbers_only: bool, joined: bool
) -> Features:
    given = [column or "x0" for column in column_names(frame)]
    picked = (
        schema.picked if schema and len(given) == len(schema.given) else columns_used(terms, given)
    )
    if schema is not None and schema.columns is not None:
        categorical = [column.levels is not None for column in schema.columns]
        table = read_table(name, frame, schema.names, categorical)
    else:
        table = read_table(
            name,
            frame,
            [given[j] for j in picked] or None,
            False if numbers_only or schema else None,
        )
    if schema is None and table.names != ("",):
        kinds = zip(table.names, table.categories, strict=True)
        schema = Schema(
            len(table.names),
            tuple(Column(n, found and ()) for n, found in kinds),
            table.booleans,
            table.kinds,
            given=tuple(given) if picked else (),
            picked=picked,
        )
    elif schema is None:
        schema = Schema(1, table.categories[0] and (Column("x0", ()),), table.booleans, table.kinds)
    if joined or (table.array.shape[0] < WORTH_KEEPING_APART or table.array.shape[1] < 2):
        table = table._replace(array=np.asarray(table.array))
    shape = table.array.shape[:1] if is_series(frame) else table.array.shape
    return Features(Values(name, table.array, HOST), schema, shape, frame, table)


def read_features(
    X: Data,
    schema: Schema | None = None,
    *,
    name: str = "X",
    numbers_only: bool = False,
    terms: Any = None,
    joined: bool = True,
) -> Features:
    """Read X. Given the `schema` of a model, X must have its columns.

    Otherwise the columns that no term holds are left unread, if there are `terms`. Unless they
    must be `joined` as one array, a long frame's columns stay where they are, as `Columns`.
    """
    if isinstance(X, Features):
        return X
    X = rows_as_frame(X, schema.names) if schema and not isinstance(X, np.ndarray) else X
    frame = as_frame(name, X)
    if frame is not None:
        features = _from_frame(
            name, frame, schema, None if schema else terms, numbers_only=numbers_only, joined=joined
        )
    else:
        if schema is not None and schema.has_categories:
            raise TypeError(
                f"The model has categorical columns, so `{name}` must be a data frame with the "
                f"columns {schema.names}."
            )
        X, names = by_feature_names(name, X, schema)
        values = as_values(name, X)
        width = schema and (len(schema.given) or schema.n_columns)
        if width and width > 1 and values.shape == (width,):
            values = values.indexed((None, slice(None)))
        shape = values.shape
        if not shape:
            raise ValueError(f"`{name}` must have rows, but it is a single value. Pass `[{name}]`.")
        if len(shape) == 1:
            values = values.indexed((slice(None), None))
        n_columns = values.shape[-1]
        booleans = tuple(range(n_columns)) if values.array.dtype == values.source.xp.bool else ()
        columns = tuple(map(Column, names)) if names else None
        own = Schema(n_columns, columns, booleans, feature_kinds(X) or (values.kind,) * n_columns)
        schema_used = schema or own.narrowed(columns_used(terms, own.names) if terms else ())
        if schema_used.picked and n_columns == len(schema_used.given):
            values = values.with_columns(schema_used.picked)
        elif schema_used.picked and not schema_used.columns:
            # The columns are known only by their places among all.
            schema_used = Schema(len(schema_used.given))
        features = Features(values, schema_used, shape, labelled=X if is_labelled(X) else None)

    n_columns = features.values.shape[-1]
    if n_columns != features.schema.n_columns:
        wanted, shape = features.schema.n_columns, features.given_shape
        mend = "Its last axis must hold the features."
        if wanted == 1:
            mend = f"For a batch of one feature, pass `{name}[..., None]`."
        raise ValueError(
            f"`{name}` has shape {shape}, which is {n_columns} feature{'s' * (n_columns != 1)}, "
            f"but {wanted} {'was' if wanted == 1 else 'were'} fitted. {mend}"
        )
    if n_columns == 0:
        raise ValueError(f"`{name}` has shape {features.given_shape}, so it has no features.")
    if schema and schema.kinds:
        found = features.table.kinds if features.table else feature_kinds(X)
        found = found or (features.values.kind,) * n_columns
        if found != schema.kinds:
            subjects = [subject_of(name, c if schema.columns else "") for c in schema.names]
            check_kinds(subjects, found, schema.kinds)
    return features.from_origins() if schema and schema.origins else features
