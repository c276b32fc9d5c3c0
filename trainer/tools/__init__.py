"""Running a task's steps for another purpose than training: bench, check, lr-find and explain. And diff."""
