"""numpy's private names."""

from typing import Any

import numpy as np


def bit_generator(generator: np.random.Generator | np.random.RandomState) -> Any:
    """Only a Generator gives its own in public."""
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator
