"""Tables as text for a terminal, and as HTML for a notebook."""

import html
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from gramfit._model.outcomes import printable

_WIDTH = 88


class Section(NamedTuple):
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


def _as_text(sections: Sequence[Section], notes: Sequence[str]) -> str:
    lines = []
    for title, facts, table in sections:
        cells = [[printable(cell) for cell in row] for row in table]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        rows = [
            "  ".join(
                [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]
            ).rstrip()
            for row in cells
        ]
        lines += [printable(title), *facts, "", rows[0], "-" * len(rows[0]), *rows[1:], ""]
    return "\n".join(lines + [textwrap.fill(note, _WIDTH) for note in notes])


def _as_html(sections: Sequence[Section], notes: Sequence[str]) -> str:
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


def rendered(sections: Sequence[Section], notes: Sequence[str]) -> Report:
    """Return both forms. Users' names stay text in each."""
    report = Report(_as_text(sections, [*map(printable, notes)]))
    report._html = _as_html(sections, notes)
    return report
