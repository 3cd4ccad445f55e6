"""Every public job through every way in, on shapes drawn afresh, beside the machine's floor.

python -m benchmarks.sweep [--seed N] [--only WORD]
"""

import argparse
from functools import partial

import numpy as np

from benchmarks import measure, peers
from benchmarks import workloads as w
from benchmarks.measure import OURS, best_time, duration

# Roughly the number of values that a job touches.
SIZES = {"tiny": 3e2, "middling": 3e5, "large": 3e7}


def machine_limits():
    """Return the float64 matrix rate in flop/s, and the bandwidth of a read in bytes/s."""
    square, tall = np.ones((3000, 3000)), np.ones((20_000, 4000))
    rate = 2 * 3000**3 / best_time(lambda: square @ square)[1]
    return rate, tall.nbytes / best_time(lambda: tall @ tall[0])[1]


def jobs(rng):
    def between(low, high):
        return int(rng.integers(low, high + 1))

    backends = [name for name in ("torch", "jax") if peers.installed(name)]
    forms = [{}, {"order": "F"}, {"dtype": np.float32}, *({"way": name} for name in backends)]
    for size, values in SIZES.items():
        tiny = size == "tiny"

        def rows(width, least=20, values=values):
            return max(least, int(values * rng.uniform(0.6, 1.4) / width))

        for form in [*forms, *({"way": way} for way in ("frame", "stream", "estimator"))]:
            n_features = between(1, 4) if tiny else round(np.exp(rng.uniform(1, 5)))
            yield (
                "fit",
                partial(w.single_fit, rows(n_features, 3 * n_features + 20), n_features, 1, **form),
            )
            n_features, degree = (
                (between(1, 2), 2) if tiny else (f := between(1, 9), between(2, 4 + 4 // f))
            )
            yield (
                "fit",
                partial(
                    w.single_fit,
                    rows(3 * n_features**2, 30 if tiny else 3000),
                    n_features,
                    degree,
                    **form,
                ),
            )
        for form in forms:
            n_features, degree = between(2, 7), between(1, 3)
            width = n_features ** (1 + degree // 2)
            yield "predict", partial(w.prediction, rows(width), n_features, degree, **form)
            yield "features", partial(w.expansion, rows(2 * width), n_features, degree + 1, **form)
            n_features, method = between(2, 10 if tiny else 80), rng.choice(["z", "minmax"])
            yield (
                "normalize",
                partial(w.normalization, rows(n_features), n_features, method, **form),
            )
            if "order" not in form:
                name = rng.choice(
                    [
                        "mean_squared_error",
                        "root_mean_squared_error",
                        "mean_absolute_error",
                        "r2_score",
                    ]
                )
                yield "metric", partial(w.metric, rows(2), name, **form)
                n_rows, shape = (
                    between(20, 300),
                    [(1, between(1, 5)), (between(2, 9), 1)][between(0, 1)],
                )
                yield (
                    "batch",
                    partial(w.batch_fit, rows(3 * n_rows * shape[0], 3), n_rows, *shape, **form),
                )
        n_times = between(30, 400)
        for gaps in (0, 0.1):
            yield (
                "cube",
                partial(w.cube_fit, n_times, int(rows(4 * n_times, 4) ** 0.5), between(1, 3), gaps),
            )
        n_rows = rows(15, 100)
        yield (
            "groups",
            partial(w.grouped_fit, n_rows, max(2, n_rows // between(30, 500)), between(1, 2)),
        )
        yield "split", partial(w.split, rows(10), between(2, 20))
        yield (
            "descent",
            partial(
                w.full_batch_descent, rows(300), between(2, 10 if tiny else 40), between(200, 1000)
            ),
        )
        yield "validate", partial(w.cross_validation, rows(300, 200), between(2, 4), between(2, 4))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=int(np.random.default_rng().integers(10**6)))
    parser.add_argument("--only", help="one kind of job, such as fit, batch or predict")
    arguments = parser.parse_args()
    rate, bandwidth = machine_limits()
    title = f"{measure.machine()}\n"
    title += f"{rate / 1e9:.0f} Gflop/s, {bandwidth / 1e9:.0f} GB/s, seed {arguments.seed}"
    print(title)

    lines = []
    for kind, build in jobs(np.random.default_rng(arguments.seed)):
        if arguments.only in (None, kind):
            work = build()
            timings = measure.race(work, budget=0.2)
            ours, (name, peer) = timings[OURS], measure.fastest(timings, work.peers)
            floor = max(work.flops / rate, work.bytes / bandwidth)
            ratio = peer.seconds / ours.seconds
            lines.append(
                (
                    ratio,
                    [
                        work.label,
                        duration(ours.seconds),
                        f"{ours.error:.0e}",
                        name,
                        f"{ratio:.2f}x",
                        duration(floor),
                    ],
                )
            )
            print(*lines[-1][1], sep="  ", flush=True)
    header = ["Work, worst first", "gramfit", "Error", "Fastest peer", "Ratio", "Floor"]
    text = f"{title}\n\n{measure.table(header, [line for _, line in sorted(lines)])}"
    print(f"\nWritten to {measure.save('sweep.md', text)}")


if __name__ == "__main__":
    main()
