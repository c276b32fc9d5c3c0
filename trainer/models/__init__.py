"""What is done to a task's models: placing, precision, compiling, buffers and the EMA."""
