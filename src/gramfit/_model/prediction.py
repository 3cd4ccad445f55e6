"""A model at new rows: predictions, intervals, slopes and scores."""

from collections.abc import Callable
from typing import Any

from gramfit._devices import Backend, backend_for_state, run_within_memory
from gramfit._inputs.features import read_features
from gramfit._inputs.frames import as_frame, check_indexes
from gramfit._inputs.groups import among_known, check_labelled, code_groups
from gramfit._inputs.problem import Known, make_rows, read_problem
from gramfit._inputs.shapes import broadcast_batches
from gramfit._model.curves import Curves, Points, values_at
from gramfit._model.fitted import Fitted, per_problem
from gramfit._model.inference import explained_share
from gramfit._passes.finite import check_if_spoilt
from gramfit._passes.operand import Operand, broadcast_ids
from gramfit._passes.records import copied, map_fields, moved, pick
from gramfit._passes.slabs import map_slabs
from gramfit._sums.columns import column_spread
from gramfit._sums.residuals import sum_residuals
from gramfit._types import Array, Data, Selection


def check_groups_given(fitted: Fitted, groups: Data) -> None:
    """Require `groups` if the model has them, and refuse it if not."""
    if fitted.groups is not None and groups is None:
        raise ValueError("The model was fitted by groups, so pass `groups=` with each row's label.")
    if fitted.groups is None and groups is not None:
        raise ValueError("The model was fitted without groups, so it cannot take `groups=`.")


def batch_of_rows(fitted: Fitted) -> tuple[int, ...]:
    """Return the batch axes that predictions have. Groups share out the rows instead."""
    return fitted.batch if fitted.groups is None else fitted.batch[:-1]


def curves_on(bk: Backend, curves: Curves, source: Backend) -> Curves:
    """Move curves, and fix their memory order so that a loaded model rounds as the saved one."""
    with bk.scope():
        return map_fields(lambda array: copied(array, bk), moved(curves, source, bk))


def evaluate(
    fitted: Fitted,
    X: Data,
    groups: Data,
    curves_for: Callable[[Backend], Curves],
    function: Callable[[Points, Curves], Array],
    arrange: Callable[[Array, Backend], list[Array]],
    refuse_gradient: str = "",
) -> list[Array]:
    """Apply `function` at the rows of X. `arrange` makes results of its (outputs, ..., rows)."""
    check_groups_given(fitted, groups)
    features = read_features(X, fitted.schema)
    if fitted.schema.has_categories:
        features.check_levels_are_known()
    values, own = features.values, batch_of_rows(fitted)
    batch = broadcast_batches(
        {f"`X` of shape {features.given_shape}": values.shape[:-2], "the model": own}
    )
    codes = None
    if groups is not None:
        frame = as_frame("groups", groups)
        check_indexes({"X": features.frame, "groups": frame})
        coded = among_known(code_groups(groups, frame, features.given_shape), fitted.groups)
        check_labelled(coded)
        codes = coded.codes
    home = backend_for_state(values.source, fitted.bk)
    curves = curves_for(home)

    def job(bk: Backend, x: Operand) -> list[Array]:
        rows = make_rows(bk, batch, x, values.mask)
        n_groups = 1 if codes is None else len(fitted.groups)
        points = Points(rows, broadcast_ids(own, batch), values.float_type, codes, n_groups)
        out = function(points, curves)
        return arrange(bk.xp.reshape(out, (out.shape[0], *batch, rows.n_rows)), bk)

    return [
        values.source.publish(result) for result in features.transformed(home, job, refuse_gradient)
    ]


def plain_curves(fitted: Fitted, bk: Backend) -> Curves:
    """Return what predictions need, on `bk`."""
    return curves_on(bk, Curves(fitted.solution.scaling, fitted.solution.coef), fitted.bk)


def predict(
    fitted: Fitted, X: Data, groups: Data, curves_for: Callable[[Backend], Curves]
) -> Array:
    """Return the predictions, laid out as y was."""
    return evaluate(
        fitted,
        X,
        groups,
        curves_for,
        lambda points, curves: values_at(points, curves, fitted.basis),
        lambda out, _: [fitted.layout.arrange(out[0, ...])],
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
        known=Known(fitted.schema, groups=fitted.groups, targets=fitted.targets),
    )

    def job(bk: Backend) -> Any:
        rows = problem.rows._replace(bk=bk)
        curves = pick(plain_curves(fitted, bk), broadcast_ids(fitted.batch, problem.batch), bk)
        spread = column_spread(rows)
        ours, theirs = curves.scaling.units(bk), spread.scaling.units(bk)
        if rows.weighted:
            # These weights have a scale of their own, whatever the fitted ones had.
            curves = curves._replace(scaling=curves.scaling._replace(w_scale=theirs.w))

        def slab(ids: Selection) -> Array:
            own = pick(curves, ids, bk)
            return sum_residuals(rows.select(ids), own.scaling, own.coef, fitted.basis).rss

        rss = map_slabs(slab, rows.classes(), int(not rows.shares_design), bk)
        check_if_spoilt(rows, rss)
        return explained_share(rss * (ours.y / theirs.y) ** 2, spread.squares, bk)

    bk = backend_for_state(problem.rows.bk, fitted.bk)
    return per_problem(run_within_memory(bk, job), problem.batch, bk)
