"""The shape of a batch, to which the leading axes of all arguments broadcast."""

from typing import Any

import numpy as np


def broadcast_batches(batches: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Return the shape of the batch, given the leading axes of each argument."""
    batched = {name: shape for name, shape in batches.items() if shape}
    if len(batched) < 2:
        return next(iter(batched.values()), ())
    try:
        return np.broadcast_shapes(*batched.values())
    except ValueError:
        found = " and ".join(f"{name} has {shape}" for name, shape in batched.items())
        raise ValueError(
            f"Leading axes are independent problems and must broadcast, but {found}. "
            "To pair each with each, add an axis of length 1, as in `a[:, None]`."
        ) from None


def flat_over(values: Any, batch: tuple[int, ...]) -> Any:
    """Flatten host values that broadcast to `batch`: (1 or B,). None stays None."""
    if values is None:
        return None
    return values.ravel() if values.size == 1 else np.broadcast_to(values, batch).flatten()
