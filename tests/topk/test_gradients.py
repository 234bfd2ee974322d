"""`select_experts` in training."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rocm_moe_plugin import select_experts
from testing.oracles import DEVICE, ROW_ERROR, worst_row

scorings = pytest.mark.parametrize("scoring", ["sigmoid", "softmax", "sqrtsoftplus"])
SCORES = {
    "sigmoid": torch.sigmoid,
    "softmax": partial(torch.softmax, dim=1),
    "sqrtsoftplus": lambda z: torch.logaddexp(z, torch.zeros_like(z)).sqrt(),
}


def assert_gradient(logits, run=select_experts, scoring="sigmoid", renormalize=True, **options):
    bias = torch.nn.Parameter(torch.rand(logits.shape[1], device=DEVICE) / 10)
    options |= {"scoring": scoring, "renormalize": renormalize, "scale": 2.5}
    weights, ids = run(logits.requires_grad_(), bias, 4, num_groups=4, topk_groups=2, **options)
    exact, dy = logits.detach().double().requires_grad_(), torch.randn_like(weights)
    scores = SCORES[scoring](exact).gather(1, ids.long())
    right = 2.5 * scores / (scores.sum(1, keepdim=True) + 1e-20 if renormalize else 1)
    weights.backward(dy)
    right.backward(dy.double())
    assert weights.dtype == torch.float32 and bias.grad is None
    assert worst_row(logits.grad, exact.grad) < ROW_ERROR[logits.dtype]


@scorings
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    ("backend", "dtype"), [("triton", torch.float32), ("torch", torch.bfloat16)]
)
def test_the_logits_gradient(scoring, renormalize, backend, dtype):
    logits = torch.randn(3, 32, device=DEVICE).to(dtype)
    assert_gradient(logits, scoring=scoring, renormalize=renormalize, backend=backend)


@pytest.mark.parametrize("scoring", ["sigmoid", "sqrtsoftplus"])
def test_tiny_scores(scoring):
    assert_gradient(torch.randn(3, 32, device=DEVICE) - 40, scoring=scoring, backend="torch")


@scorings
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_logits_that_are_not_finite_get_zero_and_spoil_no_other(scoring, backend):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan, 1, -inf, 2], [nan] * 4, [-200, 0, 1, 2]], device=DEVICE)
    weights, _ = select_experts(logits.requires_grad_(), None, 4, scoring=scoring, backend=backend)
    weights.backward(torch.randn_like(weights))
    assert torch.equal(logits.grad != 0, logits > -100) and logits.grad.isfinite().all()


@pytest.mark.parametrize(
    "run",
    [
        partial(checkpoint, select_experts, use_reentrant=False),
        torch.compile(select_experts, fullgraph=True, backend="aot_eager"),
        torch.autocast(DEVICE, torch.bfloat16)(select_experts),
    ],
    ids=["checkpoint", "compile", "autocast"],
)
def test_checkpointed_compiled_and_under_autocast(run):
    assert_gradient(torch.randn(3, 32, device=DEVICE), run, "softmax", backend="triton")


def test_torch_func_gives_autograds_gradient():
    def loss(logits):
        return select_experts(logits, None, 2, backend="triton")[0].square().sum()

    logits = torch.randn(3, 8, device=DEVICE, requires_grad=True)
    assert torch.equal(torch.func.grad(loss)(logits), torch.autograd.grad(loss(logits), logits)[0])


def test_a_bad_option_is_named_in_training_too():
    with pytest.raises(TypeError, match=r"top_k must be an int; got 1\.5"):
        select_experts(torch.randn(3, 8, device=DEVICE, requires_grad=True), None, 1.5)
