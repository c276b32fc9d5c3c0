"""A run: its folder, what it may be resumed with, and when it is saved or stopped."""
