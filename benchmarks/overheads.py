"""What the package costs beside its kernels: host time, and memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton

from rocm_moe_plugin import blockscale_linear, fused_experts, prepare_weight, select_experts
from rocm_moe_plugin.measure.timer import host_us

from .blockscale_linear import OTHER_SHAPES, SHAPES
from .cells import random_fp8
from .timing import extra_bytes

BURST = 50  # calls, too few to fill the GPU's queue


def _eager(call: Callable[[], object]) -> dict[str, float]:
    """Return the host time of a public call, and of its Triton launches alone."""
    run, launches = triton.JITFunction.run, []

    def record(*args: Any, **kwargs: Any) -> Any:
        launches.append(partial(run, *args, **kwargs))
        return run(*args, **kwargs)

    with patch.object(triton.JITFunction, "run", record):
        call()
    call_us, bare_us = host_us([[call] * BURST, [lambda: [each() for each in launches]] * BURST])
    return {"call_us": round(call_us, 1), "bare_us": round(bare_us, 1)}


def _weight(n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    values = torch.randn(n, k, device="cuda", dtype=torch.bfloat16).to(torch.float8_e4m3fn)
    return values, torch.ones(-(-n // 128), k // 128, device="cuda")


def measure() -> dict[str, Any]:
    x = torch.randn(4096, 18432, device="cuda", dtype=torch.bfloat16)
    plain = _weight(2112, 7168)
    weight, logits = prepare_weight(*plain), torch.randn(1, 256, device="cuda")
    linear = partial(blockscale_linear, weight=weight, backend="triton")
    route = partial(
        select_experts, logits, logits[0], 8, num_groups=8, topk_groups=4, backend="triton"
    )
    experts = (prepare_weight(*random_fp8(8, *shape)) for shape in ((512, 7168), (7168, 256)))
    picks = logits[:, :8], torch.arange(8, dtype=torch.int32, device="cuda")[None]
    host = {
        "fused_experts, 1 token": _eager(
            partial(fused_experts, x[:1, :7168], *experts, *picks, backend="triton")
        ),
        "select_experts": _eager(route),
        "blockscale_linear, M=1": _eager(partial(linear, x[:1, :7168])),
        "blockscale_linear, M=64": _eager(partial(linear, x[:64, :7168])),
    }

    workspace = 0
    for n, k in (*SHAPES, *OTHER_SHAPES):
        weight = prepare_weight(*_weight(n, k))
        for m in (1, 16, 64, 256, 2048):
            peak = extra_bytes(partial(blockscale_linear, x[:m, :k], weight, backend="triton"))
            # Less the output, and the FP8 input with its scales.
            workspace = max(workspace, peak - 2 * m * n - m * k * 33 // 32)
    shuffling = extra_bytes(partial(prepare_weight, *plain, layout="bpreshuffle"))
    return {
        "host": host,
        "workspace_bytes": workspace,
        "prepare_weight_peak_weights": round(shuffling / plain[0].nbytes, 2),
    }
