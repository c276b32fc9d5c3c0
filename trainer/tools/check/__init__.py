"""Testing that a task keeps the promises, such as an exact resume."""
