"""Fused kernels, derived from the Array API source.

`tracer.py` runs a function on one row of one problem, whose values are the symbols of `graph.py`.
`program.py` orders what it computed, `cuda.py` or `python.py` prints that, and `launch.py` runs it.
"""
