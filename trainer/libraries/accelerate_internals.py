"""Accelerate's private names."""

from typing import Any

from accelerate.state import AcceleratorState


def process_state() -> dict[str, Any]:
    """The dict that every `AcceleratorState` shares. Accelerate can empty it, and has no way to put it back."""
    return AcceleratorState._shared_state
