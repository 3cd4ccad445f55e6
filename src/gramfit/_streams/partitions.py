"""Dask arrays: a factor for each partition, merged as a tree."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit._devices import HOST
from gramfit._inputs.arrays import Values, is_dask, is_labelled
from gramfit._inputs.features import read_features
from gramfit._inputs.frames import as_frame, is_series
from gramfit._inputs.groups import check_one_label_each, code_groups
from gramfit._inputs.labels import all_labels
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import NoGroupsError, read_numbers, read_problem
from gramfit._inputs.schema import Schema
from gramfit._inputs.shapes import arrange_weights, broadcast_batches, find_layout, rows_last
from gramfit._inputs.stored import is_lazy
from gramfit._passes.progress import progress_bar
from gramfit._passes.records import join_classes
from gramfit._passes.tiling import fold_pairwise
from gramfit._streams.partial import Partial, merge_parts
from gramfit._types import Array, Data


def as_dask(name: str, data: Data) -> Array:
    """Return an argument as a Dask array of known shape."""
    import dask.array as da

    data = data.data if is_labelled(data) and is_lazy(data) else data
    if not is_dask(data):
        frame = as_frame(name, data)
        if name == "groups":
            labels, codes, _ = code_groups(data, frame, np.shape(data)[:1])
            each = (
                np.ma.array(labels.take(codes, mode="clip"), mask=codes < 0)
                if len(labels)
                else codes * np.nan
            )
            return da.from_array(each, chunks=-1, name=False, asarray=False)
        if frame is not None and not is_series(frame):
            raise TypeError(
                f"`{name}` is a frame, which cannot be mixed with Dask arrays. Pass an array."
            )
        values = read_numbers(name, data, frame)
        array = values.array if values.mask is None else np.ma.array(values.array, mask=values.mask)
        return da.from_array(array, chunks=-1, name=False, asarray=False)
    if np.isnan(data.shape).any():
        raise ValueError(
            f"`{name}` has chunks of unknown size. Call `.compute_chunk_sizes()` first."
        )
    return data


def without_values(name: str, data: Data) -> Data:
    """Return what has the shape, type and labels of a lazy argument, and costs nothing to read."""
    blocks = as_dask(name, data)
    if not is_lazy(data):
        return data
    zeros = np.broadcast_to(np.zeros((), blocks.dtype), blocks.shape)
    return data.copy(data=zeros) if is_labelled(data) else zeros


def as_dask_features(X: Data) -> Array:
    """Return X as (..., rows, features), with each row in one chunk."""
    X = as_dask("X", X)
    if not X.ndim:
        raise ValueError("`X` must have rows, but it is a single value.")
    return X[:, None] if X.ndim == 1 else X.rechunk({X.ndim - 1: -1})


def _factor_partition(
    arrays: dict[str, Array], options: ModelOptions, backend: str | None, origin: tuple[int, ...]
) -> Partial | None:
    try:
        problem = read_problem(
            **arrays, axis=-1, omit=options.omit, backend=backend, allow_empty=True
        )
    except NoGroupsError:
        return None
    return Partial.of(problem._replace(rows=problem.rows._replace(origin=origin)), options)


def _compute(roots: Sequence[Any], leaves: Sequence[Any], *, progress: bool) -> Sequence[Partial]:
    import dask
    from dask.callbacks import Callback

    scheduler = getattr(dask.base.get_scheduler(), "__self__", None)
    with progress_bar(progress, len(leaves), "partitions") as bar:
        if bar is None:
            return dask.compute(*roots)  # type: ignore[no-any-return]
        if hasattr(scheduler, "submit") and hasattr(scheduler, "gather"):
            from distributed import as_completed

            futures = scheduler.compute([*roots, *leaves])  # type: ignore[union-attr]
            roots, pending = futures[: len(roots)], as_completed(futures[len(roots) :])
            del futures
            for _ in pending:
                bar.advance(1)
            return [root.result() for root in roots]
        keys = {leaf.key for leaf in leaves}
        with Callback(posttask=lambda key, *_: bar.advance(key in keys)):
            return dask.compute(*roots)  # type: ignore[no-any-return]


def _joined(parts: Sequence[Partial], places: Sequence[Any], batch: tuple[int, ...]) -> Partial:
    """Put the factors of blocks of the batch side by side."""
    first, bk = parts[0], parts[0].bk
    groups = None
    if first.groups is not None:
        groups = functools.reduce(all_labels, (part.groups for part in parts))
        batch = (*batch, len(groups))
    numbers = np.arange(math.prod(batch)).reshape(batch)
    with bk.scope():
        factors = [part.on(bk).with_groups(groups).factor for part in parts]
        factor = join_classes(factors, [numbers[place].ravel() for place in places], bk)
    return first._replace(factor=factor, batch=batch, groups=groups)


def factor_dask(
    X: Data,
    y: Data,
    weights: Data,
    groups: Data,
    axis: int | None,
    options: ModelOptions,
    backend: str | None = None,
    *,
    progress: bool = False,
) -> Partial:
    """Compute the factor of arguments of which at least one is a Dask array."""
    import dask
    import dask.array as da

    # Blocks are plain arrays, so what the containers know is put back afterwards.
    schema = read_features(without_values("X", X)).schema
    orders: tuple[Any, ...] = ()
    response = read_numbers("y", without_values("y", y), as_frame("y", y)).response
    if groups is not None and not is_lazy(groups):
        orders = code_groups(groups, as_frame("groups", groups), np.shape(groups)[:1]).orders
    if schema.columns and options.linear:
        options = options._replace(linear=tuple(options.positions(schema)))
    X, y = as_dask("X", X), as_dask("y", y)
    layout = find_layout(X.shape, y.shape, axis)
    arrays = {"X": as_dask_features(X), "y": rows_last(Values("y", y, HOST), layout).array}
    n_rows, n_features = arrays["X"].shape[-2:]
    options.basis(Schema(n_features))
    if weights is not None:
        weights = Values("weights", as_dask("weights", weights), HOST)
        arrays["weights"] = arrange_weights(weights, y.shape, layout, n_rows).array
    if groups is not None:
        arrays["groups"] = as_dask("groups", groups)
        check_one_label_each(arrays["groups"].shape, X.shape)

    n_lead = {name: array.ndim - 1 - (name == "X") for name, array in arrays.items()}
    batch = broadcast_batches({f"`{name}`": arrays[name].shape[:n] for name, n in n_lead.items()})
    axes = {name: (*range(len(batch) - n, len(batch)), "rows") for name, n in n_lead.items()}
    axes["X"] += ("features",)
    pairs = itertools.chain.from_iterable((arrays[name], axes[name]) for name in arrays)
    chunks, aligned = da.core.unify_chunks(*pairs, warn=False)
    blocks = {name: array.to_delayed() for name, array in zip(arrays, aligned, strict=True)}
    edges = {key: [0, *itertools.accumulate(sizes)] for key, sizes in chunks.items()}

    def partition(place: tuple[int, ...], run: int) -> Any:
        position: dict[int | str, int] = {"rows": run, "features": 0}
        position.update(enumerate(place))
        parts = {
            name: grid[
                tuple(min(position[a], n - 1) for a, n in zip(axes[name], grid.shape, strict=True))
            ]
            for name, grid in blocks.items()
        }
        origin = tuple(edges[key][position[key]] for key in (*range(len(batch)), "rows"))
        return dask.delayed(_factor_partition)(parts, settings, backend, origin)

    settings = dask.delayed(options, traverse=False)
    places = list(
        itertools.product(*(np.flatnonzero(chunks[k]).tolist() for k in range(len(batch))))
    )
    leaves = [[partition(place, run) for run in range(len(chunks["rows"]))] for place in places]
    roots = [fold_pairwise(column, dask.delayed(merge_parts)) for column in leaves]
    parts = _compute(roots, [leaf for column in leaves for leaf in column], progress=progress)
    if parts[0] is None:
        raise NoGroupsError
    boxes = [(*(slice(*edges[k][i : i + 2]) for k, i in enumerate(place)), ...) for place in places]
    part = _joined(parts, boxes, batch)
    if part.groups is not None:
        with part.bk.scope():
            part = part.with_groups(all_labels(part.groups, part.groups, orders))
    return part._replace(layout=layout, schema=schema, response=response)
