"""Plain torch stand-ins for the compiled kernels that vLLM's CUDA wheel cannot run on a CPU."""

import functools
import itertools

import torch
import vllm.model_executor.layers.fused_moe.modular_kernel as modular
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from .expert_formats import decode
from .oracles import quantized


def mla_decode(out, query, cache, scale, block_table, lengths):
    for i, length in enumerate(lengths.tolist()):
        latent = cache[block_table[i].long()].flatten(0, 1)[:length].float()
        attention = torch.softmax(scale * query[i].float() @ latent.T, -1)
        out[i] = attention @ latent[:, : out.shape[-1]]


def gather_latents(src_cache, dst, block_table, cu_seq_lens, seq_starts, **_):
    for i, (first, last) in enumerate(itertools.pairwise(cu_seq_lens.tolist())):
        cached = src_cache[block_table[i].long()].flatten(0, 1)
        dst[first:last] = cached[seq_starts[i] :][: last - first]


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    tokens = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[block, :, offset], value_cache[block, :, offset] = key[tokens], value[tokens]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, **kwargs):
    for i, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[i : i + 2].tolist())
        blocks = kwargs["block_table"][i].long()
        q = query[rows].transpose(0, 1).float()
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        causal = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
        output[rows] = functional.scaled_dot_product_attention(
            q, k.float(), v.float(), causal, scale=kwargs["scale"], enable_gqa=True
        ).transpose(0, 1)


def topk_sigmoid(weights, ids, _, logits, renormalize, bias, scale=1.0, is_padding=None):
    _topk(weights, ids, logits.float().sigmoid(), renormalize, bias, scale, is_padding)


def topk_softmax(weights, ids, _, logits, renormalize, bias=None, is_padding=None):
    _topk(weights, ids, logits.float().softmax(1), renormalize, bias, 1.0, is_padding)


def _topk(weights, ids, scores, renormalize, bias, scale, is_padding):
    choices = scores if bias is None else scores + bias
    ids.copy_(choices.argsort(dim=1, descending=True, stable=True)[:, : ids.shape[1]])
    picked = scores.gather(1, ids.long())
    weights.copy_(scale * (picked / picked.sum(1, keepdim=True) if renormalize else picked))
    if is_padding is not None:
        weights[is_padding], ids[is_padding] = 0, -1


def block_scaled_mm(a, b, a_scale, b_scale, block_size, dtype):
    """The block-scale GEMM as GPU kernels do it: an FP8 product for each block of K, scaled and
    added in fp32. Each product is exact in fp64, so no BLAS's order of sums changes a bit of it."""
    assert a_scale.is_contiguous()
    b_scale = b_scale.float().repeat_interleave(128, 0)[: len(b)]
    total = torch.zeros(len(a), len(b), dtype=torch.float32)
    for block, (x, w) in enumerate(zip(a.split(128, 1), b.split(128, 1), strict=True)):
        product = x.float().double() @ w.float().double().T
        total += product.float() * (a_scale[:, block, None] * b_scale[:, block])
    return total.to(dtype)


def _linear(x, weight, scale, dtype):
    q, x_scale = quantized(x, weight.dtype)
    return block_scaled_mm(q, weight, x_scale, scale, None, dtype)


class TorchExperts(modular.FusedMoEExpertsModular):
    """The arithmetic of vLLM's Triton experts."""

    expects_unquantized_inputs = True

    @staticmethod
    def activation_format():
        return modular.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supported(*_):
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _supported
    _supports_activation = _supports_parallel_config = _supported

    def finalize_weight_and_reduce_impl(self):
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M, N, K, *_, **__):
        return (0,), (0,), (M, K)

    @functools.wraps(modular.FusedMoEExpertsModular.apply, updated=())  # for its signature
    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map=None, **_):
        if expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids.long()])
        total = torch.zeros(output.shape, dtype=torch.float32)
        for expert in topk_ids[topk_ids >= 0].unique().tolist():
            tokens, slots = torch.where(topk_ids == expert)
            both = _linear(hidden_states[tokens], w1[expert], self.w1_scale[expert], output.dtype)
            gate, up = both.float().chunk(2, 1)
            y = _linear(
                functional.silu(gate) * up, w2[expert], self.w2_scale[expert], torch.float32
            )
            total[tokens] += (y * topk_weights[tokens, slots, None]).to(output.dtype)
        output.copy_(total)


def int4_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    """In place of `TritonWNA16Experts.apply`, on compressed-tensors' own decoder."""

    def weight(gemm, expert):
        packed, scale = (w1, w2)[gemm][expert], (self.w1_scale, self.w2_scale)[gemm][expert]
        shape = torch.tensor([len(packed), 2 * packed.shape[1]])
        parts = {"w.weight_packed": packed.view(torch.int32), "w.weight_scale": scale}
        values = decode(parts | {"w.weight_shape": shape}, "w")
        if (zeros := (self.w1_zp, self.w2_zp)[gemm]) is None:
            return values
        zero = torch.stack([zeros[expert] & 15, zeros[expert] >> 4], 1).flatten(0, 1)  # of two rows
        offset = (8 - zero.float()) * scale.float()
        return values + offset.repeat_interleave(values.shape[1] // scale.shape[1], 1)

    _sixteen_bit_experts(weight, output, hidden_states, topk_weights, topk_ids)


def dense_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    """In place of `TritonExperts.apply`, on 16-bit weights."""
    routed = hidden_states, topk_weights, topk_ids
    _sixteen_bit_experts(lambda gemm, expert: (w1, w2)[gemm][expert], output, *routed)


def _sixteen_bit_experts(weight, output, hidden_states, topk_weights, topk_ids):
    total, dtype = torch.zeros(output.shape, dtype=torch.float32), output.dtype
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, slots = torch.where(topk_ids == expert)
        w13, w2 = (weight(gemm, expert).to(dtype).float() for gemm in (0, 1))
        gate, up = (hidden_states[tokens].float() @ w13.T).to(dtype).float().chunk(2, 1)
        y = (functional.silu(gate) * up).to(dtype).float() @ w2.T
        total[tokens] += (y * topk_weights[tokens, slots, None]).to(dtype)
    output.copy_(total)
