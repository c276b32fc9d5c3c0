"""Timing a task, and saying what limits it."""
