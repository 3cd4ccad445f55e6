"""BLAS's thread count is process-wide, and must be left as it was found."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.oracle import assert_same_fit, sample
from threadpoolctl import threadpool_info, threadpool_limits

import gramfit as gf
from gramfit._passes.rows import Rows

X, y = sample(20_000)


def blas_threads():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


@pytest.fixture(autouse=True)
def three_threads(small_tiles):
    with threadpool_limits(3):
        yield
        assert blas_threads() == {3}


def test_concurrent_fits():
    with ThreadPoolExecutor(4) as pool:
        models = list(
            pool.map(
                lambda k: gf.fit(X[: 5000 * (1 + k % 4)], y[: 5000 * (1 + k % 4)], 3), range(12)
            )
        )
    for model in models[3::4]:
        assert_same_fit(model, gf.fit(X, y, 3), 0)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_fit_stops_its_threads(monkeypatch, error):
    read, calls, before = Rows.read, itertools.count(), threading.active_count()

    def interrupted(*args):
        if next(calls) == 20:
            raise error
        return read(*args)

    monkeypatch.setattr(Rows, "read", interrupted)
    with pytest.raises(error):
        gf.fit(X, y, 3)
    assert next(calls) < 100
    assert threading.active_count() == before
