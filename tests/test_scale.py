"""Groups, streams, files on disk, and memory."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from sklearn import metrics
from support.oracle import answer, assert_close, assert_same_fit, exact_fit, sample
from threadpoolctl import threadpool_limits

import gramfit as gf


def streamed(X, y, sizes, degree=2, weights=None, groups=None, **options):
    accumulator, start = gf.Accumulator(degree, **options), 0
    for size in itertools.cycle(sizes):
        rows = slice(start, min(start + size, X.shape[0]))
        extras = {"weights": weights, "groups": groups}
        extras = {name: values[rows] for name, values in extras.items() if values is not None}
        accumulator.update(X[rows, ...], y[..., rows], **extras)
        if (start := rows.stop) == X.shape[0]:
            return accumulator
    raise AssertionError


@pytest.mark.parametrize(
    "label",
    [
        lambda k: k,
        lambda k: k * 10**15 - 7,
        lambda k: k / 4,
        lambda k: np.char.add("g", k.astype(str)),
        lambda k: k.astype("M8[D]"),
        lambda k: (k - 3).astype(np.int8) * 40,
    ],
)
def test_groups_equal_separate_fits(either_path, label):
    X, y = sample(900)
    labels = label(np.random.default_rng(1).choice(6, 900, p=[0.02, 0.02, 0.03, 0.1, 0.13, 0.7]))
    model = gf.fit(X, y, 2, groups=labels)
    assert np.array_equal(model.groups, np.unique(labels))
    predicted = model.predict(X, groups=labels)
    for k, group in enumerate(model.groups):
        alone = gf.fit(X[labels == group], y[labels == group], 2)
        assert_close(answer(model)[k], answer(alone))
        assert_close(model.stderr[k], alone.stderr)
        assert_close(predicted[labels == group], alone.predict(X[labels == group]))
    assert_close(model.score(X, y, groups=labels), model.r2)


def test_groups_on_every_backend(xp):
    X, y = sample(60)
    labels, w = np.arange(60) % 5 // 2, np.arange(60) % 7
    model = gf.fit(
        *map(xp.asarray, (X, np.stack([y, 2 * y]))),
        weights=xp.asarray(w),
        groups=xp.asarray(labels),
    )
    expected = np.stack(
        [answer(gf.fit(X[labels == k], y[labels == k], weights=w[labels == k])) for k in range(3)]
    )
    assert_close(answer(model), [expected, 2 * expected])
    fitted = np.sum(gf.add_intercept(X) * expected[labels], axis=1)
    assert_close(xp.host(model.predict(xp.asarray(X), groups=labels)), [fitted, 2 * fitted])


def test_group_labels_must_be_known():
    model = gf.fit(
        [0, 1, 0, 1, 5], [0, 1, 0, 2, 9], groups=["b", "b", "a", "a", None], missing="omit"
    )
    assert_close(model.predict([2, 2], groups=["b", "a"]), [2, 4])
    for groups, message in (
        (["c"], "not fitted on.*'c'"),
        ([1], "not fitted on"),
        (None, "pass `groups=`"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict([2], groups=groups)


@pytest.mark.parametrize("sizes", [[1], [7, 0, 120], [1000]])
@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"ridge": [[0.0], [2.0]]}, {"missing": "omit"}]
)
def test_a_stream_equals_the_fit_in_memory(either_path, sizes, options):
    X, y = sample(150)
    X = np.sort(X, axis=0) * [1, 3] + np.random.default_rng(1).normal(size=(150, 2)) * [0, 1]
    y, w = np.stack([y, y**2]), np.arange(150) % 4
    if "missing" in options:
        y[0, :20] = X[30, 1] = np.nan
    assert_same_fit(
        streamed(X, y, sizes, weights=w, **options).fit(), gf.fit(X, y, 2, weights=w, **options)
    )


def test_a_stream_on_every_backend(xp):
    X, y = sample(90)
    accumulator = streamed(xp.asarray(X), xp.asarray(y), [30])
    model = pickle.loads(pickle.dumps(accumulator)).fit()
    assert_close(xp.host(model.coef), exact_fit(X, y, 2).coef[1:])


@pytest.mark.parametrize("sizes", [[1], [97]])
def test_streams_that_drift_or_nearly_depend(either_path, sizes):
    rng = np.random.default_rng(2)
    t = 1.7e9 + np.geomspace(1, 1e7, 400)
    y = np.log(t - 1.7e9)
    assert_close(streamed(t, y, sizes, 5).fit().predict(t), exact_fit(t, y, 5).fitted)

    a, b = rng.normal(size=(2, 400))
    X = np.c_[a, a + 1e-7 * b]
    y = X @ [2, 3] + 1e-9 * rng.normal(size=400)
    model, exact = streamed(X, y, sizes, 1).fit(), exact_fit(X, y)
    assert_close(answer(model), exact.coef, 2e-8)
    assert_close(model.residual_std, exact.residual_std, 1e-5)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_streams_in_extreme_units(unit):
    x, y = np.r_[np.zeros(5), np.arange(20.0)], np.r_[np.zeros(5), np.sin(np.arange(20))]
    assert_close(
        streamed(x * unit, y * unit, [5], 1).fit().predict(x * unit) / unit, exact_fit(x, y).fitted
    )


def test_a_long_stream_keeps_its_rank_and_its_size():
    level = np.random.default_rng(3).integers(0, 3, 1500)
    X, y = np.eye(3)[level], level + np.sin(np.arange(1500))
    accumulator = streamed(X, y, [1], 1)
    assert len(pickle.dumps(accumulator)) <= len(pickle.dumps(streamed(X[:9], y[:9], [1], 1))) + 2
    with pytest.warns(gf.FitWarning, match="RANK_DEFICIENT"):
        assert_same_fit(accumulator.fit(), gf.fit(X, y))


def test_streamed_groups_may_arrive_at_any_time():
    X, y = sample(120)
    labels = np.repeat(["m", "z", "aa", "m"], 30)
    model = streamed(X, y, [25], groups=labels).fit()
    assert model.groups.tolist() == ["aa", "m", "z"]
    assert_same_fit(model, gf.fit(X, y, 2, groups=labels))


def test_merging_changes_neither_side():
    X, y = sample(100)
    a, b = streamed(X[:60], y[:60], [60]), streamed(X[60:] + 0, y[60:], [40])
    assert_same_fit(a.merge(b).merge(gf.Accumulator(2)).fit(), gf.fit(X, y, 2))
    assert_same_fit(a.fit(), gf.fit(X[:60], y[:60], 2))
    assert repr(b) == "<Accumulator: degree 2, 40 rows>"
    with pytest.raises(ValueError, match="`degree` is the same"):
        a.merge(gf.Accumulator(3))
    with pytest.raises(ValueError, match="no rows yet"):
        gf.Accumulator().fit()


def test_a_refused_chunk_leaves_the_accumulator_unchanged():
    X, y = sample(100)
    accumulator = streamed(X, y, [100])
    before = pickle.dumps(accumulator)
    for chunk, message in (
        ((X, y * np.inf), "infinity"),
        ((X[:, :1], y), "1 feature"),
        ((X, [y, y]), "leading axes"),
    ):
        with pytest.raises(ValueError, match=message):
            accumulator.update(*chunk)
    assert pickle.dumps(accumulator) == before


def peak_megabytes(call):
    with threadpool_limits(2):
        tracemalloc.start()
        try:
            result = call()
            return tracemalloc.get_traced_memory()[1] / 1e6, result
        finally:
            tracemalloc.stop()


def test_a_memmap_is_read_in_blocks(tmp_path):
    X, y = sample(1_000_000, 8)
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    peak, model = peak_megabytes(lambda: gf.fit(X, y, 3))
    assert peak < 30
    peak, predicted = peak_megabytes(lambda: model.predict(X))
    assert peak < 30
    assert_close(gf.r2_score(y, predicted), model.r2, 1e-6)


def test_normalization_needs_only_its_output_and_a_block():
    X = sample(200_000, 50)[0]
    for normalize in (gf.normalize_z, gf.normalize_minmax):
        assert peak_megabytes(lambda f=normalize: f(X))[0] < 80 + 15


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_wide_problems_form_no_terms_by_terms_matrix():
    X, y = sample(20, 200)
    for options in ({}, {"ridge": 1e-9}, {"solver": gf.GradientDescent(batch_size=10, seed=0)}):
        peak, model = peak_megabytes(lambda o=options: gf.fit(X, y, 2, **o))
        assert model.coef.shape == (20_300,)
        assert peak < 100
        assert_close(model.predict(X), y, 1e-7)


def test_one_large_group_does_not_pad_the_others():
    labels = np.r_[np.zeros(200_000, dtype=int), np.arange(50_000) // 5 + 1]
    x = np.arange(250_000.0)
    peak, model = peak_megabytes(lambda: gf.fit(x, labels * x, groups=labels))
    assert peak < 50
    assert_close(model.coef[:, 0], np.arange(10_001))


def test_progress(capsys):
    X, y = sample(50_000)
    gf.fit(X, y, progress=True)
    assert "100%" in capsys.readouterr().err
    gf.fit(X, y)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("factor", [None, 1e-200, 100.0])
def test_score_does_not_depend_on_how_the_model_was_made(either_path, factor):
    X, y = sample(300)
    w = np.arange(300) % 4
    models = [
        streamed(X, y, [100]).fit(),
        gf.cross_validate(X, y, [2]).model,
        gf.fit(X, y, 2, weights=np.full(300, 1e250)),
    ]
    weights = None if factor is None else w * factor
    plain = gf.fit(X, y, 2).predict(X)
    expected = metrics.r2_score(y, plain, sample_weight=None if factor is None else w)
    for model in models:
        assert_close(model.score(X, y, weights=weights), expected)


def test_labels_that_floats_would_merge_stay_apart():
    x, k = np.arange(8.0), np.arange(8) % 2
    assert gf.fit(x, x, groups=[2**63 + 1, 2**63 + 2, 5, 5] * 2).n_obs.tolist() == [4, 2, 2]
    accumulator = gf.Accumulator().update(x, x, groups=2**60 + k)
    model = accumulator.update(x, x, groups=np.full(8, 5, dtype=np.uint64)).fit()
    assert (model.groups.tolist(), model.n_obs.tolist()) == ([5, 2**60, 2**60 + 1], [8, 4, 4])
    with pytest.raises(ValueError, match="not fitted on"):
        gf.fit(x, x, groups=2**60 + 1 + k).predict([1], groups=[2.0**60])
    dates = np.ma.array(k.astype("M8[ns]"), mask=x == 7)
    assert np.array_equal(gf.fit(x, x, groups=dates, weights=x < 7).groups, dates[:2])


def test_a_ridge_axis_cannot_stand_in_for_the_groups():
    with pytest.raises(ValueError, match=r"ridge\[:, None\]"):
        gf.fit(*sample(9), groups=["a"] * 9, ridge=[0, 1, 2])


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n_chunks", [1, 2, 3, 5])
@pytest.mark.parametrize("offset", [0, 1e-4])
def test_a_term_that_cancels_in_a_merge_is_still_zero(intercept, n_chunks, offset):
    t = np.tile(np.linspace(-1, 1, 100), 100) + offset
    X = np.r_[np.c_[t, 0 * t], np.c_[0 * t, t]]
    X = X[np.argsort(X.sum(axis=1))]
    y = X[:, 0] + np.random.default_rng(0).normal(size=len(X))
    accumulator = streamed(X, y, [-(-len(y) // n_chunks)], intercept=intercept)
    with pytest.warns(gf.FitWarning, match="RANK_DEFICIENT"):
        model = accumulator.fit()
    with pytest.warns(gf.FitWarning, match="RANK_DEFICIENT"):
        assert_same_fit(model, gf.fit(X, y, 2, intercept=intercept))


def test_a_stream_with_no_intercept_is_never_centred():
    t = np.linspace(0, 1, 300)
    X, y = np.exp(-(((t[:, None] - [0.2, 0.8]) / 0.085) ** 2)), np.sin(7 * t)
    model = streamed(X, y, [100], intercept=False).fit()
    assert_close(model.coef / exact_fit(X, y, 2, intercept=False).coef[1:], np.ones(5))
