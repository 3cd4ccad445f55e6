"""Programs as CUDA C. Only numbers and our own names enter the source."""
