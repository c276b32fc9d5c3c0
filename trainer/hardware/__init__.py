"""Putting a run on its device."""
