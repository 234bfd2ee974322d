"""Stands in for the GPU kernels that read repacked MXFP4, on the tensors that an engine gives them.

The weights are decoded by transformers' decoder, and not by ours.
"""

import sys
import types

import torch

from .expert_formats import decode_mxfp4


class Kernel:
    """`batches` has the size of each call. `fault` may change a call's result, or raise."""

    def __init__(self):
        self.batches, self.fault = [], lambda y: y

    def finish(self, y):
        self.batches.append(len(y))
        return self.fault(y)


def _decoded(weight, scale):
    """Return [E, N, K] of two of triton_kernels' tensors, which hold it transposed."""
    return decode_mxfp4(*(each.storage.data.mT.contiguous() for each in (weight, scale))).double()


def in_vllm(monkeypatch):
    """Replace the calls of `triton_kernels` and of aiter's Triton. vLLM's repacking is real."""
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as oai

    def experts(x, w1, w2, weights, ids, config, activate):
        stacks = (
            (w1, config.w1_precision, config.w1_bias),
            (w2, config.w2_precision, config.w2_bias),
        )
        y = x.double()[:, None].expand(*ids.shape, -1)
        for (weight, precision, bias), then in zip(stacks, (activate, lambda y: y), strict=True):
            y = torch.einsum("tpnk,tpk->tpn", _decoded(weight, precision.weight_scale)[ids], y)
            y = then(y if bias is None else y + bias[ids])
        return kernel.finish((y * weights[..., None]).sum(1).to(x.dtype))

    def gpt_oss(both):
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)

    def silu(gate, up):
        return gate * gate.sigmoid() * up

    def routing(hidden_states, w1, w2, gating_output, topk, quant_config, **options):
        assert options["renormalize"] and options["expert_map"] is None
        if (bias := options.get("e_score_correction_bias")) is None:
            logits, ids = gating_output.double().topk(topk)
            return experts(hidden_states, w1, w2, logits.softmax(1), ids, quant_config, gpt_oss)
        assert options["score_mode"] == "sigmoid" and options["num_expert_group"] in (None, 1)
        scores = gating_output.double().sigmoid()
        picked = scores.gather(1, ids := (scores + bias).topk(topk).indices)
        weights = picked / picked.sum(1, keepdim=True) * options["routed_scaling_factor"]
        return experts(
            hidden_states, w1, w2, weights, ids, quant_config,
            lambda both: silu(both[..., ::2], both[..., 1::2]),
        )  # fmt: skip

    def unfused(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **options):
        assert options["expert_map"] is None
        call = hidden_states, w1, w2, topk_weights, topk_ids, self.quant_config
        output.copy_(experts(*call, lambda both: silu(*both.chunk(2, -1))))

    kernel = Kernel()
    monkeypatch.setattr(oai, "triton_kernel_moe_forward", routing)
    monkeypatch.setattr(oai.UnfusedOAITritonExperts, "apply", unfused)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "aiter_triton_kernel_w4a16_moe_forward" in vars(module):
            monkeypatch.setattr(module, "aiter_triton_kernel_w4a16_moe_forward", routing)
    return kernel


def in_sglang(monkeypatch):
    """Put Quark's experts on their `triton_kernels` path, whose own code runs on a double of it."""
    import sgl_kernel
    from sglang.srt.layers.quantization.quark.schemes import quark_w4a4_mxfp4_moe as quark

    def matmul(x, w, bias, a_ragged_metadata, precision_config, **rows):
        experts = torch.repeat_interleave(a_ragged_metadata.long())
        x = x[rows["gather_indx"]] if "gather_indx" in rows else x
        y = torch.einsum(
            "rnk,rk->rn", _decoded(w, precision_config.b_mx_scale)[experts], x.double()
        )
        if "scatter_indx" in rows:
            y[rows["scatter_indx"].long()] = y * rows["gammas"][:, None]
        return y.to(precision_config.out_dtype or x.dtype)

    def silu_and_mul(both, out):
        gate, up = both.float().chunk(2, 1)
        out.copy_(gate * gate.sigmoid() * up)

    kernel, record = Kernel(), types.SimpleNamespace
    layouts = ("make_default_matmul_mxfp4_w_layout", "make_default_matmul_mxfp4_w_scale_layout")
    modules = {
        "": {},
        ".matmul": {"matmul": matmul, "FlexCtx": record, "PrecisionConfig": record},
        ".numerics": {"InFlexData": record},
        ".reduce": {
            "reduce": lambda y, dim, mask, y_dtype: [kernel.finish((y * mask).sum(dim).to(y_dtype))]
        },
        ".tensor": {
            "FP4": None,
            "wrap_torch_tensor": lambda data, dtype=None: data,
            "convert_layout": lambda data, layout: record(storage=record(data=data.contiguous())),
            "make_ragged_tensor_metadata": lambda counts, rows: counts,
        },
        ".tensor_details": {"layout": record(**dict.fromkeys(layouts, record))},
    }
    for suffix, names in modules.items():
        monkeypatch.setitem(sys.modules, f"triton_kernels{suffix}", record(**names))
    monkeypatch.setattr(sgl_kernel, "silu_and_mul", silu_and_mul, raising=False)
    monkeypatch.setattr(quark, "_use_triton_w4a16", True)
    return kernel
