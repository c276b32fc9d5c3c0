"""Five published methods, written with the public API alone."""
