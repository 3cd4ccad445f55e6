"""Split, normalize, descend, predict and score, for a line and then for a quadratic.

python descent_pipeline.py [CSV --x COLUMN --y COLUMN] [--plot FILE]
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from lesson_data import read_arguments

import gramfit as gf

rng = np.random.default_rng(0)
radius = pd.Series(rng.uniform(0, 10, 300), name="radius")
area = (np.pi * radius**2 + rng.normal(0, 10, 300)).rename("area")
x, y, picture = read_arguments(__doc__, generated=(radius, area))

x_train, x_test, y_train, y_test = gf.split_data(x, y, test_size=0.3, seed=100)

# All rows are scaled by the training rows' statistics, never by their own.
x_scaler = gf.fit_scaler(x_train.to_numpy(), "z")


def powers(x, degree):
    """Centre x first. Otherwise its powers are nearly parallel, and descent crawls."""
    return gf.polynomial_features(x_scaler.transform(np.asarray(x)), degree)


def design(x, degree):
    """Return a column of ones and the standardized powers."""
    scaler = gf.fit_scaler(powers(x_train, degree), "z")
    return gf.add_intercept(scaler.transform(powers(x, degree)))


for degree in (1, 2):
    train, start = design(x_train, degree), np.zeros(degree + 1)
    beta, costs = gf.gradient_descent(train, y_train, start, alpha=0.1, num_iters=1500)
    exact, pred = gf.normal_equation(train, y_train), design(x_test, degree) @ beta
    converged = np.linalg.norm(beta - exact) <= 1e-4 * np.linalg.norm(exact)
    print(f"degree {degree}: beta {beta.round(4)}")
    print("  converged" if converged else f"  NOT converged: the least cost is at {exact.round(4)}")
    print(f"  cost {gf.compute_cost(train, y_train, start):.4f} -> {costs[-1]:.4f}")
    print(
        f"  test MSE {gf.mean_squared_error(y_test, pred):.4f}, R2 {gf.r2_score(y_test, pred):.4f}"
    )

if picture:
    figure, axes = plt.subplots(2, 2, figsize=(10, 8), layout="constrained")
    grid, ax = np.linspace(x.min(), x.max(), 400), axes[0, 0]
    ax.plot(x_train, y_train, ".", label="train")
    ax.plot(x_test, y_test, ".", label="test")
    ax.plot(grid, design(grid, 2) @ beta, "k", label="degree 2, by descent")
    ax.set_xlabel(x.name, parse_math=False)
    ax.set_ylabel(y.name, parse_math=False)
    ax.legend()
    gf.plot.cost_history(costs, ax=axes[0, 1])
    gf.plot.residuals(y_test, pred, ax=axes[1, 0])
    gf.plot.predicted_vs_actual(y_test, pred, ax=axes[1, 1])
    figure.savefig(picture)
