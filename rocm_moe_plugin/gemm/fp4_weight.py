"""The released home of these names, by which older pickles find them."""

from ..formats.fp4 import Fp4Weight, prepare_fp4_weight

__all__ = ["Fp4Weight", "prepare_fp4_weight"]
