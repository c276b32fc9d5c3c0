"""`trainer bench`: timing the real Trainer."""
