"""Configs, and the recipes and flags that fill them."""
