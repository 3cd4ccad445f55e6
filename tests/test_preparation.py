"""Scalers, design matrices, splits and metrics."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.preprocessing import PolynomialFeatures
from support.oracle import assert_close, sample

import gramfit as gf

METRICS = ["mean_squared_error", "root_mean_squared_error", "mean_absolute_error", "r2_score"]


@pytest.mark.parametrize("shape", [(30,), (30, 3), (2, 30, 3)])
def test_normalization(xp, shape):
    X = np.random.default_rng(0).normal(5, 3, shape)
    rows = {"axis": max(X.ndim - 2, 0), "keepdims": True}
    assert_close(
        xp.host(gf.normalize_z(xp.asarray(X))), (X - X.mean(**rows)) / X.std(ddof=1, **rows), 1e-14
    )
    assert_close(gf.normalize_z(xp.asarray(X), ddof=0), (X - X.mean(**rows)) / X.std(**rows), 1e-14)
    assert_close(
        xp.host(gf.normalize_minmax(xp.asarray(X))), (X - X.min(**rows)) / np.ptp(X, **rows), 1e-15
    )


@pytest.mark.many_shapes
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("n_columns", [1, 3, 40])
def test_normalization_in_many_tiles(xp, small_tiles, order, n_columns):
    X = np.asarray(sample(2001, n_columns)[0], order=order)
    assert_close(gf.normalize_z(xp.asarray(X)), (X - X.mean(0)) / X.std(0, ddof=1), 1e-13)
    assert np.array_equal(
        xp.host(gf.normalize_minmax(xp.asarray(X))), (X - X.min(0)) / np.ptp(X, axis=0)
    )


@pytest.mark.parametrize("method", ["z", "minmax"])
def test_new_rows_are_scaled_by_the_training_statistics(xp, method):
    X = sample(40)[0]
    scaler = pickle.loads(pickle.dumps(gf.fit_scaler(xp.asarray(X[:30]), method)))
    train = X[:30]
    center, scale = (
        (train.mean(0), train.std(0, ddof=1))
        if method == "z"
        else (train.min(0), np.ptp(train, axis=0))
    )
    scaled = scaler.transform(xp.asarray(X[30:]))
    assert_close(xp.host(scaled), (X[30:] - center) / scale)
    assert_close(xp.host(scaler.inverse_transform(scaled)), X[30:])


@pytest.mark.parametrize("normalize", [gf.normalize_z, gf.normalize_minmax])
def test_constant_tiny_and_huge_columns(either_path, normalize):
    ramp = np.linspace(0, 1, 999)
    scaled = normalize(
        np.c_[np.full(999, 0.1), np.zeros(999), ramp * 1e-18, ramp * 1e-300, ramp * 1e300]
    )
    assert not scaled[:, :2].any()
    assert_close(scaled[:, 2:], np.tile(normalize(ramp), (3, 1)).T, 1e-14)
    assert normalize([[3.0, 4.0]]).tolist() == [[0, 0]]


def test_the_float32_mean_of_a_million_rows_does_not_drift(xp):
    X = np.full((1_000_000, 2), 0.1, dtype=np.float32)
    X[::2, 1] = 0.3
    assert_allclose(
        xp.host(gf.fit_scaler(xp.asarray(X)).center), X[:2].astype(float).mean(0), rtol=1e-13
    )
    scaled = xp.host(gf.normalize_z(xp.asarray(X), ddof=0))
    assert scaled.dtype == np.float32
    assert scaled[:2].tolist() == [[0, 1], [0, -1]]


def test_gaps_are_left_out_and_stay_gaps(xp):
    X = np.array([[1, np.nan, np.nan], [np.nan, 10, np.nan], [3, 20, np.nan], [5, 30, np.nan]])
    expected = np.array(
        [[-1, np.nan, np.nan], [np.nan, -1, np.nan], [0, 0, np.nan], [1, 1, np.nan]]
    )
    assert_close(gf.normalize_z(xp.asarray(X)), expected)
    assert_close(gf.normalize_minmax(xp.asarray(X)), (expected + 1) / 2)
    masked = np.ma.array(np.nan_to_num(X, nan=99), mask=np.isnan(X))
    assert_close(gf.normalize_z(masked).filled(np.nan), expected)


@pytest.mark.parametrize("normalize", [gf.normalize_z, gf.normalize_minmax])
def test_infinity_is_refused(normalize):
    with pytest.raises(ValueError, match=r"infinity \(inf\) at row 2, column 1\."):
        normalize([[np.nan, 1], [2, 2], [3, np.inf]])


@pytest.mark.parametrize("bias", [True, False])
def test_polynomial_features(xp, bias):
    X = sample(9, 3, batch=(2,))[0]
    expected = [PolynomialFeatures(3, include_bias=bias).fit_transform(part) for part in X]
    assert_close(xp.host(gf.polynomial_features(xp.asarray(X), 3, bias)), expected, 1e-15)
    assert xp.host(gf.add_intercept(xp.asarray([2, 3]))).tolist() == [[1, 2], [1, 3]]


@pytest.mark.many_shapes
def test_polynomial_features_in_many_tiles(xp, small_tiles):
    X = sample(700, 3)[0]
    assert_close(
        gf.polynomial_features(xp.asarray(X), 4, True),
        PolynomialFeatures(4).fit_transform(X),
        1e-15,
    )
    assert gf.polynomial_features(X.astype(np.float32), 2).dtype == np.float32


def test_splits_are_repeatable_and_the_same_on_every_backend(xp):
    X, y = np.arange(200.0).reshape(100, 2), np.arange(100)
    parts = [xp.host(part) for part in gf.split_data(xp.asarray(X), xp.asarray(y), 0.29, seed=3)]
    for part, expected in zip(parts, gf.split_data(X, y, 0.29, seed=3), strict=True):
        assert np.array_equal(part, expected)
    X_train, X_test, y_train, y_test = parts
    assert (len(y_train), len(y_test)) == (71, 29)
    assert sorted([*y_train, *y_test]) == list(range(100))
    assert np.array_equal(np.r_[X_train, X_test][:, 0], 2 * np.r_[y_train, y_test])


def test_splits_in_order_and_of_batches():
    assert gf.split_data(range(5), list("abcde"), 2, shuffle=False)[3].tolist() == ["d", "e"]
    X, y = sample(10, 2, (3,))
    for features in (X, X[0]):
        X_train, _, _, y_test = gf.split_data(features, y, shuffle=False, axis=-1)
        assert np.array_equal(X_train, features[..., :7, :])
        assert np.array_equal(y_test, y[:, 7:])
    for options in ({"test_size": 0.01}, {"test_size": 1.5}, {"axis": 1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            gf.split_data(X[0], y[0], **options)


@pytest.mark.parametrize("name", METRICS)
def test_metrics(xp, name):
    y, pred = np.random.default_rng(1).normal(size=(2, 30, 3))
    expected = getattr(metrics, name)(y, pred, multioutput="raw_values")
    metric = getattr(gf, name)
    assert_close(xp.host(metric(xp.asarray(y), xp.asarray(pred), axis=0)), expected, 1e-14)
    assert_close(metric(y[:, :1], pred[:, :1]), expected[0], 1e-14)
    assert_close(metric(y.T, pred.T, -1), expected, 1e-14)


@pytest.mark.parametrize("name", METRICS)
def test_metrics_never_broadcast(name):
    metric, y = getattr(gf, name), np.ones(4)
    for args, message in (
        ((y, y[:, None]), r"\(4,\).*\(4, 1\)"),
        ((np.ones((4, 2)),) * 2, "axis=0"),
        ((y, y * np.nan), "`pred` holds NaN at row 0"),
        (([], []), "must have rows"),
    ):
        with pytest.raises(ValueError, match=message):
            metric(*args)


def test_metrics_at_the_edges(small_tiles):
    y, pred = np.random.default_rng(2).normal(size=(2, 3000))
    for unit in (1e-200, 1e200):
        assert_allclose(
            gf.root_mean_squared_error(y * unit, pred * unit),
            np.sqrt(np.mean((y - pred) ** 2)) * unit,
        )
        assert_allclose(gf.r2_score(y * unit, pred * unit), metrics.r2_score(y, pred))
    assert gf.mean_absolute_error(np.uint8([1, 5]), np.uint8([3, 1])) == 3
    assert gf.mean_squared_error(np.ma.array([1, 2, 9], mask=[0, 0, 1]), [1, 4, 0]) == 2
    assert (gf.r2_score([0.1] * 7, [0.1] * 7), gf.r2_score([0.1] * 7, [0.2] * 7)) == (1, 0)


def test_many_columns_with_gaps_of_their_own():
    X = sample(200, 40)[0]
    X[X > 2] = np.nan
    assert_close(gf.normalize_z(X), (X - np.nanmean(X, 0)) / np.nanstd(X, 0, ddof=1), 1e-13)
