"""The fitted model.

`fitted.py` is its state. `model.py` is the public class, whose members are in `results.py`,
`statistics.py` and `predictor.py`. Those only name and shape what the other files compute:
`inference.py` and `wald.py` of the coefficients, and `curves.py` of the rows that
`prediction.py` reads.
"""
