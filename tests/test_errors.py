"""Bad input gets an error that names the argument, what arrived and the mend."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from support.oracle import sample

import gramfit as gf

X, y = sample(20)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((np.ones((1000, 64)), np.ones((1000, 64))), {}, r"\(1000, 64\).*x\[\.\.\., None\]"),
        ((X, np.ones((20, 3))), {}, r"\(20, 2\).*\(20, 3\).*axis=0"),
        ((X, np.ones((20, 20))), {}, "axis=0.*axis=-1"),
        ((X, y[:5]), {}, r"\(20, 2\).*\(5,\)"),
        ((X.T, y), {}, r"X\.T"),
        ((X, 3.0), {}, r"`y` has shape \(\)"),
        ((3.0, y), {}, "`X` must have rows"),
        ((X[:0], y[:0]), {}, "no rows"),
        ((X[:, :0], y), {}, "no features"),
        ((X, np.ones((0, 20))), {}, "no problems"),
        ((np.ones((3, 20, 2)), np.ones((4, 20))), {}, r"must broadcast.*\(3, 20, 2\).*\(4, 20\)"),
        (([[1, 2], [3]], [1, 2]), {}, "`X` is not a rectangular"),
        ((X + 1j, y), {}, "`X` must hold real numbers.*complex128"),
        ((X, ["1"] * 20), {}, "`y` holds text, such as '1'"),
        ((X, np.array([1.0] * 19 + ["2"], dtype=object)), {}, "`y` holds text"),
        ((X, None), {}, "`y` is None"),
        (({"a": 1}, y), {}, "`X` must hold real numbers"),
        ((scipy.sparse.csr_array(X), y), {}, "`X` is sparse"),
        ((X, y, 2.5), {}, "`degree` must be an integer.*2.5"),
        ((X, y, -1), {}, "`degree`.*-1"),
        ((X, y, True), {}, "`degree`.*True"),
        ((X, y, 0), {"intercept": False}, "no terms and no intercept"),
        ((X, y), {"intercept": "no"}, "`intercept` must be True or False"),
        ((X, y), {"missing": "drop"}, "'raise' or 'omit'.*'drop'"),
        ((X, y), {"ridge": -1}, "`ridge` must be 0 or more"),
        ((X, y), {"ridge": np.nan}, "`ridge` must be finite"),
        ((X, y), {"axis": 1}, "`axis`"),
        ((X, y), {"linear": [2]}, "`linear` names 2"),
        ((X, y), {"weights": np.ones(3)}, r"`weights` has shape \(3,\)"),
        ((X, y), {"groups": [1, 2]}, "`groups` must give one label"),
        ((X, y), {"groups": [1, "a"] * 10}, "one kind"),
        ((X, y), {"groups": [1.0, np.nan] * 10}, "no label at row 1"),
        ((X, y), {"solver": "sgd"}, "`solver`"),
        ((X, y), {"backend": "gpu"}, "backend='gpu' is unknown"),
    ],
)
def test_bad_arguments(args, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gf.fit(*args, **options)


@pytest.mark.parametrize("solver", [None, gf.GradientDescent()])
@pytest.mark.parametrize("degree", [0, 2, 30])
def test_bad_values_are_located(either_path, small_tiles, solver, degree):
    for name, at, value, missing, message in [
        ("X", (1, 70, 1), np.nan, "raise", r"`X` holds NaN at row 70, column 1 of problem \(1,\)"),
        ("X", (2, 3, 0), -np.inf, "omit", r"`X` holds infinity \(-inf\) at row 3, column 0"),
        (
            "y",
            (0, 299),
            np.inf,
            "raise",
            r"`y` holds infinity \(inf\) at row 299 of problem \(0,\)",
        ),
        ("weights", (1, 4), -2, "omit", "`weights` holds the negative value -2.0 at row 4"),
        ("weights", (1, 4), np.nan, "raise", "`weights` holds NaN at row 4"),
    ]:
        arrays = dict(zip("Xy", sample(300, 2, (3,)), strict=True), weights=np.ones((3, 300)))
        arrays[name][at] = value
        with pytest.raises(ValueError, match=message):
            gf.fit(**arrays, degree=degree, missing=missing, solver=solver)


def test_bad_values_on_every_backend(xp):
    bad = X.copy()
    bad[7, 1] = np.nan
    with pytest.raises(ValueError, match="row 7, column 1"):
        gf.fit(xp.asarray(bad), xp.asarray(y))
    with pytest.raises(TypeError, match="real numbers"):
        gf.fit(xp.asarray(X + 1j), xp.asarray(y))


def test_bad_values_among_many_targets_and_groups():
    weights = np.ones((40, 20))
    weights[33, 2] = -1
    with pytest.raises(ValueError, match=r"negative.*row 2 of problem \(33,\)"):
        gf.fit(X, np.ones((40, 20)), weights=weights)
    with pytest.raises(ValueError, match=r"`y` holds NaN at row 13\."):
        gf.fit(X, np.where(np.arange(20) == 13, np.nan, y), groups=np.arange(20) % 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(X[:, :1]), "1 feature, but 2 were fitted"),
        (lambda m: m.predict([1.0, 2.0, 3.0]), "1 feature, but 2 were fitted"),
        (lambda m: m.predict(X, groups=y), "without groups"),
        (lambda m: m.conf_int(95), "`level`"),
        (lambda m: m.predict_interval(X, kind="new"), "`kind`"),
        (lambda m: m.score(X, y * np.nan), "`y` holds NaN"),
        (lambda m: m.score(X * np.nan, y), "`X` holds NaN"),
    ],
)
def test_bad_arguments_to_a_model(call, message):
    with pytest.raises(ValueError, match=message):
        call(gf.fit(X, y))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: gf.fit(X, X[:, 0], 6), r"1,705,904,745 terms.*bytes"),
        (lambda X: gf.polynomial_features(X, 6), r"1,705,904,745 terms.*bytes"),
        (lambda X: gf.Accumulator(6).update(X, X[:, 0]), r"1,705,904,745 terms.*bytes"),
        (lambda X: gf.cross_validate(X, X[:, 0], [6]), r"1,705,904,745 terms.*bytes"),
        (lambda X: gf.fit(X, X[:, 0], 3), r"176,850 terms.*bytes.*GradientDescent"),
        (lambda X: gf.polynomial_features(X, 3), r"176,850 terms.*bytes"),
        (lambda X: gf.fit(X, X[:, 0], 10**9), "`degree`"),
    ],
)
def test_requests_past_the_limits_are_refused_before_allocating(call, message):
    huge = np.broadcast_to(1.0, (10**6, 100))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            call(huge)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
