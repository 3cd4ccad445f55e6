"""`python -m gramfit`: two large fits on generated data, checked against the truth."""

import argparse
import sys
import time
from typing import Any

import numpy as np

import gramfit as gf
from gramfit._devices import can_run

_NOISE = 0.1
# No estimate should lie this many standard errors from its true value.
_PLAUSIBLE = 7.0


def _timed_fit(X: Any, y: Any, degree: int, backend: str) -> tuple[gf.Model, float]:
    X, y = gf.asarray(X, backend), gf.asarray(y, backend)
    # The first fit loads libraries, and compiles kernels on a GPU.
    gf.to_numpy(gf.fit(X, y, degree).coef)
    start = time.perf_counter()
    model = gf.fit(X, y, degree)
    gf.to_numpy(model.coef)
    return model, time.perf_counter() - start


def _show(names: list[str], true: Any, found: Any) -> None:
    print(f"  {'term':<14}{'true':>10}{'recovered':>12}")
    for name, expected, value in zip(names, true, found, strict=False):
        print(f"  {name:<14}{expected:>10.5f}{value:>12.5f}")


def _one_large_fit(n_rows: int, backend: str, rng: np.random.Generator) -> bool:
    n_features, degree = 8, 4
    X = rng.uniform(-1, 1, (n_rows, n_features))
    true = rng.normal(size=gf.polynomial_features(X[:1], degree).shape[1])
    chunks = np.array_split(X, -(-n_rows // 10_000))
    y = np.concatenate([gf.polynomial_features(chunk, degree) @ true for chunk in chunks])
    y += rng.normal(2.0, _NOISE, n_rows)

    model, seconds = _timed_fit(X, y, degree, backend)
    coef = gf.to_numpy(model.coef)
    print(
        f"\nOne polynomial: {n_rows:,} rows, {n_features} features, degree {degree}, "
        f"{len(true)} terms"
    )
    shown = np.linspace(0, len(true) - 1, 5, dtype=int)
    names = ["intercept", *np.array(model.terms)[shown]]
    _show(names, [2.0, *true[shown]], [float(model.intercept), *coef[shown]])
    print(f"  Largest error {np.abs(coef - true).max():.2g}, with noise of {_NOISE}")
    print(f"  {seconds:.3f} s, {n_rows / seconds:,.0f} rows/s")
    return bool((np.abs(coef - true) < _PLAUSIBLE * gf.to_numpy(model.stderr)).all())


def _many_curves(n_curves: int, backend: str, rng: np.random.Generator) -> bool:
    n_points, degree = 64, 3
    x = rng.uniform(-1, 1, (n_curves, n_points))
    true = rng.normal(size=(n_curves, degree + 1))
    y = np.polynomial.polynomial.polyval(x, true.T[..., None], tensor=False)
    y += rng.normal(0.0, _NOISE, x.shape)

    model, seconds = _timed_fit(x[..., None], y, degree, backend)
    coef = gf.to_numpy(model.coef)
    print(f"\nA batch: {n_curves:,} cubics of {n_points} points, each with its own x. The first:")
    _show(["intercept", *model.terms], true[0], [float(model.intercept[0]), *coef[0]])
    errors = np.abs(coef - true[:, 1:])
    print(f"  Median error {np.median(errors):.2g}, with noise of {_NOISE}")
    print(f"  {seconds:.3f} s, {n_curves / seconds:,.0f} fits/s, {x.size / seconds:,.0f} rows/s")
    return bool(np.median(errors / gf.to_numpy(model.stderr)) < _PLAUSIBLE)


def main(argv: list[str] | None = None) -> int:
    """Run both fits, and return 0 if they recovered the true coefficients."""
    parser = argparse.ArgumentParser(prog="python -m gramfit", description=__doc__)
    parser.add_argument("--backend", help="the default is cupy if there is a GPU, else numpy")
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows in the large fit")
    parser.add_argument("--curves", type=int, default=200_000, help="curves in the batch")
    arguments = parser.parse_args(argv)
    if arguments.rows < 1000 or arguments.curves < 1:
        parser.error("--rows must be 1000 or more, and --curves 1 or more")
    backend = arguments.backend or ("cupy" if can_run("cupy") else "numpy")
    try:
        gf.asarray([0.0], backend)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    print(f"gramfit {gf.__version__} on {backend}")
    rng = np.random.default_rng(0)
    right = [
        _one_large_fit(arguments.rows, backend, rng),
        _many_curves(arguments.curves, backend, rng),
    ]
    if not all(right):
        print("The recovered coefficients are too far from the true ones.", file=sys.stderr)
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
