"""The labels of the rows that rolling windows end on: their pandas index and their group."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gramfit._inputs.frames import as_frame
from gramfit._inputs.groups import code_groups
from gramfit._inputs.labels import Coded
from gramfit._inputs.naming import describe_keys
from gramfit._types import Indices


class RowKey(NamedTuple):
    """One column of labels."""

    kind: Sequence[Any]
    """"index" or "group", and then the key's name and type as in `Naming.keys`."""
    labels: Any
    codes: Any = None
    """Each row's place in `labels`, or -1 for a gap. Without codes, `labels` is a pandas index."""

    def coded(self) -> tuple[Any, Indices]:
        """Return plain labels and codes. An index is coded only now, so that a fit need not."""
        if self.codes is not None:
            return self.labels, self.codes
        is_mixed = self.labels.inferred_type.startswith("mixed")
        series = (self.labels.map(str, "ignore") if is_mixed else self.labels).to_series()
        labels, codes, _ = code_groups(series, as_frame("index", series), (len(series),))
        return labels if len(labels) else np.zeros(1), codes

    def at(self, rows: Indices) -> RowKey:
        """Return the labels of some rows."""
        if self.codes is None:
            return self._replace(labels=self.labels[rows])
        return self._replace(codes=self.codes[rows])


def index_keys(frames: Mapping[str, Any]) -> list[RowKey]:
    """Return each level of the index of the first pandas argument."""
    present = (frame for frame in frames.values() if frame is not None)
    native = next((f.to_native() for f in present if f.implementation.is_pandas()), None)
    if native is None:
        return []
    keys = []
    for k, name in enumerate(native.index.names):
        level = native.index.get_level_values(k)
        if str(getattr(level, "tz", "")).startswith("tz"):
            # One of dateutil's time zones has no name to save. UTC gives the same instants.
            level = level.tz_convert("UTC")
        ((_, *kind),) = describe_keys(as_frame("index", level[:1].to_series()))
        default = "index" if native.index.nlevels == 1 else f"level_{k}"
        keys.append(RowKey(["index", default if name is None else str(name), *kind], level))
    return keys


def group_keys(groups: Coded, frame: Any) -> list[RowKey]:
    """Return each key of the groups."""
    labels, kinds = groups.labels, [["", ""]] if frame is None else describe_keys(frame)
    parts = [labels[name] for name in labels.dtype.names] if labels.dtype.names else [labels]
    return [
        RowKey(["group", name or "group", *kind], part, groups.codes)
        for (name, *kind), part in zip(kinds, parts, strict=True)
    ]


def check_same_order(keys: Sequence[RowKey], frame: Any) -> None:
    """Raise if a pandas argument holds the rows of a rolling fit in another order."""
    ours, theirs = [key for key in keys if key.kind[0] == "index"], index_keys({"X": frame})
    if not ours or len(ours) != len(theirs):
        return
    for old, new in zip(ours, theirs, strict=True):
        if old.codes is None and old.labels.equals(new.labels):
            continue
        before, now = (labels[codes] for labels, codes in (old.coded(), new.coded()))
        is_comparable = before.dtype.kind == now.dtype.kind
        if (
            is_comparable
            and np.array_equal(np.sort(before), np.sort(now))
            and not np.array_equal(before, now)
        ):
            raise ValueError(
                "`X` has the index that `rolling` was given, but in another order, so its rows "
                "would meet the wrong windows. Restore that order, as in `X.loc[fitted.index]`."
            )
