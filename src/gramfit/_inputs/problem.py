"""From the arguments of a call to the rows that the engine reads."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gramfit._devices import HOST, Backend, run_within_memory
from gramfit._inputs.arrays import Values, as_values, choose_backend
from gramfit._inputs.batches import broadcast_batches
from gramfit._inputs.coordinates import check_coordinates
from gramfit._inputs.features import Features, read_features
from gramfit._inputs.frames import as_frame, check_indexes, column_names, is_series, read_table
from gramfit._inputs.groups import among_known, check_labelled, code_groups, sort_on_device
from gramfit._inputs.kinds import UNKNOWN, Response, check_kinds
from gramfit._inputs.labels import Coded, subsets_by_code
from gramfit._inputs.naming import Naming, naming_of
from gramfit._inputs.schema import Schema
from gramfit._inputs.shapes import Layout, arrange_weights, find_layout, rows_last
from gramfit._passes.operand import Operand, View
from gramfit._passes.rows import Rows, Subsets
from gramfit._passes.tiling import tile_grid, write_tiles
from gramfit._sums.finite import check_finite, holds_nan
from gramfit._types import Array, Data, Indices


class NoGroupsError(ValueError):
    """No row has a label. In a stream, such a chunk adds nothing."""

    def __str__(self) -> str:
        return "`groups` holds no labels, so there is nothing to fit."


class Problem(NamedTuple):
    """Checked data."""

    rows: Rows
    batch: tuple[int, ...]
    layout: Layout
    schema: Schema
    precision: Any
    """Each column's relative precision, on the host."""
    groups: Any = None
    """The labels, which are the last axis of the batch."""
    targets: tuple[str, ...] | None = None
    """The names of y's columns, if it was a frame."""
    response: Response = Response()
    group_orders: tuple[Any, ...] = ()
    """The declared order of each key's labels, or None where they sort."""
    naming: Naming = Naming()
    frames: Mapping[str, Any] | None = None
    """The arguments that are frames, with which further ones must pair."""
    times: tuple[str, Any] | None = None
    """The name and the values (..., rows) of the column of dates, if X has exactly one."""

    def rounding(self, bk: Backend) -> Array:
        """Return each feature's precision as the engine takes it."""
        return self.schema.rounding(self.precision, bk)


def read_numbers(
    name: str, data: Data, frame: Any, wanted: tuple[str, ...] | None = None
) -> Values:
    """Read an argument that holds numbers only. A frame gives (rows, columns)."""
    if isinstance(data, Values):
        return data
    if frame is None:
        return as_values(name, data)
    table = read_table(name, frame, None if is_series(frame) else wanted, categorical=False)
    array = np.asarray(table.array)
    kind = table.kinds[0] if len(set(table.kinds)) == 1 else UNKNOWN
    return Values(name, array[:, 0] if is_series(frame) else array, HOST, None, kind)


def read_weights(weights: Data, frame: Any, targets: tuple[str, ...] | None) -> Values:
    """Read weights. A frame that has the targets' names is matched to them."""
    by_name = frame is not None and set(column_names(frame)) == set(targets or ())
    return read_numbers("weights", weights, frame, targets if by_name else None)


def make_rows(
    bk: Backend,
    batch: tuple[int, ...],
    x: Operand,
    x_mask: Array = None,
    y: Values | None = None,
    w: Values | None = None,
) -> Rows:
    """Describe arranged arguments to the engine."""

    def view(name: str, array: Array, source: Backend, *, has_features: bool = False) -> View:
        return View.broadcast(Operand(name, array, source, has_features=has_features), batch)

    masks = [] if x_mask is None else [view(x.name, x_mask, HOST, has_features=x.has_features)]
    masks += [view(v.name, v.mask, HOST) for v in (y, w) if v is not None and v.mask is not None]
    return Rows(
        bk,
        math.prod(batch),
        x.n_rows,
        View.broadcast(x, batch),
        y and view(y.name, y.array, y.source),
        w and view(w.name, w.array, w.source),
        tuple(masks),
    )


def with_gaps(rows: Rows) -> Rows:
    """Let NaN mark absent rows. Only arguments that hold some pay for that."""
    views = {"x": rows.x, "y": rows.y, "w": rows.w}
    return rows._replace(
        gaps=tuple(name for name, v in views.items() if v and holds_nan(v.operand))
    )


def rows_in_use(rows: Rows, groups: Coded | None) -> Any:
    """Return whether some problem counts each row, or None if all do."""
    in_use = None if groups is None else groups.codes >= 0
    if not (rows.weighted and rows.n_rows):
        return in_use
    bk = rows.bk
    with bk.scope():
        grid = tile_grid(rows, rows.x.operand.n_features + 2)
        present = write_tiles(rows, grid, lambda tile, *_: (tile.w != 0)[None, ...], 1, bk.xp.bool)
        counted = bk.to_numpy(bk.xp.any(present, axis=(0, 1)))
    return counted if in_use is None else counted & in_use


def row_numbers_in_use(rows: Rows) -> Indices:
    """Return the rows that some problem counts."""
    in_use = rows_in_use(rows, None)
    return np.arange(rows.n_rows) if in_use is None else np.flatnonzero(in_use)


def _subsets(groups: Coded, home: Backend, bk: Backend) -> Subsets:
    """Sort the rows on the device if that is their `home`, and otherwise on the host."""
    sorter = home if home.keeps_groups else bk if bk.same_place(HOST) else HOST
    return run_within_memory(
        sorter, lambda own: subsets_by_code(own.indices(groups.codes), len(groups.labels), own)
    )


def _before_groups(values: Values) -> Values:
    return values.indexed((..., None, slice(None)))


class Known(NamedTuple):
    """What earlier data has settled, which new data must agree with."""

    schema: Schema | None = None
    levels_may_grow: bool = False
    groups: Any = None
    targets: tuple[str, ...] | None = None
    response: Response = Response()


_NOTHING_KNOWN = Known()


def _with_levels(
    features: Features, rows: Rows, groups: Coded | None, known: Known, **options: Any
) -> Features:
    in_use = rows_in_use(rows, groups)
    if known.schema is None or known.levels_may_grow:
        return features.with_levels(in_use, known.schema, **options)
    features.check_levels_are_known(in_use)
    return features


def read_problem(
    X: Data,
    y: Data,
    *,
    weights: Data = None,
    groups: Data = None,
    axis: int | None = None,
    omit: bool = False,
    intercept: bool = True,
    fixed_origin: bool = False,
    terms: Any = None,
    backend: str | None = None,
    other_batches: dict[str, tuple[int, ...]] | None = None,
    known: Known = _NOTHING_KNOWN,
    also_placed: Values | None = None,
    allow_empty: bool = False,
) -> Problem:
    """Check the data of a call.

    `other_batches` are the leading axes of its other arguments, and `also_placed` is one that has
    a say in the backend.
    """
    features = read_features(X, known.schema, terms=terms, joined=False)
    if not (known.schema or allow_empty or isinstance(X, Features)):
        features = features.near_origins(may_move=intercept and not fixed_origin)
    frames = {"X": features.frame}
    others = {"y": y, "weights": weights, "groups": groups}
    frames |= {name: as_frame(name, data) for name, data in others.items()}
    check_indexes(frames)
    check_coordinates({"X": X, **others})

    names = None
    if frames["y"] is not None and not is_series(frames["y"]):
        names = known.targets or tuple(column_names(frames["y"]))
        axis = 0 if axis is None and len(names) > 1 else axis
    target = read_numbers("y", y, frames["y"], names if names and len(names) > 1 else None)
    if known.response.kind:
        check_kinds(["`y`"], [target.kind], [known.response.kind])
    y_shape, n_rows = target.shape, features.values.shape[-2]
    layout = find_layout(features.given_shape, y_shape, axis)
    target, features = rows_last(target, layout), features.paired(layout)
    if not (n_rows or allow_empty):
        raise ValueError(f"`X` has shape {features.given_shape}, so there are no rows to fit.")

    w = None
    if weights is not None:
        w = arrange_weights(
            read_weights(weights, frames["weights"], names), y_shape, layout, n_rows
        )
    bk = choose_backend(backend, features.values, target, w, also_placed)
    is_home = all(bk.same_place(v.source) for v in (features.values, target, w) if v)
    coded, subsets, home = None, None, bk if is_home else HOST
    if known.groups is None and (found := sort_on_device(groups, features.given_shape, home)):
        coded, subsets = Coded(found[0], None), found[1]
    elif groups is not None:
        coded = code_groups(groups, frames["groups"], features.given_shape, known.groups, home)
        coded = (
            coded
            if known.groups is None or known.levels_may_grow
            else among_known(coded, known.groups)
        )
        if not len(coded.labels):
            if not omit:
                check_labelled(coded)
            raise NoGroupsError
    if coded:
        target, w = _before_groups(target), w and _before_groups(w)

    batch = broadcast_batches(
        {
            f"`X` of shape {features.given_shape}": features.values.shape[:-2],
            f"`y` of shape {y_shape}": target.shape[:-1],
            "`weights`": w.shape[:-1] if w else (),
            "`groups`": (len(coded.labels),) if coded else (),
            **(other_batches or {}),
        }
    )
    if 0 in batch:
        raise ValueError(f"The leading axes have shape {batch}, so there are no problems to fit.")

    rows = make_rows(bk, batch, features.operand(as_codes=True), features.values.mask, target, w)
    if omit and n_rows:
        rows = with_gaps(rows)
        if "x" in rows.gaps and not allow_empty and known.schema is None:
            features.check_columns_have_values()
    if known.levels_may_grow:
        features = features.with_true_flags()
    if features.schema.has_categories:
        features = _with_levels(
            features, rows, coded, known, intercept=intercept, terms=terms, whole=not allow_empty
        )
        if (gaps := features.hidden_gaps()) is not None and gaps.any():
            if not omit:
                with bk.scope():
                    check_finite(rows)
            hidden = View.broadcast(Operand("X", gaps, HOST, has_features=True), batch)
            rows = rows._replace(masks=(*rows.masks, hidden))
        rows = rows._replace(x=View.broadcast(features.operand(), batch))
    if coded:
        if not omit and coded.has_gaps:
            check_labelled(coded, rows_in_use(rows, None))
        order, *parts = subsets or _subsets(coded, home, bk)
        rows = rows.in_subsets(Subsets(order, *(np.broadcast_to(a, batch).ravel() for a in parts)))
    return Problem(
        rows,
        batch,
        layout,
        features.schema,
        features.precision(),
        coded and coded.labels,
        names,
        target.response,
        coded.orders if coded else (),
        naming_of(frames),
        frames,
        features.times(),
    )
