"""A run's output: the console, log files, trackers and the report page."""
