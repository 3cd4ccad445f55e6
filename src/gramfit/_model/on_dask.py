"""A model on Dask arrays."""

import math
from functools import partial
from typing import Any

import numpy as np

from gramfit._basis.polynomials import with_constant
from gramfit._basis.terms import Basis
from gramfit._devices import HOST, Backend, backend_for_state
from gramfit._inputs.features import read_features
from gramfit._inputs.groups import among_known, check_one_label_each, code_groups
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.shapes import Layout, broadcast_batches
from gramfit._model import prediction
from gramfit._model.fitted import Fitted, per_problem
from gramfit._model.inference import explained_share
from gramfit._passes.operand import broadcast_ids
from gramfit._passes.records import pick
from gramfit._solvers.solution import Solution
from gramfit._streams.partitions import as_dask, as_dask_features, summarize_dask
from gramfit._sums.factor import Factor
from gramfit._sums.merging import rescaled
from gramfit._types import Array, Data

# Dask sorts the labels of axes, so these are numbers, as those of the batch are.
_ROWS, _FEATURES = -1, -2


def _predict_block(X: Array, ids: Any, groups: Array = None, *, fitted: Fitted) -> Array:
    batch = ids.shape
    if fitted.groups is not None:
        n_groups = len(fitted.groups)
        ids, batch = ids[..., None] * n_groups + np.arange(n_groups), (*batch, n_groups)
    with fitted.bk.scope():
        solution = pick(fitted.solution, np.ravel(ids), fitted.bk)
    part = fitted._replace(solution=solution, batch=batch, layout=Layout())
    return prediction.predict(part, X, groups, partial(prediction.plain_curves, part))


def _check_columns(fitted: Fitted, X: Array) -> Any:
    """Raise now what a block would raise later, and return the type of the predictions."""
    return read_features(
        np.broadcast_to(np.zeros((), X.dtype), X.shape), fitted.schema
    ).values.float_type


def predict(fitted: Fitted, X: Array, groups: Data) -> Array:
    """Return predictions as a Dask array."""
    import dask
    import dask.array as da

    prediction.check_groups_given(fitted, groups)
    backend_for_state(HOST, fitted.bk)
    dtype, given_shape = _check_columns(fitted, as_dask("X", X)), X.shape
    X, own = as_dask_features(X), prediction.batch_of_rows(fitted)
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

    light = fitted._replace(solution=fitted.solution._replace(whitener=None), costs=None)
    values = da.blockwise(
        _predict_block,
        (*range(n_axes), _ROWS),
        *arguments,
        fitted=dask.delayed(light, traverse=False),
        concatenate=True,
        dtype=dtype,
        meta=da.utils.meta_from_array(X, ndim=n_axes + 1, dtype=dtype),
    )
    return fitted.layout.arrange(values)


def held_out_sums(
    summary: Factor, solution: Solution, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    """Try a solution on the rows of a summary with the same terms and a constant.

    Returns their RSS and their sum of squares about their mean, each (B,) and in the solution's
    scaled units.
    """
    full = basis.with_constant
    there = rescaled(summary, solution.scaling, basis=full, bk=bk)
    rss = there.error_of(with_constant(solution.coef, basis, bk), bk.xp)
    return rss, there.total(full, bk.xp)


def score(fitted: Fitted, X: Data, y: Data, weights: Data, groups: Data) -> Array:
    """Return R² from a summary of the rows."""
    prediction.check_groups_given(fitted, groups)
    _check_columns(fitted, as_dask("X", X))
    basis = fitted.basis
    linear = tuple(basis.uncrossed.tolist())
    options = ModelOptions(basis.degree, basis.intercept, None, fitted.omit, linear)
    part = summarize_dask(X, y, weights, groups, prediction.axis_for_new_y(fitted), options)
    bk = backend_for_state(part.bk, fitted.bk)
    with bk.scope():
        if groups is not None:
            among_known(code_groups(part.groups, None, part.groups.shape), fitted.groups)
            part = part.with_groups(fitted.groups)
        batch = broadcast_batches({"the data": part.batch, "the model": fitted.batch})
        summary = pick(part.summary, broadcast_ids(part.batch, batch), bk)
        solution = pick(fitted.on(bk).solution, broadcast_ids(fitted.batch, batch), bk)
        rss, tss = held_out_sums(summary, solution, basis, bk)
        share = bk.xp.where(summary.n_obs > 0, explained_share(rss, tss, bk), float("nan"))
    return per_problem(share, batch, bk)
