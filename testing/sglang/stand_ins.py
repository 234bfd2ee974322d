"""SGLang's GPU kernels in torch. They share no code with the plugin's references."""

import torch

from rocm_moe_plugin import Activation

from ..formats import activated


def topk_softmax(weights, ids, logits, renormalize):
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


def experts(op):
    """Return a function with the signature of one of SGLang's ops for its Triton experts."""
    names = [argument.name for argument in op.default._schema.arguments]

    def run(*values, **named):
        call = dict(zip(names, values, strict=False)) | named
        x, ids, weights = call["hidden_states"], call["topk_ids"], call["topk_weights"]
        total = torch.zeros(x.shape, dtype=torch.float64)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, slots = torch.where(ids == expert)
            h = activated(_product(x[tokens].double(), call, 1, expert), _activation(call))
            total.index_add_(0, tokens, _product(h, call, 2, expert) * weights[tokens, slots, None])
        return (total * (call.get("routed_scaling_factor") or 1)).to(x.dtype)

    return run


def _product(x, call, gemm, expert):
    w, scales, bias = call[f"w{gemm}"][expert], call[f"w{gemm}_scale"], call[f"b{gemm}"]
    scale = torch.ones(len(w)) if scales is None else scales[expert]
    scale = scale if scale.dim() else scale.expand(len(w))
    if call["use_int4_w4a16"]:
        w = torch.stack([w & 15, w >> 4], -1).flatten(1).double() - 8
    scale = scale.double().reshape(len(scale), -1)
    block = (gemm == 2 and call.get("w2_block_shape")) or call["block_shape"] or (1, w.shape[1])
    for dim, side in enumerate(block):
        scale = scale.repeat_interleave(side or 1, dim).narrow(dim, 0, w.shape[dim])
    return x @ (w.double() * scale).T + (0 if bias is None else bias[expert])


def _activation(call):
    alpha, limit = call.get("gemm1_alpha"), call.get("gemm1_limit")
    if call["activation"] == "situ":
        return Activation("situ", beta=alpha or 4.0, linear_beta=limit)
    if alpha:
        interleaved = call.get("gate_up_interleaved", True)
        return Activation("swigluoai", limit, alpha, interleaved=interleaved)
    return Activation(limit=call.get("swiglu_limit"))
