"""What `CupyBackend` asks of a device, as the stand-in counts it. None of this is a GPU result."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from support import stand_in
from support.oracle import answer, assert_close, assert_same_fit, sample

import gramfit as gf
from gramfit._devices import backend_named, layout
from gramfit._devices.threads import copy_in_threads
from gramfit.sklearn import PolynomialRegression

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")


@pytest.fixture
def counted(cupy):
    def run(job, *arrays):
        placed = [cupy.asarray(array) for array in arrays]
        stand_in.counts.clear()
        job(*placed)
        return stand_in.counts.copy()

    return run


def test_the_stand_in_is_as_strict_as_cupy(cupy):
    a = cupy.asarray(np.asfortranarray([[1.0, 2], [2, 1]]))
    for misuse in (lambda: a + np.ones(2), lambda: np.ones(2) @ a, lambda: np.asarray(a)):
        with pytest.raises(TypeError):
            misuse()
    assert (a + a).flags.c_contiguous
    assert np.isfinite(cupy.linalg.cholesky(a).get()).all()
    assert float(2.0 ** cupy.asarray(11.0)) < 2048


def test_scales_are_exact_powers_of_two(xp):
    for constant in (0.05, 2000.0, 1.5e6):
        assert not xp.host(gf.normalize_z(xp.asarray(np.full(40, constant)))).any()
    x = np.arange(21.0)
    model = gf.fit(xp.asarray(x), xp.asarray(np.polyval(np.ones(6), x)), 5)
    assert_close(answer(model), np.ones(6), 1e-13)


def nearly_dependent(n_rows, n_features, batch=()):
    X, y = sample(n_rows, n_features, batch)
    X[..., 1] = X[..., 0] + 1e-7 * X[..., 1]
    return X, y


def two_targets(X, y):
    return X, np.stack([y, y * y])


@pytest.mark.parametrize(
    "data",
    [
        lambda k: nearly_dependent(2000 * k, 32),
        lambda k: two_targets(*nearly_dependent(2000 * k, 8)),
        lambda k: nearly_dependent(60, 34, (3 * k,)),
    ],
    ids=["long", "two targets", "batch"],
)
@pytest.mark.parametrize(
    "job",
    [
        gf.fit,
        lambda X, y: gf.Accumulator().update(X, y).update(X, y).fit(),
        lambda X, y: gf.fit(X, y, solver=gf.GradientDescent()),
        lambda X, y: gf.fit(X[..., [0, 0, 1, 2, 3, 4], :], y[..., :6], 2),
    ],
    ids=["fit", "stream", "descent", "wide"],
)
def test_the_library_is_not_asked_for_one_factorization_after_another(counted, data, job):
    assert counted(job, *data(1)).keys().isdisjoint({"qr", "svd"})
    assert counted(job, *data(4)).keys().isdisjoint({"qr", "svd"})
    X, y = data(1)
    assert_close(
        job(*(gf.asarray(a, "cupy") for a in (X, y))).predict(X), job(X, y).predict(X), 1e-7
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "job",
    [
        lambda X, y: gf.fit(X, y, weights=y * y),
        lambda X, y: gf.fit(X, y, 3, weights=y * y).predict(X),
        lambda X, y: gf.fit(X * 1e200, y),
        lambda X, _: gf.normalize_z(X),
    ],
)
def test_no_operand_is_copied_for_overlapping_its_output(counted, job, order):
    X, y = sample(3000, 6)
    assert not counted(job, np.asarray(X, order=order), y)["overlap_copies"]


def test_an_indicator_column_costs_no_second_pass(counted):
    X, y = sample(1_000_000, 16)
    plain = counted(gf.fit, X, y)
    X[:, 3] = X[:, 3] > 1
    assert counted(gf.fit, X, y)["bytes"] < 1.01 * plain["bytes"]


def test_waits_do_not_grow_with_the_tiles(counted, monkeypatch):
    X, y = nearly_dependent(20_000, 4)
    few = counted(gf.fit, X, y)
    monkeypatch.setattr(backend_named("cupy"), "tile_elements", 2**13)
    many = counted(gf.fit, X, y)
    assert many["launches"] > 2 * few["launches"]
    assert many["waits"] == few["waits"]


def test_what_was_fitted_on_a_gpu_opens_with_none(cupy):
    X, y = map(cupy.asarray, ([[0.0], [1], [2]], [1.0, 3, 5]))
    regression = PolynomialRegression(1).fit(X, y)
    stored = pickle.dumps((gf.fit(X, y), gf.Accumulator().update(X, y), regression))
    program = (
        "import os, pickle, sys; os.environ['CUDA_VISIBLE_DEVICES'] = '';"
        "model, stream, regression = pickle.load(sys.stdin.buffer);"
        "models = model, stream.update([3], [7]).fit(), regression;"
        "print(*(f'{m.predict([[10]])[0]:.6g}' for m in models))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], input=stored, stdout=subprocess.PIPE, check=True
    )
    assert done.stdout.split() == [b"21"] * 3


def test_the_estimator_takes_device_arrays_with_no_setting(cupy):
    X, y = sample()
    regression = PolynomialRegression().fit(cupy.asarray(X), cupy.asarray(y))
    assert_same_fit(regression.model_, gf.fit(X, y, 2))
    assert isinstance(regression.predict(cupy.asarray(X)), cupy.ndarray)
    assert_close(regression.score(cupy.asarray(X), cupy.asarray(y)), gf.fit(X, y, 2).r2)
    with pytest.raises(ValueError, match="NaN"):
        regression.predict(cupy.asarray(X * np.nan))


def test_long_doubles_reach_a_device(xp):
    assert xp.host(gf.asarray(np.ones(3, np.longdouble), xp.backend)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("shape", [(2**21,), (1, 2**18, 8), (3, 700_000)])
def test_threads_stage_every_value(shape):
    source = np.random.default_rng(0).normal(size=shape)[..., ::-1]
    copy_in_threads(target := np.empty(shape), source)
    assert np.array_equal(target, source)


def test_a_batch_sends_only_verdicts_to_the_host_and_uploads_nothing_again(counted):
    X, y = sample(30, 1, (9000,))
    y[:, 3] = np.nan
    for _ in range(2):
        counts = counted(lambda X, y: gf.fit(X, y, 2, missing="omit").coef, X, y)
    assert counts["downloaded"] < 20
    assert not counts["uploads"]


def test_no_large_kernel_is_compiled_for_one_thread(cupy):
    model = gf.fit(*map(cupy.asarray, sample(2000, 8)), 4)
    stand_in.counts.clear()
    assert model.coef.shape == (494,)
    assert not stand_in.counts["fused"]


def test_rolling_slabs_are_sized_for_the_device(counted):
    short, long = (counted(lambda X, y: gf.rolling(X, y, 50), *sample(n, 1)) for n in (9999, 99999))
    assert long["launches"] < 1.1 * short["launches"]


def test_an_upload_is_cut_into_pieces_that_fit_a_pinned_buffer(monkeypatch):
    monkeypatch.setattr(layout, "PINNED_BYTES", 800)
    source = np.random.default_rng(0).normal(size=(3, 150, 4))
    for piece, place in layout.pieces_to_upload(source, target := np.zeros_like(source)):
        assert piece.nbytes <= 800
        place += piece
    np.testing.assert_array_equal(target, source)
