"""The router in one launch: score, keep the best groups, pick k experts, weigh them.

A token's experts sit in the registers of one wave. Scores become unsigned *keys*, the smaller
the better, so that every pick is an integer minimum and no float, not even NaN, can upset one.
"""

import triton
import triton.language as tl

from ..kernels.jit import jit_kernel

NAN_KEY = tl.constexpr(0xFFFFFFFE)  # after every number, -inf included
BARRED_KEY = tl.constexpr(0xFFFFFFFF)  # can never win: padding, a dropped group, already picked
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
NEG_INF = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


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
        # num_programs(1) is 1, but the compiler cannot know it. That stops it from unrolling
        # this rare path, whose code size would slow the common one.
        pick = 1
        while pick < TOP_K * tl.num_programs(1):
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


@jit_kernel(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["padding_ptr"])
def select_experts_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    padding_ptr: tl.tensor,  # or None; the rows that it flags get id -1 and weight 0
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    num_tokens: tl.tensor,
    token_stride: tl.tensor,
    scale: tl.tensor,
    shared_weight: tl.tensor,
    expert_scale_ptr: tl.tensor,  # or None; a factor on each expert's renormalised weight
    PARTS: tl.constexpr,  # a split-K gate leaves so many rows for each token, to be added here
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEEP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,  # columns after the picks, for the experts that follow the routed ones
    GATED: tl.constexpr,  # a row's last PARTS add up to a logit, whose sigmoid weighs those
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ID_BITS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Groups and their members are each padded to a power of two.
    lane, slot = tl.arange(0, BLOCK_GROUPS * BLOCK_MEMBERS), tl.arange(0, BLOCK_K)
    if GROUPS == 1 or GROUP_SIZE == BLOCK_MEMBERS:
        expert = lane
        real = lane < GROUPS * GROUP_SIZE
    else:
        expert = lane // BLOCK_MEMBERS * GROUP_SIZE + lane % BLOCK_MEMBERS
        real = (lane // BLOCK_MEMBERS < GROUPS) & (lane % BLOCK_MEMBERS < GROUP_SIZE)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + expert, mask=real).to(tl.float32)

    token = tl.program_id(0).to(tl.int64)
    while token < num_tokens:
        row_ptr = logits_ptr + token * token_stride
        logit = _sum_parts(row_ptr + expert, real, PARTS, GROUPS * GROUP_SIZE)
        if padding_ptr is not None:
            is_padding = tl.load(padding_ptr + token)
        if GATED:
            shared_logit = _sum_parts(row_ptr + PARTS * GROUPS * GROUP_SIZE, True, PARTS, 1)

        peak, total = 0.0, 1.0
        if SCORING == "softmax":
            x = tl.where(logit == logit, _finite(logit), NEG_INF)
            peak = tl.max(x)
            total = tl.sum(tl.exp(x - peak))
        choice = _score(logit, peak, total, SCORING)
        if bias_ptr is not None:
            choice += bias

        key = tl.where(real, _key(choice), BARRED_KEY)
        if GROUPS > 1:
            kept = _kept_groups(
                choice.reshape(BLOCK_GROUPS, BLOCK_MEMBERS),
                GROUPS,
                KEEP_GROUPS,
                BEST_TWO=bias_ptr is not None and GROUP_SIZE > 1,
            )
            key = tl.where(kept[:, None], key.reshape(BLOCK_GROUPS, BLOCK_MEMBERS), BARRED_KEY)
            key = key.reshape(lane.shape)
        ids = _top_k(key, tl.where(real, expert, (1 << ID_BITS) - 1), slot, TOP_K, ID_BITS)

        # Scoring k cached logits again is cheaper than carrying every score through the picks.
        picked = _sum_parts(row_ptr + ids, slot < TOP_K, PARTS, GROUPS * GROUP_SIZE)
        weight = _score(picked, peak, total, SCORING)
        weight = tl.where(weight == weight, weight, 0.0)
        if RENORMALIZE:
            weight /= tl.sum(weight) + 1e-20
        weight *= scale
        if expert_scale_ptr is not None:
            weight *= tl.load(expert_scale_ptr + ids, slot < TOP_K, 0.0).to(tl.float32)
        if SHARED:
            gate = _score(shared_logit, peak, total, "sigmoid") if GATED else 1.0
            weight = tl.where(slot < TOP_K, weight, shared_weight * gate)
            ids = tl.where(slot < TOP_K, ids, GROUPS * GROUP_SIZE - TOP_K + slot)
        if padding_ptr is not None:
            weight = tl.where(is_padding, 0.0, weight)
            ids = tl.where(is_padding, -1, ids)

        picks = token * (TOP_K + SHARED) + slot
        tl.store(weights_ptr + picks, weight, mask=slot < TOP_K + SHARED)
        tl.store(ids_ptr + picks, ids, mask=slot < TOP_K + SHARED)
        token += tl.num_programs(0)
