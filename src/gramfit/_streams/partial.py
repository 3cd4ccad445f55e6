"""The factor of part of the rows, with what it takes to merge it with another part's."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, pickled_by_host, run_within_memory
from gramfit._inputs.kinds import DATES, Response, check_dates_differ
from gramfit._inputs.labels import all_labels, kind_of, places_among, united_orders
from gramfit._inputs.limits import check_matrices
from gramfit._inputs.naming import Naming
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import Problem
from gramfit._inputs.schema import Column, Schema
from gramfit._inputs.shapes import Layout
from gramfit._passes.operand import broadcast_ids
from gramfit._passes.records import moved, pick
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.design import Design
from gramfit._solvers.pipeline import solve_whole, whole_factor
from gramfit._solvers.solution import Solution
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import Goal
from gramfit._sums.columns import Range, sum_log_weights
from gramfit._sums.factor import Factor, restrict, with_columns
from gramfit._sums.merging import merge, rescaled
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import batch_first, batch_last, stack_rows


def _feature_map(old: Column, new: Column) -> Any:
    """Express a column's new features by the constant and its old ones: (1 + old, new)."""
    if old.levels is None or new.levels is None:
        return np.array([[0.0], [1.0]])
    mapping = np.zeros((1 + old.width, new.width))
    place = {level: k for k, level in enumerate(old.levels)}
    for j, level in enumerate(new.indicated):
        if level in place and not old.has_baseline:
            mapping[1 + place[level], j] = 1
        elif level in place:
            mapping[place[level], j] = 1
            # The old first level is the constant less all the other indicators.
            mapping[1:, j] -= place[level] == 0
    return mapping


def _term_map(old: Basis, new: Basis, features: Any) -> Any:
    """Express new terms by the old ones, given that map for the features: (1 + old, 1 + new)."""
    mapping = np.zeros((old.size, new.size))
    mapping[: len(features), : features.shape[1]] = features
    for term in range(1 + new.n_features, new.size):
        factors = 1 + new.factors[term][new.factors[term] >= 0]
        for sources in itertools.product(*(np.flatnonzero(features[:, j]) for j in factors)):
            (place,) = old.places_of([tuple(int(j) - 1 for j in sources if j)])
            mapping[place, term] += features[sources, factors].prod()
    return mapping


class SufficientStats(NamedTuple):
    """A factor and its labels. It has a constant whatever the model, as merging needs one."""

    bk: Backend
    factor: Factor
    options: ModelOptions
    schema: Schema
    batch: tuple[int, ...]
    layout: Layout
    precision: Any
    """The relative precision of each column of X, on the host."""
    groups: Any = None
    targets: tuple[str, ...] | None = None
    response: Response = Response()
    group_orders: tuple[Any, ...] = ()
    naming: Naming = Naming()
    n_merges: int = 0

    @classmethod
    def of(cls, problem: Problem, options: ModelOptions) -> SufficientStats:
        """Read a problem's rows once."""
        rows = problem.rows
        # The terms may name levels that only later chunks have, so only their basis is known yet.
        design = Design(options.basis(problem.schema), None, problem.schema.categories)
        design = design._replace(
            may_have_empty_levels=bool(problem.batch and design.basis.n_features)
        )
        basis = design.basis.with_constant
        check_matrices(basis, basis.size, 1 if rows.shares_design else rows.n_problems)

        def job(bk: Backend) -> Factor:
            task = Task.on_rows(rows._replace(bk=bk), basis, None, problem.rounding(bk))
            factor = whole_factor(task, design)
            return factor._replace(log_weights=sum_log_weights(task.rows))

        what = "a stream, the estimator or `cross_validate`"
        factor = run_within_memory(rows.bk, job, basis.size, refuse_gradient=what)
        labels = (
            problem.precision,
            problem.groups,
            problem.targets,
            problem.response,
            problem.group_orders,
            problem.naming,
        )
        return cls(rows.bk, factor, options, problem.schema, problem.batch, problem.layout, *labels)

    @property
    def basis(self) -> Basis:
        """The factor's columns."""
        return self.options.basis(self.schema).with_constant

    @property
    def is_empty(self) -> bool:
        """Whether no row has counted yet."""
        return not self.bk.to_numpy(self.factor.n_obs).any()

    def on(self, bk: Backend) -> SufficientStats:
        """Return the same factor on another backend."""
        with bk.scope():
            return self._replace(bk=bk, factor=moved(self.factor, self.bk, bk))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_by_host(self)

    def _with_levels(self, schema: Schema) -> SufficientStats:
        """Return the factor under a schema whose categories have more levels."""
        if schema == self.schema:
            return self
        bk, old, wider = self.bk, self.basis, self._replace(schema=schema)
        if not (new := wider.basis).n_features:
            return wider
        mapping = np.zeros((1 + old.n_features, 1 + new.n_features))
        mapping[0, 0] = 1
        # Numbers keep their units. Indicators go back to plain 0 and 1, where they can be combined.
        keeps, source = np.full(old.n_features, False), np.full(new.n_features, old.n_features)
        schemas = (self.schema.spelled_out(), schema.spelled_out())
        for was, now, before, after in zip(
            *schemas, self.schema.features_of(), schema.features_of(), strict=True
        ):
            mapping[np.ix_([0, *(1 + j for j in before)], [1 + j for j in after])] = _feature_map(
                was, now
            )
            if was.levels is None:
                keeps[before[0]], source[after[0]] = True, before[0]

        counts = self.factor.counts
        if counts is not None:
            totals = stack_rows([bk.floats(self.factor.n_obs)[None, :], counts], bk.xp)
            counts = bk.constant(mapping[:, 1:].T) @ totals
        mapping = _term_map(old, new, mapping)

        def spread(values: Array, of_indicators: float, features: Indices = source) -> Array:
            extra = bk.full((1, values.shape[1]), of_indicators)
            return bk.take(bk.xp.concat([values, extra]), features)

        def units(features: Indices) -> Scaling:
            scaling = self.factor.scaling
            scale, y_scale, w_scale = self.factor.scaling.units(bk)
            center, scale = spread(scaling.center, 0.0, features), spread(scale, 1.0, features)
            return Scaling(center, scaling.y_center, scale, y_scale, w_scale)

        plain = units(np.where(keeps, np.arange(old.n_features), old.n_features))
        factor = rescaled(self.factor, plain, basis=old, bk=bk)
        columns = batch_last(batch_first(factor.upper, bk.xp) @ bk.constant(mapping), bk.xp)
        sizes = bk.constant(np.abs(mapping).T) @ factor.lengths(bk.xp)
        factor = with_columns(factor, columns, bk)._replace(scaling=units(source), sizes=sizes)
        fine = factor.resolution
        assert fine is not None
        extent = Range(spread(fine.x.low, 0.0), spread(fine.x.high, 1.0))
        fine = fine._replace(x=extent, detail=spread(fine.detail, 1.0))
        return wider._replace(factor=factor._replace(resolution=fine, counts=counts))

    def with_groups(self, groups: Any) -> SufficientStats:
        """Return the factor for more groups, of which the new ones have no rows."""
        if groups is None or (
            groups.dtype == self.groups.dtype and np.array_equal(groups, self.groups)
        ):
            return self
        bk, lead = self.bk, self.batch[:-1]
        places = places_among(groups, self.groups)
        ids = (np.arange(math.prod(lead))[:, None] * len(self.groups) + places.clip(0)).ravel()
        seen = bk.from_numpy(np.tile(places >= 0, math.prod(lead)))
        factor = pick(self.factor, ids, bk).where_seen(seen, bk.xp)
        return self._replace(factor=factor, groups=groups, batch=(*lead, len(groups)))

    def _kinds_with(self, other: SufficientStats) -> tuple[str, ...]:
        pairs = zip(self.schema.kinds or (), other.schema.kinds or (), strict=False)
        return tuple(ours or theirs for ours, theirs in pairs)

    def _check_agrees(self, other: SufficientStats) -> None:
        named = self.schema.columns is not None and other.schema.columns is not None

        kinds = self._kinds_with(other)

        def facts(part: SufficientStats) -> dict[str, Any]:
            columns = [
                (column.name if named else f"x{j}") + " (category)" * (column.levels is not None)
                for j, column in enumerate(part.schema.spelled_out())
            ]
            return {
                "degree and intercept": (part.options.degree, part.options.intercept),
                "`linear` features": set(part.options.linear),
                "`terms`": part.options.terms,
                "columns": columns,
                "kinds of the columns": [
                    k or o for k, o in zip(part.schema.kinds or (), kinds, strict=False)
                ],
                "kind of `y`": part.response.kind or self.response.kind or other.response.kind,
                "boolean columns": part.schema.booleans
                if part.options.degree > 1 and not part.options.terms
                else (),
                "targets": part.targets if self.targets and other.targets else None,
                "leading axes": part.batch if part.groups is None else part.batch[:-1],
                "groups": "none" if part.groups is None else kind_of(part.groups),
            }

        for (name, ours), theirs in zip(facts(self).items(), facts(other).values(), strict=True):
            if ours != theirs:
                raise ValueError(
                    f"The {name} must be the same in every chunk, but {ours} is followed by "
                    f"{theirs}."
                )

    def merged(self, other: SufficientStats) -> SufficientStats:
        """Return the factor of both parts' rows. Neither part changes."""
        self._check_agrees(other)
        bk, schema = self.bk, self.schema
        if schema.has_categories:
            united = map(
                Column.united, schema.spelled_out(), other.schema.spelled_out(), strict=True
            )
            schema = schema._replace(columns=tuple(united))
            other_schema = schema
        else:
            other_schema = other.schema
        orders = united_orders(self.group_orders, other.group_orders)
        groups = None if self.groups is None else all_labels(self.groups, other.groups, orders)
        with bk.scope(self.basis.size):
            a = self._with_levels(schema).with_groups(groups)
            b = other.on(bk)._with_levels(other_schema).with_groups(groups)
            basis, both, count = a.basis, (a.factor, b.factor), math.prod(a.batch)
            check_matrices(basis, basis.size, 1)
            shared = all(factor.upper.shape[-1] == 1 for factor in both)
            factor = map_slabs(
                lambda ids: merge(*pick(both, ids, bk), basis=basis, bk=bk),
                [range(count)],
                0 if shared else basis.size**2,
                bk,
            )
        return a._replace(
            factor=factor,
            schema=(a.schema if a.schema.columns else b.schema)._replace(
                kinds=self._kinds_with(other)
            ),
            response=Response(
                a.response.kind or b.response.kind, max(a.response.bits, b.response.bits)
            ),
            group_orders=orders,
            targets=a.targets or b.targets,
            precision=np.maximum(a.precision, b.precision),
            n_merges=max(a.n_merges, b.n_merges) + 1,
        )

    def solve(
        self, design: Design, batch: tuple[int, ...], ridge: Any, lasso: Any = None
    ) -> Solution:
        """Fit a design whose terms are among the factor's, with flat penalties."""
        bk, basis, ids = self.bk, design.basis, broadcast_ids(self.batch, batch)
        whole = pick(restrict(self.factor, basis.with_constant, bk), ids, bk)
        rounding = self.schema.rounding(self.precision, bk)[: basis.n_features, :]
        count, goal = math.prod(batch), Goal.usual(bk)
        task = Task(bk, count, basis, None, rounding, goal, n_merges=self.n_merges)
        task = task.with_penalties(ridge, lasso)
        return solve_whole(task, whole, design)._replace(log_weights=whole.log_weights)

    def check_dates_differ(self) -> None:
        """Raise if some dates were too close together for floats to hold."""
        columns = zip(
            self.schema.names, self.schema.features_of(), self.schema.kinds or (), strict=False
        )
        for j, (name, features, kind) in enumerate(columns):
            if (
                kind.startswith(DATES)
                and self.basis.n_features
                and not any(self.schema.origins[j : j + 1])
            ):
                assert self.factor.resolution is not None
                low, high = (
                    self.bk.to_numpy(end)[features.start] for end in self.factor.resolution.x
                )
                check_dates_differ(name, high.max() - low.min())


def merge_parts(a: SufficientStats | None, b: SufficientStats | None) -> SufficientStats | None:
    """Merge two parts, either of which may be absent."""
    if not (a and b):
        return a or b
    # Columns with no values say nothing of their types.
    if a.schema != b.schema and a.schema.names == b.schema.names and (a.is_empty or b.is_empty):
        return b if a.is_empty else a
    return a.merged(b)
