"""The grouped GEMM for JAX. It needs no torch."""

from .api import ragged_dot

__all__ = ["ragged_dot"]
