"""BLAS's thread count is process-wide, and must be left as it was found."""

import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.oracle import assert_same_fit, sample
from threadpoolctl import threadpool_info, threadpool_limits

import gramfit as gf
from gramfit._devices.blas_threads import one_blas_thread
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
    monkeypatch.setenv("GRAMFIT_DISABLE_JIT", "1")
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


def test_the_limit_is_restored_by_whichever_thread_finishes_last():
    entered, may_leave = threading.Event(), threading.Event()

    def later():
        with one_blas_thread():
            entered.set()
            may_leave.wait()

    with ThreadPoolExecutor(1) as pool:
        with one_blas_thread():
            finished = pool.submit(later)
            entered.wait()
        assert blas_threads() == {1}
        may_leave.set()
        finished.result()
        assert blas_threads() == {3}


_FORKING = """
import os, signal, threading, warnings
import numpy as np, threadpoolctl, gramfit as gf
warnings.simplefilter("ignore", DeprecationWarning)
X, done = np.random.default_rng(0).normal(size=(70_000, 30)), threading.Event()
limits = lambda: {library["num_threads"] for library in threadpoolctl.threadpool_info()}
before = limits()
fits = lambda width: abs(gf.fit(X[:, :width], X[:, 0] + X[:, -1]).coef[0] - 1) < 0.1

def keep_fitting():
    # New widths keep the compiler busy too.
    for width in range(10**9):
        if done.is_set() or not fits(1 + width % 29):
            break

fits(1)
(worker := threading.Thread(target=keep_fitting)).start()
try:
    for k in range(25):
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int(not (limits() == before and fits(1 + k % 3) and limits() == before)))
        assert os.waitpid(child, 0)[1] == 0
finally:
    done.set()
    worker.join()
assert limits() == before
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_another_thread_s_fit_works_and_has_the_user_s_limit():
    subprocess.run([sys.executable, "-c", _FORKING], check=True, timeout=120)
