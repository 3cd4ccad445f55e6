"""Compiled loops on the CPU, against the portable path."""

import ctypes
import functools
import mmap
import os
import platform
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.compiled_jobs import JOBS, assert_same_results, draw, results_of
from support.libraries import compiling_everything

import gramfit as gf
from gramfit._devices import HOST, llvm
from gramfit._fusing.cpu.kernel import CpuKernel

binding = pytest.importorskip("llvmlite.binding")
pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The program of each kernel that has run."""
    monkeypatch.delenv("GRAMFIT_DISABLE_JIT", raising=False)
    run, programs = CpuKernel.run, []

    def counted(kernel, *args, **options):
        programs.append(kernel.program)
        run(kernel, *args, **options)

    monkeypatch.setattr(CpuKernel, "run", counted)
    return programs


def portably(job, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAMFIT_DISABLE_JIT", "1")
        return results_of(job(*args))


@functools.cache
def expected_of(job):
    return portably(job, np.asarray)


def before_a_protected_page(shape, dtype=None, *, after=False):
    """Make an array that touches a page which cannot be accessed, at its end or its start."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = size + -size % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + room):
        page = ctypes.c_void_p(memory.ctypes.data + offset)
        assert not ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0)
    start = mmap.PAGESIZE + (0 if after else room - size)
    return memory[start : start + size].view(dtype or float).reshape(shape)


def with_features(features):
    if platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("needs an x86 processor")
    host = llvm.host_processor()
    if not set(features.split(",")) <= set(host.features.split(",")):
        pytest.skip(f"needs {features}")
    return host._replace(name="x86-64", features=features)


@pytest.mark.skipif(os.name != "posix", reason="protects pages with mprotect")
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("features", [None, "+avx,+avx2,+fma", "+sse2"])
def test_kernels_are_right_and_stay_inside_their_arrays(monkeypatch, launches, features, job):
    expected = expected_of(job)
    if features:
        processor = with_features(features)
        monkeypatch.setattr(llvm, "host_processor", lambda: processor)
    for after in (False, True):
        empty = functools.partial(before_a_protected_page, after=after)

        def put(array, empty=empty):
            np.copyto(copy := empty(array.shape, array.dtype), array)
            return copy

        with compiling_everything(), monkeypatch.context() as patch:
            patch.setattr(HOST, "empty", empty)
            assert_same_results(results_of(job(put)), expected)
    assert launches


def test_kernels_compile_for_aarch64(monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    arm = llvm.Processor("aarch64-unknown-linux-gnu", "generic", "+neon")
    host, compile_kernel, listings = llvm.host_processor(), llvm.compile_kernel, []

    def for_both(source, processor):
        module = binding.parse_assembly(source)
        listings.append(llvm.target_machine(processor).emit_assembly(module))
        return compile_kernel(source, host)

    expected = [expected_of(job) for job in JOBS]
    monkeypatch.setattr(llvm, "host_processor", lambda: arm)
    monkeypatch.setattr(llvm, "compile_kernel", for_both)
    with compiling_everything():
        for job, results in zip(JOBS, expected, strict=True):
            assert_same_results(results_of(job(np.asarray)), results)
    assert sum("fmla" in listing for listing in listings) > len(JOBS)


@pytest.mark.parametrize("n_rows", [*range(3, 19), 255, 257, 513, 2049])
def test_every_remainder_of_rows_and_problems(n_rows):
    for shape in ((1, n_rows, 1), (9, n_rows, 1), (2, 40 + n_rows, 15)):
        X, y = draw(*shape)
        with compiling_everything():
            assert_same_results(results_of(gf.fit(X, y)), portably(gf.fit, X, y))


def frame_of(library, n_rows=70_001):
    X, y = draw(n_rows, 3)
    columns = {"a": X[:, 0].copy(), "b": (9 * X[:, 1]).astype(np.int32), "flag": X[:, 2] > 3}
    columns["c"] = X[:, 2].astype(np.float32)
    columns["town"] = np.array(["north", "east", "south"])[np.arange(n_rows) % 7 % 3]
    columns["a"][::97] = np.nan
    return {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}[library](columns), y


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
@pytest.mark.parametrize(
    "job",
    [
        lambda X, y: gf.fit(X, y, 3, missing="omit"),
        lambda X, y: gf.fit(X, y, missing="omit", groups=np.arange(len(y)) % 11),
        lambda X, y: gf.fit(X, y, terms=["a", "a^2", "town", ("town", "a"), "b"], missing="omit"),
        lambda X, y: gf.Accumulator(2, missing="omit").update(X, y).update(X, y).fit(),
        lambda X, y: gf.fit(X[:999], y[:999], 2, missing="omit").predict(X),
    ],
    ids=["fit", "groups", "terms", "stream", "predict"],
)
def test_frames_are_compiled(launches, library, job):
    X, y = frame_of(library)
    assert_same_results(results_of(job(X, y)), portably(job, X, y))
    assert any(len(loop.operands[0].sources) > 1 for program in launches for loop in program.loops)


@pytest.mark.parametrize("library", [pl.DataFrame, functools.partial(pd.DataFrame, copy=False)])
def test_a_frame_s_columns_are_not_copied(library):
    X, y = draw(500_000, 6)
    frame = library({f"x{j}": X[:, j].copy() for j in range(6)})
    gf.fit(frame, y, 2)
    tracemalloc.start()
    model = gf.fit(frame, y, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes
    assert_same_results(results_of(model), portably(gf.fit, X, y, 2))


@pytest.mark.parametrize(
    ("shape", "degree", "has_products"), [((3000, 64, 1), 3, False), ((30_000, 8), 4, True)]
)
def test_large_calls_are_compiled_by_default(launches, shape, degree, has_products):
    X, y = draw(*shape)
    model = gf.fit(X, y, degree)
    assert any(program.loops and bool(program.products) == has_products for program in launches)
    model.predict(X)
    assert launches[-1].fills


def test_small_calls_are_compiled_only_on_request(launches, pytestconfig):
    if pytestconfig.getoption("--compile-everything"):
        pytest.skip("small calls are compiled too")
    X, y = draw(200, 20, 1)
    before = gf.fit(X, y).coef
    assert not launches
    model = gf.fit(X, y, backend="numba")
    assert launches
    launches.clear()
    np.testing.assert_array_equal(gf.fit(X, y).coef, before)
    assert not launches
    model.predict(X)
    assert launches


def test_compilation_can_be_turned_off(launches, monkeypatch):
    monkeypatch.setenv("GRAMFIT_DISABLE_JIT", "1")
    for backend in (None, "numba"):
        assert gf.fit(*draw(100_000, 2), backend=backend).status == gf.Status.OK
    assert not launches


@pytest.mark.parametrize(
    ("dtype", "shape", "reason"),
    [
        (np.float16, (100_000, 2), "`X` has a type that kernels do not read"),
        (float, (1500, 1300), "BLAS is faster"),
    ],
)
def test_strict_mode_says_why_a_step_was_not_compiled(monkeypatch, dtype, shape, reason):
    monkeypatch.setenv("GRAMFIT_STRICT_JIT", "1")
    X, y = draw(*shape)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gf.fit(X.astype(dtype), y)
    assert any("`moments`" in str(w.message) and reason in str(w.message) for w in caught)


_FIT = """
import os, sys, threading
import numpy as np, threadpoolctl, gramfit as gf
x = np.random.default_rng(0).normal(size=(90_000, 8, 1))
line = lambda **options: gf.fit(x, 2 * x[..., 0] + np.arange(8) % 2, **options).r2.sum()
"""


def run_python(program, **options):
    return subprocess.check_output([sys.executable, "-c", _FIT + program], text=True, **options)


def test_llvmlite_is_imported_late_and_nothing_is_written_to_disk(tmp_path):
    program = """
gf.fit(x[0], x[0, :, 0])
assert "llvmlite" not in sys.modules
first = line()
assert "llvmlite" in sys.modules and "numba" not in sys.modules
threading.Thread = None
with threadpoolctl.threadpool_limits(1):
    assert line() == first
"""
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR"], str(tmp_path))
    run_python(program, env=os.environ | folders, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_portable_path_serves_where_llvmlite_is_absent():
    program = """
sys.modules["llvmlite"] = sys.modules["llvmlite.binding"] = None
print(line(), "numba" in gf.available_backends())
"""
    total, is_available = run_python(program).split()
    assert is_available == "False"
    assert float(total) == pytest.approx(float(run_python("print(line())")), rel=1e-12)
