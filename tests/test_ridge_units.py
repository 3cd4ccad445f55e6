"""A ridge's coefficients in the user's units, beside features that are very small or very large."""

import numpy as np
import pytest
from support.oracle import exact_fit

import gramfit as gf

K = np.arange(60.0)
WAVE = 50 + 40 * np.sin(2 * K)
Y = np.sin(3 * K) + WAVE / 50
TIMES = 1.7e9 + 4000 * np.cos(K)
CASES = {
    "tiny units": (np.c_[1e-7 * (3 + 2 * np.cos(K)), WAVE], 4),
    "timestamps beside a copy": (np.c_[TIMES, WAVE, WAVE], 2),
    "a copy of timestamps": (np.c_[TIMES, TIMES], 2),
    "a copy in huge units": (1e8 * np.c_[WAVE, WAVE], 3),
    "few huge values": (2e8 * (K[:, None] % 3), 5),
}


def assert_exact(model, X, degree):
    exact = exact_fit(X, Y, degree, ridge=1.0).coef[1:]
    assert np.abs(gf.to_numpy(model.coef) - exact).max() <= 1e-6 * np.abs(exact).max()


@pytest.mark.parametrize("name", CASES)
def test_the_coefficients_are_the_exact_ones(name, either_path):
    X, degree = CASES[name]
    model = gf.fit(X, Y, degree, ridge=1.0)
    assert model.status == gf.Status.OK
    assert_exact(model, X, degree)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_stream_gives_them_too(name):
    # It cannot tell a copy from a near copy, so it may flag the fit as well.
    X, degree = CASES[name]
    assert_exact(gf.Accumulator(degree, ridge=1.0).update(X, Y).fit(), X, degree)


def test_even_the_smallest_coefficient_has_its_digits(xp, tmp_path):
    X, degree = CASES["tiny units"]
    model = gf.fit(xp.asarray(X), xp.asarray(Y), degree, ridge=1.0)
    model.save(tmp_path / "ridge.npz")
    exact = exact_fit(X, Y, degree, ridge=1.0).coef[1:]
    for each in (model, gf.load(tmp_path / "ridge.npz")):
        np.testing.assert_allclose(gf.to_numpy(each.coef), exact, rtol=1e-6)


def test_each_problem_of_a_batch_keeps_its_own_coefficients():
    X, degree = CASES["tiny units"]
    stack, ridges = (
        np.stack([X, X * [1e7, 0.01], np.c_[np.cos(7 * K), np.sin(K * K)]]),
        np.array([1.0, 1.0, 0.0]),
    )
    alone = [gf.fit(one, Y, degree, ridge=r).coef for one, r in zip(stack, ridges, strict=True)]
    np.testing.assert_allclose(gf.fit(stack, Y, degree, ridge=ridges).coef, alone, rtol=1e-6)
