"""Text that would become indicators by mistake. A categorical type says that it is no mistake."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

_NUMBER = re.compile(r"[\s$€£¥+\-\u2212(]*[.,]?\d[\d\s.,'_]*([eE][+-]?\d+)?[\s%$€£¥)]*")
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|(nov|dec)(ember)?)\.?"
)
_DAY = "|".join(
    [
        r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}",
        r"(1[5-9]|2[01])\d\d[-/](0?[1-9]|1[0-2])",
        r"\d{1,2}/\d{4}",
        rf"(\d{{1,2}}[- ])?{_MONTH}[- ](\d{{1,2}},? )?\d{{2,4}}",
    ]
)
_TIME = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|[+-]\d\d:?(\d\d)?)?"
_DATE = re.compile(rf"\s*(({_DAY})([t ]{_TIME})?|{_TIME})\s*", re.IGNORECASE)
_DECLARE = "or give it a categorical type if its values are labels."
_MOSTLY_NEW = 0.9


def _most_match(pattern: re.Pattern[str], labels: Sequence[str], codes: Any) -> list[str]:
    """Return the labels that match, if half of the labels or of the rows do."""
    matches = np.array([bool(pattern.fullmatch(label)) for label in labels])
    if not matches.any() or max(matches.mean(), matches[codes[codes >= 0]].mean()) < 0.5:
        return []
    return [label for label, match in zip(labels, matches, strict=True) if match]


def _is_float(label: str) -> bool:
    try:
        float(label)
    except ValueError:
        return False
    return True


def refuse_unparsed(subject: str, labels: Sequence[str], codes: Any) -> None:
    """Raise if a column of text is plainly dates or numbers."""
    if dates := _most_match(_DATE, labels, codes):
        raise ValueError(
            f"{subject} looks like dates or times but is text, such as {dates[0]!r}. "
            f"Parse it, drop it, {_DECLARE}"
        )
    if numbers := _most_match(_NUMBER, labels, codes):
        sample = next((label for label in labels if not _is_float(label)), numbers[0])
        raise ValueError(
            f"{subject} looks like numbers but is text, such as {sample!r}. Read it as numbers "
            f"(see your reader's options for missing values and decimal marks), {_DECLARE}"
        )


def refuse_untidy(subject: str, levels: Sequence[str], n_rows: int) -> None:
    """Raise if levels name the rows, or differ only in case or spaces. 0 rows skips the first."""
    if len(levels) >= _MOSTLY_NEW * n_rows > 3:
        raise ValueError(
            f"{subject} has {len(levels):,} labels in {n_rows:,} rows, so it looks like an "
            f"identifier. Drop it, {_DECLARE}"
        )
    spellings: dict[str, list[str]] = {}
    for level in levels:
        spellings.setdefault(" ".join(level.casefold().split()), []).append(level)
    if untidy := [
        each for key, same in spellings.items() if len(same) > 1 or not key for each in same
    ]:
        raise ValueError(
            f"{subject} has labels that are blank, or differ only in case or spaces: "
            f"{', '.join(map(repr, untidy[:8]))}. Tidy them, {_DECLARE}"
        )
