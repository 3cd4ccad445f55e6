"""The rule for shapes: X is (..., rows, features), y is (..., rows), and the rest broadcasts."""

import math
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gramfit._inputs.arrays import Values
from gramfit._inputs.options import check_integer
from gramfit._types import Array


class Layout(NamedTuple):
    """How y was laid out, which is how predictions are."""

    axis: int | None = None
    """The rows axis, if it is not the last."""
    column: bool = False
    target_axes: int = 0
    """How many axes after the rows hold the targets of each problem of a batched X."""

    def pairing(self, n_batch_axes: int, n_model_axes: int | None = None) -> tuple[Any, ...]:
        """Return an index that lines up the batch axes of X with those of y, or of a model."""
        is_whole = n_model_axes is not None and n_batch_axes + self.target_axes > n_model_axes
        added = 0 if is_whole or not n_batch_axes else self.target_axes
        return (..., *[None] * added, slice(None), slice(None))

    def arrange(self, values: Array, n_trailing: int = 0) -> Array:
        """Lay out (..., rows), followed by `n_trailing` further axes, as y was."""
        if self.column and not n_trailing:
            return values[..., None]
        if self.axis is None:
            return values
        rows = values.ndim - 1 - n_trailing
        return array_namespace(values).moveaxis(
            values, rows, self.axis if self.axis >= 0 else rows + 1 + self.axis
        )


_CUBES = (
    "to fit each pixel of one cube on another, put the rows last in both, as in "
    "`fit(np.moveaxis(x, 0, -1)[..., None], np.moveaxis(y, 0, -1))`"
)


def _mismatch(x_shape: tuple[int, ...], y_shape: tuple[int, ...], n_rows: int) -> ValueError:
    mends = [_CUBES] if len(x_shape) > 2 and x_shape == y_shape else []
    if len(x_shape) > 1 and y_shape and x_shape[-1] == y_shape[-1]:
        if x_shape[:-1] == y_shape[:-1] or len(y_shape) > 1:
            mends.append("for a batch of curves with one feature each, pass `x[..., None]`")
        else:
            mends.append(
                "if `X` is (features, rows), pass `X.T`; if it is a batch of curves, `x[..., None]`"
            )
    if len(y_shape) > 1 and n_rows in y_shape[:-1]:
        paired = len(x_shape) - 2
        axis = paired if y_shape[paired:-1][:1] == (n_rows,) else y_shape.index(n_rows)
        if y_shape[-1] == 1 and axis == len(y_shape) - 2:
            mends.append("for a batch of columns, pass `y[..., 0]`")
        else:
            mends.append(f"if axis {axis} of `y` holds the rows, pass `axis={axis}`")
    advice = "; ".join(mends) or "give both the same number of rows"
    return ValueError(
        f"`X` has shape {x_shape} and `y` has shape {y_shape}, but they must be "
        f"(..., rows, features) and (..., rows). {advice[0].upper()}{advice[1:]}."
    )


def find_layout(x_shape: tuple[int, ...], y_shape: tuple[int, ...], axis: Any) -> Layout:
    """Find the rows axis of y. The shapes are as the user gave them."""
    n_rows = x_shape[-2] if len(x_shape) > 1 else x_shape[0]
    if not y_shape:
        raise _mismatch(x_shape, y_shape, n_rows)
    if axis is not None:
        axis = check_integer("axis", axis, -len(y_shape), len(y_shape) - 1)
        n_before = axis % len(y_shape)
        n_after, is_paired = len(y_shape) - 1 - n_before, 0 < n_before == len(x_shape) - 2
        is_cube = x_shape == (*y_shape, 1) or (x_shape == y_shape and len(x_shape) > 2)
        if is_cube and n_after and not is_paired and math.prod(y_shape) > y_shape[axis]:
            raise ValueError(
                f"`X` has shape {x_shape} and `y` has shape {y_shape}, but `axis` names an axis of "
                f"`y` alone. So {_CUBES}."
            )
        if y_shape[axis] != n_rows:
            raise ValueError(
                f"`X` has shape {x_shape}, so {n_rows} rows, but axis {axis} of `y`, of shape "
                f"{y_shape}, has {y_shape[axis]}. `axis` must name the rows axis of `y`, and a "
                "batch of one feature is `x[..., None]`."
            )
        if is_paired and n_after:
            # Counted from the end, the axis stays right when a penalty adds axes in front.
            return Layout(-1 - n_after, target_axes=n_after)
        return Layout(axis if n_after else None)
    if y_shape == (n_rows, 1):
        return Layout(column=True)
    if y_shape[-1] != n_rows:
        raise _mismatch(x_shape, y_shape, n_rows)
    other = max(len(x_shape) - 2, 0)
    if y_shape[:-1][: other + 1] == (*x_shape[:other], n_rows) and n_rows > 1:
        curves = " For a batch of curves with one feature each, pass `x[..., None]`." * (
            x_shape == y_shape
        )
        raise ValueError(
            f"`X` has shape {x_shape} and `y` has shape {y_shape}, so more than one axis of `y` "
            f"could hold the rows. Pass `axis={other}` or `axis=-1`.{curves}"
        )
    return Layout()


def rows_last(values: Values, layout: Layout) -> Values:
    """Arrange something that is shaped like y as (..., rows)."""
    if layout.column:
        return values.indexed((..., 0))
    return values if layout.axis is None else values.with_last(layout.axis)


def _along_rows(values: Values, n_rows: int) -> Values:
    shape = (*values.shape[:-1], n_rows)
    if shape == values.shape:
        return values
    mask = None if values.mask is None else np.broadcast_to(values.mask, shape)
    array = array_namespace(values.array).broadcast_to(values.array, shape)
    return values._replace(array=array, mask=mask)


def arrange_weights(
    weights: Values, y_shape: tuple[int, ...], layout: Layout, n_rows: int
) -> Values:
    """Arrange weights that are shaped like y, or like its rows, as (..., rows)."""
    shape = weights.shape
    if shape == (n_rows,):
        return weights
    if not shape:
        return _along_rows(weights.indexed(None), n_rows)
    if layout.column:
        fits = shape == y_shape
    elif len(shape) == len(y_shape) > 1:
        fits = shape[-1 if layout.axis is None else layout.axis] in (1, n_rows)
    else:
        fits = layout.axis is None and shape[-1] == n_rows
    if not fits:
        raise ValueError(
            f"`{weights.name}` has shape {shape}, but it must be shaped like `y`, {y_shape}, or "
            f"like its "
            f"rows, ({n_rows},)."
        )
    return _along_rows(rows_last(weights, layout), n_rows)
