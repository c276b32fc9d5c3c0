"""What a run says: the console, its log files, trackers and the report page."""
