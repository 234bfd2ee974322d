"""`grouped_gemm` in training."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rocm_moe_plugin import grouped_gemm
from testing import oracles
from testing.formats import make_weight
from testing.grouped import assert_gradients, backends
from testing.machines import MI355X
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


@backends
@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "dtype"),
    [
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.float32, torch.float32, torch.float16),
    ],
    ids=str,
)
def test_under_autocast_it_is_a_linear_for_each_group(x_dtype, weight_dtype, dtype, backend):
    x = random_input(8, 64, dtype=x_dtype).requires_grad_()
    weight = torch.randn(3, 32, 64, device=DEVICE).to(weight_dtype).requires_grad_()
    sizes, dy = [3, 0, 5], random_input(8, 32, dtype=dtype)
    with torch.autocast(DEVICE, dtype):
        y = grouped_gemm(x, weight, torch.tensor(sizes, device=DEVICE), backend=backend)
        linear = torch.cat([*map(torch.nn.functional.linear, x.split(sizes), weight)])
    ours, right = ((each, *torch.autograd.grad(each, (x, weight), dy)) for each in (y, linear))
    for actual, expected in zip(ours, right, strict=True):
        assert actual.dtype == expected.dtype
        assert oracles.worst_row(actual, expected) < oracles.ROW_ERROR[dtype]


def test_gradients_when_checkpointed():
    run = partial(checkpoint, grouped_gemm, use_reentrant=False)
    assert_gradients([5, 0, 7], 14, 32, 48, run=run, backend="triton")


@pytest.mark.parametrize("gpu", [None, MI355X], ids=["triton", "primus_turbo"])
def test_torch_func_gives_first_and_second_derivatives(gpu, request):
    if gpu:
        request.getfixturevalue("pretend")(gpu)
    x, dy, sizes = random_input(14, 32), random_input(14, 16), [5, 0, 7]
    weight, probe = (make_weight("16-bit", 3, 16, 32)[0] for _ in range(2))
    on_device, backend = torch.tensor(sizes, device=DEVICE), None if gpu else "triton"

    def derivatives(product, x, dy, weight, probe):
        def weight_grad(x, dy):
            return torch.func.grad(lambda w: (product(x, w) * dy).sum())(weight)

        second = torch.func.grad(lambda *pair: (weight_grad(*pair) * probe).sum(), (0, 1))
        return weight_grad(x, dy), *second(x, dy)

    tensors = x, dy, weight, probe
    ours = derivatives(partial(grouped_gemm, group_sizes=on_device, backend=backend), *tensors)
    right = derivatives(lambda x, w: oracles.grouped(x, w, sizes), *(t.double() for t in tensors))
    assert max(map(oracles.worst_row, ours, right)) < oracles.ROW_ERROR[torch.bfloat16]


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
