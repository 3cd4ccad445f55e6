"""Which model each problem fits. It is decided before the solve, from its count of each level.

All problems of a batch share one basis. A problem masks the terms of the levels that it has no rows
of. If it has none of a category's first level, it masks those of its own first level too, which
becomes its baseline. So a group, a window or a fold gets the fit that its rows would get alone.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.polynomials import with_constant
from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.records import copied, map_fields
from gramfit._solvers.solution import Solution, recode
from gramfit._status import Status
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import stack_rows, transposed


class Categorical(NamedTuple):
    """A categorical column, as features."""

    features: range
    """Its indicators."""
    levels: slice
    """The places of its levels among those of all the categorical columns."""
    has_baseline: bool
    """Whether its first level has no indicator."""

    def indicated(self, by_level: Any) -> Any:
        """Take the values (features, B) of its indicators from some for all levels (levels, B)."""
        return by_level[self.levels, :][int(self.has_baseline) :, :]

    def own_baseline(self, empty: Any) -> Any:
        """Mark the indicator (features, B) of each problem's first level with rows, if any."""
        present = ~empty[self.levels]
        return (present & (present.cumsum(axis=0) == 1))[int(self.has_baseline) :]


class Family(NamedTuple):
    """The products of one term with each indicator of a category. Terms count from the constant."""

    category: Categorical
    terms: Indices
    total: Indices
    """The terms that these add up to, together with the first level's product.

    That is the term itself. With no intercept, another category's indicators are the constant.
    """


def empty_levels(
    counts: Any, n_obs: Any, categories: tuple[Categorical, ...], most_rows: int = 0
) -> Any:
    """Tell which levels (levels, B) have at most so many rows, or return None if none has.

    `counts` are the sums of the indicators.
    """
    # Targets on one design may share either of these.
    parts, counts = [], counts + 0 * n_obs
    for category in categories:
        own = counts[category.features.start : category.features.stop]
        parts.append(np.vstack([n_obs - own.sum(axis=0)] * category.has_baseline + [own]))
    empty = (np.vstack(parts) < most_rows + 0.5) & (n_obs > 0)
    return empty if empty.any() else None


def empty_features(empty: Any, categories: tuple[Categorical, ...], n_features: int) -> Any:
    """Mark the indicators (features, B) of the empty levels."""
    marked = np.zeros((n_features, empty.shape[-1]), bool)
    for category in categories:
        marked[category.features] = category.indicated(empty)
    return marked


def level_counter(marked: Any, categories: tuple[Categorical, ...], n_features: int) -> Any:
    """Return a line (1 + features, B) in the features that counts a row's marked levels."""
    line = np.zeros((1 + n_features, marked.shape[-1]))
    for category in categories:
        baseline = marked[category.levels.start] * float(category.has_baseline)
        line[0] += baseline
        line[1:][category.features] = category.indicated(marked) - baseline
    return line


def terms_holding(features: Any, basis: Basis) -> Any:
    """Tell which terms (1 + terms, B) hold any of some features (features, B)."""
    # A factor of -1 is no feature.
    return np.pad(features, [(0, 1), (0, 0)])[basis.factors].any(axis=1)


class Design(NamedTuple):
    """The terms and the penalty of a model. Its methods take each problem's empty levels."""

    basis: Basis
    """The terms that are summed. They include the lower-order terms of each."""
    chosen: Indices | None = None
    """The numbers of the terms that are fitted, rising, if they are not all."""
    categories: tuple[Categorical, ...] = ()
    standardized: bool = False
    """Whether the penalty is on the polynomial in z-scored features."""
    penalized: bool = False
    may_have_empty_levels: bool = True
    """False where every problem is known to have rows of every level."""
    bounds: Any = None
    """(2, 1 + terms) on the host, if there is a lasso or a bound. Some may be infinite."""

    @property
    def fitted(self) -> Any:
        """Which terms (1 + terms,) have a coefficient of their own."""
        fitted = np.full(1 + self.basis.n_terms, self.chosen is None)
        fitted[[] if self.chosen is None else self.chosen] = True
        fitted[0] = self.basis.intercept
        return fitted

    @property
    def constant(self) -> Indices:
        """The terms that add up to the constant: the intercept, or a category's indicators."""
        if self.basis.intercept:
            return np.zeros(1, np.intp)
        whole = (np.add(c.features, 1) for c in self.categories if not c.has_baseline)
        return next((terms for terms in whole if self.fitted[terms].all()), np.zeros(0, np.intp))

    @property
    def penalizes_columns(self) -> bool:
        """Whether a penalty needs a column for every level, as `Basis.level_runs` will not do."""
        starts = [category.features.start for category in self.categories if category.features]
        if not (self.penalized and starts):
            return False
        is_crossed = any(j in self.basis.crossed for j in starts)
        is_simple = self.basis.intercept or len(starts) == 1
        is_special = self.standardized or self.chosen is not None or self.bounds is not None
        return is_crossed or not is_simple or is_special

    @property
    def is_plain(self) -> bool:
        """Whether the solvers can fit the basis as it is."""
        return self.is_direct and not self.standardized

    @property
    def is_direct(self) -> bool:
        """Whether the solvers can fit the basis, perhaps in other units."""
        return self.chosen is None and self.bounds is None and not self.penalizes_columns

    def families(self, category: Categorical) -> Iterator[Family]:
        """Yield each family of a category that the basis holds."""
        if category.features:
            yield Family(category, np.add(category.features, 1), self.constant)
        crossed = [found for found in self.basis.occurrences if found.feature in category.features]
        for rest in crossed[0].lowered[1:] if crossed else ():
            terms = np.concatenate([found.terms[found.lowered == rest] for found in crossed])
            yield Family(category, terms, np.array([rest]))

    def _with_a_baseline(self, category: Categorical) -> list[Family]:
        """Return the families in which any one level may be the one that has no term."""
        fitted, families = self.fitted, list(self.families(category))
        if not category.has_baseline:
            return [
                family
                for family in families[1:]
                if fitted[[*family.terms[1:], *family.total]].all() and not fitted[family.terms[0]]
            ]
        used = [family for family in families if fitted[family.terms].any()]
        is_free = all(len(f.total) and fitted[[*f.terms, *f.total]].all() for f in used)
        return families if is_free else []

    def masked_features(self, empty: Any, penalized: Any) -> Any:
        """Mark the features (features, B) to read as 0. A ridge gives every level a coefficient."""
        masked = empty_features(empty, self.categories, self.basis.n_features)
        masked = masked | np.zeros_like(penalized)
        for category in self.categories:
            if category.has_baseline and self._with_a_baseline(category):
                masked[category.features] |= category.own_baseline(empty) & ~penalized
        return masked

    def masked_terms(self, empty: Any) -> Any:
        """Mark the terms (1 + terms, B) that the problems' fits alone would not have."""
        masked = terms_holding(self.masked_features(empty, np.False_), self.basis)
        for category in (category for category in self.categories if not category.has_baseline):
            for family in self._with_a_baseline(category):
                masked[family.terms] |= category.own_baseline(empty)
        return masked & self.fitted[:, None]

    def no_empty_levels(self) -> Any:
        """Return the empty levels (levels, 1) of problems that have none."""
        return np.zeros((self.categories[-1].levels.stop, 1), bool)

    def finished(self, solution: Solution, empty: Any, penalty: Array, bk: Backend) -> Solution:
        """State a solution in each problem's own terms. A masked term is no rank deficiency."""
        if empty is None and not self.penalizes_columns:
            return solution
        known = self.no_empty_levels() if empty is None else empty
        if penalty is not None:
            for category in self.categories:
                absent, movable = category.indicated(known), self._with_a_baseline(category)
                for family in self.families(category) if absent.any() else ():
                    solution = without_levels(solution, family, absent, self.basis, bk)
                for family in movable if (baseline := category.own_baseline(known)).any() else ():
                    solution = with_baseline(solution, family, baseline, ~absent, self.basis, bk)
        masked = self.masked_terms(known)
        n_terms = bk.xp.astype(bk.from_numpy(self.fitted.sum() - masked.sum(axis=0)), bk.int_dtype)
        rank, masked = solution.rank, bk.from_numpy(masked[int(not self.basis.intercept) :])
        if penalty is not None and self.bounds is None:
            rank = bk.xp.where((penalty > 0) & (rank > 0), n_terms, rank)
        elif solution.exact.constrained_coef is not None:
            # A ridge can leave the columns of all levels free, though they are dependent.
            is_used = bk.xp.astype(solution.exact.constrained_coef != 0, bk.int_dtype)
            most = bk.xp.sum(is_used, axis=0, dtype=bk.int_dtype) + int(self.basis.intercept)
            rank = bk.xp.minimum(rank, most) if self.penalizes_columns else rank
        is_whole = rank == n_terms
        if self.bounds is not None and self.penalizes_columns:
            # The columns of all the levels are dependent, but their differences are determined.
            is_whole = is_whole | (penalty > 0)
        is_whole = is_whole & (solution.status == int(Status.RANK_DEFICIENT))
        return solution._replace(
            rank=rank,
            status=recode(solution.status, is_whole, Status.OK, bk),
            empty_levels=None if empty is None else bk.from_numpy(empty),
            collinear=solution.collinear._replace(
                dropped=None
                if solution.collinear.dropped is None
                else solution.collinear.dropped & ~masked,
                null_vector=None
                if solution.collinear.null_vector is None
                else bk.xp.where(masked, 0.0, solution.collinear.null_vector),
            ),
        )


def _substituted(
    solution: Solution, family: Family, change: Any, basis: Basis, bk: Backend
) -> Solution:
    """Rewrite a solution's polynomials, without changing their values on the problems' rows.

    The scaled indicators are (x - center) / scale. `change(own, center, scale)` gets the
    coefficients of the family's terms. It returns their new ones, and what their total gains.
    """
    xp, first, indicators = bk.xp, int(not basis.intercept), np.array(family.category.features)
    # Where another category's indicators are the constant, each of those has a scale too.
    stand_in = len(family.total) and not basis.intercept and family.terms[0] <= basis.n_features

    def rewritten(values: Array, scaling: Scaling) -> Array:
        """Take and return coefficients (1 + terms, k, B)."""
        scale = scaling.units(bk).x
        units = (bk.take(a, indicators)[:, None, :] for a in (scaling.center, scale))
        own, gain = change(bk.take(values, family.terms), *units)
        values = copied(xp.broadcast_to(values, (*values.shape[:2], own.shape[-1])), bk)
        gain = gain * bk.take(scale, family.total - 1)[:, None, :] if stand_in else gain
        if len(family.total):
            values = bk.put_along(values, family.total, bk.take(values, family.total) + gain, 0)
        return bk.put_along(values, family.terms, own, 0)

    def scaled(values: Array) -> Array:
        return rewritten(with_constant(values, basis, bk), solution.scaling)[first:, ...]

    def of_root(root: Array) -> Array:
        return transposed(scaled(transposed(root, xp)), xp)

    def of_alias_map(alias_map: Array) -> Array:
        identity = bk.eye(basis.size)[..., None]
        return scaled(identity + alias_map) - identity

    def of_user_coef(coef: Array) -> Array:
        values = stack_rows([bk.full((1, 1), 0.0), coef], xp)[:, None, :]
        return rewritten(values, Scaling(bk.full((basis.n_features, 1), 0.0), None))[1:, 0, :]

    collinear, robust = solution.collinear, solution.robust
    return solution._replace(
        coef=scaled(solution.coef[:, None, :])[:, 0, :],
        inv_cholesky=map_fields(of_root, solution.inv_cholesky),
        robust=robust._replace(sandwich=map_fields(of_root, robust.sandwich)),
        collinear=collinear._replace(alias_map=map_fields(of_alias_map, collinear.alias_map)),
        exact=map_fields(of_user_coef, solution.exact),
    )


def without_levels(
    solution: Solution, family: Family, absent: Any, basis: Basis, bk: Backend
) -> Solution:
    """Give 0 to a family's terms for `absent` indicators (features, B), which are 0 on the rows."""
    xp, marked = bk.xp, bk.from_numpy(absent)[:, None, :]

    def change(own: Array, center: Array, scale: Array) -> tuple[Array, Array]:
        gain = -xp.sum(xp.where(marked, own * center / scale, 0.0), axis=0)
        return xp.where(marked, xp.zeros_like(gain), own), gain

    return _substituted(solution, family, change, basis, bk)


def with_baseline(
    solution: Solution, family: Family, baseline: Any, present: Any, basis: Basis, bk: Backend
) -> Solution:
    """Give 0 to a family's term for one indicator, where the `present` ones add up to 1.

    Both are (features, B). A problem that marks no `baseline` stays as it is.
    """
    xp = bk.xp
    marked, counted = (bk.from_numpy(a)[:, None, :] for a in (baseline, present))

    def change(own: Array, center: Array, scale: Array) -> tuple[Array, Array]:
        step = xp.sum(xp.where(marked, own / scale, 0.0), axis=0)
        gain = step * (1 - xp.sum(xp.where(counted, center, 0.0), axis=0))
        return xp.where(marked, 0.0, own - xp.where(counted, step * scale, 0.0)), gain

    return _substituted(solution, family, change, basis, bk)
