"""What the plots draw."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from support.oracle import assert_close, sample

import gramfit as gf
from gramfit import plot

X, y = sample(50, 1)


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_fitted_curve(xp, ax):
    parts = [xp.asarray(part) for part in (X[:40], y[:40], X[40:], y[40:])]
    model = gf.fit(*parts[:2], 2)
    assert plot.fitted_curve(model, *parts, ax=ax) is ax
    train, test, curve = ax.lines
    assert_close(train.get_xydata(), np.c_[X, y][:40])
    assert_close(test.get_xydata(), np.c_[X, y][40:])
    assert_close(curve.get_ydata(), model.predict(np.linspace(X.min(), X.max(), 400)))


def test_residuals_and_predictions(xp, ax):
    assert_close(
        plot.residuals(xp.asarray(y), xp.asarray(X), ax=ax).lines[0].get_xydata(),
        np.c_[X, y - X[:, 0]],
    )
    assert_close(
        plot.predicted_vs_actual(xp.asarray(y), xp.asarray(X)).lines[0].get_xydata(), np.c_[y, X]
    )


def test_cost_history(ax):
    with pytest.warns(gf.FitWarning):
        _, costs = gf.gradient_descent(X, y, [0], [0.1, 9], 400)
    plot.cost_history(costs, ax=ax).figure.canvas.draw()
    assert_close(ax.lines[0].get_ydata(), costs[0])
    with pytest.raises(ValueError, match="no costs"):
        plot.cost_history(gf.fit(X, y))


def test_validation_curve(ax):
    cv = gf.cross_validate(X, y, [3, 1, 2], [0, 1])
    assert_close(plot.validation_curve(cv, ax=ax).lines[1].get_ydata(), cv.mse[[1, 2, 0], 1])


def test_millions_of_points_are_thinned_but_outliers_stay(ax):
    actual, pred = np.random.default_rng(0).normal(size=(2, 2_000_000))
    actual[1234], pred[5] = 40, np.nan
    drawn = plot.predicted_vs_actual(actual, pred, ax=ax).lines[0].get_xdata()
    assert len(drawn) < 90_000
    assert drawn.max() == 40


def test_names_stay_text_and_dates_stay_dates(ax):
    table = pd.DataFrame({r"$\oops{$": pd.date_range("2020", periods=50), "cost in $ or $k": y})
    when, cost = (table[name] for name in table)
    plot.fitted_curve(gf.fit(when, cost), table, cost, ax=ax).figure.canvas.draw()
    assert (ax.get_xlabel(), ax.get_ylabel()) == tuple(table.columns)
    assert ax.lines[-1].get_xdata()[0] == np.datetime64("2020-01-01")


def test_durations_are_drawn_in_days(ax):
    days = np.arange(50).astype("m8[D]").astype("m8[ns]")
    points, curve = plot.fitted_curve(gf.fit(days, days), days, days, ax=ax).lines
    assert_close(points.get_xydata()[-1], [49, 49])
    assert_close(curve.get_xydata()[-1], [49, 49])


def test_an_effect_holds_the_other_columns_at_typical_values(ax):
    frame = pd.DataFrame({"a$": X[:, 0], "b": y**2, "side": ["n"] * 10 + ["s"] * 40})
    model = gf.fit(frame, y, 2, errors="HC1")
    plot.effect(model, frame, "a$", 0.9, ax=ax)
    grid = np.linspace(X.min(), X.max(), 400)
    held = {"a$": grid, "b": np.sort(y**2)[24], "side": "s"}
    assert_close(ax.lines[0].get_xydata(), np.c_[grid, model.predict(held)])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    lower, upper = model.predict_interval(held, 0.9, "mean")
    assert_close([band.min(), band.max()], [lower.min(), upper.max()])
    with pytest.raises(ValueError, match="must be one of"):
        plot.effect(model, frame, "side")


def test_a_qq_plot_of_normal_quantiles_is_a_line(ax):
    normal = scipy.stats.norm.ppf((np.arange(40) + 0.5) / 40)
    plot.qq(np.r_[3 * normal[::-1], np.nan], np.zeros(41), ax=ax)
    assert_close(ax.lines[0].get_xydata(), np.c_[normal, 3 * normal])


def test_nine_ridges_have_one_band_and_nine_colours(ax):
    plot.validation_curve(gf.cross_validate(X, y, [1, 2], [0, *10.0 ** np.arange(-2, 6)]), ax=ax)
    assert len(ax.collections) == 1
    assert len({tuple(line.get_color()) for line in ax.lines[:9]}) == 9


@pytest.mark.parametrize("draw", [gf.plot.residuals, gf.plot.predicted_vs_actual])
def test_the_tick_labels_of_prices_do_not_overlap(draw):
    prices = np.linspace(120_000, 960_000, 50)
    ax = draw(prices, prices + 1000 * np.cos(prices))
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert all(left.x1 + 10 < right.x0 for left, right in itertools.pairwise(boxes))


def test_several_cost_histories_have_a_legend():
    costs = [[3, 2, 1], [3, 1, 0.5]]
    for labels, expected in (None, ["run 0", "run 1"]), ([0.1, "$a$"], ["0.1", "$a$"]):
        texts = gf.plot.cost_history(costs, labels=labels).get_legend().get_texts()
        assert [text.get_text() for text in texts] == expected
        assert not any(text.get_parse_math() for text in texts)
