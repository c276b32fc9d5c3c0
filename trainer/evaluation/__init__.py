"""Scoring a set exactly: the evaluator, a classifier's metrics and predictions, and metric objects."""
