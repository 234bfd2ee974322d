"""The router's self-check."""

import pytest
import torch

from harness.oracles import DEVICE
from rocm_moe_plugin.topk.routing import Routing
from rocm_moe_plugin.topk.self_check import RouterCheck


@pytest.mark.parametrize("bias_dtype", [None, torch.float32])
def test_grouped_routing_with_no_bias_is_checked_with_none(bias_dtype):
    deepseek_v2 = Routing(160, 6, num_groups=8, topk_groups=3, scoring="softmax", has_bias=False)
    check = RouterCheck(deepseek_v2, bias_dtype, torch.device(DEVICE))
    assert check.bias is None
    assert check.fault("triton", 16, torch.float32) is None
