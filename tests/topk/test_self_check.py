"""The router's self-check."""

import pytest
import torch

from rocm_moe_plugin.topk import torch_backend
from rocm_moe_plugin.topk.case import RouterCheck
from rocm_moe_plugin.topk.problem import RouterProblem, Routing
from testing.machines import MI355X
from testing.oracles import DEVICE


@pytest.mark.parametrize("bias_dtype", [None, "float32"])
def test_grouped_routing_with_no_bias_is_checked_with_none(bias_dtype):
    deepseek_v2 = Routing(160, 6, num_groups=8, topk_groups=3, scoring="softmax", has_bias=False)
    check = RouterCheck(
        RouterProblem(routing=deepseek_v2, bias_dtype=bias_dtype), torch.device(DEVICE)
    )
    assert check.bias is None
    assert check.fault("triton", 16) is None


@pytest.mark.parametrize(
    ("spoilt", "said"), [(0, "the worst row is off by"), (1, "wrong experts are picked")]
)
def test_one_wrong_row_in_a_long_batch_is_found(spoilt, said):
    routing = Routing(64, 4)
    check = RouterCheck(RouterProblem(routing=routing), torch.device(DEVICE))

    def run(logits):
        outputs = torch_backend.select_experts(logits, check.bias, routing)
        outputs[spoilt][5000, 2] += 1
        return outputs

    assert said in check.judge(run, 8192, torch.bfloat16)


def test_a_kernel_that_loses_a_tied_expert_is_found(pretend):
    pretend(MI355X)
    qwen3 = Routing(128, 8, scoring="softmax", has_bias=False)

    def fault(dtype):
        problem = RouterProblem(routing=qwen3, logits_dtypes=(dtype,), bias_dtype=None)
        return RouterCheck(problem, torch.device("cpu")).fault("aiter", 64)

    assert fault("float32") is None
    assert "wrong experts" in fault("bfloat16")
