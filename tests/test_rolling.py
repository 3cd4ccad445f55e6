"""Each window of `rolling` is `fit` on its rows."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.oracle import answer, assert_close, exact_fit, sample

import gramfit as gf
from gramfit import to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")


def assert_each_is_its_fit(
    model, X, y, window, degree=1, *, ends=None, min_obs=None, groups=None, weights=None, **options
):
    """Compare one series with `fit`, window by window."""
    names = ("status", "n_obs", "coef", "intercept", "stderr", "r2", "aic")
    found = {name: to_numpy(getattr(model, name)) for name in names}
    labels = np.zeros(len(y)) if groups is None else groups
    for end in range(len(y)) if ends is None else ends:
        own = np.flatnonzero(labels[: end + 1] == labels[end])[-(window or len(y)) :]
        w = None if weights is None else weights[own]
        least = min_obs or window or found["coef"].shape[-1] + options.get("intercept", True)
        alone = gf.fit(X[own], y[own], degree, weights=w, min_obs=least, **options)
        for name in names if alone.dof > 0 and alone.r2 < 1 - 1e-9 else names[:4]:
            expected = getattr(alone, name)
            size = np.nanmax(np.abs(np.r_[expected, name == "r2"]))
            assert_allclose(
                found[name][end], expected, rtol=1e-7, atol=1e-9 * size, err_msg=f"{name} at {end}"
            )


OPTIONS = [{}, {"intercept": False}, {"ridge": 2.0}, {"errors": "HC1"}, {"terms": ["x0^2", "x1"]}]


@pytest.mark.many_shapes
@pytest.mark.parametrize("window", [9, None])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_window(xp, window, options):
    X, y = sample(31)
    model = gf.rolling(xp.asarray(X), xp.asarray(y), window, 2, **options)
    assert xp.host(model.status).shape == (31,)
    assert_each_is_its_fit(model, X, y, window, 2, **options)


@pytest.mark.parametrize("own_gaps", [True, False])
@pytest.mark.usefixtures("small_tiles")
def test_weights_gaps_groups_and_many_targets(own_gaps, tmp_path):
    rng, (X, y) = np.random.default_rng(0), sample(150, 2, (3,))
    X, y, w = X[0], y.copy(), rng.integers(0, 9, 150) / 2
    X[rng.random(150) < 0.1, 1] = np.nan
    y[(rng.random(y.shape) < 0.1) & own_gaps] = np.nan
    for groups in (None, rng.choice(4, 150, p=[0.7, 0.2, 0.08, 0.02])):
        options = {"weights": w, "groups": groups, "min_obs": 5, "missing": "omit"}
        model = gf.rolling(X, y, 12, **options)
        model.save(tmp_path / "model.npz")
        assert_array_equal(gf.load(tmp_path / "model.npz").forecast(X), model.forecast(X))
        assert_array_equal(model[2].stderr, model.stderr[2])
        assert_each_is_its_fit(model[2], X, y[2], 12, **options)


def test_many_targets_on_every_backend(xp):
    X, y = sample(20, 2, (3,))
    model, expected = (
        gf.rolling(xp.asarray(X[0]), xp.asarray(y), 6),
        gf.rolling(np.stack([X[0]] * 3), y, 6),
    )
    for name in ("coef", "stderr", "r2", "status"):
        assert_close(getattr(model, name), getattr(expected, name))
    assert_close(model.forecast(xp.asarray(X[0])), expected.forecast(X[0]))


@pytest.mark.parametrize("n_targets", [1, 2])
@pytest.mark.parametrize("at", [39, 40, 47])
def test_a_spike_leaves_no_trace_and_a_far_origin_costs_nothing(at, n_targets):
    x = 1.7e9 + np.arange(100.0)
    y = np.sin(np.arange(100) / 7) + 1e6
    spiked = np.where(np.arange(100) == at, 1e30, y)
    clean, model = (gf.rolling(x, np.stack([a] * n_targets), 20, 2)[0] for a in (y, spiked))
    outside = np.r_[19:at, at + 20 : 100]
    assert_array_equal(model.coef[outside], clean.coef[outside])
    assert_close(model[99].predict(x[80:]) - 1e6, exact_fit(x[80:], y[80:] - 1e6, 2).fitted, 1e-9)
    assert_each_is_its_fit(model, x, spiked, 20, 2, ends=range(at, at + 20))


def test_a_long_expanding_fit_with_a_repeated_column():
    X, y = sample(40_000, 3)
    X[:, 2] = 2 * X[:, 0]
    model = gf.rolling(X, y, None)
    assert (model.status[3:] == gf.Status.RANK_DEFICIENT).all()
    assert_each_is_its_fit(model, X, y, None, ends=[183, 2500, 39_999])


@pytest.mark.parametrize("window", [30, 700, None])
def test_windows_in_which_a_term_is_dependent(window):
    X, y = sample(2500, 3)
    X[200:1900, 1] = 0.1
    X[:, 2] = np.where(np.arange(2500) < 1500, 2 * X[:, 0], X[:, 2])
    assert_each_is_its_fit(gf.rolling(X, y, window), X, y, window, ends=range(0, 2500, 61))


def test_a_column_of_ones_centres_r2():
    X, y = sample(40)
    ours = gf.rolling(gf.add_intercept(X), y, 9, intercept=False)
    assert_close(ours.r2, gf.rolling(X, y, 9).r2)


def test_each_row_is_forecast_by_the_window_before_it():
    (X, y), groups = sample(40, 1), np.arange(40) % 2
    model = gf.rolling(X, y, 5, groups=groups)
    for lag in (0, 1, 3):
        found = model.forecast(X, lag)
        assert np.isnan(found[: 8 + 2 * lag]).all()
        for row in range(8 + 2 * lag, 40):
            own = np.arange(row - 2 * lag - 8, row - 2 * lag + 1, 2)
            assert_close(found[row], gf.fit(X[own], y[own]).predict(X[row])[0])


def test_frames_and_cubes_keep_their_labels():
    X, y = sample(30, 1, (2,))
    frame = pd.DataFrame({"x": X[0, :, 0], "side": ["n"] * 12 + ["s"] * 18, "a": y[0], "b": y[1]})
    model = gf.rolling(frame[["x", "side"]], frame[["a", "b"]], 8)
    assert model.forecast(frame).shape == (30, 2)
    assert np.isnan(model.forecast(frame)[12]).all()
    assert (model.status[:, 7:] == gf.Status.OK).all()
    assert_close(answer(model["b"][29])[:2], answer(gf.fit(frame.x[22:], frame.b[22:])))
    assert list(model.table())[:4] == ["target", "row", "index", "term"]
    cube = xr.DataArray(y.T, {"time": np.arange(30) * 2.0, "site": [5, 6]})
    trend = gf.rolling(cube.time, cube, 8)
    assert trend.coef.dims == ("site", "time", "term")
    assert trend.forecast(cube.time).dims == cube.dims
    assert_close(
        trend.forecast(cube.time).values.T,
        gf.rolling(cube.time.values, y, 8).forecast(cube.time.values),
    )


@pytest.mark.filterwarnings("error")
def test_short_windows_give_no_warning():
    assert gf.rolling(*sample(9), 4).status.tolist() == [gf.Status.NO_DATA] * 3 + [0] * 6


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda X, y: gf.rolling(X, y, 0), "`window`"),
        (lambda X, y: gf.rolling(X, y, 5, min_obs=6), "`min_obs`"),
        (lambda X, y: gf.rolling(X, np.r_[np.nan, y[1:]], 5), "NaN at row 0"),
        (lambda X, y: gf.rolling(X, y, 5).forecast(X[1:]), "200 rows"),
        (lambda X, y: gf.fit(X, y).forecast(X), "rolling"),
    ],
)
def test_what_is_refused(call, problem):
    with pytest.raises(ValueError, match=problem):
        call(*sample())


def test_r2_is_centred_in_the_windows_where_a_feature_is_constant():
    x, y = np.repeat([1.0, 2], 5), 10 + np.sin(np.arange(10.0))
    assert_each_is_its_fit(
        gf.rolling(x, np.stack([y, y]), 4, intercept=False)[1], x, y, 4, intercept=False
    )


@pytest.mark.parametrize("window", [1, 97, 250, 1100, None])
def test_targets_on_one_long_design_equal_each_alone(window):
    X, y = sample(3001, 2, (3,))
    model, alone = (gf.rolling(X[0], targets, window, min_obs=1) for targets in (y, y[2]))
    for name in ("coef", "intercept", "stderr", "r2", "status"):
        assert_close(getattr(model, name)[2, 5:], getattr(alone, name)[5:], 1e-9)


@pytest.mark.parametrize("unit", [1, 1e-170])
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"ridge": 0.5}], ids=str)
def test_a_flag_that_is_constant_in_most_windows(unit, options):
    X, y = sample(90, 2, (2,))
    X = np.c_[np.arange(90) // 40 % 2 * unit, X[0, :, 0]]
    degree = 2 if unit == 1 else 1
    for model in (
        gf.rolling(X, y, 15, degree, **options)[1],
        gf.rolling(X, y[1], 15, degree, **options),
    ):
        assert_each_is_its_fit(model, X, y[1], 15, degree, ends=range(0, 90, 4), **options)


def test_a_batch_of_series_is_forecast_each_from_its_own_rows():
    X, y = sample(40, 2, (3,))
    expected = [gf.rolling(X[k], y[k], 9).forecast(X[k]) for k in range(3)]
    assert_allclose(gf.rolling(X, y, 9).forecast(X), expected)
    a, b = (xr.DataArray(part.T, dims=("time", "site")) for part in (X[..., 0], y))
    found = gf.rolling(a, b, 9, axis="time").forecast(a)
    assert found.dims == b.dims
    assert_allclose(found.T, gf.rolling(X[..., :1], y, 9).forecast(X[..., :1]))


def test_short_windows_have_no_data_where_results_are_float32():
    with pytest.importorskip("jax").enable_x64(False):
        X, y = sample(12, 1)
        status = gf.rolling(gf.asarray(X, "jax"), gf.asarray([y, -y], "jax"), 5).status
    assert status.tolist() == [[gf.Status.NO_DATA] * 4 + [gf.Status.OK] * 8] * 2
