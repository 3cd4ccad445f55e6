"""Each job, defined once: a function of a `Shape` and a `Setting` that returns a `Work`."""
