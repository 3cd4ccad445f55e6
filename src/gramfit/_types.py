"""Type aliases shared by every layer."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""An array of any supported library. Docstrings give the shapes."""

Data: TypeAlias = Any
"""What users pass as data: an array, a nested list, a data frame or a series."""

Indices: TypeAlias = NDArray[np.intp]
"""Positions, held on the host."""

Selection: TypeAlias = range | Indices
"""Some of the problems in a batch. A range is read as a view, with no copy."""
