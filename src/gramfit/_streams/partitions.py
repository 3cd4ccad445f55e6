"""Dask arrays: a factor for each partition, merged as a tree."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import HOST, Backend
from gramfit._inputs.arrays import Values, is_dask, is_labelled
from gramfit._inputs.batches import broadcast_batches
from gramfit._inputs.error_kinds import Errors, score_kind
from gramfit._inputs.features import read_features
from gramfit._inputs.frames import as_frame, is_series
from gramfit._inputs.groups import check_one_label_each, code_groups
from gramfit._inputs.labels import all_labels
from gramfit._inputs.naming import naming_of
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import Known, NoGroupsError, Problem, read_numbers, read_problem
from gramfit._inputs.schema import Schema
from gramfit._inputs.shapes import arrange_weights, find_layout, rows_last
from gramfit._inputs.stored import is_lazy
from gramfit._passes.progress import progress_bar
from gramfit._passes.records import join_classes, moved, pick
from gramfit._passes.tiling import add_records, tree_reduce
from gramfit._solvers.sandwich import score_products
from gramfit._solvers.solution import Solution
from gramfit._streams.partial import SufficientStats, merge_parts
from gramfit._types import Array, Data, Indices

# A factor takes as much memory as a few dozen rows, and merging two takes as long as reading more.
_FEWEST_ROWS = 128
_WORTH_JOINING = 8
_BLOCK_VALUES = 2**22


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


class _Block(NamedTuple):
    """The arguments of one partition, and where it starts."""

    arrays: dict[str, Array]
    origin: tuple[int, ...]

    def read(
        self, options: ModelOptions, backend: str | None, groups: Any = None
    ) -> Problem | None:
        settings: Any = {"omit": options.omit, "backend": backend, "known": Known(groups=groups)}
        try:
            problem = read_problem(**self.arrays, **settings, axis=-1, allow_empty=True)
        except NoGroupsError:
            return None
        return problem._replace(rows=problem.rows._replace(origin=self.origin))


def _factor_partition(
    block: _Block, options: ModelOptions, backend: str | None
) -> SufficientStats | None:
    problem = block.read(options, backend)
    return problem and SufficientStats.of(problem, options)


def _on_block(block: _Block, reading: Any, function: Callable[..., Any], numbers: Indices) -> Any:
    if (problem := block.read(*reading)) is None:
        raise NoGroupsError
    return function(problem, reading[0], numbers)


def _partition_products(
    block: _Block, reading: Any, solution: Solution, basis: Basis, errors: Errors, schema: Schema
) -> Any:
    if (problem := block.read(*reading)) is None:
        return None
    if (j := schema.time_column) is not None and isinstance(block.arrays["X"], np.ndarray):
        # A block is a plain array, which may no longer show that this column holds dates.
        problem = problem._replace(
            times=problem.times or (schema.names[j], block.arrays["X"][..., j])
        )
    bk, kind = problem.rows.bk, score_kind(errors, problem)
    with bk.scope(basis.size):
        return moved(score_products(problem.rows, moved(solution, HOST, bk), basis, kind), bk, HOST)


def _added(a: Any, b: Any) -> Any:
    return add_records(a, b) if a and b else a or b


def _compute(roots: Sequence[Any], leaves: Sequence[Any], *, progress: bool) -> Sequence[Any]:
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


def _joined(
    parts: Sequence[SufficientStats], places: Sequence[Any], batch: tuple[int, ...]
) -> SufficientStats:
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


def _with_rows(array: Array, axis: int, n_rows: int) -> Array:
    """Lengthen chunks that hold far fewer rows, and cut up the batch so that they stay small."""
    n_rows, longest = min(n_rows, array.shape[axis]), max(array.chunks[axis])
    if array.numblocks[axis] == 1 or (
        _WORTH_JOINING * longest > n_rows and n_rows < array.shape[axis]
    ):
        return array
    chunks = {axis: n_rows} | dict.fromkeys(range(axis), "auto")
    return array.rechunk(chunks, block_size_limit=_BLOCK_VALUES * array.dtype.itemsize)


class Partitions:
    """Arguments of which at least one is a Dask array, cut alike into blocks."""

    def __init__(
        self,
        X: Data,
        y: Data,
        weights: Data,
        groups: Data,
        axis: int | None,
        options: ModelOptions,
        backend: str | None = None,
        *,
        whole_rows: bool = False,
    ) -> None:
        # Blocks are plain arrays, so what the containers know is put back afterwards.
        schema = read_features(without_values("X", X), terms=options.terms).schema
        frames = {"y": as_frame("y", y), "groups": as_frame("groups", groups)}
        response = read_numbers("y", without_values("y", y), frames["y"]).response
        self._orders: tuple[Any, ...] = ()
        self._groups = None
        if groups is not None and (whole_rows or not is_lazy(groups)):
            self._groups, _, self._orders = code_groups(
                groups, frames["groups"], np.shape(groups)[:1]
            )
        options.basis(schema)
        self._options, self._backend = options.by_position(schema), backend
        X, y = as_dask("X", X), as_dask("y", y)
        layout = find_layout(X.shape, y.shape, axis)
        self._labels: Any = {
            "layout": layout,
            "schema": schema,
            "response": response,
            "naming": naming_of(frames),
        }
        self._labels["options"] = options
        arrays = {"X": as_dask_features(X), "y": rows_last(Values("y", y, HOST), layout).array}
        arrays["X"] = arrays["X"][layout.pairing(arrays["X"].ndim - 2)]
        if schema.picked:
            arrays["X"] = arrays["X"][..., list(schema.picked)].rechunk({arrays["X"].ndim - 1: -1})
        if weights is not None:
            weights = Values("weights", as_dask("weights", weights), HOST)
            arrays["weights"] = arrange_weights(
                weights, y.shape, layout, arrays["X"].shape[-2]
            ).array
        if groups is not None:
            arrays["groups"] = as_dask("groups", groups)
            check_one_label_each(arrays["groups"].shape, X.shape)
        self._cut(arrays, whole_rows=whole_rows)

    def _cut(self, arrays: dict[str, Array], *, whole_rows: bool) -> None:
        import dask.array as da

        n_lead = {name: array.ndim - 1 - (name == "X") for name, array in arrays.items()}
        batch = broadcast_batches(
            {f"`{name}`": arrays[name].shape[:n] for name, n in n_lead.items()}
        )
        if whole_rows and arrays["y"].ndim == 1 and arrays["y"].numblocks[0] > 1:
            raise ValueError(
                "A loss, and clustered or Newey-West errors, need each problem's rows in one "
                "chunk, but they are in several. Call `.rechunk(-1)` on `y`."
            )
        if whole_rows or batch:
            n_rows = arrays["y"].shape[-1] if whole_rows else _FEWEST_ROWS
            arrays = {
                name: _with_rows(array, n_lead[name], n_rows) for name, array in arrays.items()
            }
        axes = {name: (*range(len(batch) - n, len(batch)), "rows") for name, n in n_lead.items()}
        axes["X"] += ("features",)
        pairs = itertools.chain.from_iterable((arrays[name], axes[name]) for name in arrays)
        chunks, aligned = da.core.unify_chunks(*pairs, warn=False)
        blocks = {name: array.to_delayed() for name, array in zip(arrays, aligned, strict=True)}
        edges = {key: [0, *itertools.accumulate(sizes)] for key, sizes in chunks.items()}

        def block(place: tuple[int, ...], run: int) -> _Block:
            position: dict[int | str, int] = {"rows": run, "features": 0}
            position.update(enumerate(place))
            parts = {
                name: grid[
                    tuple(
                        min(position[a], n - 1) for a, n in zip(axes[name], grid.shape, strict=True)
                    )
                ]
                for name, grid in blocks.items()
            }
            return _Block(
                parts, tuple(edges[key][position[key]] for key in (*range(len(batch)), "rows"))
            )

        places = list(
            itertools.product(*(np.flatnonzero(chunks[k]).tolist() for k in range(len(batch))))
        )
        self._batch = batch
        self._blocks = [
            [block(place, run) for run in range(len(chunks["rows"]))] for place in places
        ]
        self._boxes: list[Any] = [
            (*(slice(*edges[k][i : i + 2]) for k, i in enumerate(place)), ...) for place in places
        ]

    def factor(self, *, progress: bool = False) -> SufficientStats:
        """Compute the factor of all the rows."""
        from dask import delayed

        settings = delayed(self._options, traverse=False), self._backend
        leaves = [
            [delayed(_factor_partition)(b, *settings) for b in column] for column in self._blocks
        ]
        roots = [tree_reduce(column, delayed(merge_parts)) for column in leaves]
        parts = _compute(roots, [leaf for column in leaves for leaf in column], progress=progress)
        if parts[0] is None:
            raise NoGroupsError
        part = _joined(parts, self._boxes, self._batch)
        if part.groups is not None:
            with part.bk.scope():
                part = part.with_groups(all_labels(part.groups, part.groups, self._orders))
        return part._replace(**self._labels)

    def map_problems(
        self, function: Callable[[Problem, ModelOptions, Indices], Any], *, progress: bool
    ) -> tuple[Sequence[Any], list[Indices], dict[str, Any]]:
        """Call a function on each block of whole problems, with their numbers in the batch.

        Returns its results, those numbers, and the labels of the whole batch.
        """
        import dask

        if self._options.batch:
            raise ValueError("With a loss, Dask arrays take one ridge and one lasso at a time.")
        batch = (*self._batch, *np.shape(0 if self._groups is None else self._groups))
        numbers = [np.arange(math.prod(batch)).reshape(batch)[box].ravel() for box in self._boxes]
        given = (self._options, self._backend, self._groups), function
        settings = [dask.delayed(value, traverse=False) for value in given]
        tasks = [
            dask.delayed(_on_block)(block, *settings, ids)
            for (block,), ids in zip(self._blocks, numbers, strict=True)
        ]
        labels = {name: value for name, value in self._labels.items() if name != "options"}
        return _compute(tasks, tasks, progress=progress), numbers, labels | {"batch": batch}

    def score_products(
        self, solution: Solution, basis: Basis, groups: Any, errors: Errors, bk: Backend
    ) -> Any:
        """Read the rows again, for the middle of a sandwich."""
        import dask

        shape = (*self._batch, *np.shape(groups if groups is not None else 0))
        if solution.coef.shape[-1] != math.prod(shape):
            raise ValueError("A ridge leaves standard errors undefined. Leave `errors` unset.")
        numbers, solution = np.arange(math.prod(shape)).reshape(shape), moved(solution, bk, HOST)
        classes, roots = [numbers[box].ravel() for box in self._boxes], []
        for ids, column in zip(classes, self._blocks, strict=True):
            given = (self._options, self._backend, groups), pick(solution, ids, HOST), basis, errors
            settings = [dask.delayed(v, traverse=False) for v in (*given, self._labels["schema"])]
            leaves = (dask.delayed(_partition_products)(block, *settings) for block in column)
            roots.append(tree_reduce(leaves, dask.delayed(_added)))
        return moved(join_classes(dask.compute(*roots), classes, HOST), HOST, bk)
