"""`trainer check`: a few steps of a task, run several ways and compared."""
