"""The fitted model: its results, its inference, its report and its file."""
