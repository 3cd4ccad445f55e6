"""Fit a line by the closed form, and report its RMSE.

python closed_form_line.py [CSV --x COLUMN --y COLUMN] [--plot FILE]
"""

import numpy as np
import pandas as pd
from lesson_data import read_arguments

import gramfit as gf

rng = np.random.default_rng(0)
hours = pd.Series(rng.uniform(1, 10, 50), name="hours")
score = (5 + 9 * hours + rng.normal(0, 5, 50)).rename("score")
x, y, picture = read_arguments(__doc__, generated=(hours, score))

x_train, x_test, y_train, y_test = gf.split_data(x, y, test_size=0.4, shuffle=False)

b0, b1 = gf.coefficients(x_train, y_train)  # b1 = Sxy / Sxx, b0 = mean(y) - b1 mean(x)
print(f"{y.name} = {b0:.4f} + {b1:.4f} * {x.name}")
print(f"train RMSE {gf.root_mean_squared_error(y_train, b0 + b1 * x_train):.4f}")
print(f"test RMSE {gf.root_mean_squared_error(y_test, b0 + b1 * x_test):.4f}")

if picture:
    ax = gf.plot.fitted_curve(gf.fit(x_train, y_train), x_train, y_train, x_test, y_test)
    ax.figure.savefig(picture)
