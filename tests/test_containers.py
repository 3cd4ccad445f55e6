"""What a container knows is honoured, or the call is refused."""

import os
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import astropy.units as u
import cftime
import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import zarr
from astropy.nddata import CCDData
from astropy.utils.masked import Masked
from sklearn.model_selection import GridSearchCV
from support.oracle import answer, assert_close, assert_same_fit, sample

import gramfit as gf
from gramfit.sklearn import PolynomialRegression

with warnings.catch_warnings(action="ignore"):
    import netCDF4

x = np.arange(6.0)
y = 1 + 2 * x
GAP = np.arange(6) == 2
SPOILT = np.where(GAP, -999, y)
DAYS = pd.date_range("2020-01-01", periods=6)


@pytest.fixture(params=["astropy", "ccd", "netcdf", "list"])
def masked(request):
    if request.param != "netcdf":
        yield {
            "astropy": Masked(SPOILT, GAP),
            "ccd": CCDData(SPOILT, mask=GAP, unit="adu"),
            "list": list(np.ma.array(SPOILT, mask=GAP)),
        }[request.param]
        return
    with netCDF4.Dataset("memory.nc", "w", diskless=True) as file:
        file.createDimension("t", 6)
        variable = file.createVariable("y", "f8", "t", fill_value=-999)
        variable[:] = SPOILT
        yield variable


def test_foreign_masks(masked):
    assert_close(answer(gf.fit(x, masked)), [1, 2])
    assert_close(answer(gf.fit(masked, y)), [0, 1])
    assert gf.mean_squared_error(masked, y) == 0
    assert_close(gf.fit_scaler(masked).center, [y[~GAP].mean()])
    regression = PolynomialRegression(1).fit(x[:, None], masked)
    assert_close(regression.coef_, [2])
    assert_close(regression.score(x[:, None], masked), 1)
    train = gf.split_data(x, masked, 1, shuffle=False)[::2]
    assert_close(answer(gf.fit(*train)), [1, 2])


KINDS = {
    "numbers": x,
    "dates": DAYS.to_numpy(),
    "zoned": pd.Series(DAYS.tz_localize("Asia/Singapore")),
    "durations": (DAYS - DAYS[0]).to_numpy(),
    "metres": x * u.m,
    "kilometres": x * u.km,
    "no leap": np.array(
        [cftime.DatetimeNoLeap(2020, 2, 26) + day for day in (DAYS - DAYS[0]).to_pytimedelta()]
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_remembers_its_columns_kinds(kind, tmp_path):
    gf.fit(KINDS[kind], y).save(tmp_path / "model.npz")
    model, scaler = gf.load(tmp_path / "model.npz"), gf.fit_scaler(KINDS[kind])
    assert_close(model.predict(KINDS[kind]), y)
    assert_close(model.coef, [2])
    for other in set(KINDS) - {kind}:
        stream = gf.Accumulator().update(KINDS[kind], y)
        for call in (model.predict, scaler.transform, lambda X, s=stream: s.update(X, y)):
            with pytest.raises((TypeError, ValueError), match=r"Convert it to|kinds of the"):
                call(KINDS[other])
        with pytest.raises(ValueError, match=r"kinds of the columns|columns must be"):
            stream.merge(gf.Accumulator().update(KINDS[other], y))


def test_units_of_y():
    model = gf.fit(x, y * u.m)
    assert_close(model.score(x, y * u.m), 1)
    for call in (
        model.score,
        lambda _, km: gf.r2_score(y * u.m, km),
        gf.Accumulator().update(x, y * u.m).update,
    ):
        with pytest.raises(TypeError, match="quantities in km"):
            call(x, y * u.km)


@pytest.mark.parametrize("wrap", [np.asarray, pd.Series, lambda t: pl.DataFrame({"t": t})])
def test_dates_a_microsecond_apart(wrap, tmp_path):
    start, steps = np.datetime64("2024-05-01T13:00", "us"), np.arange(20)
    dates = start + steps.astype("m8[us]")
    gf.fit(wrap(dates), steps).save(tmp_path / "model.npz")
    model = gf.load(tmp_path / "model.npz")
    assert_close(model.r2, 1, 1e-11)
    assert_close(model.predict(wrap(dates)), steps, 1e-5)
    assert_close(model.coef, [86_400e6], 1e-6)
    assert_close(model.intercept, -start.astype(float), 1e-6)
    for call in (
        lambda t: gf.Accumulator().update(t, steps).fit(),
        lambda t: gf.fit(t, steps, 2, ridge=1),
    ):
        with pytest.raises(ValueError, match="Subtract the start"):
            call(wrap(dates))


def test_dates_within_a_day_keep_their_coefficients_since_1970():
    hours = np.datetime64("1970-01-04", "h") + np.arange(20).astype("m8[h]")
    noisy = np.sin(np.arange(20))
    assert_same_fit(gf.fit(hours, noisy, 2), gf.fit(3 + np.arange(20) / 24, noisy, 2))


def test_predictions_are_as_wide_as_y(xp):
    half = x.astype("f2")
    assert_close(gf.fit(half, 1e5 + 1000 * x).predict(half), 1e5 + 1000 * x)
    assert gf.fit(half, half).predict(half).dtype == np.float32
    single = xp.asarray(x.astype("f4"))
    assert xp.host(gf.fit(single, single).predict(single)).dtype == np.float32


def test_a_search_over_rows_with_gaps():
    X = np.linspace(-1, 1, 60)[:, None] * np.where(np.arange(60)[:, None] % 7, 1, np.nan)
    search = GridSearchCV(PolynomialRegression(missing="omit"), {"degree": [1, 2]})
    assert search.fit(X, np.linspace(-1, 1, 60) ** 2).best_params_ == {"degree": 2}


def test_other_ways_to_hold_the_same_data():
    months = pd.period_range("2020-01", periods=6, freq="M")
    assert_same_fit(gf.fit(pd.Series(months), x**2), gf.fit(months.to_timestamp(), x**2))
    assert_close(gf.fit(x.astype(ml_dtypes.bfloat16), y).coef, [2])
    assert_close(gf.fit(pd.DataFrame({"a": x.astype(">f8")}), pd.Series(y.astype(">i4"))).coef, [2])
    towns = pa.array(list("aabbab"), pa.string_view())
    assert gf.fit(pa.table({"town": towns, "x": x}), y).terms == ["town[b]", "x"]
    assert gf.fit(x, y, groups=towns).groups.tolist() == ["a", "b"]
    ridged = PolynomialRegression(1, ridge=2.0).fit(x[:, None], y, sample_weight=2.0)
    assert_close(ridged.coef_, gf.fit(x, y, ridge=1).coef)

    cube, w = sample(6, 1, (3, 4))[1].T, np.arange(1.0, 13).reshape(1, 4, 3)
    whole = np.broadcast_to(w, cube.shape)
    assert_same_fit(gf.fit(x, cube, axis=0, weights=w), gf.fit(x, cube, axis=0, weights=whole))


def test_one_row_at_predict():
    table = pd.DataFrame({"a": x, "b": x**2, "town": list("ababab")})
    model = gf.fit(table, y)
    for row in ({"town": "b", "b": 1, "a": 7}, {"a": [7], "b": [1], "town": "b"}):
        assert_close(model.predict(row), [15])
    assert_close(model.predict(table.iloc[3]), [7])
    assert_close(gf.fit(table[["a", "b"]], y).predict([7, 1]), [15])


def test_unsigned_tensors_split():
    torch = pytest.importorskip("torch")
    rows = torch.tensor([1, 2, 3, 65_535], dtype=torch.uint16)
    assert gf.split_data(rows, rows, 1, shuffle=False)[1].tolist() == [65_535]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda: gf.fit(pd.DataFrame({"a": x, "b": np.nan}), y, missing="omit"),
            "'b' .* no values",
        ),
        (lambda: gf.fit(x, y, groups="town"), "Pass the column itself"),
        (lambda: gf.fit(pd.Series(DAYS), y).predict(pd.Series(DAYS.astype(str))), "Parse it"),
        (lambda: gf.fit(pd.DataFrame({1: x, 0: x**2}), y, 2, linear=[1]), "both the name"),
        (lambda: gf.fit([DAYS[0], DAYS[1].tz_localize("UTC")], [1, 2]), "mixes dates and"),
    ],
)
def test_the_message_names_the_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


@pytest.mark.parametrize("shape", [(9, 4, 5), (5, 5, 5), (5, 4, 5), (5, 5, 4)])
def test_cube_on_cube(shape):
    a = np.random.default_rng(0).normal(size=shape)
    slopes = np.arange(np.prod(shape[1:])).reshape(shape[1:])
    for wrong in (a, a[..., None]):
        with pytest.raises(ValueError, match=r"np\.moveaxis\(x, 0, -1\)\[\.\.\., None\]"):
            gf.fit(wrong, a * slopes, axis=0)
    model = gf.fit(np.moveaxis(a, 0, -1)[..., None], np.moveaxis(a * slopes, 0, -1))
    assert_close(model.coef[..., 0], slopes)


@pytest.mark.parametrize("kind", ["zarr", "h5py", "netcdf"])
def test_arrays_in_files_are_read_in_blocks(kind, tmp_path, monkeypatch, request):
    monkeypatch.setattr("gramfit._inputs.stored._BLOCK_BYTES", 2**20)
    t, shape = np.arange(1000.0), (1000, 70, 70)
    if kind == "zarr":
        stored = zarr.create_array(tmp_path / "cube", shape=shape, chunks=(20, 70, 70), dtype="f8")
    elif kind == "h5py":
        request.addfinalizer((file := h5py.File(tmp_path / "cube", "w")).close)
        stored = file.create_dataset("y", shape, "f8")
    else:
        request.addfinalizer((file := netCDF4.Dataset(tmp_path / "cube", "w")).close)
        dims = [file.createDimension(name, n) for name, n in zip("tab", shape, strict=True)]
        stored = file.createVariable("y", "f8", dims, fill_value=-999)
    cube = np.broadcast_to(2 * t[:, None, None], shape).copy()
    cube[7, 3] = -999 if kind == "netcdf" else 14
    stored[:] = cube
    gf.fit(t[:2], pytest.importorskip("dask.array").ones(2))
    tracemalloc.start()
    with pytest.importorskip("dask").config.set(num_workers=2):
        model = gf.fit(t, stored, axis=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(model.coef, np.full((70, 70, 1), 2))
    assert peak < cube.nbytes * 0.6


def test_threads_share_an_accumulator():
    X, target = sample(40_000)
    table, stream = pd.DataFrame(X, columns=["a", "b"]), gf.Accumulator(2)
    with ThreadPoolExecutor(4) as pool:
        chunks = np.split(np.arange(40_000), 200)
        list(pool.map(lambda rows: stream.update(table.iloc[rows], target[rows]), chunks))
    assert_same_fit(stream.fit(), gf.fit(X, target, 2))


def test_a_name_cannot_move_the_cursor():
    assert r"a\n\x1b[2J" in repr(gf.fit(pd.Series(x, name="a\n\x1b[2J"), y))


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_what_memory_cannot_hold_is_refused_with_its_size():
    program = """
import resource, numpy as np, gramfit as gf
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)
X = np.random.default_rng(0).normal(size=(13_000, 1000))
for call in (
    lambda: gf.cross_validate(X[:500, :30], X[:500, 0]),
    lambda: gf.fit(X[:3], X[:3, 0], 2).powers,
    lambda: gf.fit(X[:, :154], X[:, 0], 2),
):
    try:
        call()
    except MemoryError as error:
        print(error)
"""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment
    )
    assert done.stdout.count("this call needs about") == 3, done.stderr


@pytest.mark.parametrize("n_rows", [2, 3, 7, 20_000])
def test_leaving_one_out_takes_memory_in_line_with_the_rows(n_rows):
    X, target = sample(n_rows, 1)
    degree = int(n_rows > 2)
    tracemalloc.start()
    cv = gf.cross_validate(X, target, [degree], folds=n_rows, shuffle=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    q = np.linalg.qr(np.vander(X[:, 0], degree + 1))[0]
    expected = (target - q @ (q.T @ target)) / (1 - (q * q).sum(axis=1))
    assert_close(cv.fold_mse[0, 0], expected**2, 1e-9)
    assert peak < 60e6


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_a_million_terms_on_ten_rows():
    X, target = sample(10, 1412)
    assert_close(gf.fit(X, target, 2).predict(X), target, 1e-9)
