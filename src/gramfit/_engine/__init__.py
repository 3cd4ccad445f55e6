"""From rows to solutions: blocks, summaries, and the solvers that read them."""
