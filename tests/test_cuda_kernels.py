"""The generated CUDA kernels on every layout, and what they ask of a device, as counts."""

import os

import numpy as np
import pytest
from support import stand_in
from support.compiled_jobs import assert_same_results, draw, results_of
from support.oracle import assert_close

import gramfit as gf
from gramfit._devices import Card, backend_named

pytestmark = [pytest.mark.filterwarnings("ignore::gramfit.FitWarning"), pytest.mark.cuda_kernels]

_N_CASES = int(os.environ.get("GRAMFIT_KERNEL_CASES", "24"))


@pytest.fixture
def on_cupy(xp):
    return xp.asarray


def _layout(rng, shape):
    """Return a function that gives an array of this shape another memory layout."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    if rng.random() < 0.5:
        order, steps = np.arange(len(shape)), np.ones_like(steps)
    key, margin = tuple(slice(None, None, step) for step in steps.tolist()), rng.integers(2) * 3

    def placed(array, put):
        stored = np.full(np.multiply(shape, abs(steps)) + margin, 77, array.dtype)
        used = tuple(slice(0, n * abs(step)) for n, step in zip(shape, steps, strict=True))
        stored[used][key] = array
        stored = put(np.ascontiguousarray(stored.transpose(order)))
        return stored.transpose(*np.argsort(order).tolist())[used][key]

    return placed


def _random_job(seed):
    rng = np.random.default_rng(seed)
    n_features, degree = [(1, 1), (1, 3), (2, 2), (3, 1), (8, 1), (18, 1), (4, 3), (45, 1)][
        seed % 8
    ]
    n_terms = gf.polynomial_features(np.ones((1, n_features)), degree).size
    n_rows = 3 * n_terms + int(np.exp(rng.uniform(0, 8)))
    batch = (int(np.exp(rng.uniform(0, np.log(2 + 100_000 / (n_rows * n_terms))))),) * (
        seed % 3 > 0
    )
    X = (40 * rng.normal(size=(*batch, n_rows, n_features))).astype(rng.choice([*"ddfh"]))
    y = np.sin(X).sum(axis=-1) + rng.normal(size=X.shape[:-1])
    w, options = rng.uniform(1, 2, y.shape) if rng.random() < 0.3 else None, {}
    if rng.random() < 0.3:
        y[rng.random(y.shape) < 0.1], options = np.nan, {"missing": "omit"}
    layouts = [None if array is None else _layout(rng, array.shape) for array in (X, y, w)]

    def job(put):
        given = [place and place(a, put) for place, a in zip(layouts, (X, y, w), strict=True)]
        model = gf.fit(*given[:2], degree, weights=given[2], **options)
        return model, model.predict(given[0]), gf.normalize_z(given[0])

    return job


@pytest.mark.parametrize("seed", range(_N_CASES))
def test_any_shape_and_layout_gives_what_numpy_gives(on_cupy, monkeypatch, seed):
    monkeypatch.setenv("GRAMFIT_DISABLE_JIT", "1")
    # The smallest shared memory that a card may have, or what this one offers.
    if seed % 5 < 2:
        monkeypatch.setattr(backend_named("cupy"), "_card", Card(48 * 1024, 1))
    job = _random_job(seed)
    (model, *arrays), (expected, *expected_arrays) = job(on_cupy), job(np.asarray)
    assert_same_results(results_of(model), results_of(expected))
    for found, wanted in zip(arrays, expected_arrays, strict=True):
        assert_close(found, wanted, 1e-10 if wanted.itemsize == 8 else 1e-6)


def test_groups_of_very_different_lengths_equal_their_fits_alone(on_cupy):
    lengths = [1, 3, 7, 40, 2049, 5, 300, 2048, 9000, 4]
    X, y = draw(sum(lengths), 2)
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(10) * 2**40, lengths))
    model = gf.fit(on_cupy(X), on_cupy(y), groups=on_cupy(labels))
    for label in model.groups.tolist():
        alone = gf.fit(X[labels == label], y[labels == label])
        assert_same_results(results_of(model[label]), results_of(alone))


def test_a_large_fit_repeats_bit_for_bit(on_cupy):
    X, y = map(on_cupy, draw(30_000, 5))
    first, second = (gf.to_numpy(gf.fit(X, y, 3).coef) for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("size", [1, 5, 32, 33, 100])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_stacks_of_normal_equations_are_solved_or_are_nan(on_cupy, size, dtype):
    rng = np.random.default_rng(size)
    A = rng.integers(-9, 10, (3, 6 * size, size)).astype(dtype)
    A[1, :, -1], beta = 0, rng.integers(1, 5, (3, size)).astype(dtype)
    found = gf.to_numpy(gf.kernels.solve_normal_equations(*map(on_cupy, (A, np.matvec(A, beta)))))
    assert_close(found[::2], beta[::2], 100 * np.finfo(dtype).eps)
    assert not np.isfinite(found[1]).any()


def _counted(job, *arrays):
    """Return the counts of a second call, when the tables are on the device."""
    job(*arrays)
    stand_in.counts.clear()
    job(*arrays)
    return stand_in.counts.copy()


@pytest.mark.parametrize(
    ("shape", "job", "most_launches"),
    [
        ((3000, 64, 1), lambda X, y: gf.fit(X, y, 3).coef, 10),
        ((300, 200, 8), lambda X, y: gf.fit(X, y).coef, 10),
        ((9000, 8), lambda X, y: gf.fit(X, y, 4).coef, 60),
        ((120_000, 20), lambda X, y: gf.fit(X, y).coef, 20),
        ((20_000, 50), lambda X, _: gf.normalize_z(X), 10),
        ((20_000, 3), lambda X, y: gf.rolling(X, y, 250).coef, 40),
        ((50, 200, 16), lambda X, y: gf.gradient_descent(X, y, np.zeros(16), 1e-3, 1500), 80),
    ],
    ids=["cubics", "planes", "degree 4", "linear", "normalize_z", "rolling", "descent"],
)
def test_launches(cupy, shape, job, most_launches):
    X, y = draw(*shape)
    assert _counted(job, cupy.asarray(X - 3), cupy.asarray(y))["launches"] <= most_launches


@pytest.mark.parametrize("n_groups", [300, 6000])
def test_launches_and_waits_do_not_grow_with_the_groups(cupy, n_groups):
    rng = np.random.default_rng(0)
    extra = np.exp(rng.uniform(0, np.log(n_groups + 1), 10 * n_groups)).astype(int) - 1
    labels = rng.permutation(np.r_[np.repeat(np.arange(n_groups), 10), extra, [0] * 3000])
    given = map(cupy.asarray, (*draw(len(labels), 1), labels))
    counts = _counted(lambda X, y, groups: gf.fit(X, y, groups=groups).coef, *given)
    assert counts["launches"] <= 110
    assert counts["waits"] <= 20


@pytest.mark.parametrize("shape", [(400_000, 3), (9000, 40, 1)])
@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_host_data_crosses_once_in_its_own_type_and_is_compiled(cupy, monkeypatch, shape, dtype):
    monkeypatch.setattr(backend_named("cupy"), "tile_elements", 2**19)
    X, y = ((100 * array).astype(dtype) for array in draw(*shape))
    counts = _counted(lambda: gf.fit(X, y, 2, backend="cupy"))
    assert X.nbytes + y.nbytes <= counts["uploaded"] < 1.05 * (X.nbytes + y.nbytes)
    assert counts["fused"] >= 3
    assert_same_results(results_of(gf.fit(X, y, 2, backend="cupy")), results_of(gf.fit(X, y, 2)))
