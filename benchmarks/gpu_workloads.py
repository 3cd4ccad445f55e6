"""The GPU's jobs and peers. Data is a small sample repeated, so the sample's answer is exact."""

import gc
import time

import numpy as np

import gramfit as gf
from benchmarks import measure, peers
from benchmarks.measure import OURS, Work, best_time, duration


class Card:
    """The GPU, or in a rehearsal NumPy and CPU PyTorch standing in for it."""

    def __init__(self, rehearse):
        self.rehearse, self.backend = rehearse, "numpy" if rehearse else "cupy"
        self.xp = __import__(self.backend)
        self.torch_device = None
        if peers.installed("torch"):
            import torch

            self.torch_device = "cpu" if rehearse else "cuda" if torch.cuda.is_available() else None
        self.has_jax = peers.installed("jax") and (
            rehearse or peers.jax_in_float64().default_backend() == "gpu"
        )

    @property
    def name(self):
        if self.rehearse:
            return "A rehearsal on the CPU, which says nothing of a GPU"
        return self.xp.cuda.runtime.getDeviceProperties(self.xp.cuda.Device().id)["name"].decode()

    def repeated(self, array, times, xp=None):
        xp = xp or self.xp
        return xp.tile(xp.asarray(array), (2 if self.rehearse else times, *[1] * (array.ndim - 1)))

    def sample_size(self, size):
        return size // 20 if self.rehearse else size

    def free_memory(self):
        gc.collect()
        if not self.rehearse:
            self.xp.get_default_memory_pool().free_all_blocks()
        if self.torch_device == "cuda":
            __import__("torch").cuda.empty_cache()

    def extra_gigabytes(self, function):
        if self.rehearse:
            return measure.peak_megabytes(function) / 1e3
        self.free_memory()
        pool = self.xp.get_default_memory_pool()
        before = pool.total_bytes()
        function()
        return (pool.total_bytes() - before) / 1e9

    def limits(self):
        """Return the copy bandwidth, the float64 matrix rate and the pinned upload rate."""
        side = 500 if self.rehearse else 8192
        a, b = self.xp.ones((side, side)), self.xp.ones((side, side))
        copy = 2 * a.nbytes / best_time(lambda: self.xp.copyto(b, a))[1]
        rate = 2 * side**3 / best_time(lambda: a @ b)[1]
        if self.rehearse:
            return copy, rate, copy / 2
        pinned = __import__("cupyx").zeros_pinned(a.shape)
        return copy, rate, a.nbytes / best_time(lambda: a.set(pinned))[1]


def _fitted(X, y, degree, **options):
    model = gf.fit(X, y, degree, **options)
    return model.intercept, model.coef


def _joined(first, rest=None):
    return first if rest is None else np.concatenate([np.asarray(first)[..., None], rest], axis=-1)


def cuml_algorithm(terms, y, xp):
    """cuML's default steps: check, copy, centre, multiply, and invert by eigenvectors."""
    if not xp.isfinite(terms.sum()):
        raise ValueError("not finite")
    centred = xp.array(terms, order="F")
    # Means by a product, as a reduction over rows would handicap this peer on CuPy.
    means, y_mean = xp.ones(len(y)) @ centred / len(y), y.mean()
    centred -= means
    values, vectors = xp.linalg.eigh(centred.T @ centred)
    inverse = (vectors * xp.where(values > 1e-10, 1 / values, 0)) @ vectors.T
    coef = inverse @ (centred.T @ (y - y_mean))
    return y_mean - means @ coef, coef


def _table(card, n_rows, n_features, degree):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (card.sample_size(n_rows), n_features))
    design = gf.polynomial_features(X, degree, bias=True)
    y = design @ rng.normal(size=design.shape[1]) + rng.normal(0, 0.1, len(X))
    return X, y, np.linalg.lstsq(design, y)[0]


def polynomial(card):
    """The peers are handed the expanded matrix for free."""
    xp, (X, y, reference) = card.xp, _table(card, 50_000, 8, 4)
    on_host = [card.repeated(a, 100, np) for a in (X, y)]
    X, y = map(xp.asarray, on_host)
    design = gf.polynomial_features(X, 4, bias=True)
    others = {
        "bare solve(F.T @ F, F.T @ y)": lambda: xp.linalg.solve(design.T @ design, design.T @ y),
        "cuML's algorithm": lambda: cuml_algorithm(design[:, 1:], y, xp),
    }
    if card.torch_device:
        import torch

        A, b = (torch.as_tensor(a, device=card.torch_device) for a in (design, y[:, None]))
        others["torch.linalg.lstsq"] = lambda: torch.linalg.lstsq(A, b, driver="gels").solution[
            :, 0
        ]
    if peers.installed("cuml"):
        from cuml import LinearRegression

        def cuml():
            regression = LinearRegression().fit(design[:, 1:], y)
            return xp.asarray(regression.intercept_), regression.coef_

        others["cuML"] = cuml
    others["gramfit on NumPy"] = lambda: _fitted(*on_host, 4)
    others["cupy.linalg.lstsq"] = lambda: xp.linalg.lstsq(design, y, rcond=None)[0]
    label = f"fit {len(y):,} × 8, degree 4"
    targets = {"torch.linalg.lstsq": 5, "cuML's algorithm": 2, "bare solve(F.T @ F, F.T @ y)": 1}
    return Work(label, len(y), reference, lambda: _fitted(X, y, 4), others, _joined), targets


def cubics(card):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (card.sample_size(2000), 64, 1))
    y = np.sin(3 * X[..., 0]) + rng.normal(0, 0.1, X.shape[:2])
    reference = np.stack([np.polyfit(a[:, 0], b, 3)[::-1] for a, b in zip(X, y, strict=True)])
    X, y = (card.repeated(a, 1000) for a in (X, y))
    others = {"CuPy batched solve": lambda: peers.batched_solve(X, y, 3, card.xp)}
    if card.has_jax:
        others |= peers.batched_jax(gf.to_numpy(X), gf.to_numpy(y), 3)
    if card.torch_device:
        others |= peers.batched_torch(X, y, 3, card.torch_device)
    work = Work(
        f"{len(y):,} cubics of 64 points",
        y.size,
        reference,
        lambda: _fitted(X, y, 3),
        others,
        lambda *parts: _joined(*parts)[-len(reference) :],
    )
    return work, dict.fromkeys(others, 2)


def descent(card):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n := card.sample_size(40), 1000, 16)), rng.normal(size=(n, 1000))
    reference = np.concatenate(peers.descent_loop(X, y, np.zeros((n, 16)), 0.01, 1500), axis=-1)
    X, y = (card.repeated(a, 250) for a in (X, y))
    start, others = card.xp.zeros((len(y), 16)), {}
    if card.torch_device:
        import torch

        tensors = [torch.as_tensor(a, device=card.torch_device) for a in (X, y, start)]
        others["torch loop"] = lambda: peers.descent_loop(*tensors, 0.01, 1500, torch)
    work = Work(
        f"1,500 descent steps, {len(y):,} problems of 1,000 × 16",
        y.size,
        reference,
        lambda: gf.gradient_descent(X, y, start, 0.01, 1500),
        others,
        lambda beta, costs: np.concatenate([beta[-n:], costs[-n:]], axis=-1),
    )
    return work, {"torch loop": 10}


def normalization(card):
    sample = np.random.default_rng(0).normal(5, 2, (card.sample_size(50_000), 32))
    X = card.repeated(sample, 1000)
    reference = (sample - sample.mean(0)) / sample.std(0) * np.sqrt(1 - 1 / len(X))
    work = Work(
        f"normalize_z {len(X):,} × 32",
        len(X),
        reference,
        lambda: gf.normalize_z(X)[-len(sample) :].copy(),
        {"plain CuPy": lambda: peers.normalize_plainly(X, "z")[-len(sample) :].copy()},
        bytes=3 * X.nbytes,
    )
    return work, {"plain CuPy": 2}


def from_host(card):
    X, y, reference = _table(card, 50_000, 16, 1)
    X, y = (card.repeated(a, 1000, np) for a in (X, y))
    work = Work(
        f"fit {len(y):,} × 16 from the host",
        len(y),
        reference,
        lambda: _fitted(X, y, 1, backend=card.backend),
        {"gramfit on NumPy": lambda: _fitted(X, y, 1)},
        _joined,
        bytes=X.nbytes + y.nbytes,
    )
    return work, {}


def _race(card, job, rates, deadline):
    """Yield a table row for each contestant, and whether it counts as a failure."""
    work, targets = job(card)
    ours = np.nan
    for name, function in work.contestants.items():
        card.free_memory()
        if time.monotonic() > deadline:
            yield [work.label, name, "out of time", "", "", ""], name == OURS
            continue
        try:
            answer, seconds = best_time(function, budget=0.5)
            error, answer = work.verify(name, answer), None
        except Exception as failure:
            # A peer may run out of memory. In a rehearsal, though, its code is what is on trial.
            yield (
                [work.label, name, f"failed: {failure!r:.70}", "", "", ""],
                name == OURS or card.rehearse,
            )
            continue
        if name == OURS:
            ours, note = seconds, f"{card.extra_gigabytes(function):.2f} GB extra"
            if job in rates:
                what, rate, wanted = rates[job]
                note += (
                    f"; {work.bytes / seconds / rate:.0%} of the {what} rate, target {wanted:.0%}"
                )
        else:
            note = f"target {targets[name]}x" if name in targets else ""
        yield (
            [work.label, name, duration(seconds), f"{error:.0e}", f"{seconds / ours:.3g}x", note],
            False,
        )


def report(card, deadline):
    """Run the jobs, write the table as it grows, and tell whether all our answers were right."""
    copy, rate, upload = card.limits()
    title = f"{card.name}: copy {copy / 1e9:.0f} GB/s, "
    title += f"float64 {rate / 1e12:.2f} Tflop/s, upload {upload / 1e9:.0f} GB/s"
    rates = {normalization: ("copy", copy, 0.6), from_host: ("upload", upload, 0.7)}
    header, rows, failed = ["Work", "By", "Time", "Error", "Over ours", "Note"], [], False
    for job in (normalization, descent, from_host, cubics, polynomial):
        card.free_memory()
        # The margin lets the slowest peer finish.
        for row, failure in _race(card, job, rates, deadline - 40):
            rows.append(row)
            failed |= failure
            text = f"{title}\n\n{measure.table(header, rows)}"
            path = measure.save("gpu-rehearsal.md" if card.rehearse else "gpu.md", text)
    print(f"{text}\n\nWritten to {path}")
    return not failed
