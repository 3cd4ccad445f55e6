"""Pictures of a fit. They need the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the Axes. Arrays may be on any backend.
"""

from typing import Any

import numpy as np

from gramfit._api.cross_validate import CrossValidation
from gramfit._api.transfer import to_numpy
from gramfit._inputs.arrays import as_values, is_dask
from gramfit._inputs.coordinates import check_coordinates
from gramfit._inputs.frames import as_frame, check_indexes, column_names, is_series, series_to_numpy
from gramfit._model.model import Model, predict_at_days
from gramfit._passes.operand import as_days
from gramfit._types import Data

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.dates import ConciseDateFormatter
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("gramfit.plot needs matplotlib. Install the `plot` extra.") from error

__all__ = ["cost_history", "fitted_curve", "predicted_vs_actual", "residuals", "validation_curve"]

_CURVE_POINTS = 400
_CELLS = 300
_DRAWN_WHOLE = 20_000
_MOST_LINES = 50


def _axes(ax: Axes | None, x_label: str, y_label: str) -> Axes:
    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    # Column names are text, even if they hold dollar signs.
    ax.set_xlabel(x_label, parse_math=False, usetex=False)
    ax.set_ylabel(y_label, parse_math=False, usetex=False)
    return ax


def _name(data: Data, default: str) -> str:
    frame = as_frame(default, data)
    return default if frame is None else column_names(frame)[0] or default


def _vector(name: str, data: Data, column: str | None = None) -> Any:
    """Return one column on the host, with dates left as dates."""
    frame = as_frame(name, data)
    if frame is not None and not is_series(frame):
        names = column_names(frame)
        if column in names or len(names) == 1:
            frame = frame[:, names.index(column) if column in names else 0]
    if frame is not None and is_series(frame):
        data = series_to_numpy(frame)
    given = as_values(name, data.compute() if is_dask(data) else data)
    values = given.source.to_numpy(given.array)
    if given.mask is not None:
        values = np.where(given.mask, np.nan, _as_numbers(values))
    values = as_days(values) if values.dtype.kind == "m" else values
    if values.shape[1:] not in ((), (1,)) or not values.ndim:
        raise ValueError(
            f"`{name}` must be one column to be drawn, but it has shape {values.shape}."
        )
    return values.ravel()


def _check_paired(**arguments: Data) -> None:
    check_indexes({name: as_frame(name, data) for name, data in arguments.items()})
    check_coordinates(arguments)


def _as_numbers(values: Any) -> Any:
    return as_days(values) if values.dtype.kind in "mM" else values.astype(np.float64, copy=False)


def _extent(values: Any) -> list[float]:
    """Return the least and greatest finite values, if there are any."""
    finite = values[np.isfinite(values)]
    return [float(finite.min()), float(finite.max())] if finite.size else []


def _points(ax: Axes, x: Any, y: Any, **style: Any) -> None:
    """Draw points. Of many, one stands for each cell of a fine grid, so outliers still show."""
    if len(x) != len(y):
        raise ValueError(f"There are {len(x)} values for the x axis but {len(y)} for the y axis.")
    if len(x) > _DRAWN_WHOLE:
        cells = np.zeros(len(x))
        for values in map(_as_numbers, (x, y)):
            low, high = _extent(values) or (0, 0)
            cells = cells * _CELLS + np.floor((values - low) / (high - low or 1) * (_CELLS - 1))
        (shown,) = np.nonzero(np.isfinite(cells))
        one_each = np.full(_CELLS**2, -1)
        one_each[cells[shown].astype(np.intp)] = shown
        x, y = (values[one_each[one_each >= 0]] for values in (x, y))
    size = 5 if len(x) < 1000 else 2
    ax.plot(
        x,
        y,
        linestyle="",
        marker="o",
        markersize=size,
        markeredgewidth=0,
        alpha=0.6,
        rasterized=size < 5,
        **style,
    )


def fitted_curve(
    model: Model,
    X: Data,
    y: Data,
    X_test: Data = None,
    y_test: Data = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw training and test points with the curve of a model of one feature.

    Parameters
    ----------
    model : Model
        A single problem with one numeric feature.
    X, y : array or frame, shape (rows,) or (rows, 1)
    X_test, y_test : array or frame, optional
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import gramfit as gf
    >>> x, y = [0, 1, 2, 3], [1, 2, 5, 9]
    >>> ax = gf.plot.fitted_curve(gf.fit(x, y, degree=2), x, y)
    """
    if len(model.features) != 1 or model.coef.ndim != 1:
        raise ValueError(
            f"A curve needs one fit of one feature, but the model has the features "
            f"{model.features[:5]} and `coef` of shape {tuple(model.coef.shape)}. "
            "Use `predicted_vs_actual` or `residuals`."
        )
    if (X_test is None) != (y_test is None):
        raise ValueError("Pass both `X_test` and `y_test`, or neither.")
    (feature,) = model.features
    ax = _axes(ax, "x" if feature == "x0" else feature, _name(y, "y"))
    sets = {"train": (X, y)} if X_test is None else {"train": (X, y), "test": (X_test, y_test)}
    ends = []
    for label, (xs, ys) in sets.items():
        _check_paired(X=xs, y=ys)
        x = _vector("X", xs, feature)
        _points(ax, x, _as_numbers(_vector("y", ys)), label=label)
        ends += _extent(_as_numbers(x))
    grid = np.linspace(min(ends, default=0), max(ends, default=1), _CURVE_POINTS)
    shown = (grid * 86_400e6).astype("M8[us]") if x.dtype.kind == "M" else grid
    ax.plot(shown, predict_at_days(model, grid), color="black", label=f"degree {model.degree} fit")
    if x.dtype.kind == "M":
        formatter: Any = ConciseDateFormatter
        ax.xaxis.set_major_formatter(formatter(ax.xaxis.get_major_locator()))
    ax.legend()
    return ax


def cost_history(costs: Data | Model, *, ax: Axes | None = None) -> Axes:
    """Draw the cost after each step of descent.

    Parameters
    ----------
    costs : array, shape (..., steps), or a Model that was fitted by descent
        Each problem is a line. Of a large batch, 50 evenly spaced ones are drawn.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import gramfit as gf
    >>> _, costs = gf.gradient_descent([[1, -1], [1, 1]], [1, 5], [0, 0], 0.1, 50)
    >>> ax = gf.plot.cost_history(costs)
    """
    if isinstance(costs, Model) and (costs := costs.costs) is None:
        raise ValueError("The model has no costs. Fit it with `solver=gf.GradientDescent()`.")
    values = np.atleast_1d(to_numpy(costs))
    if not values.size:
        raise ValueError(f"`costs` has shape {values.shape}, so there is nothing to draw.")
    lines = values.reshape(-1, values.shape[-1])
    lines = lines[:: -(-len(lines) // _MOST_LINES)]
    # A diverged run would stretch the axis past what it can label.
    lines = np.where(lines < 1e100, lines, np.nan)
    ax = _axes(ax, "iteration", "cost")
    ax.plot(np.arange(1, lines.shape[1] + 1), lines.T)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    positive = lines[lines > 0]
    if positive.size and positive.max() > 30 * positive.min():
        ax.set_yscale("log", nonpositive="mask")
    return ax


def _actual_and_predicted(y: Data, pred: Data) -> tuple[Any, Any]:
    _check_paired(y=y, pred=pred)
    actual, predicted = _as_numbers(_vector("y", y)), _as_numbers(_vector("pred", pred))
    if len(actual) != len(predicted):
        raise ValueError(f"`y` has {len(actual)} rows but `pred` has {len(predicted)}.")
    return actual, predicted


def residuals(y: Data, pred: Data, *, ax: Axes | None = None) -> Axes:
    """Draw ``y - pred`` against `pred`.

    Parameters
    ----------
    y, pred : array, shape (rows,) or (rows, 1)
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import gramfit as gf
    >>> ax = gf.plot.residuals([1, 2, 5], [1.2, 1.9, 4.8])
    """
    actual, predicted = _actual_and_predicted(y, pred)
    ax = _axes(ax, f"predicted {_name(y, 'y')}", "residual")
    _points(ax, predicted, actual - predicted)
    ax.axhline(0, color="black", linewidth=1)
    return ax


def predicted_vs_actual(y: Data, pred: Data, *, ax: Axes | None = None) -> Axes:
    """Draw `pred` against `y`, with the line on which they are equal.

    Parameters
    ----------
    y, pred : array, shape (rows,) or (rows, 1)
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import gramfit as gf
    >>> ax = gf.plot.predicted_vs_actual([1, 2, 5], [1.2, 1.9, 4.8])
    """
    actual, predicted = _actual_and_predicted(y, pred)
    ax = _axes(ax, f"actual {_name(y, 'y')}", f"predicted {_name(y, 'y')}")
    _points(ax, actual, predicted)
    anchor = min(_extent(actual), default=0.0)
    ax.axline((anchor, anchor), slope=1, color="black", linewidth=1)
    return ax


def validation_curve(cv: CrossValidation, *, ax: Axes | None = None) -> Axes:
    """Draw the error of each degree, with a line for each ridge and a band over the folds.

    Parameters
    ----------
    cv : CrossValidation
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import gramfit as gf
    >>> cv = gf.cross_validate(range(20), [k**0.5 for k in range(20)])
    >>> ax = gf.plot.validation_curve(cv)
    """
    ax = _axes(ax, "degree", "cross-validated mean squared error")
    order = np.argsort(cv.degrees)
    degrees, errors = np.array(cv.degrees)[order], to_numpy(cv.fold_mse)[order]
    for ridge, folds in zip(cv.ridges, errors.swapaxes(0, 1), strict=True):
        (line,) = ax.plot(degrees, folds.mean(axis=1), marker="o", label=f"ridge {ridge:g}")
        ax.fill_between(
            degrees,
            folds.min(axis=1),
            folds.max(axis=1),
            color=line.get_color(),
            alpha=0.12,
            linewidth=0,
        )
    best = to_numpy(cv.mse)[cv.degrees.index(cv.degree), cv.ridges.index(cv.ridge)]
    ax.plot(cv.degree, best, linestyle="", marker="*", markersize=14, color="black", label="best")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if np.nanmax(errors) > 30 * np.nanmin(errors) > 0:
        ax.set_yscale("log")
    ax.legend()
    return ax
