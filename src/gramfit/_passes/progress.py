"""A progress bar that counts rows as they are read."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Progress:
    """One bar for a whole call. Its total grows when some problems need another pass."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar
        self._lock = threading.Lock()
        self._announced = 0

    def expect(self, n_rows: int) -> None:
        """Announce rows that are about to be read."""
        with self._lock:
            self._announced += n_rows
            self._bar.total = max(self._bar.total, self._announced)

    def advance(self, n_rows: int) -> None:
        """Count rows that were read."""
        with self._lock:
            self._bar.update(n_rows)


@contextmanager
def progress_bar(wanted: bool, total: int, unit: str = "rows") -> Iterator[Progress | None]:
    """Show a bar while the block runs, if one is wanted."""
    if not wanted:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=f" {unit}", unit_scale=total > 9999, desc="gramfit") as bar:
        yield Progress(bar)
