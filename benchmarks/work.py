"""What a workload is given, and what it returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

import gramfit as gf
from benchmarks.devices import Device, cpu, installed

OURS = "gramfit"


class Skipped(Exception):
    """Why a workload cannot run. In place of a contestant, why that one is left out."""


@dataclass(frozen=True)
class Extrapolated:
    """A peer's loop over some of the problems, whose time is multiplied up to all of them."""

    loop: Callable
    factor: float

    def __call__(self):
        return self.loop()


def require(package):
    if not installed(package):
        raise Skipped(f"{package} is not installed")


@dataclass(frozen=True)
class Shape:
    rows: int
    features: int = 1
    degree: int = 1
    batch: int | None = None

    @property
    def all_rows(self):
        return self.rows * (self.batch or 1)

    @property
    def terms(self):
        """The number of coefficients, with the intercept."""
        return math.comb(self.features + self.degree, self.degree)

    def shrunk(self, factor):
        """Divide the problems, or else the rows. Very many features are divided too."""
        own = replace(self, features=min(self.features, max(100, self.features // factor)))
        if self.batch:
            return replace(own, batch=min(self.batch, max(4, self.batch // factor)))
        return replace(own, rows=min(self.rows, max(2000, self.rows // factor)))

    def __str__(self):
        table = f"{self.rows:,} × {self.features:,}"
        return f"{self.batch:,} problems of {table}" if (self.batch or 1) > 1 else table


@dataclass(frozen=True)
class Setting:
    ways: tuple[str, ...] = ("numpy",)
    """How gramfit gets the data: on a backend, or for a fit also as "frame", "stream",
    "estimator" or "BACKEND from the host". Ratios are over the first."""
    data: str = "independent"
    dtype: str = "float64"
    order: str = "C"
    cpu_peers: bool = True
    card: Device | None = None
    """Where the GPU's peers run. In a rehearsal it is the CPU."""

    @property
    def devices(self):
        return [cpu()] * self.cpu_peers + [self.card] * bool(self.card)

    def describe(self, what):
        usual, notes = Setting(), [what]
        notes += [self.data] * (self.data != usual.data)
        notes += [self.dtype] * (self.dtype != usual.dtype)
        notes += ["F order"] * (self.order == "F")
        notes += [self.ways[0]] * (len(self.ways) == 1 and self.ways != usual.ways)
        return ", ".join(notes)

    def ours(self, prepare):
        """Name gramfit's contestants. `prepare(way)` moves the data, and returns the call."""
        return {f"{OURS} on {way}": prepare(way) for way in self.ways}

    def tolerance(self, in_float64, in_float32=2e-7):
        return in_float64 if self.dtype == "float64" else in_float32


@dataclass
class Work:
    """One job, and everyone who does it."""

    label: str
    reference: np.ndarray
    ours: dict[str, Callable]
    peers: dict[str, Callable | Skipped]
    read: Callable = gf.to_numpy
    """Turns any contestant's answer into the form of `reference`. It is not timed."""
    tolerance: float = 1e-9
    peer_tolerance: float = 0.05
    """A peer may be less exact, but must do the same job."""
    flops: float = 0
    """The least arithmetic that the job needs."""
    bytes: float = 0
    """The least memory traffic that it needs."""
    also: dict[str, Callable | Skipped] = field(default_factory=dict)
    """Shown beside the others, but not counted as the fastest peer."""

    def take_contestants(self):
        """Yield each one and let go of it, so that its copy of the data leaves the device."""
        for contestants in (self.ours, self.peers, self.also):
            for name in list(contestants):
                yield name, contestants.pop(name)
