"""Images resized once and stored for fast reading."""
