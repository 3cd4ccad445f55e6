"""Generated kernels against the portable path. The stand-in's counts are no GPU result."""

import ctypes
import importlib.metadata
import os
import subprocess
import sys

import numpy as np
import pytest
from support import stand_in
from support.oracle import assert_close, assert_same_fit
from support.stand_in import kernels

import gramfit as gf
from gramfit._devices import backend_named

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")


def lacking(reason):
    (pytest.fail if os.environ.get("GRAMFIT_REQUIRE_COMPILERS") else pytest.skip)(reason)


@pytest.fixture
def device(cupy):
    if not kernels.COMPILER:
        lacking("there is no C compiler")
    return cupy


@pytest.fixture
def numba_launches(monkeypatch):
    if "numba" not in gf.available_backends():
        lacking("Numba is not installed")
    bk, launches = backend_named("numba"), []
    launch = bk.launch
    monkeypatch.setattr(bk, "launch", lambda *args: launches.append(launch(*args)))
    return launches


def draw(*shape):
    rng = np.random.default_rng(len(shape))
    X = rng.normal(3, 1, shape)
    return X, np.sin(X).sum(axis=-1) + rng.normal(size=shape[:-1])


def _gappy(put, backend):
    X, y = draw(300, 70, 1)
    y[::3, ::7], y[5] = np.nan, np.nan
    weights = np.arange(70) % 5
    return gf.fit(put(X), put(y), 3, weights=put(weights), missing="omit", backend=backend)


def _strided(put, backend):
    X, y = draw(4, 90, 80, 4)
    X, y = put(X.astype(np.float32))[:, :80, ::-2, 1::2], put(y > 0)[:, :80, ::-2]
    return gf.fit(X, y, ridge=np.arange(80.0), backend=backend)


def _far_and_long(put, backend):
    X, y = draw(20_011, 2)
    return gf.fit(put(X + 1e8), put(y + 1e9), 2, backend=backend)


def _grouped(put, backend):
    X, y = draw(20_000, 1)
    labels = np.random.default_rng(0).geometric(0.3, len(y)).clip(max=18) * 7 - 20
    return gf.fit(put(X), put(y), groups=put(labels), backend=backend)


def _exact(put, backend):
    X, _ = draw(1000, 9, 1)
    return gf.fit(put(X), put(2 * X[..., 0] + 1), backend=backend)


def _predicted(put, backend):
    X, y = draw(9000, 2)
    return gf.fit(put(X[:99]), put(y[:99]), 3, backend=backend).predict(put(X))


def _scaled(put, backend):
    X = draw(9000, 3)[0]
    X[::9, 1] = np.nan
    return gf.normalize_minmax(gf.normalize_z(put(X), backend=backend), backend=backend)


def _descended(put, backend):
    X, y = map(put, draw(30, 20, 2))
    return gf.gradient_descent(X, y, [0, 0], 0.01, 130, backend=backend)[1]


def _in_mini_batches(put, backend):
    X, y = map(put, draw(9001, 2))
    return gf.gradient_descent(X, y, [0, 0], 0.01, 2, 100, seed=1, backend=backend)[0]


def _by_the_solver(put, backend):
    solver = gf.GradientDescent(batch_size=np.uint8(200), seed=1)
    return gf.fit(*map(put, draw(9001, 1)), ridge=9.0, solver=solver, backend=backend).coef


def _weighted(put, backend):
    X, y = draw(9000, 1)
    return gf.fit(
        put(X), put(y), weights=put(10.0 ** np.linspace(-310, 3, 9000)), backend=backend
    ).aic


JOBS = [_gappy, _strided, _far_and_long, _grouped, _exact]
JOBS += [_predicted, _scaled, _descended, _in_mini_batches, _by_the_solver, _weighted]


def assert_as_portable(job, put, backend):
    found, expected = job(put, backend), job(np.asarray, None)
    if not isinstance(found, gf.Model):
        np.testing.assert_allclose(gf.to_numpy(found), expected, rtol=1e-10, atol=1e-12)
        return
    for name in ("status", "n_obs", "rank"):
        np.testing.assert_array_equal(gf.to_numpy(getattr(found, name)), getattr(expected, name))
    for name in ("coef", "intercept", "stderr", "r2"):
        ours, theirs = gf.to_numpy(getattr(found, name)), getattr(expected, name)
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("job", JOBS)
def test_cuda_source_gives_what_the_portable_path_gives(device, job):
    stand_in.counts.clear()
    assert_as_portable(job, device.asarray, None)
    assert stand_in.counts["fused"]


@pytest.mark.parametrize("job", JOBS)
def test_numba_gives_what_the_portable_path_gives(numba_launches, job):
    assert_as_portable(job, np.asarray, "numba")
    assert numba_launches


def test_nvrtc_compiles_every_kind_of_kernel(device):
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        lacking("NVRTC is not installed")
    paths = sorted(str(f.locate()) for f in files if ".so." in f.name and ".alt" not in f.name)
    *_, nvrtc = map(ctypes.CDLL, paths)

    def complaints(source):
        program, log = ctypes.c_void_p(), ctypes.create_string_buffer(2**20)
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
        failed = nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"-arch=sm_90"))
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        return log.value.decode() if failed else ""

    kernels.launched.clear()
    for job in JOBS:
        job(device.asarray, None)
    assert len(kernels.launched) > 15
    assert not any(map(complaints, kernels.launched))
    assert "error" in complaints(min(kernels.launched).replace("item", "0item"))


@pytest.mark.parametrize(
    ("shape", "prepare", "most"),
    [
        ((3000, 64, 1), lambda X, y: lambda: gf.fit(X, y, 3).coef, 3),
        (
            (30_000, 8),
            lambda X, y: (lambda m: lambda: m.predict(X))(gf.fit(X[:999], y[:999], 4)),
            3,
        ),
        ((50_000, 32), lambda X, _: lambda: gf.normalize_z(X), 4),
        ((150_000, 8), lambda X, y: lambda: gf.fit(X, y, 4), 200),
    ],
    ids=["cubics", "predict", "normalize_z", "degree 4"],
)
def test_bytes_moved_in_multiples_of_the_input(device, request, shape, prepare, most):
    X, y = map(device.asarray, draw(*shape))
    job = prepare(X - 3, y)
    stand_in.counts.clear()
    job()
    reads_y = request.node.callspec.id in ("cubics", "degree 4")
    assert stand_in.counts["bytes"] <= most * (X.nbytes + reads_y * y.nbytes)


@pytest.mark.parametrize("is_fused", [True, False])
def test_group_labels_stay_on_the_device(device, monkeypatch, is_fused):
    if not is_fused:
        monkeypatch.setattr(backend_named("cupy"), "fusing", None)
    X, y = draw(60_000, 1)
    labels = np.random.default_rng(0).integers(40, size=len(y)) * 2.5
    on_X, on_y, on_labels = map(device.asarray, (X, y, labels))
    stand_in.counts.clear()
    model = gf.fit(on_X, on_y, 2, groups=on_labels)
    values, scores = (
        model.predict(on_X, groups=on_labels),
        model.score(on_X, on_y, groups=on_labels),
    )
    assert stand_in.counts["downloaded"] < len(y) / 10
    assert_same_fit(model, expected := gf.fit(X, y, 2, groups=labels))
    assert_close(values, expected.predict(X, groups=labels))
    assert_close(scores, expected.r2)


def test_a_repeated_fit_uploads_no_small_table_again(device, monkeypatch):
    monkeypatch.setattr(backend_named("cupy"), "tile_elements", 2**14)
    uploads = []
    for n_rows in (3000, 3000, 12_000):
        X, y = map(device.asarray, draw(n_rows, 4))
        stand_in.counts.clear()
        gf.fit(X, y, 3)
        uploads.append(stand_in.counts["uploads"])
    assert uploads[2] == uploads[1]


def test_no_name_reaches_the_source(device):
    pandas = pytest.importorskip("pandas")
    X, y = draw(50, 2)
    kernels.launched.clear()
    gf.fit(pandas.DataFrame(X, columns=["needle */", "b"]), y, 2, backend="cupy").coef  # noqa: B018
    assert kernels.launched
    assert not any("needle" in source for source in kernels.launched)


_PROGRAM = """
import os, sys, threading
import numpy as np, gramfit as gf, threadpoolctl
x = np.random.default_rng(0).normal(size=(9000, 8, 1))
line = lambda backend: gf.fit(x, 2 * x[..., 0] + np.arange(8) % 2, backend=backend).r2.sum()
expected = line("numpy")
assert "numba" not in sys.modules
assert np.isclose(line("numba"), expected)
if hasattr(os, "fork"):
    if not (child := os.fork()):
        os._exit(int(not np.isclose(line("numba"), expected)))
    assert os.waitpid(child, 0)[1] == 0
threading.Thread = None
with threadpoolctl.threadpool_limits(1):
    assert np.isclose(line("numba"), expected)
"""


def test_numba_caches_on_disk_forks_and_obeys_thread_limits(numba_launches, tmp_path):
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-c", _PROGRAM]
    first, second = (subprocess.check_output(command, env=settings, text=True) for _ in range(2))
    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second
