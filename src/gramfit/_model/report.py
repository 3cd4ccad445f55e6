"""The text and HTML of `Model.summary()`."""

import html
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gramfit._devices import HOST
from gramfit._model import inference
from gramfit._model.fitted import Fitted, count_statuses, dropped_terms, printable, why_deficient
from gramfit._status import Status

_MOST_PROBLEMS = 4
_MOST_TERMS = 60
_MOST_TERMS_IN_BATCH = 15
_WIDTH = 88
_ASSUMPTION = (
    "Errors and intervals assume independent, normal noise with constant variance "
    "(inverse to the weights, if there are any)."
)


class _Section(NamedTuple):
    title: str
    facts: list[str]
    table: list[list[str]]
    """The first row is the header, and the first column holds names."""


class Report(str):
    """Text that also shows as tables in a notebook."""

    __slots__ = ("_html",)
    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def _as_text(sections: Sequence[_Section], notes: Sequence[str]) -> str:
    lines = []
    for title, facts, table in sections:
        cells = [[printable(cell) for cell in row] for row in table]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        rows = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in cells
        ]
        lines += [printable(title), *facts, "", rows[0], "-" * len(rows[0]), *rows[1:], ""]
    return "\n".join(lines + [textwrap.fill(note, _WIDTH) for note in notes])


def _as_html(sections: Sequence[_Section], notes: Sequence[str]) -> str:
    def tag(name: str, text: str) -> str:
        return f"<{name}>{html.escape(text)}</{name}>"

    parts = []
    for title, facts, (header, *rows) in sections:
        body = "".join(
            f"<tr>{tag('th', r[0])}{''.join(tag('td', c) for c in r[1:])}</tr>" for r in rows
        )
        parts += [
            f"<p>{'<br>'.join([tag('b', title), *map(html.escape, facts)])}</p>",
            f"<table><thead><tr>{''.join(tag('th', cell) for cell in header)}</tr></thead>",
            f"<tbody>{body}</tbody></table>",
        ]
    parts += [f"<p>{tag('small', note)}</p>" for note in notes]
    # These classes stop notebooks from reading dollar signs in names as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class _Numbers:
    """A model's statistics on the host, each with the whole batch on its last axis."""

    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted
        self.count = math.prod(fitted.batch)
        basis, solution = fitted.basis, fitted.solution
        first = int(not basis.intercept)
        self.names = ["intercept", *fitted.schema.term_names(basis)][first:]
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
        self.f = explained / inference.scaled_noise(fitted) ** 2

    def _whole(self, values: Any) -> Any:
        return np.broadcast_to(values, (*values.shape[:-1], self.count))


def _cut_short(table: list[list[str]], n_terms: int) -> list[list[str]]:
    left_out = n_terms - (len(table) - 1)
    return (
        [*table, [f"and {left_out:,} more terms"] + [""] * (len(table[0]) - 1)]
        if left_out
        else table
    )


def _problem_title(fitted: Fitted, problem: int) -> str:
    index = tuple(int(i) for i in np.unravel_index(problem, fitted.batch))
    parts = []
    if fitted.groups is not None:
        parts, index = [f"group {fitted.groups[index[-1]]}"], index[:-1]
    if fitted.targets and (index or len(fitted.targets) == 1):
        parts, index = (
            [f"target {fitted.targets[index[-1] if len(fitted.targets) > 1 else 0]}", *parts],
            index[:-1],
        )
    if index:
        parts.insert(0, f"problem {index}")
    if fitted.ridge is not None:
        parts.append(f"ridge {fitted.ridge[problem % fitted.ridge.size]:g}")
    return ", ".join([f"Least squares of degree {fitted.basis.degree}", *parts])


def _one_problem(n: _Numbers, i: int) -> _Section:
    from scipy.special import fdtrc

    coef, stderr = n.coef[:_MOST_TERMS, i], n.stderr[:_MOST_TERMS, i]
    t, half = coef / stderr, n.quantile[i] * stderr
    p = inference.two_sided_p(t, n.freedom[i])
    table = [["term", "coef", "std err", "t", "p", "2.5%", "97.5%"]]
    for k, name in enumerate(n.names[:_MOST_TERMS]):
        ends = (f"{coef[k] - half[k]:.5g}", f"{coef[k] + half[k]:.5g}")
        table.append(
            [name, f"{coef[k]:.7g}", f"{stderr[k]:.4g}", f"{t[k]:.4g}", f"{p[k]:.3g}", *ends]
        )
    f_p = fdtrc(n.model_freedom[i], n.freedom[i], n.f[i])
    facts = [
        f"Status {Status(n.status[i]).name}   Rows {n.n_obs[i]:,}   "
        f"Rank {n.rank[i]:,} of {len(n.names):,}   Residual std {n.std[i]:.6g}",
        f"R² {n.r2[i]:.6f}   Adjusted R² {n.adjusted[i]:.6f}   "
        f"F({n.model_freedom[i]}, {max(n.n_obs[i] - n.rank[i], 0)}) {n.f[i]:.6g}, p {f_p:.3g}",
    ]
    return _Section(_problem_title(n.fitted, i), facts, _cut_short(table, len(n.names)))


def _many_problems(n: _Numbers) -> _Section:
    def spread(name: str, values: Any) -> list[str]:
        known = values[~np.isnan(values)]
        ends = (known.min(), np.median(known), known.max()) if known.size else [np.nan] * 3
        return [name, *(f"{value:.6g}" for value in ends)]

    table = [["across problems", "least", "median", "greatest"]]
    table += map(spread, n.names[:_MOST_TERMS_IN_BATCH], n.coef)
    table = _cut_short(table, len(n.names))
    names = ("(rows)", "(R²)", "(Adjusted R²)", "(F)", "(Residual std)")
    table += map(spread, names, (n.n_obs, n.r2, n.adjusted, n.f, n.std))
    counts = "   ".join(f"{s.name} {k:,}" for s, k in count_statuses(n.status, n.count).items())
    title = f"Least squares of degree {n.fitted.basis.degree}, "
    title += f"{n.count:,} problems of shape {n.fitted.batch}"
    return _Section(title, [f"Status {counts}"], table)


def _notes(n: _Numbers) -> list[str]:
    fitted, solution = n.fitted, n.fitted.solution
    has_rows = n.n_obs > 0
    ridged = np.zeros(1, dtype=bool) if fitted.ridge is None else fitted.ridge > 0
    aliased = solution.aliased is not None and (solution.aliased & has_rows & ~ridged).any()
    reasons = {
        "the term is aliased with others, so the data do not determine it": aliased,
        "a ridge biases the coefficients": ridged.any(),
        "no degrees of freedom are left": (np.isnan(n.freedom) & has_rows).any(),
        "there are no rows": not has_rows.all(),
        "there are more terms than rows, or too many for descent to form a Gram matrix": (
            np.isnan(solution.whitener[0, -1]) & has_rows & ~ridged
        ).any(),
    }
    notes = [_ASSUMPTION]
    notes += [f"A standard error is NaN where {why}." for why, holds in reasons.items() if holds]
    if dropped_terms(fitted, absent=False).any():
        notes.append(f"Some {why_deficient(fitted)}.")
    if fitted.lacking is not None:
        notes.append("A level that a problem lacks is NaN. If that is the first, the next is 0.")
    if not np.all(n.centred):
        notes.append("The terms span no constant, so R² and F are measured about 0.")
    return notes


def make_report(fitted: Fitted) -> Report:
    """Describe each problem of a small batch, or the spread of a large one."""
    with HOST.scope():
        n = _Numbers(fitted.on(HOST))
        few = n.count <= _MOST_PROBLEMS
        sections = [_one_problem(n, i) for i in range(n.count)] if few else [_many_problems(n)]
        notes = _notes(n)
    report = Report(_as_text(sections, notes))
    report._html = _as_html(sections, notes)
    return report
