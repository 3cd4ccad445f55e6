"""A category of many levels, at a cost that is in line with the rows.

Its indicators have a diagonal Gram matrix, and their other products are sums by level. So each
level is worked as a problem of its own, on the other terms alone. A scaled indicator is `on` in its
level's rows and `off` elsewhere, so its product with a term t is

    on * (the sum of t in its level) + off * (the sum of t in the others)
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from gramfit._basis.polynomials import with_constant
from gramfit._basis.terms import Basis
from gramfit._devices import Namespace
from gramfit._passes.operand import View
from gramfit._passes.records import as_index, map_fields, pick
from gramfit._passes.rows import Category, Rows, Subsets
from gramfit._passes.slabs import map_slabs
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import stack_rows, transposed

# With a smaller share of the terms, a Gram matrix for each level costs more than it saves.
_LEAST_SHARE = 1 / 3


def _of_the_others(values: Array, xp: Namespace) -> Array:
    """Sum all but each entry of the last axis. Taking it from the total would lose a light rest."""
    zero = xp.zeros_like(values[..., :1])
    before = xp.cumulative_sum(xp.concat([zero, values[..., :-1]], axis=-1), axis=-1)
    after = xp.cumulative_sum(
        xp.flip(xp.concat([values[..., 1:], zero], axis=-1), axis=-1), axis=-1
    )
    return before + xp.flip(after, axis=-1)


class Absorbed:
    """Rows and a basis, split into one category and the rest. The rest has a constant."""

    def __init__(self, rows: Rows, basis: Basis, category: Category) -> None:
        self.bk, self._basis, self._category, self._rows = rows.bk, basis, category, rows
        features = category.features
        self._others = np.delete(np.arange(basis.n_features), features)

        def moved(numbers: Iterable[int]) -> tuple[int, ...]:
            return tuple(j - len(features) * (j > features.start) for j in numbers)

        self.basis = replace(
            basis.with_constant,
            n_features=len(self._others),
            crossed=moved(basis.crossed),
            booleans=moved(basis.booleans),
            chosen=tuple(map(moved, basis.chosen)),
        )
        self._own = slice(1 + features.start, 1 + features.stop)
        self._rest = np.delete(np.arange(1 + basis.n_terms), self._own)
        self._order = np.argsort(np.r_[self._rest, self._own])[int(not basis.intercept) :]
        self.rows = rows._replace(x=View(category.rest, range(1)))

    @classmethod
    def of(cls, rows: Rows, basis: Basis, *, with_gaps: bool = False) -> Absorbed | None:
        """Split off the largest category, if that pays. A gap in it must be one to leave out."""
        is_plain = (
            rows.subsets is None and rows.shuffle is None and rows.step == 1 and basis.n_features
        )
        category = rows.x.operand.largest_category if is_plain else None
        if category is None or rows.n_rows != rows.x.operand.n_rows:
            return None
        if category.has_gaps and not (with_gaps or "x" in rows.gaps):
            return None
        is_crossed = category.features.start in basis.crossed
        return (
            None
            if is_crossed or len(category.features) < _LEAST_SHARE * basis.size
            else cls(rows, basis, category)
        )

    def scaling_of(self, scaling: Scaling) -> Scaling:
        """Return the scaling of the other features."""
        center, scale = map_fields(
            lambda a: self.bk.take(a, self._others), (scaling.center, scaling.scale)
        )
        return scaling._replace(center=center, scale=scale)

    def with_plain_indicators(self, scaling: Scaling) -> Scaling:
        """Return the scaling with the indicators left as 0 and 1."""
        is_own = np.isin(np.arange(self._basis.n_features), self._category.features)[:, None]
        return scaling._replace(
            center=self.bk.xp.where(self.bk.from_numpy(is_own), 0.0, scaling.center)
        )

    def in_order(self, of_others: Array, of_levels: Array) -> Array:
        """Join values for the other terms and for the indicators, in the order of the basis."""
        return self.bk.take(self.bk.xp.concat([of_others, of_levels]), self._order)

    def _indicators(self, scaling: Scaling) -> tuple[Array, Array]:
        """Return each scaled indicator's value on its own rows, and on the others: (levels, B)."""
        own = (slice(self._own.start - 1, self._own.stop - 1), ...)
        return (1 - scaling.center[own]) / scaling.units(self.bk).x[own], -scaling.offset[own]

    def _by_level(self, function: Callable[..., Any], *records: Any) -> Any:
        """Call `function(rows, ids, *records)` on each level's rows: (..., B, 1 + levels)."""
        bk, count, (order, starts, lengths) = self.bk, self._rows.n_problems, self._category.subsets
        owners = np.repeat(np.arange(count), len(starts))
        each = self.rows.select(owners).in_subsets(
            Subsets(order, np.tile(starts, count), np.tile(lengths, count))
        )

        def slab(ids: Selection) -> Any:
            return function(each.select(ids), ids, *pick(records, owners[as_index(ids)], bk))

        def arranged(part: Array) -> Array:
            lead = part.shape[:-1]
            return bk.xp.reshape(
                bk.xp.broadcast_to(part, (*lead, len(owners))), (*lead, count, len(starts))
            )

        return map_fields(arranged, map_slabs(slab, each.classes(), self.basis.size**2, bk))

    def _for_all_terms(self, sums: Array, scaling: Scaling) -> Array:
        """Turn the other terms' sums (rest, ..., B, 1 + levels) into all terms': (p, ..., B)."""
        xp, shape = self.bk.xp, (len(self._category.features), *[1] * (sums.ndim - 3), -1)
        on, off = (xp.reshape(value, shape) for value in self._indicators(scaling))
        inside, outside = (
            xp.moveaxis(a[..., 1:], -1, 0) for a in (sums[0, ...], _of_the_others(sums[0, ...], xp))
        )
        return self.in_order(xp.sum(sums, axis=-1), on * inside + off * outside)

    def moments_by_level(self, scaling: Scaling, sum_moments: Callable[..., Any]) -> Any:
        """Return the other terms' moments in each level: (..., B, 1 + levels)."""
        return self._by_level(
            lambda rows, _, own: sum_moments(rows, own, self.basis), self.scaling_of(scaling)
        )

    def moments(self, scaling: Scaling, sum_moments: Callable[..., Any]) -> tuple[Array, ...]:
        """Return the Gram matrix, the terms times y, y times y, and the count of rows."""
        bk, xp, (on, off) = self.bk, self.bk.xp, self._indicators(scaling)
        gram, xty, yy, n_obs = self.moments_by_level(scaling, sum_moments)
        if self._rows.shares_design and off.shape[-1] == 1:
            gram, n_obs = gram[..., :1, :], n_obs[:1, :]
        rest = self._for_all_terms(gram, scaling)
        inside, outside = (
            a[:, 1:].T for a in (gram[0, 0, ...], _of_the_others(gram[0, 0, ...], xp))
        )
        # Each pair of indicators, over the rows of the first, of the second and of neither.
        neither = xp.minimum(outside[:, None, :], outside) - xp.minimum(inside[:, None, :], inside)
        pairs = (on * inside)[:, None, :] * off
        pairs = pairs + transposed(pairs, xp) + off[:, None, :] * off * neither
        own = xp.where(
            bk.eye(off.shape[0])[..., None] > 0, on * on * inside + off * off * outside, pairs
        )
        first = int(not self._basis.intercept)
        beside = transposed(rest[self._own.start - first : self._own.stop - first, ...], xp)
        whole = bk.take(
            xp.concat([rest, self.in_order(beside, own)], axis=1),
            self._order,
            1,
        )
        return (
            whole,
            self._for_all_terms(xty, scaling),
            xp.sum(yy, axis=-1),
            xp.sum(n_obs, axis=-1, dtype=bk.int_dtype),
        )

    def split(self, scaling: Scaling, coef: Array) -> tuple[Array, Array]:
        """Return the other terms' coefficients, and what each level adds: (1 + levels, B)."""
        xp, (on, off) = self.bk.xp, self._indicators(scaling)
        coef = with_constant(coef, self._basis, self.bk)
        own = coef[self._own, :]
        elsewhere = own * off
        effects = own * on + _of_the_others(elsewhere.T, xp).T
        effects = xp.concat([xp.sum(elsewhere, axis=0)[None, :], effects])
        return self.bk.take(coef, self._rest), effects

    def residuals(
        self, scaling: Scaling, coef: Array, sum_residuals: Callable[..., Any]
    ) -> tuple[Array, Array]:
        """Return each term times the residuals, and their sum of squares."""
        bk, (rest, effects) = self.bk, self.split(scaling, coef)
        effects = bk.xp.reshape(
            bk.xp.broadcast_to(effects.T, (self._rows.n_problems, effects.shape[0])), (-1,)
        )

        def of_levels(rows: Rows, ids: Selection, own: Scaling, coef: Array) -> Any:
            constant = coef[:1, :] + bk.take(effects, as_index(ids))
            return sum_residuals(rows, own, stack_rows([constant, coef[1:, :]], bk.xp), self.basis)

        xtr, rss = self._by_level(of_levels, self.scaling_of(scaling), rest)
        return self._for_all_terms(xtr, scaling), bk.xp.sum(rss, axis=-1)

    def at_rows(self, effects: Array) -> Array:
        """Return each row's effect (B, rows), or NaN where it has no level."""
        gap = self.bk.full((1, effects.shape[-1]), float("nan"))
        return self.bk.take(self.bk.xp.concat([gap, effects]), self._category.codes + 1).T
