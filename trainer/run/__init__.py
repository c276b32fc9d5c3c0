"""A run on disk: its folder, its checkpoints, resuming it, and stopping it."""
