"""Compiled kernels, derived from the Array API source.

`tracer.py` runs a function on one row of one problem, whose values are the symbols of `graph.py`.
`program.py` orders what it computed. The `cpu` folder prints that as LLVM IR, and `cuda` as CUDA C.
`launch.py` decides whether to compile a call, and runs it.
"""
