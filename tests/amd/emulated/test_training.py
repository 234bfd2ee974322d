"""The row-wise kernels of 16-bit experts in training as AMD code, against float64."""

import pytest
import torch

from testing.emulated import emulated
from testing.training import assert_experts_train, leaves


@emulated("combine", "combine_grad", "silu_gate", "silu_gate_grad")
@pytest.mark.parametrize(
    ("hidden", "width", "dtype"), [(1040, 16, torch.bfloat16), (48, 36, torch.float16)], ids=str
)
def test_experts_and_their_gradients(gpu, hidden, width, dtype):
    tensors = leaves(3, 2, hidden, width, 2, dtype, "cpu")
    assert_experts_train(tensors, torch.tensor([[0, 1], [1, -1], [2, 0]]), backend="triton")
