import torch

from .. import Fault, calls, checked_groups


def grouped_gemm(a, b, group_lens, group_offs=None, trans_b=False, num_cu=None):
    if group_lens.dtype != torch.int64 or not torch.equal(group_offs.diff(), group_lens):
        raise Fault("the lengths are read as int64, and must agree with the offsets")
    calls.append(("grouped_gemm", num_cu))
    b = b.mT if trans_b else b
    if len(b) == 1:  # a dense GEMM, which ignores the length
        return a @ b[0]
    groups = checked_groups(group_offs, len(b), len(a))
    y = torch.cat([a[rows].float() @ w.float() for rows, w in zip(groups, b, strict=True)])
    return torch.nn.functional.pad(y, (0, 0, 0, len(a) - len(y))).to(a.dtype)
