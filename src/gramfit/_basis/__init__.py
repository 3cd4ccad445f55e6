"""Which terms a model has, how they are built, and how their Gram matrix repeats itself."""
