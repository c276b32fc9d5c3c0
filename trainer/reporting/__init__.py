"""What a run says: the console, log.txt and metrics.jsonl."""
