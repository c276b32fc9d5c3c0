"""What the Trainer does with a task: building it, the training loop, resuming and scoring."""
