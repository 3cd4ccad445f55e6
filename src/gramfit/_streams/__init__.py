"""Rows that arrive in parts: summaries with their labels, and Dask partitions."""
