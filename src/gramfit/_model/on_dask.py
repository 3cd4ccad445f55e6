"""A model on Dask arrays."""

import math
from functools import partial
from typing import Any

import numpy as np

from gramfit._devices import HOST, backend_for_state
from gramfit._inputs.arrays import Values
from gramfit._inputs.batches import broadcast_batches
from gramfit._inputs.features import read_features
from gramfit._inputs.groups import check_one_label_each
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.shapes import Layout, arrange_weights, find_layout, rows_last
from gramfit._model import prediction
from gramfit._model.fitted import Fitted
from gramfit._model.inference import explained_share
from gramfit._model.publishing import per_problem
from gramfit._passes.operand import broadcast_ids
from gramfit._passes.records import pick
from gramfit._streams.partitions import Partitions, as_dask, as_dask_features, without_values
from gramfit._types import Array, Data

# Dask sorts the labels of axes, so these are numbers, as those of the batch are.
_ROWS, _FEATURES = -1, -2


def _predict_block(
    X: Array, ids: Any, groups: Array = None, *, fitted: Fitted, unseen: str
) -> Array:
    batch = ids.shape
    if fitted.groups is not None:
        n_groups = len(fitted.groups)
        ids, batch = ids[..., None] * n_groups + np.arange(n_groups), (*batch, n_groups)
    part = fitted.select(np.ravel(ids))._replace(batch=batch, layout=Layout())
    return prediction.predict(part, X, groups, partial(prediction.plain_curves, part), unseen)


def _prediction_type(fitted: Fitted, X: Array) -> Any:
    """Raise now what a block would raise later, and return the type of the predictions."""
    values = read_features(without_values("X", X), fitted.schema._replace(origins=())).values
    return prediction.prediction_type(values, fitted)


def predict(fitted: Fitted, X: Array, groups: Data, unseen: str = "raise") -> Array:
    """Return predictions as a Dask array."""
    import dask
    import dask.array as da

    prediction.check_groups_given(fitted, groups)
    backend_for_state(HOST, fitted.bk)
    dtype, given_shape = _prediction_type(fitted, X), as_dask("X", X).shape
    X, own = as_dask_features(X), prediction.batch_of_rows(fitted)
    X = X[fitted.layout.pairing(X.ndim - 2, len(own))]
    n_axes = len(broadcast_batches({f"`X` of shape {given_shape}": X.shape[:-2], "the model": own}))

    # A block of predictions should be no larger than Dask's usual chunk.
    limit = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // max(1, *X.chunks[-2])
    chunks = da.core.normalize_chunks("auto", own, limit=max(limit, 8), dtype=np.intp)
    ids = da.from_array(np.arange(math.prod(own)).reshape(own), chunks=chunks)
    arguments: list[Any] = [X, (*range(n_axes - X.ndim + 2, n_axes), _ROWS, _FEATURES)]
    arguments += [ids, tuple(range(n_axes - len(own), n_axes))]
    if groups is not None:
        arguments += [as_dask("groups", groups), (_ROWS,)]
        check_one_label_each(arguments[-2].shape, given_shape)

    light = fitted._replace(
        solution=fitted.solution._replace(
            inv_cholesky=None, robust=fitted.solution.robust._replace(sandwich=None)
        ),
        costs=None,
        dims=None,
        schema=fitted.schema._replace(kinds=None),
    )
    values = da.blockwise(
        _predict_block,
        (*range(n_axes), _ROWS),
        *arguments,
        fitted=dask.delayed(light, traverse=False),
        unseen=unseen,
        concatenate=True,
        dtype=dtype,
        meta=da.utils.meta_from_array(X, ndim=n_axes + 1, dtype=dtype),
    )
    return fitted.layout.arrange(values)


def score(fitted: Fitted, X: Data, y: Data, weights: Data, groups: Data) -> Array:
    """Return R² from the factors of a constant, fitted to y and to the residuals."""
    _prediction_type(fitted, X)
    fitted = fitted._replace(schema=fitted.schema._replace(kinds=None))
    X, y = as_dask("X", X), as_dask("y", y)
    layout = find_layout(X.shape, y.shape, prediction.axis_for_new_y(fitted))
    if weights is not None:
        given = Values("weights", as_dask("weights", weights), HOST)
        weights = arrange_weights(given, y.shape, layout, as_dask_features(X).shape[-2]).array
    y = rows_last(Values("y", y, HOST), layout).array
    X = X[layout.pairing(X.ndim - 2)] if layout.target_axes else X
    exact_x = X.astype(np.float64) if X.dtype.kind == "f" else X
    residuals = y - predict(fitted._replace(layout=Layout()), exact_x, groups)
    constant = ModelOptions(0, True, None, fitted.omit, ())
    actual, left = (
        Partitions(X, values, weights, groups, -1, constant)
        .factor()
        .on(HOST)
        .with_groups(fitted.groups)
        for values in (y, residuals)
    )
    with HOST.scope():
        total = pick(actual.factor, broadcast_ids(actual.batch, left.batch), HOST)
        ours, theirs = left.factor.scaling.units(HOST), total.scaling.units(HOST)
        rss = left.factor.error_of(-left.factor.scaling.y_center[None, :] / ours.y, HOST.xp)
        share = explained_share(rss * (ours.y / theirs.y * ours.w / theirs.w) ** 2, total.rss, HOST)
    return per_problem(
        np.where((total.n_obs > 0) & (left.factor.n_obs == total.n_obs), share, np.nan),
        left.batch,
        HOST,
    )
