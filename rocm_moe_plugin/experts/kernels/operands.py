"""The ids and the weights of an expert layer, as its kernels take them.

A *pick* is one of a token's experts, numbered token * top_k + slot. A shared expert is one more
pick, whose local index follows the routed experts' and whose weights lie in tensors of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...kernels.operands import Zeros


class Ids(NamedTuple):
    """Each pick's id, and what makes it an index among this rank's experts."""

    ptr: tl.tensor
    map_ptr: tl.tensor  # or None
    map_length: tl.tensor
    num_experts: tl.tensor  # routed, on this rank
    shared_id: tl.tensor  # or None


class Stack(NamedTuple):
    """One projection's weights [E, N, K]. The shared expert has the same format and no bias."""

    ptr: tl.tensor
    scale_ptr: tl.tensor  # or None
    global_scale_ptr: tl.tensor  # or None
    zero_ptr: tl.tensor  # dense int32 [E, groups, N / 8], or None
    stride_expert: tl.tensor
    stride: tl.tensor  # None: four-bit rows are dense
    scale_stride_expert: tl.constexpr
    scale_stride_n: tl.constexpr
    scale_stride_k: tl.constexpr
    global_scales: tl.constexpr  # of a matrix: 1, or 2 for the halves of its rows
    bias_ptr: tl.tensor  # or None
    shared_ptr: tl.tensor = None
    shared_scale_ptr: tl.tensor = None
    shared_global_scale_ptr: tl.tensor = None
    shared_zero_ptr: tl.tensor = None
    shared_stride: tl.tensor = None  # None: the same as `stride`


@triton.jit
def local_experts(ids: Ids, picks: tl.tensor, num_picks: tl.tensor) -> tl.tensor:
    """Return each pick's expert on this rank, or -1 if it has none."""
    return local_index(ids, tl.load(ids.ptr + picks, mask=picks < num_picks, other=-1))


@triton.jit
def local_index(ids: Ids, given: tl.tensor) -> tl.tensor:
    """Return the index on this rank of the expert with each id, or -1."""
    if ids.map_ptr is None:
        local = given
    else:
        local = tl.load(ids.map_ptr + given, (given >= 0) & (given < ids.map_length), -1)
        if ids.shared_id is not None:
            local = tl.where(local < ids.num_experts, local, -1)
            local = tl.where(given == ids.shared_id, ids.num_experts, local)
    count = ids.num_experts if ids.shared_id is None else ids.num_experts + 1
    return tl.where((local >= 0) & (local < count), local, -1).to(tl.int32)


@triton.jit
def either(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return `tl.where` of integers. Triton 3.8 forgets their alignment through the real one."""
    return b + condition.to(tl.int32) * (a - b)


@triton.jit
def expert_start(
    expert: tl.tensor,  # a scalar or a tensor
    is_shared: tl.tensor,
    stack_ptr: tl.tensor,
    stride: tl.tensor,
    shared_ptr: tl.tensor,  # or None. If it is given, both pointers are 16-byte aligned
) -> tl.tensor:
    """Return where an expert's part of a stacked tensor starts."""
    offset = expert.to(tl.int64) * stride
    if shared_ptr is None:
        return stack_ptr + offset
    else:
        # AMD's compiler follows one base for a whole tensor of pointers, and assumes that offsets
        # from an argument stay within its tensor. So both are reached from a new base.
        UNIT: tl.constexpr = 128 // stack_ptr.dtype.element_ty.primitive_bitwidth
        stack, shared = stack_ptr.to(tl.int64), shared_ptr.to(tl.int64)
        base = tl.minimum(stack, shared)
        to_stack, to_shared = ((stack - base) >> 4) * UNIT, ((shared - base) >> 4) * UNIT
        base_ptr = tl.multiple_of(base.to(stack_ptr.dtype), 16)
        return base_ptr + either(is_shared, to_shared, to_stack + offset)


@triton.jit
def zero_points(
    w: Stack, expert: tl.tensor, is_shared: tl.tensor, N: tl.constexpr, GROUPS: tl.constexpr
) -> Zeros:
    """Return an expert's zero points."""
    WORDS: tl.constexpr = (N + 7) // 8
    start = expert_start(expert, is_shared, w.zero_ptr, GROUPS * WORDS, w.shared_zero_ptr)
    return Zeros(start, WORDS, 0, 1)


@triton.jit
def global_scale(w: Stack, expert: tl.tensor, is_shared: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Return the number that multiplies one half, 0 or 1, of the rows of an expert's weight."""
    index = half * (w.global_scales - 1)
    if w.shared_ptr is None:
        return tl.load(w.global_scale_ptr + (expert * w.global_scales + index))
    else:
        routed = w.global_scale_ptr + (tl.where(is_shared, 0, expert) * w.global_scales + index)
        return tl.where(is_shared, tl.load(w.shared_global_scale_ptr + index), tl.load(routed))
