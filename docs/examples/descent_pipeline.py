"""Split, normalize, descend, predict and score, for a line and then for a quadratic.

python descent_pipeline.py [CSV with x in its first column and y in its last] [--plot FILE]
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gramfit as gf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", help="the default is generated data")
parser.add_argument("--plot", help="save pictures here")
arguments = parser.parse_args()

if arguments.csv:
    table = pd.read_csv(arguments.csv)
else:
    rng = np.random.default_rng(0)
    radius = rng.uniform(0, 10, 300)
    table = pd.DataFrame({"radius": radius, "area": np.pi * radius**2 + rng.normal(0, 10, 300)})

x, y = table.iloc[:, 0], table.iloc[:, -1]
x_train, x_test, y_train, y_test = gf.split_data(x, y, test_size=0.3, seed=100)

for degree in (1, 2):
    # Test rows are scaled by the training rows' statistics, never by their own.
    scaler = gf.fit_scaler(gf.polynomial_features(x_train, degree), "z")
    train, test = (
        gf.add_intercept(scaler.transform(gf.polynomial_features(rows, degree)))
        for rows in (x_train, x_test)
    )
    start = np.zeros(degree + 1)
    beta, costs = gf.gradient_descent(train, y_train, start, alpha=0.01, num_iters=1500)
    pred = test @ beta
    print(f"degree {degree}: beta {beta.round(4)}")
    print(f"  cost {gf.compute_cost(train, y_train, start):.4f} -> {costs[-1]:.4f}")
    print(
        f"  test MSE {gf.mean_squared_error(y_test, pred):.4f}, R2 {gf.r2_score(y_test, pred):.4f}"
    )

if arguments.plot:
    # `fit` does all of the above in one call, and runs to convergence.
    model = gf.fit(x_train, y_train, degree=2, solver=gf.GradientDescent())
    figure, axes = plt.subplots(2, 2, figsize=(10, 8), layout="constrained")
    gf.plot.fitted_curve(model, x_train, y_train, x_test, y_test, ax=axes[0, 0])
    gf.plot.cost_history(costs, ax=axes[0, 1])
    gf.plot.residuals(y_test, pred, ax=axes[1, 0])
    gf.plot.predicted_vs_actual(y_test, pred, ax=axes[1, 1])
    figure.savefig(arguments.plot)
