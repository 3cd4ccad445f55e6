"""`python -m gramfit`: two large fits on generated data, checked against the truth."""

import argparse
import sys
import time
from typing import Any

import numpy as np

import gramfit as gf
from gramfit._devices import can_run

_NOISE = 0.1
# The median estimate should lie well within this many standard errors of its true value.
_PLAUSIBLE = 3.0
# No estimate of the large fit should lie this many from it.
_FARTHEST = 7.0


def _timed_fit(X: Any, y: Any, degree: int, backend: str) -> tuple[gf.Model, float]:
    X, y = gf.asarray(X, backend), gf.asarray(y, backend)
    # The first fit loads libraries, and compiles kernels on a GPU.
    gf.to_numpy(gf.fit(X, y, degree).coef)
    start = time.perf_counter()
    model = gf.fit(X, y, degree)
    gf.to_numpy(model.coef)
    return model, time.perf_counter() - start


def _show(names: list[str], true: Any, found: Any, errors: Any) -> None:
    print(f"  {'term':<14}{'true':>10}{'estimate':>12}{'std error':>12}")
    for name, expected, value, error in zip(names, true, found, errors, strict=True):
        print(f"  {name:<14}{expected:>10.4f}{value:>12.4f}{error:>12.4f}")


def _with_intercept(model: gf.Model) -> tuple[Any, Any]:
    """Return the coefficients and their standard errors (..., 1 + terms), as NumPy arrays."""
    pairs = (model.intercept, model.coef), (model.intercept_stderr, model.stderr)
    coef, errors = (
        np.concatenate([gf.to_numpy(first)[..., None], gf.to_numpy(rest)], axis=-1)
        for first, rest in pairs
    )
    return coef, errors


def _is_plausible(true: Any, found: Any, errors: Any) -> bool:
    """Report how many estimates lie near their true values, and judge that share."""
    share = np.mean(np.abs(found - true) < 2 * errors)
    print(f"  {share:.0%} of the estimates are within two standard errors of the truth.")
    print("  About 95% should be, because the data has noise.")
    return bool(np.median(np.abs(found - true) / errors) < _PLAUSIBLE)


def _one_large_fit(n_rows: int, backend: str, rng: np.random.Generator) -> bool:
    n_features, degree = 8, 4
    X = rng.uniform(-1, 1, (n_rows, n_features))
    true = rng.normal(size=gf.polynomial_features(X[:1], degree).shape[1])
    chunks = np.array_split(X, -(-n_rows // 10_000))
    y = np.concatenate([gf.polynomial_features(chunk, degree) @ true for chunk in chunks])
    y += rng.normal(2.0, _NOISE, n_rows)

    model, seconds = _timed_fit(X, y, degree, backend)
    coef, errors = _with_intercept(model)
    print(
        f"\nOne polynomial: {n_rows:,} rows, {n_features} features, degree {degree}, "
        f"{len(true)} terms"
    )
    print(f"  Fitted in {seconds:.3f} s, which is {n_rows / seconds:,.0f} rows/s.")
    true, names = np.r_[2.0, true], np.array(["intercept", *model.terms])
    shown = np.linspace(0, len(true) - 1, 6, dtype=int)
    _show(names[shown].tolist(), true[shown], coef[shown], errors[shown])
    is_close = bool((np.abs(coef - true) < _FARTHEST * errors).all())
    return _is_plausible(true, coef, errors) and is_close


def _many_curves(n_curves: int, backend: str, rng: np.random.Generator) -> bool:
    n_points, degree = 64, 3
    x = rng.uniform(-1, 1, (n_curves, n_points))
    true = rng.normal(size=(n_curves, degree + 1))
    y = np.polynomial.polynomial.polyval(x, true.T[..., None], tensor=False)
    y += rng.normal(0.0, _NOISE, x.shape)

    model, seconds = _timed_fit(x[..., None], y, degree, backend)
    coef, errors = _with_intercept(model)
    print(f"\nA batch: {n_curves:,} separate cubics of {n_points} points each")
    print(f"  Fitted in {seconds:.3f} s, which is {x.size / seconds:,.0f} rows/s. The first one:")
    _show(["intercept", *model.terms], true[0], coef[0], errors[0])
    return _is_plausible(true, coef, errors)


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
        return 1
    print("\nBoth fits are as accurate as the noise allows. Next, follow docs/tutorial.md,")
    print("or try `gramfit.fit(X, y, degree=2).summary()` on your own data.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
