"""The released home of these names, which `formats.fp8` defines."""

from ..formats.fp8 import FP8_LIMITS, SCALE_DTYPES, convert_fp8, scale_to_fp32

__all__ = ["FP8_LIMITS", "SCALE_DTYPES", "convert_fp8", "scale_to_fp32"]
