import torch

from .double import kernel, raw, require, setting


@kernel
def biased_grouped_topk(
    gating_output,
    correction_bias,
    topk_weights,
    topk_ids,
    num_expert_group,
    topk_group,
    need_renorm,
    routed_scaling_factor=1.0,
):
    (tokens, experts), top_k, groups = gating_output.shape, topk_ids.shape[1], num_expert_group
    require(groups in (1, 2, 4, 8), f"unsupported num_expert_group {groups}")
    require(1 <= topk_group <= groups, "topk_grp must be in [1, num_expert_group]")
    require(gating_output.stride(1) == 1, "gating_output's last dimension must be contiguous")
    require(gating_output.data_ptr() % 8 == 0, "a misaligned vector load")
    require(groups == 1 or experts % (4 * groups) == 0, "vector loads straddle groups")
    fused_gate = tokens > 212 * setting("cus") and experts // groups <= 32
    assert need_renorm or not fused_gate, "Renormalization is required for moe_fused_gate."
    sorting_kernel = (experts, groups, topk_group, top_k) == (256, 8, 4, 8)

    score = raw(gating_output).float().sigmoid()  # older releases ignore the row stride
    choice = score + raw(correction_bias, gating_output.dtype, (experts,)).float()
    members = choice.nan_to_num(-torch.inf).view(tokens, groups, -1)
    if groups > 1:
        seen = members[..., :4] if groups in (2, 4) else members  # one lane's experts, of many
        dropped = seen.topk(2).values.sum(2).argsort(descending=True, stable=True)[:, topk_group:]
        members = members.scatter(
            1, dropped[..., None].expand(-1, -1, experts // groups), -torch.inf
        )
    ids = members.flatten(1).argsort(descending=True, stable=True)[:, :top_k]
    ids = ids.flip(1) if sorting_kernel else ids  # that one's picks come in no order

    weights = score.gather(1, ids)
    if need_renorm:
        weights = weights / weights.sum(1, keepdim=True)  # no epsilon
    if not fused_gate and (need_renorm or not sorting_kernel):
        weights = weights * routed_scaling_factor
    rows = (tokens, top_k), (topk_ids.stride(0), 1)  # both outputs go by the ids' row stride
    span = ((tokens - 1) * topk_ids.stride(0) + top_k,)
    raw(topk_weights, torch.float32, span).as_strided(*rows).copy_(weights)
    raw(topk_ids, torch.int32, span).as_strided(*rows).copy_(ids)  # half of int64 stays unwritten


def topk_gating(
    topk_weights,
    topk_indices,
    gating_output,
    correction_bias=None,
    need_renorm=True,
    routed_scaling_factor=1.0,
    score_func="sqrtsoftplus",
):
    assert score_func in ("sqrtsoftplus", "sigmoid", "softmax")
    if correction_bias is not None and correction_bias.dtype != torch.float32:
        assert correction_bias.dtype == torch.bfloat16 and gating_output.dtype != torch.float16
    options = correction_bias, need_renorm, routed_scaling_factor, score_func
    topk_gating_fwd(topk_weights, topk_indices, gating_output, *options)


@kernel
def topk_gating_fwd(weights_out, ids_out, logits, bias, need_renorm, scale, score_func):
    (tokens, experts), top_k = logits.shape, ids_out.shape[1]
    require(weights_out.dtype == torch.float32, "topk_weights must be float32")
    require(ids_out.dtype == torch.int32, "topk_indices must be int32")
    require(top_k <= min(64, experts), "topk exceeds WARP_SIZE or num_experts")

    x = raw(logits).float()  # the row stride is ignored
    if score_func == "softmax":
        score = x.nan_to_num(-torch.inf).softmax(1)
    else:
        score = x.sigmoid() if score_func == "sigmoid" else torch.nn.functional.softplus(x).sqrt()
    choice = score if bias is None else score + raw(bias).float()
    ranked, ids = choice.masked_fill(x.isnan(), -torch.inf).sort(descending=True, stable=True)
    if _has_no_tie_break(tokens, experts, score_func):  # of equal scores, one is picked
        repeats = torch.nn.functional.pad(ranked[:, 1:] == ranked[:, :-1], (1, 0))
        ids = ids.gather(1, repeats.int().argsort(stable=True))
    weights = score.gather(1, ids[:, :top_k])
    if need_renorm:
        weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-20)
    raw(weights_out).copy_(weights * scale)
    raw(ids_out).copy_(ids[:, :top_k])


def _has_no_tie_break(tokens, experts, score_func):
    """Whether aiter picks a kernel that finds the maximum by shuffles, and not by a ballot."""
    if score_func == "softmax" and experts in (64, 128, 256, 384, 640):
        return experts != 640 or tokens <= 2048
    if experts in (64, 128, 256, 384):
        return experts <= 128 and tokens >= 4096
    return experts <= 256 and tokens >= (1024 if experts <= 128 else 4096)
