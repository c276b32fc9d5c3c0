"""Weights in, from our files and from others, and weights out."""
