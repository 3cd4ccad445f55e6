"""Faults that only CuPy itself shows. These need a GPU, or a simulated driver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.oracle import assert_close, assert_same_fit, sample

import gramfit as gf
from gramfit._devices import backend_named


@pytest.fixture
def real_cupy(pytestconfig):
    if not any(library.name == "cupy" for library in pytestconfig.libraries):
        pytest.skip("needs CuPy")
    return pytest.importorskip("cupy")


def test_groups_are_read_from_a_second_device(real_cupy):
    if real_cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two devices")
    (X, y), labels = sample(200), np.arange(200) % 3
    with real_cupy.cuda.Device(1):
        placed = real_cupy.asarray(X), real_cupy.asarray(y)
    for backend in ("numpy", "cupy:0", None):
        model = gf.fit(*placed, groups=labels, backend=backend)
        assert_same_fit(model, gf.fit(X, y, groups=labels))


@pytest.mark.parametrize("name", ["sort", "argsort"])
def test_a_sort_that_runs_out_of_memory_is_tried_again(real_cupy, monkeypatch, name):
    thrust, failures = real_cupy.cuda.thrust, [MemoryError()]
    sort = getattr(thrust, name)

    def failing_once(*args):
        if failures:
            raise failures.pop()
        return sort(*args)

    monkeypatch.setattr(thrust, name, failing_once)
    (X, y), labels = sample(200), np.arange(200) % 3
    options = {"groups": real_cupy.asarray(labels), "loss": gf.Huber()}
    model = gf.fit(*map(real_cupy.asarray, (X, y)), **options)
    assert not failures
    assert_allclose(gf.to_numpy(model.coef), gf.fit(X, y, groups=labels, loss=gf.Huber()).coef)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_subnormal_float32_values_are_not_flushed_to_zero(real_cupy, monkeypatch, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(backend_named("cupy"), "fusing", None)
    steps = np.arange(1.0, 41)
    x, y = (real_cupy.asarray(np.ldexp(a, -130).astype(np.float32)) for a in (steps, 3 * steps))
    model = gf.fit(x, y)
    assert_close(model.coef, [3], 1e-13)
    np.testing.assert_array_equal(model.predict(x).get(), y.get())


@pytest.mark.parametrize("job", ["batch-cubics", "wampler1", "standardize-batch"])
def test_the_gpu_command_runs(real_cupy, monkeypatch, tmp_path, pytestconfig, job):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    from benchmarks import command, report

    monkeypatch.setattr(report, "RESULTS", tmp_path)
    assert command.main(["gpu", "-k", job, "--shrink", "10000", "--once"]) == 0
    assert "gramfit on cupy" in (tmp_path / "gpu-partial.md").read_text("utf-8")
