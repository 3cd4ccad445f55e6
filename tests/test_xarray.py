"""Labelled arrays."""

import subprocess
import sys
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.oracle import assert_close

import gramfit as gf
from gramfit.sklearn import PolynomialRegression

RNG = np.random.default_rng(0)
COORDS = {"time": np.arange(5.0), "lat": [10, 20, 30, 40, 50], "lon": list("abcde")}
A, B = (xr.DataArray(RNG.normal(size=(5, 5, 5)), COORDS) for _ in range(2))
SLOPE = A.isel(time=0, drop=True)


def assert_same(found, expected):
    xr.testing.assert_allclose(found, expected.transpose(*found.dims), atol=1e-10)


@pytest.mark.parametrize("chunks", [None, {"time": 2, "lat": 3}])
@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "time", "lat")])
@pytest.mark.parametrize(
    "X", [A.time, B, B.isel(lon=0, drop=True).T], ids=["time", "cube", "plane"]
)
def test_arguments_broadcast_by_name(X, order, chunks, tmp_path):
    y = (1 + SLOPE * X).transpose(*order)
    given = [
        a.chunk({d: n for d, n in chunks.items() if d in a.dims}) if chunks else a for a in (X, y)
    ]
    gf.fit(*given, axis="time", weights=1 + A.lat**2).save(tmp_path / "model.npz")
    model = gf.load(tmp_path / "model.npz")
    assert_same(model.coef.isel(term=0, drop=True), SLOPE)
    assert model.coef.term.values.tolist() == model.terms
    assert model.conf_int().dims == (*(dim for dim in order if dim != "time"), "term", "end")
    values = model.predict(given[0])
    assert values.dims == order
    assert (values.chunks is None) == (given[0].chunks is None)
    assert_same(values.compute(), y)
    assert_same(model.score(X, given[1].T), xr.ones_like(SLOPE))
    assert_same(model.slope(X)[0].isel(feature=0, time=1, drop=True), SLOPE)
    assert model.predict_interval(X)[0].dims == order
    assert_same(gf.r2_score(y, values.T, axis="time"), xr.ones_like(SLOPE))


def test_features_are_matched_by_name():
    data = xr.Dataset({"a": A, "time_squared": A.time**2})
    model = gf.fit(data, 2 * A - A.time**2, axis="time")
    assert_same(model.coef.sel(term="time_squared", drop=True), -xr.ones_like(SLOPE))
    assert_same(model.predict(data[["time_squared", "a"]]), 2 * A - A.time**2)
    with pytest.raises(ValueError, match="lacks the features"):
        model.predict(data.rename(a="b"))


def test_plain_and_labelled_arguments_mix():
    y, w = 3 * A.time + A, RNG.uniform(1, 2, A.shape)
    model, plain = (
        gf.fit(A.time.values, a, axis=0, weights=w, ridge=[[[0]], [[1]]]) for a in (y, y.values)
    )
    assert model.r2.dims == ("ridge", "lat", "lon")
    assert_close(model.coef.values, plain.coef)
    assert model.predict([7, 8]).dims == ("ridge", "time", "lat", "lon")
    assert_close(model.predict([7, 8]).values, np.moveaxis(plain.predict([7, 8]), 0, 1))
    by_group = gf.fit(A.time, y, degree=0, groups=A.time > 1)
    assert_same(by_group.intercept.sel(group=True, drop=True), y[2:].mean("time"))


def test_a_stream_of_labelled_chunks():
    stream = gf.Accumulator(axis="time").update(A.time[:3], A[:3]).update(A.time[3:], A[3:].T)
    assert_same(stream.fit().coef, gf.fit(A.time, A).coef)
    flipped = A.isel(lat=slice(None, None, -1))
    for call in (
        lambda: stream.update(A.time, flipped),
        lambda: stream.merge(gf.Accumulator().update(A.time, flipped)),
    ):
        with pytest.raises(ValueError, match="different coordinates along 'lat'"):
            call()


LINE = xr.DataArray(np.arange(6.0), {"t": range(6)})
MODEL = gf.fit(LINE, 1 + 2 * LINE)


@pytest.mark.parametrize(
    "call",
    [
        gf.fit,
        gf.cross_validate,
        gf.r2_score,
        gf.split_data,
        gf.coefficients,
        gf.normal_equation,
        MODEL.score,
        gf.plot.residuals,
        lambda X, y: MODEL.predict({"a": X, "b": y}),
        lambda X, y: gf.fit(X.to_series(), y),
        lambda X, y: gf.fit(X, X, weights=y),
    ],
)
def test_unequal_coordinates_are_refused(call):
    with pytest.raises(ValueError, match="different coordinates along 't'"):
        call(LINE, (1 + 2 * LINE)[::-1])


def test_a_file_whose_axis_contradicts_its_dimensions(tmp_path):
    gf.fit(A.time, A).save(path := tmp_path / "model.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(
        path, **arrays | {"header": arrays["header"].item().replace('"axis": -3', '"axis": 1')}
    )
    with pytest.raises(ValueError, match="axis is not valid"):
        gf.load(path)


def test_other_refusals():
    with pytest.raises(ValueError, match='axis="time"'):
        gf.fit(A, B)
    with pytest.raises(ValueError, match="the model and `X` have different coordinates"):
        gf.fit(A, B, axis="time").predict(A.assign_coords(lat=A.lat + 1))
    with pytest.raises(TypeError, match=r"Dataset. Pass one of its variables"):
        gf.fit(A.time, A.to_dataset(name="a"))
    with pytest.raises(TypeError, match="must be an xarray"):
        gf.fit(A.time, A.values, axis="time")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_model_calendar(chunked):
    time = xr.date_range("2000-01-01", periods=24, freq="MS", calendar="360_day", use_cftime=True)
    y = xr.DataArray(np.arange(24.0), {"time": time})
    model = gf.fit(y.time, y.chunk(10) if chunked else y)
    assert_close(model.coef.values, [1 / 30])
    assert_same(model.predict(y.time), y)
    assert_close(model.score(y.time, y.chunk(10)).values, 1)
    with pytest.raises(TypeError, match="360_day calendar"):
        model.predict(pd.date_range("2000", periods=2))


def test_scalers_and_splits_keep_labels():
    table = A[:, :, 0].drop_vars("lon")
    expected = (table - table.mean("time")) / table.std("time", ddof=1)
    assert_same(gf.normalize_z(table), expected)
    assert_same(gf.fit_scaler(table).transform(table[:, ::-1]), expected)
    assert gf.split_data(A.time, A, 2, shuffle=False)[3].time.values.tolist() == [3, 4]


def test_600_megabytes_fit_in_150():
    cube = xr.DataArray(
        da.ones((1200, 250, 250), chunks=(1200, 25, 50)) * da.arange(1200)[:, None, None],
        dims=A.dims,
    )
    tracemalloc.start()
    with dask.config.set(num_workers=2):
        model = gf.fit(np.arange(1200), cube, axis="time")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(model.coef.values, np.ones((250, 250, 1)))
    assert cube.nbytes >= 600e6 > 4 * peak


def test_xarray_is_not_imported(tmp_path):
    MODEL.save(tmp_path / "model.npz")
    program = "import sys, gramfit as gf\nvalues = gf.load('model.npz').predict([2])\n"
    program += "print(values.round(9), 'xarray' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "[5.] False\n"


@pytest.mark.parametrize(
    "y",
    [
        A.stack(p=["lat", "lon"])[:, 3:],
        A.groupby_bins("lat", [0, 25, 60]).mean(),
        A.rename(lat="term"),
    ],
)
def test_batch_coordinates_of_any_kind_are_kept(y, tmp_path):
    gf.fit(A.time, y).save(tmp_path / "model.npz")
    model, dim = gf.load(tmp_path / "model.npz"), y.dims[1]
    assert_close(model.score(A.time, y).values, model.r2.values)
    assert len(set(model.coef.dims)) == y.ndim
    assert [*map(str, model.coef.indexes[dim])] == [*map(str, y.indexes[dim])]
    with pytest.raises(ValueError, match="different coordinates"):
        model.score(A.time, y[:, ::-1])


def test_a_model_takes_only_its_own_variables():
    data = xr.Dataset({"a": LINE, "b": LINE**2, "bounds": (("t", "ends"), np.ones((6, 2)))})
    model = gf.fit(data[["a"]], 2 * LINE)
    assert_same(model.predict(data), 2 * LINE)
    with pytest.raises(ValueError, match="lacks the features"):
        model.predict(data[["b"]])
    by_frame = gf.fit(data[["a", "b"]].to_dataframe(), 2 * LINE.values)
    assert_close(by_frame.predict(data.isel(t=2)), [4])


def test_a_scaler_checks_its_batch():
    with pytest.raises(ValueError, match="different coordinates along 'time'"):
        gf.fit_scaler(A).transform(A[::-1])


def test_by_position_where_names_say_nothing():
    X = RNG.normal(size=(30, 2))
    y = X @ [[1, 3], [2, 4]]
    assert_close(gf.fit(xr.DataArray(X), xr.DataArray(y), axis=0).coef, [[1, 2], [3, 4]])
    X, y = xr.DataArray(X, dims=("t", "f")), xr.DataArray(y[:, 0], dims="t")
    regression = PolynomialRegression(1).fit(X, y)
    assert_close(regression.predict(X), y.values)
    assert_close(regression.score(X, y), 1)
