"""Image classification, and everything that knows about images."""
