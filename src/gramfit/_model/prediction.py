"""A model at new rows: predictions, intervals, slopes and scores."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._devices import HOST, Backend, backend_for_state, no_gradient, run_within_memory
from gramfit._inputs.arrays import Values
from gramfit._inputs.batches import broadcast_batches
from gramfit._inputs.features import Features, read_features
from gramfit._inputs.frames import as_frame, check_indexes
from gramfit._inputs.groups import among_known, check_labelled, code_groups
from gramfit._inputs.kinds import check_kinds
from gramfit._inputs.limits import is_granted
from gramfit._inputs.problem import Known, make_rows, read_numbers, read_problem, read_weights
from gramfit._inputs.shapes import arrange_weights, find_layout, rows_last
from gramfit._model.curves import Curves, Points, values_at
from gramfit._model.fitted import Fitted, terms_without_value
from gramfit._model.inference import (
    common_weight,
    covariance_root,
    degrees_of_freedom,
    explained_share,
    quantile,
    scaled_noise,
)
from gramfit._model.publishing import per_problem
from gramfit._passes.operand import Operand, broadcast_ids
from gramfit._passes.records import copied, map_fields, moved, pick, pick_repeating
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.design import level_counter
from gramfit._status import Method
from gramfit._sums.centering import feature_sums
from gramfit._sums.columns import column_spread
from gramfit._sums.finite import check_finite, check_if_spoilt
from gramfit._sums.residuals import residual_squares
from gramfit._types import Array, Data, Selection
from gramfit.kernels._algebra import dot_over_terms


def check_groups_given(fitted: Fitted, groups: Data) -> None:
    """Require `groups` if the model has them, and refuse it if not."""
    if fitted.groups is not None and groups is None:
        raise ValueError("The model was fitted by groups, so pass `groups=` with each row's label.")
    if fitted.groups is None and groups is not None:
        raise ValueError("The model was fitted without groups, so it cannot take `groups=`.")


def check_weights_were_equal(fitted: Fitted) -> None:
    """Raise unless the fit tells the weight of a new row."""
    with fitted.bk.scope():
        if fitted.bk.any_true(fitted.bk.xp.isnan(common_weight(fitted.whole()))):
            raise ValueError(
                "The fit had unequal weights, or unrecorded ones, so an interval for a new row "
                "needs that row's weight. Pass `weights=`, or pass "
                '`kind="mean"` for an interval around the curve.'
            )


def batch_of_rows(fitted: Fitted) -> tuple[int, ...]:
    """Return the batch axes that predictions have. Groups share out the rows instead."""
    return fitted.batch if fitted.groups is None else fitted.batch[:-1]


def curves_on(bk: Backend, curves: Curves, source: Backend) -> Curves:
    """Move curves, and fix their memory order so that a loaded model rounds as the saved one."""
    with bk.scope():
        return map_fields(lambda array: copied(array, bk), moved(curves, source, bk))


def prediction_type(X: Values, fitted: Fitted) -> Any:
    """Return the widest of float32 and the float types of X and of the fitted y."""
    if X.source.same_place(HOST):
        return np.promote_types(X.float_type, f"f{fitted.response.bits // 8}")
    return X.source.dtype if 64 in (X.response.bits, fitted.response.bits) else X.source.xp.float32


def _for_each_point(
    fitted: Fitted, features: Features, batch: tuple[int, ...], y: Data, weights: Data
) -> tuple[Values | None, Values | None]:
    """Read a target and weights, which are laid out as the predictions are."""
    if y is None and weights is None:
        return None, None
    frames = {"X": features.frame, "y": as_frame("y", y), "weights": as_frame("weights", weights)}
    check_indexes(frames)
    layout, n_rows, target, w = fitted.layout, features.values.shape[-2], None, None
    names = fitted.targets if len(fitted.targets or ()) > 1 else None
    if y is None:
        shape = layout.arrange(np.broadcast_to(0, (*batch, n_rows))).shape
    else:
        if weights is None and fitted.had_weights:
            raise ValueError("The fit had weights, so pass these rows' `weights` too, even if 1.")
        target = read_numbers("y", y, frames["y"], names)
        check_kinds(["`y`"], [target.kind], [fitted.response.kind])
        shape = target.shape
        layout = find_layout(features.given_shape, target.shape, axis_for_new_y(fitted))
        target = rows_last(target, layout)
    if weights is not None:
        w = arrange_weights(read_weights(weights, frames["weights"], names), shape, layout, n_rows)
    return target, w


def _check_rolling_size(n_windows: int, n_rows: int, n_features: int) -> None:
    if not is_granted(8 * n_windows * n_rows * n_features):
        raise MemoryError(
            f"This call would evaluate each of {n_windows:,} windows at each of {n_rows:,} rows, "
            "which does not fit in memory. To evaluate each window at its own last row, pass `X` "
            "with the shape (rows, 1, features), or call `model.forecast(X, lag=0)` for the fitted "
            "values. The last window alone is `model[..., -1]`."
        )


def evaluate(
    fitted: Fitted,
    X: Data,
    groups: Data,
    curves_for: Callable[[Backend], Curves],
    function: Callable[[Points, Curves], Array],
    arrange: Callable[[Array, Backend], list[Array]],
    refuse_gradient: str = "",
    unseen: str = "raise",
    *,
    y: Data = None,
    weights: Data = None,
) -> list[Array]:
    """Apply `function` at the rows of X. `arrange` makes results of its (outputs, ..., rows)."""
    check_groups_given(fitted, groups)
    features = read_features(X, fitted.schema, joined=fitted.bk.tracks_gradient)
    if fitted.schema.has_categories and unseen == "raise":
        features.check_levels_are_known()
    elif fitted.schema.has_categories:
        features = features.without_unseen(as_first=unseen == "first")
    home = backend_for_state(features.values.source, fitted.bk)
    features = features.paired(fitted.layout, len(own := batch_of_rows(fitted)))
    features = features._replace(values=features.values.for_work_on(home))
    values = features.values
    if fitted.schema.has_categories:
        values = values._replace(mask=features.hidden_gaps())
    batch = broadcast_batches(
        {f"`X` of shape {features.given_shape}": values.shape[:-2], "the model": own}
    )
    target, w = _for_each_point(fitted, features, batch, y, weights)
    batch = broadcast_batches(
        {"`X` and the model": batch, **{f"`{v.name}`": v.shape[:-1] for v in (target, w) if v}}
    )
    if fitted.previous is not None and groups is None:
        _check_rolling_size(math.prod(batch), *values.shape[-2:])
    codes = None
    if groups is not None:
        frame = as_frame("groups", groups)
        check_indexes({"X": features.frame, "groups": frame})
        shape = features.given_shape[-2:]
        coded = code_groups(groups, frame, shape, fitted.groups, values.source)
        coded = among_known(coded, fitted.groups, strict=unseen == "raise")
        if unseen == "raise":
            check_labelled(coded)
        elif coded.has_gaps:
            mask = coded.codes[:, None] < 0
            values = values._replace(mask=mask if values.mask is None else mask | values.mask)
        codes = coded.codes.clip(0) if coded.has_gaps else coded.codes
    if refuse_gradient and any(v and v.source.tracks_gradient for v in (target, w)):
        raise no_gradient(refuse_gradient)
    curves = curves_for(home)

    def job(bk: Backend, x: Operand) -> list[Array]:
        rows = make_rows(bk, batch, x, values.mask, target, w)
        if target or w:
            rows = rows._replace(gaps=("x", *["y"] * bool(target), *["w"] * bool(w)))
            check_finite(rows if target else rows._replace(y=rows.w))
        n_groups = 1 if codes is None else len(fitted.groups)
        points = Points(
            rows, broadcast_ids(own, batch), prediction_type(values, fitted), codes, n_groups
        )
        out = function(points, curves)
        return arrange(bk.xp.reshape(out, (out.shape[0], *batch, rows.n_rows)), bk)

    return [
        values.source.publish(result) for result in features.transformed(home, job, refuse_gradient)
    ]


def plain_curves(fitted: Fitted, bk: Backend) -> Curves:
    """Return what predictions need, on `bk`."""
    solution = fitted.solution
    curves = Curves(
        solution.scaling,
        solution.coef,
        bounds=solution.outliers.bounds,
        problem_ids=solution.outliers.problem_ids,
    )
    if fitted.previous is not None:
        with fitted.bk.scope():
            curves = pick_repeating(curves, range(math.prod(fitted.batch)), fitted.bk)
    if (empty := fitted.empty_levels) is not None:
        with fitted.bk.scope():
            counter = fitted.bk.constant(
                level_counter(empty, fitted.schema.categories, fitted.schema.n_features)
            )
        curves = curves._replace(empty_counter=counter)
    return curves_on(bk, curves, fitted.bk)


def curves_with_dropped(fitted: Fitted, bk: Backend) -> Curves:
    """Return what slopes need, on `bk`."""
    dropped, undetermined = fitted.solution.collinear.dropped, fitted.solution.undetermined
    if fitted.solution.empty_levels is not None:
        with fitted.bk.scope():
            dropped = undetermined = terms_without_value(fitted)[-fitted.basis.size :, :]
    curves = plain_curves(fitted, fitted.bk)._replace(dropped=dropped, undetermined=undetermined)
    return curves_on(bk, curves, fitted.bk)


def curves_with_errors(fitted: Fitted, bk: Backend, level: float | None = None) -> Curves:
    """Return what intervals and standard errors need, on `bk`."""
    fitted = fitted.whole().dense()
    solution, own = fitted.solution, fitted.bk
    with own.scope():
        curves = curves_with_dropped(fitted, own)._replace(
            inv_cholesky=solution.inv_cholesky,
            sandwich=solution.robust.sandwich,
            unestimable=solution.robust.unestimable,
            weight=common_weight(fitted),
            error_scale=covariance_root(fitted)[1],
            noise=scaled_noise(fitted),
            freedom=own.full((1,), math.inf)
            if fitted.errors == "known"
            else degrees_of_freedom(fitted),
            rank=own.xp.where(
                solution.method == int(Method.SHARED), math.nan, own.floats(solution.rank)
            ),
            quantile=None if level is None else quantile(fitted, level),
            null_vector=solution.collinear.null_vector,
        )
    return curves_on(bk, curves, own)


def predict(
    fitted: Fitted,
    X: Data,
    groups: Data,
    curves_for: Callable[[Backend], Curves],
    unseen: str = "raise",
) -> Array:
    """Return the predictions, laid out as y was."""
    return evaluate(
        fitted,
        X,
        groups,
        curves_for,
        lambda points, curves: values_at(points, curves, fitted.basis),
        lambda out, _: [fitted.layout.arrange(out[0, ...])],
        unseen=unseen,
    )[0]


def axis_for_new_y(fitted: Fitted) -> int | None:
    """Return the `axis` under which a new y is read as the fitted one was."""
    if fitted.layout.axis is None and batch_of_rows(fitted) and not fitted.layout.column:
        return -1
    return fitted.layout.axis


def score(fitted: Fitted, X: Data, y: Data, weights: Data, groups: Data) -> Array:
    """Return R² on new rows, about their own mean."""
    check_groups_given(fitted, groups)
    if fitted.layout.column and getattr(y, "ndim", 0) > 2 and y.shape[-1] == 1:
        # A batch of columns is what this model's own predictions look like.
        y = y[..., 0]
    problem = read_problem(
        X,
        y,
        weights=weights,
        groups=groups,
        axis=axis_for_new_y(fitted),
        omit=fitted.omit,
        other_batches={"the model": fitted.batch},
        known=Known(
            fitted.schema, groups=fitted.groups, targets=fitted.targets, response=fitted.response
        ),
    )

    def job(bk: Backend) -> Any:
        rows = problem.rows._replace(bk=bk)
        curves = pick(plain_curves(fitted, bk), broadcast_ids(fitted.batch, problem.batch), bk)
        spread = column_spread(rows)
        ours, theirs = curves.scaling.units(bk), spread.scaling.units(bk)
        # These weights have a scale of their own, whatever the fitted ones had.
        curves = curves._replace(scaling=curves.scaling._replace(w_scale=spread.scaling.w_scale))

        def slab(ids: Selection) -> Array:
            own = pick(curves, ids, bk)
            return residual_squares(rows.select(ids), own.scaling, own.coef, fitted.basis)

        rss = map_slabs(slab, rows.classes(), int(not rows.shares_design), bk)
        check_if_spoilt(rows, rss)
        if (counter := curves.empty_counter) is not None:
            sums, n_obs = feature_sums(rows)
            n_unknown = dot_over_terms(counter[1:, :], sums, bk.xp) + counter[0, :] * n_obs
            rss = bk.xp.where(n_unknown > 0.5, float("nan"), rss)
        return explained_share(rss * (ours.y / theirs.y) ** 2, spread.squares, bk)

    bk = backend_for_state(problem.rows.bk, fitted.bk)
    return per_problem(run_within_memory(bk, job), problem.batch, bk)
