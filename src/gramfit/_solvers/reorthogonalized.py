"""One large design that is ill-conditioned or has dependent terms, solved without QR of its rows.

`weak_directions.py` gives the design's span. That stands for the triangular factor of the rows, so
the same rules decide which terms are dropped. Whatever is in doubt is left to QR.
"""

import numpy as np

from gramfit._passes.records import padded
from gramfit._solvers.elimination import eliminate_at_once
from gramfit._solvers.noise import Noise, noise_of, rounding_floor
from gramfit._solvers.normal import sums_are_in_range, y_is_centred
from gramfit._solvers.refinement import recount, refine
from gramfit._solvers.solution import Solution, Stage, code
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import COEFFICIENTS, HARMLESS_ALIAS_MAP
from gramfit._solvers.triangular import solution_for, solve_eliminated
from gramfit._solvers.weak_directions import Span, span_of, with_accurate_inverse
from gramfit._solvers.wide import few_distinct_rows
from gramfit._status import Status
from gramfit._sums.factor import Factor
from gramfit._sums.moments import Moments
from gramfit._sums.resolution import resolution_of
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import apply, apply_transposed, diagonal, nonzero, sum_squares


def _is_usable(task: Task, scaling: Scaling, moments: Moments, *, guessed: bool) -> bool:
    """Tell whether a better centre or scale would not mend the sums."""
    bk, xp, (gram, xty, yy, _) = task.bk, task.bk.xp, moments
    tss = yy - xty[0, :] ** 2 / gram[0, 0, :] if task.basis.intercept else yy
    usable = y_is_centred(yy, tss) & xp.all(xp.isfinite(gram))
    if guessed:
        usable = usable & sums_are_in_range(yy, nonzero(diagonal(gram, xp), xp), scaling, bk)
    return not bk.any_true(~usable)


def _refined(task: Task, solution: Solution) -> Solution | None:
    """Correct the coefficients and the sum of squares from the rows, with no ridge.

    Returns None if the rows need QR.
    """
    bk, task = task.bk, task._replace(ridge=None)
    solution = refine(task, solution)
    if bk.any_true((solution.rss <= bk.eps * solution.tss) & (solution.pending != int(Stage.QR))):
        # An exact fit has no residual noise to mask the error of one step, so take a second.
        solution = refine(task, solution)
    # Extended precision helps only an exact fit. Those go to QR, and other requests are ignored.
    needs_digits = (solution.pending == int(Stage.EXTEND)) & (solution.rss <= bk.eps * solution.tss)
    if bk.any_true(needs_digits | (solution.pending == int(Stage.QR))):
        return None
    if bk.any_true(solution.pending == int(Stage.RECOUNT)):
        solution = recount(task, solution)
    return solution._replace(pending=code(Stage.DONE, bk))


def _in_order(task: Task, factor: Factor, span: Span, noise: Noise) -> Solution | None:
    """Fit the terms that elimination keeps, or return None if its ruling is not clear."""
    bk, xp, basis = task.bk, task.bk.xp, task.basis
    found = eliminate_at_once(factor, noise, span, basis, bk)
    if found is None or bk.any_true(
        ~found.dropped & (noise.roundoff > HARMLESS_ALIAS_MAP * noise.norms)
    ):
        # Features that nearly cancel would magnify the relations' errors in the user's terms.
        return None
    solution = solve_eliminated(factor, found, noise, basis=basis, bk=bk)
    is_wide = solution.pending == int(Stage.LEAST_NORM)
    if bk.any_true(is_wide | (solution.status == int(Status.INACCURATE))):
        return None
    inv_cholesky = bk.take(
        solution.inv_cholesky[..., 0], np.flatnonzero(~bk.to_numpy(found.dropped))
    )
    inv_cholesky = with_accurate_inverse(
        task, factor.scaling, inv_cholesky, span, factor.lengths(xp)[:, 0]
    )
    if inv_cholesky is None:
        return None
    return _refined(
        task, solution._replace(inv_cholesky=padded(inv_cholesky, basis.size, 0, bk)[..., None])
    )


def _with_factor(
    task: Task, factor: Factor, inv_cholesky: Array, span: Span, noise: Noise, floor: Array
) -> Solution | None:
    """Return a fit with no ridge, together with the square factor that it stands for."""
    bk, xp, basis, dropped = task.bk, task.bk.xp, task.basis, None
    if inv_cholesky.shape[0] < basis.size:
        if not (found := eliminate_at_once(factor, noise, span, basis, bk)):
            return None
        # How a dropped column depends on the others is known only as well as the span is.
        dropped, lengths = found.dropped, apply(found.polynomials**2, noise.norms**2, xp) ** 0.5
        factor = factor._replace(
            sizes=xp.where(dropped, lengths, 0.0) * span.error_bound(bk) / floor
        )
    coef = apply_transposed(inv_cholesky, factor.qty, xp)
    solution = _refined(
        task, solution_for(factor, coef, padded(inv_cholesky, basis.size, 0, bk), basis, bk)
    )
    factor = factor._replace(
        upper=padded(factor.upper, basis.size, 0, bk),
        qty=padded(factor.qty, basis.size, 0, bk),
    )
    return solution and solution._replace(
        factor=factor, collinear=solution.collinear._replace(dropped=dropped)
    )


def solve_by_span(
    task: Task, scaling: Scaling, moments: Moments, entry_error: Array, *, guessed: bool
) -> Solution | None:
    """Return the fit, or None if the rows need QR.

    A fit that holds a `factor` has no ridge. The factor is then the answer, or is yet to be solved.
    """
    bk, xp, basis, (gram, xty, yy, n_obs) = task.bk, task.bk.xp, task.basis, moments
    if not _is_usable(task, scaling, moments, guessed=guessed):
        return None
    floor, lengths = rounding_floor(n_obs[:1], 0, basis, bk), xp.sqrt(diagonal(gram, xp))
    resolution = resolution_of(task.rows, task.rounding)
    # The noise depends on the norms of the columns alone.
    factor = Factor(scaling, lengths[None, ...], xty, yy, n_obs, resolution=resolution)
    noise = noise_of(factor, task.rounding, floor, basis, bk)
    # A ridge, now or later, has one answer on the input as it is.
    as_given = task.ridge is not None or task.goal.for_factor
    noise = noise._replace(input_error=xp.zeros_like(noise.input_error)) if as_given else noise
    # One feature has a Newton basis to turn to, which also keeps its coefficients' digits.
    lazily = guessed and len(basis.crossed) == 1
    entry = float(np.max(bk.to_numpy(bk.constant(0.0) + entry_error)))
    span = span_of(task, scaling, gram[..., 0], entry, noise, lazily=lazily)
    if span is None or (lazily and span.inv_cholesky.shape[0] == basis.size):
        return None

    rotation, upper = xp.linalg.qr(span.coordinates)
    inv_cholesky = (rotation.T @ span.inv_cholesky)[..., None]
    qty = apply(inv_cholesky, xty, xp)
    rss = xp.abs(yy - sum_squares(qty, xp))
    factor = factor._replace(upper=upper[..., None], qty=qty, rss=rss)
    if upper.shape[0] < basis.size and not as_given:
        is_exact = task.n_problems == 1 and bk.any_true(
            rss <= COEFFICIENTS * factor.total(basis, xp)
        )
        if is_exact and few_distinct_rows(task) is not None:
            # Such a problem gets the least norm, so no term needs a ruling.
            unsolved = solution_for(factor, xty, None, basis, bk)
            return unsolved._replace(pending=code(Stage.LEAST_NORM, bk))
        return _in_order(task, factor, span, noise)
    return _with_factor(task, factor, inv_cholesky, span, noise, floor)
