"""`grouped_gemm` in training."""

import pytest
import torch

from rocm_moe_plugin import grouped_gemm
from testing import oracles
from testing.formats import make_weight
from testing.grouped import assert_gradients, backends
from testing.oracles import DEVICE, random_input


@backends
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("sizes", "rows", "n", "k"), [([5, 0, 70, 1], 90, 136, 50), ([130, 64], 194, 128, 256)]
)
def test_gradients(sizes, rows, n, k, dtype, transposed, backend):
    weight, grad = assert_gradients(sizes, rows, n, k, dtype, transposed, backend=backend)
    assert grad.stride() == weight.stride()  # or autograd would copy it


def test_gradients_when_compiled():
    run = torch.compile(grouped_gemm, fullgraph=True, backend="aot_eager")
    assert_gradients([5, 0, 7], 14, 32, 48, run=run, backend="triton")


@backends
def test_with_no_rows_the_weights_gradient_is_zero(backend):
    weight = make_weight("16-bit", 2, 16, 16)[0].requires_grad_()
    sizes = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    grouped_gemm(random_input(0, 16), weight, sizes, backend=backend).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize("kind", ["plain", "mxfp4"])
def test_a_quantised_weight_does_not_silently_cut_the_graph(kind):
    weight, x = make_weight(kind, 1, 16, 128)[0], random_input(2, 128).requires_grad_()
    with pytest.raises(ValueError, match="x requires a gradient"):
        grouped_gemm(x, weight, torch.tensor([2], device=DEVICE))


def train(product, steps=300):
    """Sixteen experts learn to copy a teacher's, behind a fixed router. The loss at each step."""
    torch.manual_seed(0)
    teacher, student = (torch.randn(2, 16, 64, 64, device=DEVICE) / 8 for _ in range(2))
    router = torch.randn(64, 16, device=DEVICE)
    optimizer, losses = torch.optim.Adam([student.requires_grad_()], lr=0.003), []

    def layer(x, weights, sizes, product):
        up, down = weights.bfloat16()
        return product(torch.nn.functional.silu(product(x, up, sizes)), down, sizes).float()

    for _ in range(steps):
        x = torch.randn(1024, 64, device=DEVICE)
        experts, order = (x @ router).argmax(1).sort()
        x, sizes = x[order].bfloat16(), experts.bincount(minlength=16)
        loss = (
            (layer(x, student, sizes, product) - layer(x, teacher, sizes, plain_torch))
            .square()
            .mean()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def plain_torch(x, weight, sizes):
    return oracles.grouped(x, weight, sizes.tolist()).bfloat16()


@pytest.mark.gpu
def test_a_small_moe_follows_the_references_loss_curve():
    ours, reference = train(lambda *args: grouped_gemm(*args, backend="triton")), train(plain_torch)
    assert reference[-20:].mean() < reference[:5].mean() / 10
    assert (ours / reference - 1).abs().max() < 0.05
