"""A model along one feature, with the others held at typical values."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit._devices import HOST
from gramfit._inputs.arrays import Values
from gramfit._inputs.features import Features, read_features
from gramfit._inputs.kinds import DATES, ZONED_DATES
from gramfit._inputs.shapes import Layout
from gramfit._model import prediction
from gramfit._model.curves import intervals_at
from gramfit._model.fitted import Fitted
from gramfit._passes.operand import as_days
from gramfit._types import Data


class Profile(NamedTuple):
    """A curve and its band, on the host."""

    name: str
    x: Any
    """Numbers, or dates."""
    lower: Any
    middle: Any
    upper: Any


def _typical(column: Any, is_category: bool) -> float:
    if not len(known := column[~np.isnan(column)]):
        raise ValueError("A column of `X` has no values.")
    return float(
        np.bincount(known.astype(int)).argmax()
        if is_category
        else np.quantile(known, 0.5, method="nearest")
    )


def profile(fitted: Fitted, X: Data, feature: str | int, level: float, n_points: int) -> Profile:
    """Follow one feature over its range in X. Others take their median or commonest level."""
    fitted, schema = fitted.on(HOST)._replace(layout=Layout()), fitted.schema
    if fitted.batch:
        raise ValueError(
            f"A curve needs one fit, but the batch has shape {fitted.batch}. Pick one with "
            "`model.iloc`."
        )
    numbers = [column.name for column in schema.spelled_out() if column.levels is None]
    name = (
        (schema.given or schema.names)[feature]
        if isinstance(feature, int | np.integer)
        else feature
    )
    if name not in numbers:
        raise ValueError(
            f"`feature` must be one of the columns {numbers[:20]}, but it is {feature!r}."
        )
    features, j = read_features(X, schema), schema.names.index(name)
    table = np.asarray(_as_floats(features.values), float).reshape(-1, schema.n_columns)
    rows = np.tile(
        [
            _typical(a, c.levels is not None)
            for a, c in zip(table.T, schema.spelled_out(), strict=True)
        ],
        (n_points, 1),
    )
    rows[:, j] = np.linspace(np.nanmin(table[:, j]), np.nanmax(table[:, j]), n_points)
    points = Features(
        Values("X", rows, HOST),
        schema,
        rows.shape,
        None,
        features.table and features.table._replace(array=rows),
    )
    middle = prediction.predict(fitted, points, None, partial(prediction.plain_curves, fitted))
    if np.isnan(middle).all():
        raise ValueError(
            "The model has no prediction at the typical values of `X`. Pass the rows that it was "
            "fitted on."
        )
    lower, upper = prediction.evaluate(
        fitted,
        points,
        None,
        lambda bk: prediction.curves_with_errors(fitted, bk, level),
        partial(intervals_at, basis=fitted.basis, observation=False),
        lambda out, _: list(out),
    )
    x = rows[:, j] + sum(schema.origins[j : j + 1])
    is_date = schema.kinds and schema.kinds[j] in (DATES, ZONED_DATES)
    return Profile(name, (x * 86_400e6).astype("M8[us]") if is_date else x, lower, middle, upper)


def _as_floats(values: Values) -> Any:
    """Return an argument on the host, with dates as days and masked values as NaN."""
    array = values.source.to_numpy(values.array)
    array = as_days(array) if array.dtype.kind in "mM" else array
    return array if values.mask is None else np.where(values.mask, np.nan, array)
