"""Choosing a backend, and the habits that keep a GPU busy. None of these needs a GPU."""

import collections
import subprocess
import sys
import textwrap
from contextlib import nullcontext

import array_api_strict as strict
import numpy as np
import pytest
from support.libraries import lending_nothing
from support.oracle import answer, assert_close, assert_same_fit, exact_fit, sample

import gramfit as gf
from gramfit._devices import Backend, backend_of, memory

X, y = sample()


def test_host_data_is_moved_to_the_backend_that_is_asked_for(xp):
    model = gf.fit(X, y.tolist(), 3, backend=xp.backend)
    assert_close(xp.host(model.coef), exact_fit(X, y, 3).coef[1:])
    assert isinstance(model.predict(X), np.ndarray)
    xp.host(gf.fit(X, y, 3).predict(xp.asarray(X)))
    xp.host(gf.fit(xp.asarray(X), y, 3).coef)
    assert isinstance(gf.fit(xp.asarray(X), xp.asarray(y), 3, backend="numpy").coef, np.ndarray)
    assert np.array_equal(xp.host(gf.asarray(X[::-1].astype(">f8"), xp.backend)), X[::-1])


def test_a_backend_that_cannot_run_is_an_error():
    assert "numpy" in gf.available_backends()
    with pytest.raises(RuntimeError, match="backend='cupy:99' cannot run"):
        gf.fit(X, y, backend="cupy:99")


def test_arguments_on_different_devices_are_refused():
    with pytest.raises(TypeError, match=r"`X` is on.*but `y` is on.*device1"):
        gf.fit(strict.asarray(X), strict.asarray(y, device=strict.Device("device1")))


@pytest.mark.parametrize("device", ["no_float64", "no_x64"])
def test_a_device_without_float64_works_in_float32(monkeypatch, either_path, device):
    def argmax(array, axis):
        # The library's own asks for 64-bit indices, which one of these devices lacks.
        at = np.argmax(gf.to_numpy(array), axis).astype(np.int32)
        return strict.asarray(at, device=array.device)

    monkeypatch.setattr(backend_of(strict.asarray(0)).xp, "argmax", argmax)
    data = X.astype(np.float32) + 100, y.astype(np.float32)
    placed = [strict.asarray(a, device=strict.Device(device)) for a in data]
    model = gf.fit(*placed, 3)
    assert model.coef.dtype == strict.float32
    assert_close(model.predict(placed[0]), exact_fit(*data, 3).fitted, 1e-5)


def test_jax_arrays_on_the_cpu_compile_nothing(monkeypatch):
    jax = pytest.importorskip("jax")
    a, b = gf.asarray(X, "jax"), gf.asarray(y, "jax")
    monkeypatch.setattr(type(backend_of(a)), "call", None)
    assert isinstance(gf.fit(a, b, 2).predict(a), jax.Array)
    model = gf.fit(a, b)
    assert_close(jax.jit(lambda rows: rows @ model.coef)(a), X @ gf.to_numpy(model.coef), 1e-6)
    with pytest.raises(TypeError, match="not callable"):
        gf.fit(a, b, 2, backend="jax")


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_numpy_cannot_borrow_stay_in_pytorch():
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    model, points = gf.fit(X, y, 2), torch.tensor(X)
    recorded = make_fx(lambda rows: gf.fit(X, y, 2).predict(rows))(points + 1)
    assert_close(recorded(points), model.predict(X))
    assert_close(model.predict((-1j * points).conj().imag), model.predict(X))
    assert_close(model.predict(points.bfloat16()), model.predict(points.bfloat16().double()), 1e-12)
    with pytest.raises(RuntimeError):
        torch.func.functionalize(model.predict)(points[1:])
    model.predict(points)
    assert points.resize_(1000).shape == (1000,)
    with pytest.raises(TypeError, match=r"`X` is on torch.*but `y` is on array_api_strict"):
        gf.fit(torch.tensor(X), strict.asarray(y))


def test_a_model_with_a_gradient_keeps_it_at_plain_tensors():
    torch = pytest.importorskip("torch")
    points, target = torch.tensor(X), torch.tensor(y, requires_grad=True)
    gf.fit(points, target).predict(points).sum().backward()
    assert_close(target.grad, np.ones(len(y)))
    model = gf.fit(points, target.detach(), 2)
    slopes = torch.func.grad(lambda rows: model.predict(rows).sum())(points)
    assert_close(slopes, model.slope(X, stderr=False))


@pytest.mark.parametrize("borrowed", [True, False])
def test_jax_without_x64_still_works_in_float64(borrowed):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(False), nullcontext() if borrowed else lending_nothing("jax"):
        x = jax.numpy.linspace(1990, 2025, 200)
        model = gf.fit(x, y.astype(np.float32), 9)
        assert model.coef.dtype == model.stderr.dtype == np.float32
        assert_close(
            model.predict(x), exact_fit(np.asarray(x), y.astype(np.float32), 9).fitted, 2e-7
        )
        with pytest.warns(gf.FitWarning, match="INACCURATE"):
            gf.fit(x * 1e-25, y.astype(np.float32), 2)
        if borrowed:
            with pytest.warns(gf.FitWarning, match="INACCURATE"):
                gf.cross_validate(x * 1e-25, y.astype(np.float32), [2], folds=2)
        with pytest.raises(OverflowError, match="int32"):
            gf.asarray([2**40], "jax")
        with pytest.raises(TypeError, match=r"jax\.jit"):
            jax.jit(lambda x: gf.fit(x, x).coef)(x)


@pytest.mark.many_shapes
@pytest.mark.parametrize("order", "CF")
def test_long_rows_in_either_order(xp, order):
    X, y = sample(15_001, 5)
    X = np.asarray(X, order=order)
    tensor = xp.asarray(X)
    for normalize in (gf.normalize_z, gf.normalize_minmax):
        assert_close(normalize(tensor), normalize(X))
    assert_same_fit(gf.fit(tensor, y, weights=y > 0), gf.fit(X, y, weights=y > 0))
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    assert_same_fit(gf.fit(xp.asarray(X), y), gf.fit(X, y), 1e-7)


@pytest.fixture
def counted(monkeypatch):
    """Return a function that counts a call's reads of the device, and its array operations."""
    counts = collections.Counter()

    def count(owner, name, kind):
        original = getattr(owner, name)

        def counting(*args, **kwargs):
            counts[kind] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, staticmethod(counting) if name == "_new" else counting)

    array_type = type(strict.asarray(0))
    count(Backend, "to_numpy", "reads")
    for name in ("__bool__", "__float__", "__int__", "__index__"):
        count(array_type, name, "reads")
    count(array_type, "_new", "operations")

    def run(call, *arrays, tile=2**22):
        monkeypatch.setattr(backend_of(strict.asarray(0)), "tile_elements", tile)
        placed = [strict.asarray(array) for array in arrays]
        counts.clear()
        call(*placed)
        return counts.copy()

    return run


def troubled(n_problems, n_rows):
    """Return a batch that needs every rung of the ladder."""
    X, y = sample(n_rows, 2, (n_problems,))
    X[::4, :, 1] = X[::4, :, 0]
    X[1::4] *= 1e70
    y[2::4] = X[2::4, :, 0]
    y[3::4, 0] = np.nan
    return X, y


JOBS = {
    "fit": lambda X, y: gf.fit(X, y, 2, missing="omit").predict(X),
    "groups": lambda X, y: gf.fit(X[0, ...], y, groups=np.arange(y.shape[-1]) % 2, missing="omit"),
    "stream": lambda X, y: gf.Accumulator(missing="omit").update(X, y).update(X, y).fit(),
    "normalize": lambda X, _: gf.normalize_z(X),
}


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("job", JOBS)
def test_reads_do_not_grow_with_blocks_or_problems(counted, job):
    few = counted(JOBS[job], *troubled(8, 30))
    many = counted(JOBS[job], *troubled(32, 60), tile=2**9)
    assert many["operations"] > few["operations"]
    assert many["reads"] == few["reads"]


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("job", JOBS)
def test_operations_do_not_grow_with_the_problems_in_a_slab(counted, job):
    # The first call of a size also uploads tables, which are kept.
    for count in (200, 2000):
        counted(JOBS[job], *troubled(count, 30))
    assert counted(JOBS[job], *troubled(2000, 30)) == counted(JOBS[job], *troubled(200, 30))


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("batch_size", [None, 50])
def test_descent_does_not_wait_at_each_step(counted, batch_size):
    def reads(call):
        return [counted(lambda X, y, n=n: call(X, y, n), X, y)["reads"] for n in (16, 48)]

    few, many = reads(lambda X, y, n: gf.gradient_descent(X, y, [0, 0], 0.01, n, batch_size))
    assert few == many
    few, many = reads(
        lambda X, y, n: gf.fit(X, y, solver=gf.GradientDescent(1e-4, n, None, batch_size))
    )
    assert many - few == (2 if batch_size is None else 8)


def test_running_out_of_device_memory_shrinks_the_block(monkeypatch):
    class FullError(Exception):
        pass

    bk, allocate = backend_of(strict.asarray(0)), Backend.scratch
    room = 40_000

    def scratch(self, shape, *args):
        if np.prod(shape) > room:
            raise FullError
        return allocate(self, shape, *args)

    monkeypatch.setattr(bk, "is_out_of_memory", lambda error: isinstance(error, FullError))
    monkeypatch.setattr(Backend, "scratch", scratch)
    X, y = sample(20_000)
    assert_close(answer(gf.fit(strict.asarray(X), y, 3)), answer(gf.fit(X, y, 3)))
    room = 10
    with pytest.raises(MemoryError, match="out of memory, even with blocks"):
        gf.fit(strict.asarray(X), y, 3)


def test_blocks_follow_free_memory_and_stay_under_32_bit_indices():
    small, large = (memory.tile_elements_for(free) for free in (10**9, 10**13))
    assert 8 * small < 10**9 / 8
    assert small < large < 2**31


def test_nothing_heavy_is_imported_until_it_is_used():
    program = """
        import sys, gramfit
        gramfit.fit([0, 1, 2], [1, 2, 4]).predict([3])
        print(*{name.split(".")[0] for name in sys.modules})
    """
    output = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True, check=True
    )
    heavy = {
        "scipy",
        "narwhals",
        "pandas",
        "torch",
        "jax",
        "cupy",
        "dask",
        "tqdm",
        "sklearn",
        "matplotlib",
    }
    assert not heavy & set(output.stdout.split())


def test_a_large_result_reaches_jax_whole():
    jnp = pytest.importorskip("jax.numpy")
    values = np.random.default_rng(0).integers(-9, 9, (70_001, 5)).astype(np.float32)
    terms = gf.polynomial_features(jnp.asarray(values), 2)
    assert isinstance(terms, jnp.ndarray)
    assert np.array_equal(terms, gf.polynomial_features(values, 2))


def test_sharded_jax_arrays():
    pytest.importorskip("jax")
    program = """
        import jax, numpy as np, gramfit as gf
        from jax.sharding import AxisType, NamedSharding, PartitionSpec

        jax.config.update("jax_num_cpu_devices", 4)
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_disable_most_optimizations", True)
        X, labels = np.random.default_rng(0).normal(size=(2004, 2)), np.arange(2004) % 3
        y = np.sin(X.sum(axis=1))
        for kind in (AxisType.Auto, AxisType.Explicit):
            rows = NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), PartitionSpec("rows"))
            for job in (
                lambda X, y: gf.fit(X, y, 2).predict(X),
                lambda X, y: gf.fit(X, y, groups=labels).coef,
                lambda X, y: gf.normalize_z(y),
                lambda X, y: gf.split_data(X, y, seed=0)[0],
            ):
                found = job(jax.device_put(X, rows), jax.device_put(y, rows))
                np.testing.assert_allclose(found, job(X, y), atol=1e-12)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


def test_jax_says_when_it_is_out_of_memory():
    jax = pytest.importorskip("jax")
    with pytest.raises(Exception, match=r"(?i)memory") as caught:
        jax.numpy.ones(2**46).block_until_ready()
    bk = backend_of(jax.numpy.ones(1))
    assert bk.is_out_of_memory(caught.value)
    assert not bk.is_out_of_memory(ValueError("`X` holds NaN"))
