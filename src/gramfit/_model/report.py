"""What `Model.summary()` says."""

import math
from typing import Any

import numpy as np

from gramfit._basis.polynomials import per_term, with_crossed
from gramfit._devices import HOST
from gramfit._inputs.schema import Column
from gramfit._model import inference
from gramfit._model.fitted import Fitted, dropped_terms
from gramfit._model.outcomes import count_statuses, printable, why_deficient, why_unestimable
from gramfit._model.rendering import Report, Section, rendered
from gramfit._model.wald import needs_hotelling, wald_test
from gramfit._solvers.solution import LevelInverse
from gramfit._status import Method, Status

_MOST_PROBLEMS = 4
# Coefficients print with 7 digits, so each may be off by this share of itself.
_PRINTED = 5e-7
_LEAST_P = 1e-300
_ASSUMPTIONS = {
    "classic": "assume independent, normal noise with constant variance "
    "(inverse to the weights, if there are any)",
    "known": "take the weights as true inverse variances",
    "Huber": "are those of Huber's estimate, for independent noise with heavy tails",
    "clustered": "allow any correlation within a cluster",
    "Newey": "allow correlation among nearby rows",
    "HC": "allow each row to have its own variance",
}


class _Numbers:
    """A model's statistics on the host, each with the whole batch on its last axis."""

    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted
        self.count = math.prod(fitted.batch)
        basis, solution = fitted.basis, fitted.solution
        first = int(not basis.intercept)
        self.names = ["intercept", *fitted.terms][first:]
        self.coef = self._whole(inference.reported_coefficients(fitted)[first:])
        self.stderr = self._whole(inference.standard_errors(fitted)[first:])
        self.freedom = self._whole(inference.degrees_of_freedom(fitted))
        self.quantile = self._whole(inference.quantile(fitted, 0.95))
        self.std = self._whole(inference.residual_std(fitted))
        self.r2 = self._whole(inference.explained_share(solution.rss, solution.tss, HOST))
        self.n_obs, self.rank = self._whole(solution.n_obs), self._whole(solution.rank)
        self.status = self._whole(solution.status)
        self.centred = basis.intercept if solution.centred is None else solution.centred
        self.adjusted = 1 - (1 - self.r2) * (self.n_obs - self.centred) / self.freedom
        self.model_freedom = self.rank - self.centred
        explained = (solution.tss - solution.rss) / np.where(
            self.model_freedom > 0, self.model_freedom, np.nan
        )
        self.f = self._whole(explained / inference.scaled_noise(fitted) ** 2)
        self.reference = self._whole(inference.reference_freedom(fitted))

    def _whole(self, values: Any) -> Any:
        return np.broadcast_to(values, (*values.shape[:-1], self.count))


def _p_text(value: float) -> str:
    """Show a p-value that underflows as a bound."""
    return f"<{_LEAST_P:g}" if value < _LEAST_P else f"{value:.3g}"


def _rows_to_show(n: _Numbers, most: int | None) -> tuple[list[tuple[str, list[int]]], int]:
    """Return the name and coefficients of each row, and the number of terms that are left out."""
    fitted, schema = n.fitted, n.fitted.schema
    rows = {k: (name, [k]) for k, name in enumerate(n.names)}
    if most is None or len(rows) <= most:
        return list(rows.values()), 0
    by_columns = schema._replace(
        columns=tuple(Column(c.name) for c in schema.spelled_out() for _ in range(c.width))
    )
    plain = fitted._replace(schema=by_columns).terms
    families: dict[str, list[int]] = {}
    for k, name in enumerate(plain, start=int(fitted.basis.intercept)):
        if name != n.names[k]:
            families.setdefault(name, []).append(k)
    for name, members in sorted(families.items(), key=lambda family: -len(family[1])):
        if len(rows) > most and len(members) > 1:
            rows[members[0]] = (f"{name} ({len(members):,} terms)", members)
            for k in members[1:]:
                del rows[k]
    shown = list(rows.values())[:most]
    return shown, len(n.names) - sum(len(members) for _, members in shown)


def _cut_short(table: list[list[str]], left_out: int) -> list[list[str]]:
    return table + [[f"and {left_out:,} more terms"] + [""] * (len(table[0]) - 1)] * bool(left_out)


def _problem_title(fitted: Fitted, problem: int) -> str:
    index = tuple(int(i) for i in np.unravel_index(problem, fitted.batch))
    parts = []
    if fitted.groups is not None:
        parts, index = [f"group {fitted.groups[index[-1]]}"], index[:-1]
    if fitted.previous is not None:
        parts, index = [f"window {index[-1]}"], index[:-1]
    if fitted.targets and (index or len(fitted.targets) == 1):
        parts = [f"target {fitted.targets[index[-1] if len(fitted.targets) > 1 else 0]}", *parts]
        index = index[:-1]
    if index:
        parts.insert(0, f"problem {index}")
    parts += [f"{name} {each[problem % each.size]:g}" for name, each in fitted.penalties.items()]
    return ", ".join([f"Least squares of degree {fitted.basis.degree}", *parts])


def _setting(fitted: Fitted, problem: int | None) -> list[str]:
    clusters, errors = fitted.solution.robust.n_clusters, fitted.errors
    if clusters is not None and problem is not None:
        errors += f", {clusters[problem % len(clusters)]:,.0f} clusters"
    if errors == "known" and problem is not None:
        own = fitted.select(range(problem, problem + 1))
        errors += f", χ² {inference.residual_squares_of(own)[0]:.6g}"
        errors += f" on {(own.solution.n_obs - own.solution.rank)[0]:,} degrees of freedom"
    response = f"Response {printable(fitted.naming.response)}   " * bool(fitted.naming.response)
    return [f"{response}Errors {printable(errors)}"]


def _cancels_in_print(n: _Numbers) -> bool:
    """Tell whether rounding the coefficients could move a curve by 0.1% of the spread of y."""
    fitted, solution, basis = n.fitted, n.fitted.solution, n.fitted.basis
    scaling, units = solution.scaling, solution.scaling.units(HOST)
    where = np.abs(scaling.center)
    if fitted.schema.origins and basis.n_features:
        where = (
            where
            + np.abs(
                np.repeat(fitted.schema.origins, [c.width for c in fitted.schema.spelled_out()])
            )[:, None]
        )
    if scaling.shape.nodes is not None:
        nodes = np.abs(scaling.shape.nodes).max(axis=0) * units.x[basis.crossed_index]
        where = where + with_crossed(np.zeros_like(where), nodes, basis, HOST)
    sizes = fitted.reported(per_term(where, basis, HOST))[int(not basis.intercept) :]
    log_weights = 0 if solution.log_weights is None else np.nan_to_num(solution.log_weights[0])
    total_weight = n.n_obs * np.exp(log_weights / n.n_obs)
    spread = np.sqrt(solution.tss / total_weight) * units.w * units.y
    return bool(
        (
            (_PRINTED * np.nansum(np.abs(n.coef) * sizes, axis=0) > 1e-3 * spread) & (spread > 0)
        ).any()
    )


def _joint(n: _Numbers, i: int, members: Any) -> list[float]:
    """Return F, its p-value and its degrees of freedom, for some coefficients of one problem."""
    tested = np.array(members) + int(not n.fitted.basis.intercept)
    return [float(part[0]) for part in wald_test(n.fitted.select(np.array([i])), tested)]


def _one_problem(n: _Numbers, i: int, most: int | None) -> Section:
    from scipy.special import fdtrc

    coef, stderr, (rows, left_out) = n.coef[:, i], n.stderr[:, i], _rows_to_show(n, most)
    t, half = coef / stderr, n.quantile[i] * stderr
    p = inference.two_sided_p(t, n.reference[i])
    letter = "z" if np.isinf(n.reference[i]) else "t"
    table = [["term", "coef", "std err", letter, "p", "2.5%", "97.5%"]]
    for name, (k, *others) in rows:
        if others:
            f, f_p, *_ = _joint(n, i, [k, *others])
            table.append([name, "", "", f"F {f:.4g}", _p_text(f_p), "", ""])
            continue
        ends = (f"{coef[k] - half[k]:.5g}", f"{coef[k] + half[k]:.5g}")
        table.append(
            [name, f"{coef[k]:.7g}", f"{stderr[k]:.4g}", f"{t[k]:.4g}", _p_text(p[k]), *ends]
        )
    f, upper, lower = n.f[i], n.model_freedom[i], max(n.n_obs[i] - n.rank[i], 0)
    f_p = fdtrc(upper, n.freedom[i], f)
    if n.fitted.errors != "classic" and n.fitted.terms:
        f, f_p, upper, lower = _joint(n, i, range(int(n.fitted.basis.intercept), len(n.names)))
    facts = [
        f"Status {Status(n.status[i]).name}   Rows {n.n_obs[i]:,}   "
        f"Rank {n.rank[i]:,} of {len(n.names):,}   Residual std {n.std[i]:.6g}",
        f"R² {n.r2[i]:.6f}   Adjusted R² {n.adjusted[i]:.6f}   "
        f"F({upper:.0f}, {lower:.0f}) {f:.6g}, p {_p_text(f_p)}",
    ]
    return Section(
        _problem_title(n.fitted, i), facts + _setting(n.fitted, i), _cut_short(table, left_out)
    )


def _many_problems(n: _Numbers, most: int | None) -> Section:
    def spread(name: str, values: Any) -> list[str]:
        known = values[~np.isnan(values)]
        ends = (known.min(), np.median(known), known.max()) if known.size else [np.nan] * 3
        return [name, *(f"{value:.6g}" for value in ends)]

    table = [["across problems", "least", "median", "greatest"]]
    rows, left_out = _rows_to_show(n, most)
    table = _cut_short(table + [spread(name, n.coef[members]) for name, members in rows], left_out)
    names = ("(rows)", "(R²)", "(Adjusted R²)", "(Residual std)", "(F)")[
        : 4 + (n.fitted.errors == "classic")
    ]
    table += map(spread, names, (n.n_obs, n.r2, n.adjusted, n.std, n.f), strict=False)
    counts = "   ".join(f"{s.name} {k:,}" for s, k in count_statuses(n.status, n.count).items())
    title = f"Least squares of degree {n.fitted.basis.degree}, "
    title += f"{n.count:,} problems of shape {n.fitted.batch}"
    return Section(title, [f"Status {counts}", *_setting(n.fitted, None)], table)


def _notes_on_the_f_test(n: _Numbers) -> list[str]:
    """Explain the test of all the terms, where robust errors make it unusual."""
    fitted, notes = n.fitted, []
    if fitted.solution.robust.sandwich is None or n.count > _MOST_PROBLEMS or not fitted.terms:
        return []
    terms = range(int(fitted.basis.intercept), len(n.names))
    f, _, upper, lower = np.transpose([_joint(n, i, terms) for i in range(n.count)])
    if (np.isnan(f) & np.isfinite(n.stderr[terms]).any(axis=0)).any():
        notes.append(
            "F is NaN where the residuals cannot estimate the covariance of all its terms."
        )
    if (
        fitted.solution.robust.n_clusters is not None
        and (needs_hotelling(upper, lower) & (f >= 0)).any()
    ):
        notes.append("With so few clusters for its terms, F takes its p-value from Hotelling's T².")
    return notes


def _notes(n: _Numbers) -> list[str]:
    fitted, solution = n.fitted, n.fitted.solution
    has_rows = n.n_obs > 0
    ridged = np.zeros(1, dtype=bool) if fitted.ridge is None else fitted.ridge > 0
    is_constrained = solution.method == Method.ACTIVE_SET
    has_no_inv_cholesky = not isinstance(solution.inv_cholesky, LevelInverse) and np.isnan(
        solution.inv_cholesky[0, -1]
    )
    aliased = (
        solution.collinear.aliased is not None
        and (solution.collinear.aliased & has_rows & ~ridged).any()
    )
    reasons = {
        "the term is aliased with others, so the data do not determine it": aliased,
        "a ridge biases the coefficients": ridged.any(),
        "a lasso or bounds bias the coefficients": is_constrained.any(),
        "no degrees of freedom are left": fitted.errors != "known"
        and (np.isnan(n.freedom) & has_rows).any(),
        "there are no rows": not has_rows.all(),
        "there are more terms than rows, or too many for descent to form a Gram matrix": (
            has_no_inv_cholesky & has_rows & ~ridged & ~is_constrained
        ).any(),
    }
    assumption = next(text for kind, text in _ASSUMPTIONS.items() if fitted.errors.startswith(kind))
    notes = [f"Standard errors and intervals {assumption}."]
    if baselines := [
        f"{c.name} is {c.levels[0]}"
        for c in fitted.schema.spelled_out()
        if c.levels and c.has_baseline
    ]:
        notes.append(f"The baseline of {'; of '.join(baselines)}.")
    if _cancels_in_print(n):
        notes.append(
            "These coefficients nearly cancel, so their printed digits cannot reproduce the curve. "
            "Use `predict`, or centre the features."
        )
    notes += [f"A standard error is NaN where {why}." for why, holds in reasons.items() if holds]
    if dropped_terms(fitted, absent=False).any():
        notes.append(f"Some {why_deficient(fitted)}.")
    if solution.outliers.bounds is not None and solution.outliers.robust_scale is None:
        notes.append("Outliers were clipped, and the statistics are those of the rows that remain.")
    notes += filter(None, [why_unestimable(fitted), *_notes_on_the_f_test(n)])
    if solution.empty_levels is not None:
        notes.append(
            "A level with no rows in a problem is NaN there. Each problem's first level with rows "
            "is its baseline, and `table()` names it."
        )
    if not np.all(n.centred):
        notes.append("The terms span no constant, so R² and F are measured about 0.")
    return notes


def make_report(fitted: Fitted, most: int | None) -> Report:
    """Describe each problem of a small batch, or the spread of a large one."""
    with HOST.scope():
        n = _Numbers(fitted.on(HOST))
        few = n.count <= _MOST_PROBLEMS
        sections = (
            [_one_problem(n, i, most) for i in range(n.count)] if few else [_many_problems(n, most)]
        )
        return rendered(sections, _notes(n))
