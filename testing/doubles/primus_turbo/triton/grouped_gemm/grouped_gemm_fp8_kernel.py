import torch

from ... import calls, checked_groups


def grouped_gemm_fp8_blockwise_triton_kernel(
    a, b, a_scales, b_scales, group_offs, trans_b=True, out_dtype=torch.bfloat16
):
    calls.append(("blockwise", None))
    assert a_scales.shape == (a.shape[1] // 128, len(a))
    x = a.float() * a_scales.T.repeat_interleave(128, 1)
    w = b.float() * b_scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
    y = torch.full((len(a), b.shape[1 if trans_b else 2]), torch.nan, dtype=out_dtype)
    for rows, matrix in zip(checked_groups(group_offs, len(b), len(a)), w, strict=True):
        y[rows] = x[rows] @ (matrix.T if trans_b else matrix)
    return y
