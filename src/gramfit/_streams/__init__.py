"""Rows that arrive in parts: factors with their labels, and Dask partitions."""
