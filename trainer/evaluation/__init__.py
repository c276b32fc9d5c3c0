"""Scoring models exactly, and choosing the best."""
