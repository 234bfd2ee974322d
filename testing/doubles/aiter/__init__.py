"""A strict test double of aiter. It is not aiter, and proves nothing about an AMD GPU.

It computes in torch, with the quirks of aiter at commit e4048607a5: silently wrong where aiter
is, and raising `Abort` where aiter would end the process. `AITER_DOUBLE` holds its settings as
JSON: `gfx`, `cus`, and `wrong_from_m` to miscompile the GEMM named by `wrong_layout` from that M
up. These make the fault harder to find:

- `wrong_rows`: only these rows are wrong.
- `wrong_instance`: only the "padded" instance is wrong, or only the one for "whole" tiles.
- `wrong_up_to_m`: larger batches are right.
- `flicker`: the fault is one bit, in every third launch.

`built` lists the CK kernels that can be called by name. MXFP4 experts that choose by batch size
keep 16-bit activations below `mx_bf16_below` tokens. `mx_misreads` has MX experts take their
"rows" or their "scales" to be in the other gate mode's order, as another release might.
"""

from . import dtypes
from .double import Abort, calls
from .fused_moe import ActivationType
from .gemm import (
    gemm_a8w8_blockscale,
    gemm_a8w8_blockscale_bpreshuffle,
    gemm_a8w8_blockscale_bpreshuffle_asm,
    gemm_a8w8_blockscale_bpreshuffle_ck,
)
from .quant import QuantType, get_hip_quant
from .topk import biased_grouped_topk, topk_gating, topk_gating_fwd

__all__ = [
    "Abort",
    "ActivationType",
    "QuantType",
    "biased_grouped_topk",
    "calls",
    "dtypes",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_bpreshuffle",
    "gemm_a8w8_blockscale_bpreshuffle_asm",
    "gemm_a8w8_blockscale_bpreshuffle_ck",
    "get_hip_quant",
    "topk_gating",
    "topk_gating_fwd",
]
