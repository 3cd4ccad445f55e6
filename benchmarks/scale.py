"""How time and memory grow with the job. It takes about a minute, and 5 GB of memory.

python -m benchmarks.scale
"""

import time

import numpy as np
import psutil

import gramfit as gf
from benchmarks import measure
from benchmarks.measure import best_time, duration, peak_megabytes

TRUE = np.array([1.0, -2.0, 0.5, 3.0])
CHUNK = 1_000_000


def curves(rng, shape):
    x = rng.uniform(-1, 1, shape)
    return x, np.polynomial.polynomial.polyval(x, TRUE) + rng.uniform(-0.1, 0.1, shape)


def error_of(model):
    error = np.abs(
        np.concatenate([model.intercept[..., None], model.coef], -1).reshape(-1, 4).mean(0) - TRUE
    ).max()
    assert error < 1e-3, error
    return f"{error:.0e}"


def stream(n_rows):
    rng, accumulator, seconds, resident = np.random.default_rng(0), gf.Accumulator(3), 0, 0
    for _ in range(n_rows // CHUNK):
        x, y = curves(rng, CHUNK)
        start = time.perf_counter()
        accumulator.update(x, y)
        seconds += time.perf_counter() - start
        resident = max(resident, psutil.Process().memory_info().rss)
    return [
        f"stream of {n_rows:,} rows, degree 3",
        duration(seconds),
        f"{resident / 1e6:.0f} (whole process)",
        error_of(accumulator.fit()),
    ]


def batch(n_problems):
    x, y = curves(np.random.default_rng(0), (n_problems, 64))

    def fit():
        return gf.fit(x[..., None], y, 3)

    model, seconds = best_time(fit)
    return [
        f"{n_problems:,} cubics of 64 points",
        duration(seconds),
        f"{peak_megabytes(fit):.0f}",
        error_of(model),
    ]


def table(n_rows):
    rng = np.random.default_rng(0)
    X, y = np.empty((n_rows, 8)), np.empty(n_rows)
    for start in range(0, n_rows, CHUNK):
        X[start : start + CHUNK] = rng.uniform(-1, 1, (CHUNK, 8))
        X[start : start + CHUNK, 0], y[start : start + CHUNK] = curves(rng, CHUNK)

    def fit():
        return gf.fit(X, y, 3)

    model, seconds = best_time(fit)
    true = np.where(model.powers[:, 1:].any(axis=1), 0, TRUE[model.powers[:, 0]])
    error = np.abs(model.coef - true).max()
    assert error < 1e-3, error
    return [
        f"fit {n_rows:,} × 8, degree 3",
        duration(seconds),
        f"{peak_megabytes(fit):.0f}",
        f"{error:.0e}",
    ]


def main():
    jobs = ((stream, 10**8), (batch, 10**5), (table, 5 * 10**6))
    rows = [job(size * factor) for job, size in jobs for factor in (1, 10)]
    header = ["Work", "Time", "Peak MB beyond the input", "Distance from the true coefficients"]
    text = f"{measure.machine()}\n\n{measure.table(header, rows)}"
    print(f"{text}\n\nWritten to {measure.save('scale.md', text)}")


if __name__ == "__main__":
    main()
