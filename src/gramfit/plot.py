"""Pictures of a fit. They need the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the Axes. Arrays may be on any backend.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit._api.cross_validate import CrossValidation
from gramfit._api.transfer import to_numpy
from gramfit._inputs.arrays import as_values, is_dask
from gramfit._inputs.coordinates import check_coordinates
from gramfit._inputs.frames import as_frame, check_indexes, column_names, is_series, series_to_numpy
from gramfit._model.model import Model
from gramfit._model.predictor import predict_at_days
from gramfit._model.profiles import profile
from gramfit._passes.operand import as_days
from gramfit._types import Data

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.dates import ConciseDateFormatter
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("gramfit.plot needs matplotlib. Install the `plot` extra.") from error

__all__ = [
    "cost_history",
    "effect",
    "fitted_curve",
    "predicted_vs_actual",
    "qq",
    "residuals",
    "validation_curve",
]

_CURVE_POINTS = 400
_CELLS = 300
_DRAWN_WHOLE = 20_000
# Labels of six digits, such as prices, overlap if an axis has more.
_MOST_TICKS = 5
_MOST_NAMED_LINES = 10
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
            "Use `effect`, `predicted_vs_actual` or `residuals`."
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
    return _with_legend(ax, x)


def _with_legend(ax: Axes, x: Any) -> Axes:
    if x.dtype.kind == "M":
        formatter: Any = ConciseDateFormatter
        ax.xaxis.set_major_formatter(formatter(ax.xaxis.get_major_locator()))
    ax.legend()
    return ax


def effect(
    model: Model, X: Data, feature: str | int, level: float = 0.95, *, ax: Axes | None = None
) -> Axes:
    """Draw the fitted curve along one feature, with its confidence band.

    Parameters
    ----------
    model : Model
        A single problem. The band has its kind of errors.
    X : array or frame, shape (rows, features)
        Gives the feature's range. The others are held at their medians or commonest levels.
    feature : name or position
    level : float, default 0.95
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import gramfit as gf
    >>> X = [[0, 1], [1, 0], [2, 2], [3, 1], [4, 0]]
    >>> ax = gf.plot.effect(gf.fit(X, [1, 2, 5, 9, 9]), X, "x0")
    """
    curve = profile(model._fitted, X, feature, level, _CURVE_POINTS)
    ax = _axes(ax, curve.name, f"fitted {model._fitted.naming.response or 'y'}")
    (line,) = ax.plot(curve.x, curve.middle, label="others at typical values")
    style = {
        "color": line.get_color(),
        "alpha": 0.25,
        "linewidth": 0,
        "label": f"{100 * level:g}% confidence",
    }
    ax.fill_between(curve.x, curve.lower, curve.upper, **style)  # type: ignore[arg-type]
    return _with_legend(ax, curve.x)


def cost_history(
    costs: Data | Model, *, labels: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the cost after each step of descent.

    Parameters
    ----------
    costs : array, shape (..., steps), or a Model that was fitted by descent
        Each problem is a line. Of a large batch, 50 evenly spaced ones are drawn.
    labels : sequence, optional
        A name for each line, such as its learning rate. Up to 10 lines get a legend.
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
    names = [f"run {k}" for k in range(len(lines))] if labels is None else [*map(str, labels)]
    if len(names) != len(lines):
        raise ValueError(f"There are {len(names)} `labels`, but `costs` has {len(lines)} lines.")
    lines = lines[:: -(-len(lines) // _MOST_LINES)]
    # A diverged run would stretch the axis past what it can label.
    lines = np.where(lines < 1e100, lines, np.nan)
    ax = _axes(ax, "iteration", "cost")
    drawn = ax.plot(np.arange(1, lines.shape[1] + 1), lines.T)
    if len(names) <= _MOST_NAMED_LINES and (labels is not None or len(names) > 1):
        for text in ax.legend(drawn, names).get_texts():
            text.set_parse_math(False)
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
    ax.locator_params("x", nbins=_MOST_TICKS)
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
    ax.locator_params("x", nbins=_MOST_TICKS)
    anchor = min(_extent(actual), default=0.0)
    ax.axline((anchor, anchor), slope=1, color="black", linewidth=1)
    return ax


def qq(y: Data, pred: Data, *, ax: Axes | None = None) -> Axes:
    """Draw the sorted residuals against the normal distribution's quantiles.

    Parameters
    ----------
    y, pred : array, shape (rows,) or (rows, 1)
        Rows with a missing value are left out. The line passes through the quartiles.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import gramfit as gf
    >>> ax = gf.plot.qq([1, 2, 5, 6], [1.2, 1.9, 4.8, 6.3])
    """
    from scipy.special import ndtri

    missed = np.subtract(*_actual_and_predicted(y, pred))
    if not len(missed := np.sort(missed[np.isfinite(missed)])):
        raise ValueError("No row has both a value and a prediction, so there is nothing to draw.")
    ax = _axes(ax, "normal quantile", f"residual of {_name(y, 'y')}")
    _points(ax, ndtri((np.arange(len(missed)) + 0.5) / len(missed)), missed)
    low, high = ((ndtri(share), np.quantile(missed, share)) for share in (0.25, 0.75))
    ax.axline(low, high, color="black", linewidth=1)
    return ax


def validation_curve(cv: CrossValidation, *, ax: Axes | None = None) -> Axes:
    """Draw the error of each degree, with a line for each ridge.

    Colours follow the ridge. The best one's line has a band of one standard error over the folds.
    With one degree, the ridges run along the x axis. Several lassos take the place of the ridges.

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
    if np.ndim(cv.degree):
        raise ValueError("A validation curve shows one problem, but `cv` holds a batch.")
    errors = to_numpy(cv.fold_mse).reshape(len(cv.degrees), len(cv.ridges), len(cv.lassos), -1)
    if len(cv.lassos) > 1:
        name, strengths, chosen = "lasso", cv.lassos, cv.lasso
        errors = errors[:, cv.ridges.index(cv.ridge)]
    else:
        name, strengths, chosen, errors = "ridge", cv.ridges, cv.ridge, errors[:, :, 0]
    by_penalty = len(cv.degrees) == 1 < len(strengths)
    ax = _axes(ax, name if by_penalty else "degree", "cross-validated mean squared error")
    across, lines = (strengths, cv.degrees) if by_penalty else (cv.degrees, strengths)
    best = (chosen, cv.degree) if by_penalty else (cv.degree, chosen)
    errors = errors[..., ~np.isnan(errors).all(axis=(0, 1))]
    x = np.sort(across)
    errors = (errors if by_penalty else errors.swapaxes(0, 1))[:, np.argsort(across)]
    means = errors.mean(axis=-1)
    spreads = errors.std(axis=-1) / np.sqrt(max(1, errors.shape[-1] - 1))
    colours = plt.get_cmap("viridis")(np.linspace(0, 0.9, len(lines)))
    for k, colour in zip(np.argsort(lines), colours, strict=True):
        is_best, label = lines[k] == best[1], f"{'degree' if by_penalty else name} {lines[k]:g}"
        style: Any = {"linewidth": 2.5, "zorder": 3} if is_best else {"linewidth": 1}
        ax.plot(x, means[k], marker="o", markersize=3, color=colour, label=label, **style)
        if is_best:
            ax.fill_between(
                x,
                means[k] - spreads[k],
                means[k] + spreads[k],
                color=colour,
                alpha=0.15,
                linewidth=0,
            )
    least = np.nanmin(means)
    ax.plot(
        best[0],
        least,
        linestyle="",
        marker="*",
        markersize=14,
        color="black",
        label="best",
        zorder=4,
    )
    if by_penalty:
        ax.set_xscale("log") if x[0] else ax.set_xscale("symlog", linthresh=x[x > 0].min(initial=1))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if np.nanmax(means) > 10 * least > 0:
        # A fit that blows up would flatten the part that decides.
        ax.set_yscale("log")
        ax.set_ylim(
            least / 1.5, min(np.nanmax(means) * 1.5, max(100 * least, 2 * np.nanmin(means[:, 0])))
        )
    ax.legend(**({"loc": "center left", "bbox_to_anchor": (1, 0.5)} if len(lines) > 4 else {}))
    return ax
