"""Running a small step on the host, where a GPU would spend all its time on launches."""

import functools
import math
from collections.abc import Callable
from typing import Any

from gramfit._devices import HOST, Backend
from gramfit._passes.records import map_fields
from gramfit._passes.rows import Rows


def backend_of_call(args: tuple[Any, ...], settings: dict[str, Any]) -> Backend:
    """Return the backend of a step, which has the keyword `bk` or else has `Rows` first."""
    bk: Backend = settings["bk"] if "bk" in settings else args[0].bk
    return bk


def _count_values(arg: Any) -> float:
    if isinstance(arg, Rows):
        return 0 if arg.n_problems == 1 and arg.subsets is None else math.inf
    if isinstance(arg, tuple):
        return sum(map(_count_values, arg))
    return math.prod(getattr(arg, "shape", ()))


def hosted[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Mark a step of many small operations, which NumPy runs if its arguments are small.

    Records of arrays go by position, and are copied. So do `Rows` that it reads only a sample of.
    Keyword arguments stay as they are.
    """

    @functools.wraps(function)
    def run(*args: Any, **settings: Any) -> Result:
        bk = backend_of_call(args, settings)
        if not bk.most_hosted or bk.tracks_gradient or _count_values(args) > bk.most_hosted:
            return function(*args, **settings)
        originals: dict[int, Any] = {}

        def downloaded(array: Any) -> Any:
            if not hasattr(array, "shape"):
                return array
            originals[id(copy := bk.to_numpy(array))] = array
            return copy

        given: Any = [
            arg._replace(bk=HOST) if isinstance(arg, Rows) else map_fields(downloaded, arg)
            for arg in args
        ]
        if "bk" in settings:
            settings["bk"] = HOST
        with HOST.scope():
            result = function(*given, **settings)
        return map_fields(
            lambda array: originals[id(array)] if id(array) in originals else bk.from_numpy(array),
            result,
        )

    return run
