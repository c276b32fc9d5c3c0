"""Subclasses of the Trainer that ship with it."""
