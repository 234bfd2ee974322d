"""The grouped GEMM: bound by memory on each kind of weight, and training beside torch's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rocm_moe_plugin import grouped_gemm, prepare_weight
from rocm_moe_plugin.formats.spec import FORMATS
from rocm_moe_plugin.planning.self_check import worst_row_error

from .cells import OURS, Calls, Cell, random_fp8
from .expert_formats import random_weight
from .timing import copies_past_the_cache

SHAPES = ((2048, 7168), (7168, 2048))
TRAINING = "bf16, forward and backward"
PROBLEMS = [
    *(
        {"weights": weights, "groups": 32, "rows": 512, "n": n, "k": k}
        for weights in ("bf16", "fp8", "nvfp4", "mxfp4", "int4_g32", "fp8_channel")
        for n, k in SHAPES
    ),
    *(
        {"weights": TRAINING, "groups": groups, "rows": 32768, "n": n, "k": k}
        for groups in (128, 256)
        for n, k in SHAPES
    ),
]


def _weight(kind: str, groups: int, n: int, k: int) -> Any:
    if kind == "fp8":
        return prepare_weight(*random_fp8(groups, n, k))
    if kind in FORMATS:
        return random_weight(kind, groups, n, k)
    return torch.empty(groups, n, k, device="cuda", dtype=torch.bfloat16).normal_(0, k**-0.5)


def cell(weights: str, groups: int, rows: int, n: int, k: int) -> Cell:
    torch.manual_seed(0)
    x = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
    weight, sizes = (
        _weight(weights, groups, n, k),
        torch.full((groups,), rows // groups).int().cuda(),
    )
    if weights == TRAINING:  # as a balanced router would deal them
        sizes = torch.randint(groups, (rows,), device="cuda").bincount(minlength=groups).int()
    ends = sizes.cumsum(0, dtype=torch.int32)
    products = {OURS: partial(grouped_gemm, group_sizes=sizes)}
    if isinstance(weight, torch.Tensor):
        products["torch._grouped_mm"] = lambda x, w: torch._grouped_mm(x, w.mT, ends)
    if torch.version.hip:
        for name, backend in ("Primus-Turbo", "primus_turbo"), ("our Triton", "triton"):
            products[name] = partial(products[OURS], backend=backend)
    reference = partial(products[OURS], backend="torch")
    if weights == TRAINING:
        return _training(products, reference, x, weight)

    parts = [weight] if isinstance(weight, torch.Tensor) else [weight.data, weight.scale]
    size = sum(part.nbytes for part in parts)
    copies = [
        weight,
        *(_weight(weights, groups, n, k) for _ in range(1, copies_past_the_cache(size))),
    ]
    expected = reference(x, weight)

    def rotated(product: Callable[..., Any]) -> Calls:
        return [partial(product, x, copy) for copy in copies]

    contenders = {name: partial(rotated, product) for name, product in products.items()}
    moved = size + x.nbytes + expected.nbytes
    return Cell(contenders, lambda y: worst_row_error(y, expected), 0.01, moved)


def _training(
    products: dict[str, Any], reference: Callable[..., Any], x: torch.Tensor, weight: torch.Tensor
) -> Cell:
    dy = torch.randn(len(x), weight.shape[1], device="cuda", dtype=x.dtype)

    def step(product: Callable[..., Any]) -> list[torch.Tensor]:
        operands = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = product(*operands)
        dx, dw = torch.autograd.grad(y, operands, dy)
        return [y.detach()[::61], dx[::61], dw[:, ::61]]

    expected = [sample.clone() for sample in step(reference)]
    contenders = {name: partial(list, [partial(step, p)]) for name, p in products.items()}
    return Cell(
        contenders, lambda got: max(map(worst_row_error, got, expected)), 0.01, weighs_memory=True
    )
