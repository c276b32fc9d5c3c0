"""Seeds derived from the position in the run, so that no generator's state needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on every part of the key, and on nothing else."""
    text = "/".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def seed_generators(seed: int, device: torch.device = CPU) -> None:
    """Seed the global generators of `random`, numpy, torch and the device."""
    random.seed(seed)
    np.random.seed(seed >> 31)  # torch runs the same algorithm on the low bits: equal seeds would correlate.
    # `torch.manual_seed` visits every backend, at some hundred times the cost of these two.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def keep_generators(device: torch.device) -> Iterator[None]:
    """Restore the global generators' states after the block, so that our seeding never affects the caller."""
    python_state, numpy_state, cpu_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    device_state = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(cpu_state)
        if device_state is not None:
            torch.get_device_module(device).set_rng_state(device_state, device)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with keep_generators(device):
        seed_generators(seed, device)
        yield
