"""The private names of safetensors."""

from safetensors.torch import _TYPES

DTYPES = _TYPES
"""By their names in a file's header. The public readers give a dtype only with the tensor's values."""
