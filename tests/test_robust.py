"""Huber's loss against statsmodels, and clipping against astropy."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from astropy.modeling import fitting, models
from astropy.stats import sigma_clip
from numpy.testing import assert_allclose, assert_array_equal
from support.oracle import answer, assert_close, assert_same_fit, terms

import gramfit as gf
from gramfit._solvers import robust


def spectra(count, n_rows=120):
    rng, x = np.random.default_rng(count), np.linspace(-1, 1, n_rows)
    peaks = rng.uniform(1, 9, (count, 1)) * np.exp(
        -(((x - rng.uniform(-1, 1, (count, 1))) / 0.04) ** 2)
    )
    return x, 1 + x - x**2 + peaks + 0.1 * rng.standard_t(5, (count, n_rows))


@pytest.mark.many_shapes
def test_huber_has_the_coefficients_scale_and_errors_of_rlm(xp):
    x, y = spectra(18)
    w = 1.0 + np.arange(120) % 3
    y[::2, ::9], y[5] = np.nan, np.nan
    model = gf.fit(
        *map(xp.asarray, (x, y)), 2, weights=xp.asarray(w), missing="omit", loss=gf.Huber(1.2)
    )
    found = xp.host(model.outliers(xp.asarray(x), xp.asarray(y), weights=xp.asarray(w)))
    assert xp.host(model.status).tolist() == [0] * 5 + [gf.Status.NO_DATA] + [0] * 12
    for k in (0, 1, 16):
        seen = ~np.isnan(y[k])
        root = np.sqrt(w[seen])
        peer = sm.RLM(
            y[k, seen] * root, terms(x[seen], 2) * root[:, None], sm.robust.norms.HuberT(1.2)
        )
        peer = peer.fit(maxiter=200, tol=1e-13, conv="coefs")
        assert_close(answer(model)[k], peer.params, 1e-7)
        assert_allclose(xp.host(model.stderr)[k], peer.bse[1:], rtol=1e-6)
        assert_allclose(xp.host(model.residual_std)[k], peer.scale, rtol=1e-6)
        assert_allclose(xp.host(model.rss)[k], np.sum(peer.resid**2), rtol=1e-6)
        assert_array_equal(found[k, seen], peer.weights < 1)
        assert not found[k, ~seen].any()


@pytest.mark.parametrize(
    ("loss", "limits"),
    [
        (gf.Clip(), {"sigma": 3}),
        (gf.Clip(2.2), {"sigma": 2.2}),
        (gf.Clip(None, above=2), {"sigma_lower": 1e300, "sigma_upper": 2}),
    ],
    ids=str,
)
def test_clipping_keeps_the_rows_that_astropy_keeps(loss, limits, tmp_path):
    x, y = spectra(40)
    gf.fit(x, y, 2, loss=loss).save(tmp_path / "model.npz")
    model = gf.load(tmp_path / "model.npz")
    fitter = fitting.FittingWithOutlierRemoval(fitting.LinearLSQFitter(), sigma_clip, 99, **limits)
    curves, masks = zip(*(fitter(models.Polynomial1D(2), x, series) for series in y), strict=True)
    assert_array_equal(model.outliers(x, y), masks)
    assert_array_equal(model[7].outliers(x[::-1], y[7, ::-1]), masks[7][::-1])
    assert_close(answer(model), [curve.parameters for curve in curves])
    assert_same_fit(model, gf.fit(x, y, 2, weights=~np.array(masks)))


@pytest.mark.parametrize("loss", [gf.Huber(), gf.Clip()], ids=str)
def test_groups_on_every_backend(xp, loss):
    x, y = spectra(2, 60)
    given = [*map(xp.asarray, (np.r_[x, x[:50]], np.r_[y[0], y[1, :50]]))]
    labels = np.repeat([0, 1], [60, 50])
    model, alone = (
        gf.fit(*given, 2, groups=labels, loss=loss),
        gf.fit(x[:50], y[1, :50], 2, loss=loss),
    )
    assert_same_fit(model[1], alone, 1e-8)
    assert_array_equal(
        xp.host(model.outliers(*given, groups=labels))[60:], alone.outliers(x[:50], y[1, :50])
    )


@pytest.mark.parametrize("loss", [gf.Huber(), gf.Clip()], ids=str)
@pytest.mark.parametrize("spike", [0, 50, 1e30, 1e200])
def test_an_exact_curve_with_one_wild_value(loss, spike):
    x = 2000 + np.arange(40.0)
    y = 0.1 * (x - 2020) ** 2
    wild = y + spike * (x == 2011)
    model = gf.fit(x, wild, 2, loss=loss)
    assert_close(model.predict(x), y, 1e-9)
    assert np.flatnonzero(model.outliers(x, wild)).tolist() == [11] * bool(spike)


@pytest.mark.parametrize("loss", [gf.Huber(), gf.Clip()], ids=str)
def test_a_problem_that_has_not_converged_says_so(loss, monkeypatch):
    monkeypatch.setattr(robust, "_MOST_FITS", 1)
    x, y = spectra(2)
    y[0] = x
    with pytest.warns(gf.FitWarning, match="1 of 2 problems ended NOT_CONVERGED"):
        assert gf.fit(x, y, loss=loss).status.tolist() == [0, gf.Status.NOT_CONVERGED]


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda x, y: gf.fit(x, y, loss="huber"), "`loss` must be"),
        (lambda x, y: gf.Clip(above=0), "`above`"),
        (lambda x, y: gf.fit(x, y, loss=gf.Huber(), errors="HC1"), "not offered"),
        (lambda x, y: gf.fit(x, y * np.nan, loss=gf.Clip()), "NaN at row 0"),
        (lambda x, y: gf.fit(x, y).outliers(x, y), "had no loss"),
    ],
)
def test_what_is_refused(call, problem):
    with pytest.raises((ValueError, TypeError), match=problem):
        call(*spectra(1))


def test_counts_that_are_mostly_zero():
    x, y = np.arange(200.0), np.random.default_rng(0).poisson(0.2, (60, 200))
    with pytest.warns(gf.FitWarning, match="all the variation in `y`"):
        clipped, huber = (gf.fit(x, y, 2, loss=loss) for loss in (gf.Clip(), gf.Huber()))
    assert_array_equal(clipped.n_obs + clipped.outliers(x, y).sum(axis=1), 200)
    assert_array_equal(huber.outliers(x, y), y > 0)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_many_unequal_groups():
    rng = np.random.default_rng(2)
    X, y, labels = (
        rng.normal(size=(40_000, 2)),
        rng.normal(size=40_000),
        rng.zipf(1.3, 40_000) % 2000,
    )
    model = gf.fit(X, y, groups=labels, loss=gf.Clip())
    assert_same_fit(model[3], gf.fit(X[labels == 3], y[labels == 3], loss=gf.Clip()))


def test_a_weighted_fit_asks_for_the_weights_again():
    x, y = spectra(1)
    with pytest.raises(ValueError, match="had weights"):
        gf.fit(x, y, weights=2 + x, loss=gf.Huber()).outliers(x, y)


def test_huber_standardizes_by_the_rows_as_given():
    x, y = spectra(2)
    x[:5] *= 6
    model = gf.fit(x, y, 2, ridge=50, standardize=True, loss=gf.Huber())
    z = (x - x.mean()) / x.std()
    assert_close(model.predict(x), gf.fit(z, y, 2, ridge=50, loss=gf.Huber()).predict(z), 1e-7)
    assert_close(model.r2, model.score(x, y), 1e-7)


def test_equal_rows_of_other_weights_are_judged_apart():
    rng, x = np.random.default_rng(24), np.repeat(np.arange(4.0), 15)
    w, y = rng.choice([1.0, 4.0], (200, 60)), np.round(x + rng.standard_t(2, (200, 60)))
    model = gf.fit(x, y, weights=w, loss=gf.Clip())
    assert_same_fit(model, gf.fit(x, y, weights=w * ~model.outliers(x, y, weights=w)))


@pytest.mark.many_shapes
def test_clipped_rows_have_no_influence(xp):
    x, y = spectra(1)
    given = xp.asarray(x), xp.asarray(y[0])
    model = gf.fit(*given, 2, loss=gf.Clip())
    kept = ~xp.host(model.outliers(*given))
    expected = gf.fit(x, y[0], 2, weights=kept).influence(x, y[0], weights=kept)
    assert not kept.all()
    assert_allclose([*map(xp.host, model.influence(*given))], expected, rtol=1e-7)


@pytest.mark.parametrize("emptied", "az")
def test_a_level_that_is_clipped_whole_is_lacking(emptied):
    x, y = np.linspace(-1, 1, 102), np.random.default_rng(0).normal(0, 0.1, 102)
    frame = pd.DataFrame({"x": x, "c": [emptied] * 2 + [*"bc" * 50]})
    y[:2] = 100, 120
    model = gf.fit(frame, y, loss=gf.Clip())
    found = model.outliers(frame, y)
    alone = gf.fit(frame[~found], y[~found])
    assert found[:2].all()
    assert np.isnan(model.predict(frame[:2])).all()
    assert_close(model.coef[[model.terms.index(term) for term in alone.terms]], alone.coef)
