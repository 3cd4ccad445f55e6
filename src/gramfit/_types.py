"""Type aliases shared by every layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = Any
"""An array of any supported library. Docstrings give the shapes."""

type Data = Any
"""What users pass as data: an array, a nested list, a data frame or a series."""

type Indices = NDArray[np.intp]
"""Positions, held on the host."""

type Selection = range | Indices
"""Some of the problems in a batch. A range is read as a view, with no copy."""
