"""The router in one launch: score, keep the best groups, pick k experts, weigh them.

A token's experts sit in the registers of one wave. Scores become unsigned *keys*, the smaller
the better, so that every pick is an integer minimum and no float, not even NaN, can upset one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..kernels.jit import jit_kernel

NAN_KEY = tl.constexpr(0xFFFFFFFE)  # after every number, -inf included
BARRED_KEY = tl.constexpr(0xFFFFFFFF)  # can never win: padding, a dropped group, already picked
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
NEG_INF = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


class Router(NamedTuple):
    """What routing reads and writes."""

    logits_ptr: tl.tensor
    bias_ptr: tl.tensor  # or None
    expert_scale_ptr: tl.tensor  # or None; a factor on each expert's renormalised weight
    weights_ptr: tl.tensor
    ids_ptr: tl.tensor
    token_stride: tl.tensor
    scale: tl.tensor
    shared_weight: tl.tensor


class RouterConstants(NamedTuple):
    """Kernels take these as the constexpr `R`."""

    PARTS: int  # a split-K gate leaves so many rows for each token, to be added here
    GROUPS: int
    GROUP_SIZE: int
    KEEP_GROUPS: int
    TOP_K: int
    SHARED: int  # columns after the picks, for the experts that follow the routed ones
    GATED: bool  # a row's last PARTS add up to a logit, whose sigmoid weighs those
    SCORING: str
    RENORMALIZE: bool
    ID_BITS: int
    BLOCK_GROUPS: int  # groups and their members are each padded to a power of two
    BLOCK_MEMBERS: int
    BLOCK_K: int


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    """Map fp32 to uint32 so that descending values give ascending keys."""
    bits = value.to(tl.int32, bitcast=True)
    key = (bits ^ (~(bits >> 31) & 0x7FFFFFFF)).to(tl.uint32, bitcast=True)
    return tl.where(value == value, key, NAN_KEY)


@triton.jit
def _finite(logit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(logit, -FLOAT_MAX), FLOAT_MAX)


@triton.jit
def _score(logit: tl.tensor, peak: tl.tensor, total: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """Score logits; NaN stays NaN. `peak` and `total` are softmax's row maximum and sum."""
    if SCORING == "sigmoid":
        score = 1.0 / (1.0 + tl.exp2(logit * -LOG2_E))
    else:
        x = _finite(logit)
        if SCORING == "softmax":
            score = tl.exp(x - peak) / total
        else:
            small = tl.exp(-tl.abs(x))
            rounded = (1.0 + small) - 1.0  # dividing by it undoes the rounding: log1p, portably
            log1p = tl.where(rounded == 0.0, small, tl.log(1.0 + small) * (small / rounded))
            score = tl.sqrt(tl.maximum(x, 0.0) + log1p)
        score = tl.where(logit == logit, score, logit)
    return score


@triton.jit
def _pop_best(key: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the index of the smallest key (the lowest on a tie), and the keys without it."""
    best = tl.min(tl.where(key == tl.min(key), index, 0x7FFFFFFF))
    return best, tl.where(index == best, BARRED_KEY, key)


@triton.jit
def _kept_groups(
    choice: tl.tensor, GROUPS: tl.constexpr, KEEP: tl.constexpr, BEST_TWO: tl.constexpr
) -> tl.tensor:
    """Return a mask of the KEEP best groups, given [group, member] scores."""
    choice = tl.where(choice == choice, choice, NEG_INF)
    group_score = tl.max(choice, 1)
    if BEST_TWO:
        is_first = choice == group_score[:, None]
        second = tl.max(tl.where(is_first, NEG_INF, choice), 1)
        group_score += tl.where(tl.sum(is_first.to(tl.int32), 1) > 1, group_score, second)

    group = tl.arange(0, choice.shape[0])
    key = tl.where(group < GROUPS, _key(group_score), BARRED_KEY)
    if GROUPS <= 16:  # few enough to compare all pairs at once
        mine, theirs = key[:, None], key[None, :]
        ahead = (theirs < mine) | ((theirs == mine) & (group[None, :] < group[:, None]))
        kept = tl.sum(ahead.to(tl.int32), 1) < KEEP
    else:
        for _ in range(KEEP):
            key = _pop_best(key, group)[1]
        kept = key == BARRED_KEY
    return kept


@triton.jit
def _top_k(
    key: tl.tensor, expert: tl.tensor, slot: tl.tensor, TOP_K: tl.constexpr, ID_BITS: tl.constexpr
) -> tl.tensor:
    """Return the ids of the TOP_K smallest keys, best first, ties to the lower id.

    Winners usually lie close to the best, so a key's distance from it leaves room for the id in
    the same 32 bits. Packed keys are distinct, and a pick is then one reduction: subtracting
    the last winner plus one wraps all earlier winners round to the far end. Where too few are
    that close, a pick takes two reductions over whole keys. Both ways are exact.
    """
    FAR: tl.constexpr = 0xFFFFFFFF >> ID_BITS
    distance = tl.minimum(key - tl.min(key), FAR).to(tl.uint32)
    packed = (distance << ID_BITS) | expert.to(tl.uint32)
    winner = tl.min(packed)
    winners = tl.zeros(slot.shape, tl.uint32) + winner
    if tl.sum((distance < FAR).to(tl.int32)) >= TOP_K:
        for i in tl.static_range(1, TOP_K):
            floor = winner + 1
            winner = tl.min(packed - floor) + floor
            winners = tl.where(slot == i, winner, winners)
    else:
        key = tl.where(packed == winner, BARRED_KEY, key)
        # num_programs(2) is 1, but the compiler cannot know it. That stops it from unrolling
        # this rare path, whose code size would slow the common one.
        pick = 1
        while pick < TOP_K * tl.num_programs(2):
            best, key = _pop_best(key, expert)
            winners = tl.where(slot == pick, best.to(tl.uint32), winners)
            pick += 1
    return (winners & ((1 << ID_BITS) - 1)).to(tl.int32)


@triton.jit
def _sum_parts(
    ptrs: tl.tensor, real: tl.tensor, PARTS: tl.constexpr, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Load logits in fp32, with NaN for those that are not `real`."""
    total = tl.load(ptrs, real, float("nan")).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(ptrs + part * EXPERTS, real, 0.0)
    return total


@triton.jit
def _padded_experts(R: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the expert at each place among the padded groups, and whether there is one."""
    place = tl.arange(0, R.BLOCK_GROUPS * R.BLOCK_MEMBERS)
    if R.GROUPS == 1 or R.GROUP_SIZE == R.BLOCK_MEMBERS:
        return place, place < R.GROUPS * R.GROUP_SIZE
    else:
        group, member = place // R.BLOCK_MEMBERS, place % R.BLOCK_MEMBERS
        return group * R.GROUP_SIZE + member, (group < R.GROUPS) & (member < R.GROUP_SIZE)


@triton.jit
def load_bias(router: Router, R: tl.constexpr) -> tl.tensor:
    expert, real = _padded_experts(R)
    return tl.load(router.bias_ptr + expert, mask=real).to(tl.float32)


@triton.jit
def pick_experts(
    router: Router, token: tl.tensor, bias: tl.tensor, R: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a token's ids [BLOCK_K], the shared ones included, and softmax's maximum and sum."""
    expert, real = _padded_experts(R)
    row_ptr = router.logits_ptr + token * router.token_stride
    logit = _sum_parts(row_ptr + expert, real, R.PARTS, R.GROUPS * R.GROUP_SIZE)
    peak, total = 0.0, 1.0
    if R.SCORING == "softmax":
        x = tl.where(logit == logit, _finite(logit), NEG_INF)
        peak = tl.max(x)
        total = tl.sum(tl.exp(x - peak))
    choice = _score(logit, peak, total, R.SCORING)
    if bias is not None:
        choice += bias

    key, slot = tl.where(real, _key(choice), BARRED_KEY), tl.arange(0, R.BLOCK_K)
    if R.GROUPS > 1:
        kept = _kept_groups(
            choice.reshape(R.BLOCK_GROUPS, R.BLOCK_MEMBERS),
            R.GROUPS,
            R.KEEP_GROUPS,
            BEST_TWO=bias is not None and R.GROUP_SIZE > 1,
        )
        key = tl.where(kept[:, None], key.reshape(R.BLOCK_GROUPS, R.BLOCK_MEMBERS), BARRED_KEY)
        key = key.reshape(expert.shape)
    ids = _top_k(key, tl.where(real, expert, (1 << R.ID_BITS) - 1), slot, R.TOP_K, R.ID_BITS)
    if R.SHARED:
        ids = tl.where(slot < R.TOP_K, ids, R.GROUPS * R.GROUP_SIZE - R.TOP_K + slot)
    return ids, peak, total


@triton.jit
def route_token(
    router: Router, padding_ptr: tl.tensor, token: tl.tensor, bias: tl.tensor, R: tl.constexpr
) -> None:
    """Store a token's ids and weights. If `padding_ptr` flags it, they are -1 and 0."""
    EXPERTS: tl.constexpr = R.GROUPS * R.GROUP_SIZE
    row_ptr, slot = router.logits_ptr + token * router.token_stride, tl.arange(0, R.BLOCK_K)
    if padding_ptr is not None:
        is_padding = tl.load(padding_ptr + token)
    if R.GATED:
        shared_logit = _sum_parts(row_ptr + R.PARTS * EXPERTS, True, R.PARTS, 1)
    ids, peak, total = pick_experts(router, token, bias, R)

    # Scoring k cached logits again is cheaper than carrying every score through the picks.
    picked = _sum_parts(row_ptr + ids, slot < R.TOP_K, R.PARTS, EXPERTS)
    weight = _score(picked, peak, total, R.SCORING)
    weight = tl.where(weight == weight, weight, 0.0)
    if R.RENORMALIZE:
        weight /= tl.sum(weight) + 1e-20
    weight *= router.scale
    if router.expert_scale_ptr is not None:
        weight *= tl.load(router.expert_scale_ptr + ids, slot < R.TOP_K, 0.0).to(tl.float32)
    if R.SHARED:
        gate = _score(shared_logit, peak, total, "sigmoid") if R.GATED else 1.0
        weight = tl.where(slot < R.TOP_K, weight, router.shared_weight * gate)
    if padding_ptr is not None:
        weight = tl.where(is_padding, 0.0, weight)
        ids = tl.where(is_padding, -1, ids)

    picks = token * (R.TOP_K + R.SHARED) + slot
    tl.store(router.weights_ptr + picks, weight, mask=slot < R.TOP_K + R.SHARED)
    tl.store(router.ids_ptr + picks, ids, mask=slot < R.TOP_K + R.SHARED)


@jit_kernel(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["padding_ptr"])
def select_experts_kernel(
    router: Router,
    padding_ptr: tl.tensor,  # or None
    num_tokens: tl.tensor,
    R: tl.constexpr,
) -> None:
    bias = None if router.bias_ptr is None else load_bias(router, R)
    token = tl.program_id(0).to(tl.int64)
    while token < num_tokens:
        route_token(router, padding_ptr, token, bias, R)
        token += tl.num_programs(0)
