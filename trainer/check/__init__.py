"""A few steps of a task, run several ways and compared."""
