"""Running a job's contestants in turn, and checking their answers."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

import gramfit as gf
from benchmarks import measure
from benchmarks.work import OURS, Extrapolated, Setting, Shape, Skipped


@dataclass(frozen=True)
class Job:
    """A workload at one size, with its targets. A ratio is a peer's time over ours."""

    name: str
    workload: Callable
    shape: Shape
    target: float | None = None
    """The least ratio for the fastest peer."""
    setting: Setting = field(default_factory=Setting)
    peer_targets: dict[str, float] = field(default_factory=dict)
    """The least ratio for each peer whose name starts so."""
    rate_target: tuple[str, float] | None = None
    """One of the device's rates, and the share of it to reach."""
    megabytes_target: float | None = None
    can_shrink: bool = True

    def shrunk(self, factor):
        return replace(self, shape=self.shape.shrunk(factor)) if self.can_shrink else self


@dataclass
class Timing:
    seconds: float | None = None
    error: float | None = None
    megabytes: float | None = None
    note: str = ""
    failed: bool = False


@dataclass
class Result:
    job: Job
    label: str
    timings: dict[str, Timing]
    peers: tuple[str, ...] = ()
    flops: float = 0
    bytes: float = 0

    @property
    def ours(self):
        """The first of gramfit's timings, which every ratio is over."""
        return next(iter(self.timings.values()))

    @property
    def fastest_peer(self):
        right = [
            n for n, t in self.timings.items() if n in self.peers and t.seconds and not t.failed
        ]
        return min(right, key=lambda name: self.timings[name].seconds, default=None)

    def ratio(self, name):
        """Return how many times faster gramfit is, so that above 1 it wins.

        A peer is compared with gramfit's first way. Each of our ways meets the fastest peer.
        """
        if name and name.startswith(OURS):
            ours, peer = self.timings[name], self.timings.get(self.fastest_peer)
        else:
            ours, peer = self.ours, self.timings.get(name)
        return peer.seconds / ours.seconds if peer and peer.seconds and ours.seconds else None

    def failures(self, *, of_peers=False):
        return [
            f"{name} on {self.label}: {timing.note}"
            for name, timing in self.timings.items()
            if timing.failed and (of_peers or name.startswith(OURS))
        ]


def _run(work, name, function, timer, *, times_first_call):
    is_ours = name.startswith(OURS)
    measure.empty_gpu_pools()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", gf.FitWarning)
        first = measure.best_time(function, 0)[1] if is_ours and times_first_call else None
        answer, seconds = timer(function)
        found, answer = work.read(answer), None
        error = float(np.abs(found - work.reference).max() / (np.abs(work.reference).max() or 1))
        megabytes = measure.peak_megabytes(function) if is_ours or seconds < 1.5 else None
    allowed = work.tolerance if is_ours else work.peer_tolerance
    failed = not error <= allowed
    notes = [f"WRONG: the error is over {allowed:.0e}"] * failed
    notes += [f"first call {first:.2f} s"] if first else []
    if isinstance(function, Extrapolated):
        seconds, megabytes = seconds * function.factor, None
        notes.append(f"timed on 1 problem in {function.factor:.0f}")
    notes += ["gave a FitWarning"] * any(w.category is gf.FitWarning for w in caught)
    return Timing(seconds, error, megabytes, "; ".join(notes), failed)


def race(job, budget=0.5, deadline=math.inf, our_timer=None, on_row=lambda result: None):
    """Time every contestant. `our_timer` stands in for `best_time` on the first of them.

    `on_row` gets the result so far, after each contestant.
    """

    def unrun(note, failed):
        return Result(job, job.name, {OURS: Timing(note=note, failed=failed)})

    def timer(function):
        return measure.best_time(function, budget)

    if time.monotonic() > deadline:
        return unrun("not run: out of time", True)
    measure.empty_gpu_pools()
    try:
        work = job.workload(job.shape, job.setting)
    except Skipped as reason:
        return unrun(f"skipped: {reason}", False)
    except MemoryError as error:
        return unrun(f"not run: {error}", True)

    timings, peers = {}, tuple(work.peers)
    result = Result(job, work.label, timings, peers, work.flops, work.bytes)
    for name, function in work.take_contestants():
        if isinstance(function, Skipped):
            timings[name] = Timing(note=f"skipped: {function}")
        elif timings and time.monotonic() > deadline:
            timings[name] = Timing(note="not run: out of time")
        else:
            try:
                timings[name] = _run(
                    work,
                    name,
                    function,
                    (not timings and our_timer) or timer,
                    times_first_call=bool(budget),
                )
            except Exception as error:
                # One contestant that runs out of memory should not cost the rest of the table.
                reason = " ".join(f"{type(error).__name__}: {error}".split())
                timings[name] = Timing(note=f"FAILED: {reason:.200}", failed=True)
        on_row(result)
    return result
