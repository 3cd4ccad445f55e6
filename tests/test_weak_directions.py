"""Large designs that are ill-conditioned or have dependent terms, solved without QR of the rows."""

import itertools

import numpy as np
import pytest
from sklearn import datasets
from support.oracle import answer, assert_close, exact_fit

import gramfit as gf
from gramfit._solvers import driver, weak_directions
from gramfit._sums import centering

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")


@pytest.fixture(autouse=True)
def every_design_is_large(monkeypatch):
    monkeypatch.setattr(centering, "_WORTH_A_SURVEY", 0)


def one_hot(labels):
    return labels[:, None] == np.unique(labels)


def discrete(kind, n_rows=3000):
    rng = np.random.default_rng(0)
    numbers, labels = rng.normal(size=(n_rows, 2)), rng.integers(0, 3, n_rows)
    columns = {
        "one-hot": one_hot(labels),
        "all but one level": one_hot(labels)[:, 1:],
        "coded 1 and 2": 1 + (labels > 0),
        "few values that go together": np.c_[labels, labels**2 + 0.5],
        "a value that a sample misses": np.where(np.arange(n_rows) == 1001, 7, labels > 0),
        "constant": np.full(n_rows, 3.0),
    }[kind]
    return np.c_[numbers, columns], numbers.sum(axis=1) ** 2 + labels + rng.normal(size=n_rows)


KINDS = [
    "one-hot",
    "all but one level",
    "coded 1 and 2",
    "few values that go together",
    "a value that a sample misses",
    "constant",
]


def by_qr(monkeypatch, *data, **options):
    with monkeypatch.context() as patch:
        patch.setattr(driver, "solve_by_span", lambda *_, **__: None)
        return gf.fit(*data, **options)


def assert_equals_qr(model, reference, X):
    assert int(model.method) != gf.Method.QR
    assert np.array_equal(gf.to_numpy(model.dropped), reference.dropped)
    assert_close(model.predict(X), reference.predict(X), 1e-9)
    np.testing.assert_allclose(gf.to_numpy(model.stderr), reference.stderr, rtol=1e-7)
    np.testing.assert_allclose(float(model.r2), reference.r2, rtol=1e-10)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_dependent_discrete_columns_drop_the_terms_that_qr_does(kind, intercept, monkeypatch):
    X, y = discrete(kind)
    options = {"intercept": intercept, "weights": 1 + np.arange(len(y)) % 5}
    model = gf.fit(X, y, 3, **options)
    assert_equals_qr(model, by_qr(monkeypatch, X, y, 3, **options), X)


def test_one_hot_columns_on_every_backend(xp, monkeypatch):
    X, y = discrete("one-hot")
    model = gf.fit(xp.asarray(X), xp.asarray(y), 2)
    assert_equals_qr(model, by_qr(monkeypatch, X, y, 2), X)


@pytest.mark.parametrize("kind", KINDS)
def test_dependence_costs_at_most_one_extra_pass(kind, monkeypatch):
    passes, on_rows, sum_moments = [], weak_directions._on_rows, driver.sum_moments
    monkeypatch.setattr(weak_directions, "_on_rows", lambda *a: passes.append(1) or on_rows(*a))
    monkeypatch.setattr(
        driver, "sum_moments", lambda *a, **k: passes.append(1) or sum_moments(*a, **k)
    )
    gf.fit(*discrete(kind), 3)
    assert len(passes) <= 2


def test_with_fewer_rows_that_count_than_terms_the_answer_has_the_least_norm():
    X = np.random.default_rng(3).normal(size=(500, 8))
    y, counts = np.sin(X).sum(axis=1), np.arange(500) < 20
    model = gf.fit(X, y, 2, weights=counts.astype(float))
    assert_close(model.coef, gf.fit(X[counts], y[counts], 2).coef, 1e-8)


def test_many_targets_share_the_span():
    X, y = discrete("one-hot")
    targets = np.stack([y, y**2, X[:, 0]])
    together = gf.fit(X, targets, 2)
    assert (together.method != gf.Method.QR).all()
    assert_close(together.predict(X), [gf.fit(X, one, 2).predict(X) for one in targets])


@pytest.mark.parametrize("gap", [1e-4, 1e-6, 3e-8])
@pytest.mark.parametrize("with_copy", [False, True])
def test_a_direction_below_the_rounding_of_the_gram_matrix_is_kept(gap, with_copy):
    a, b, c, noise = np.random.default_rng(1).normal(size=(4, 3000))
    X, y = np.c_[a, b, a + b + gap * c], a + c + noise
    model, exact = gf.fit(np.c_[X, b] if with_copy else X, y), exact_fit(X, y)
    assert model.method == gf.Method.REFINED
    assert model.dropped.tolist() == [False] * 3 + [True] * with_copy
    assert_close(answer(model)[:4], exact.coef, 1e-7)
    assert_close(model.stderr[:3], exact.stderr[1:], 1e-7)


@pytest.mark.parametrize(
    ("name", "degree"), [("diabetes", 3), ("iris", 4), ("wine", 3), ("digits", 3)]
)
def test_tables_that_ship_with_scikit_learn(name, degree, monkeypatch):
    options = {"scaled": False} if name == "diabetes" else {}
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
    X = X if name == "diabetes" else np.c_[X[:, :5], one_hot(y % 3)]
    rng = np.random.default_rng(2)
    X, y = (a[rng.integers(len(y), size=5000)] for a in (X, y))
    assert_equals_qr(gf.fit(X, y, degree), by_qr(monkeypatch, X, y, degree), X)


@pytest.mark.parametrize("kind", KINDS)
def test_a_ridge_and_a_stream_take_the_same_span(kind):
    X, y = discrete(kind, 1500)
    assert_close(answer(gf.fit(X, y, 2, ridge=1e-5)), exact_fit(X, y, 2, ridge=1e-5).coef, 1e-7)
    stream = gf.Accumulator(2).update(X[:700], y[:700]).update(X[700:], y[700:]).fit()
    whole = gf.fit(X, y, 2)
    assert np.array_equal(stream.dropped, whole.dropped)
    assert_close(stream.predict(X), whole.predict(X))


def with_zero_products(n_rows=30_000):
    """The product of two dummy columns is exactly 0, as no centre is subtracted from them."""
    rng = np.random.default_rng(1)
    X = np.c_[rng.normal(size=(n_rows, 3)), np.eye(3)[rng.integers(3, size=n_rows)]]
    return X, X[:, 0] + rng.normal(size=n_rows)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_chosen_terms_that_are_exactly_zero_are_dropped():
    (X, y), terms = with_zero_products(), [*itertools.combinations_with_replacement(range(6), 3)]
    A = np.column_stack([X[:, term].prod(axis=1) for term in terms])
    model = gf.fit(X, y, terms=terms, intercept=False)
    assert model.dropped[~A.any(axis=0)].all()
    assert_close(model.predict(X), A @ np.linalg.lstsq(A, y)[0], 1e-10)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_terms_that_are_exactly_zero_leave_the_intervals_defined():
    X, y = with_zero_products()
    # The dummy columns add up to 1, so an intercept changes nothing.
    found, expected = (gf.fit(X, y, 3, intercept=i).predict_interval(X) for i in (False, True))
    assert_close(np.stack(found), np.stack(expected), 1e-9)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_one_collinear_design_in_a_batch_of_large_ones():
    rng = np.random.default_rng(0)
    a, b = (rng.random((2, 200_000)) < 0.4) * 1.0
    X, y = np.c_[a, np.ones(len(a)), a, b], 2 * a
    terms = [(0,), (3,), (0, 1), (1, 2), (0, 2, 3)]
    model = gf.fit(np.stack([rng.normal(size=X.shape), X]), np.stack([y, y]), terms=terms)[1]
    assert_close(model.predict(X), y, 1e-12)
    assert 0 <= model.rss < 1e-15


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_many_copies_of_few_rows_get_the_least_norm_of_those_rows():
    rng = np.random.default_rng(0)
    X, y, new = rng.normal(size=(40, 6)), rng.normal(size=40), rng.normal(size=(9, 6))
    model = gf.fit(np.tile(X, (1000, 1)), np.tile(y, 1000), 3)
    assert (model.n_obs, model.rank, model.method) == (40_000, 40, gf.Method.WIDE)
    assert_close(model.predict(X), y, 1e-11)
    assert_close(model.predict(new), gf.fit(X, y, 3).predict(new), 1e-9)
