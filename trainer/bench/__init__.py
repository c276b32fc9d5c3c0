"""Timing the real Trainer."""
