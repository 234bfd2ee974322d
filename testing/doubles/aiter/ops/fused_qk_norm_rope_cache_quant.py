from ..double import kernel
from .triton.fused_fp8_quant import rms_norm


def _fused_qk_rmsnorm(*, q_out, q, k_out, **arguments):
    assert q_out is None and k_out is None
    return fused_qk_rmsnorm(q, **arguments)


@kernel
def fused_qk_rmsnorm(q, q_weight, q_eps, k, k_weight, k_eps):
    return rms_norm(q, q_weight, q_eps).to(q.dtype), rms_norm(k, k_weight, k_eps).to(k.dtype)
