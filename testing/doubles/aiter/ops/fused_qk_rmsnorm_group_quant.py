from ..double import kernel
from ..quant import quantized
from .triton.fused_fp8_quant import rms_norm


def fused_qk_rmsnorm_group_quant(*, q, **arguments):
    _fused_qk_rmsnorm_group_quant(q, **arguments)


@kernel
def _fused_qk_rmsnorm_group_quant(
    q, q_out_quantized, q_out_scale, q_weight, q_epsilon, k_out, k, k_weight, k_epsilon, **options
):
    normed = rms_norm(q, q_weight, q_epsilon)
    values, scale = quantized(normed, q_out_quantized.dtype, options["transpose_scale"])
    q_out_quantized.copy_(values)
    q_out_scale.copy_(scale)
    k_out.copy_(rms_norm(k, k_weight, k_epsilon))
