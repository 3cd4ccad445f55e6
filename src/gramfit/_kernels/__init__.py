"""Array kernels on one block. They check nothing and know no backend by name."""
