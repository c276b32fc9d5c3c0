"""Where a loader's samples come from."""
