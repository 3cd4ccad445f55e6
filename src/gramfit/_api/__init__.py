"""The public functions. Each checks its arguments, then hands rows to the engine."""
