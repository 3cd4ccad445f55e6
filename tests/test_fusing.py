"""Generated CUDA kernels against the portable path. The stand-in's counts are no GPU result."""

import ctypes
import importlib.metadata
import os

import numpy as np
import pytest
from support import stand_in
from support.compiled_jobs import JOBS, assert_same_results, draw, results_of
from support.oracle import assert_close, assert_same_fit
from support.stand_in import kernels

import gramfit as gf
from gramfit._devices import backend_named

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")


def lacking(reason):
    (pytest.fail if os.environ.get("GRAMFIT_REQUIRE_COMPILERS") else pytest.skip)(reason)


@pytest.mark.parametrize("job", JOBS)
def test_cuda_source_gives_what_the_portable_path_gives(cupy, monkeypatch, job):
    monkeypatch.setenv("GRAMFIT_DISABLE_JIT", "1")
    stand_in.counts.clear()
    assert_same_results(results_of(job(cupy.asarray)), results_of(job(np.asarray)))
    assert stand_in.counts["fused"]


def test_nvrtc_compiles_every_kind_of_kernel(cupy):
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
        job(cupy.asarray)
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
def test_bytes_moved_in_multiples_of_the_input(cupy, request, shape, prepare, most):
    X, y = map(cupy.asarray, draw(*shape))
    job = prepare(X - 3, y)
    stand_in.counts.clear()
    job()
    reads_y = request.node.callspec.id in ("cubics", "degree 4")
    assert stand_in.counts["bytes"] <= most * (X.nbytes + reads_y * y.nbytes)


@pytest.mark.parametrize("is_fused", [True, False])
def test_group_labels_stay_on_the_device(cupy, monkeypatch, is_fused):
    if not is_fused:
        monkeypatch.setattr(backend_named("cupy"), "fusing", None)
        monkeypatch.setattr(backend_named("cupy"), "most_hosted", 0)
    X, y = draw(60_000, 1)
    labels = np.random.default_rng(0).integers(40, size=len(y)) * 2.5
    on_X, on_y, on_labels = map(cupy.asarray, (X, y, labels))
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


def test_a_repeated_fit_uploads_no_small_table_again(cupy, monkeypatch):
    monkeypatch.setattr(backend_named("cupy"), "tile_elements", 2**14)
    uploads = []
    for n_rows in (3000, 3000, 12_000):
        X, y = map(cupy.asarray, draw(n_rows, 4))
        stand_in.counts.clear()
        gf.fit(X, y, 3)
        uploads.append(stand_in.counts["uploads"])
    assert uploads[2] == uploads[1]


def test_no_name_reaches_the_source(cupy):
    pandas = pytest.importorskip("pandas")
    X, y = draw(50, 2)
    kernels.launched.clear()
    gf.fit(pandas.DataFrame(X, columns=["needle */", "b"]), y, 2, backend="cupy").coef  # noqa: B018
    assert kernels.launched
    assert not any("needle" in source for source in kernels.launched)
