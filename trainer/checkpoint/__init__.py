"""Checkpoints as safetensors and JSON."""
