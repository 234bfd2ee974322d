"""`fused_experts` and `fused_moe` on 16-bit weights, in training."""

from functools import partial
from typing import get_args

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rocm_moe_plugin import (
    Activation,
    BackendUnavailableError,
    fused_experts,
    fused_moe,
    select_experts,
)
from rocm_moe_plugin.formats.spec import ActivationKind
from testing.grouped import backends
from testing.oracles import DEVICE
from testing.training import (
    assert_all_close,
    assert_experts_train,
    exact_activation,
    exact_experts,
    in_float64,
    leaves,
    results,
)

# Expert 2 has no pick; one token repeats an expert, and one has none.
IDS = torch.tensor([[0, 3], [1, 1], [3, -1], [4, -7], [0, 1]], device=DEVICE)
small = partial(leaves, 5, 4, 48, 40, 2)


@backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients(dtype, backend):
    tensors = small(dtype, bias=True)
    tensors["topk_weights"].data[3] = torch.nan  # of picks that name no expert
    assert_experts_train(tensors, IDS, backend=backend)


def test_rows_longer_than_a_block():
    assert_experts_train(leaves(2, 1, 1040, 16, 1), IDS[:2, :1] * 0, backend="triton")
    assert_experts_train(leaves(2, 1, 16, 1040, 1), IDS[:2, :1] * 0, backend="triton")


@pytest.mark.parametrize(
    "activation",
    [
        *(
            Activation(kind, beta=2 if kind == "situ" else None)
            for kind in get_args(ActivationKind)
        ),
        Activation("silu", limit=1.5),
        Activation("silu", interleaved=True),
    ],
    ids=str,
)
def test_every_activation(activation):
    assert_experts_train(small(torch.float16, activation=activation), IDS, activation=activation)


def test_an_expert_map_and_strided_inputs():
    tensors, expert_map = small(), torch.tensor([2, -1, 0, 3, 1], device=DEVICE)
    tensors = {name: t.detach().mT.contiguous().mT.requires_grad_() for name, t in tensors.items()}
    meant = torch.tensor([[2, 3], [-1, -1], [3, -1], [1, -1], [2, -1]], device=DEVICE)
    assert_experts_train(tensors, IDS.int(), meant=meant, expert_map=expert_map, backend="triton")


@backends
def test_with_no_tokens_the_gradients_are_zero(backend):
    tensors = leaves(0, 4, 48, 40, 2, bias=True)
    run = partial(fused_experts, topk_ids=IDS[:0], backend=backend)
    ours = results(run, tensors, tensors["x"].detach())
    assert ours["y"].shape == (0, 48) and not any(each.any() for each in ours.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_operands_and_not_their_gradients(dtype):
    tensors, dy = small(dtype), torch.randn(5, 48)
    wide = {name: tensor.detach().float().requires_grad_() for name, tensor in tensors.items()}
    with torch.autocast(DEVICE, dtype):
        ours = results(partial(fused_experts, topk_ids=IDS), wide, dy)
    plain = results(partial(fused_experts, topk_ids=IDS), tensors, dy)
    assert ours.pop("y").dtype == dtype
    assert all(torch.equal(grad, plain[name].float()) for name, grad in ours.items())


def checkpointed(**arguments):
    return checkpoint(fused_experts, use_reentrant=False, **arguments)


@pytest.mark.parametrize(
    "run",
    [checkpointed, torch.compile(fused_experts, fullgraph=True, backend="aot_eager", dynamic=True)],
    ids=["checkpoint", "compile"],
)
def test_checkpointed_and_compiled(run):
    assert_experts_train(small(bias=True), IDS, run, backend="triton")


@pytest.mark.gpu
def test_at_a_models_size_with_inductor_and_the_same_bits_each_time():
    tensors, ids = leaves(700, 16, 2048, 1088, 4), torch.randint(-1, 16, (700, 4), device=DEVICE)
    assert_experts_train(tensors, ids, torch.compile(fused_experts, fullgraph=True))
    step = partial(results, partial(fused_experts, topk_ids=ids), tensors, tensors["x"].detach())
    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_torch_func_gives_autograds_gradients():
    tensors, dy = small(bias=True), torch.randn(5, 48, device=DEVICE).bfloat16()
    run = partial(fused_experts, topk_ids=IDS, backend="triton")
    detached = {name: tensor.detach() for name, tensor in tensors.items()}
    ours = torch.func.grad(lambda tensors: (run(**tensors) * dy).sum())(detached)
    right = results(run, tensors, dy)
    assert all(torch.equal(ours[name], right[name]) for name in tensors)


def test_a_pullback_of_torch_func_works_after_its_transform_has_ended():
    tensors, dy = small(), torch.randn(5, 48, device=DEVICE).bfloat16()
    run = partial(fused_experts, topk_ids=IDS, backend="triton")
    (ours,) = torch.func.vjp(lambda tensors: run(**tensors), tensors)[1](dy)
    right = results(run, tensors, dy)
    assert all(torch.equal(ours[name], right[name]) for name in tensors)


def test_meta_tensors_give_the_shapes():
    tensors = small(device="meta")
    ours = results(partial(fused_experts, topk_ids=IDS.to("meta")), tensors, tensors["x"].detach())
    assert all(ours[name].shape == tensor.shape for name, tensor in tensors.items())


def test_a_second_derivative_raises():
    tensors = small()
    y = fused_experts(**tensors, topk_ids=IDS)
    (dx,) = torch.autograd.grad(y.square().sum(), tensors["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dx.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": lambda x: x.half()}, TypeError, "got torch.float16"),
        ({"w2": lambda w: w.half()}, TypeError, "float16"),
        ({"w13": lambda w: w.float()}, TypeError, "w13 .* got torch.float32"),
        ({"w2": lambda w: w[:, :8]}, ValueError, r"\(4, 48, 40\); got \(4, 8, 40\)"),
        ({"backend": lambda _: "aiter"}, BackendUnavailableError, "aiter"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = small() | {"topk_ids": IDS}
    with pytest.raises(error, match=message):
        fused_experts(**arguments | {name: f(arguments.get(name)) for name, f in change.items()})


@pytest.mark.parametrize("compiled", [False, True])
def test_the_block_trains_its_gate_and_its_shared_expert(compiled):
    tensors, one = small(), leaves(1, 1, 48, 24, 1)
    tensors |= {f"shared_{name}": one[name].detach()[0].requires_grad_() for name in ("w13", "w2")}
    tensors["gate"] = (torch.randn(4, 48, device=DEVICE) / 8).requires_grad_()
    del tensors["topk_weights"]

    def block(x, gate, w13, w2, shared_w13, shared_w2):
        shared = shared_w13, shared_w2
        return fused_moe(x, gate, None, w13, w2, 2, shared=shared, scale=2.0, backend="triton")

    def exact(x, gate, w13, w2, shared_w13, shared_w2):
        ids = select_experts((x @ gate.T).float(), None, 2, backend="torch")[1].long()
        scores = (x @ gate.T).sigmoid().gather(1, ids)
        routed = exact_experts(x, w13, w2, 2 * scores / scores.sum(1, True), ids, Activation())
        return routed + exact_activation(x @ shared_w13.T, Activation()) @ shared_w2.T

    run = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    dy = torch.randn(5, 48).bfloat16()
    ours, right = results(run, tensors, dy), results(exact, in_float64(tensors), dy)
    for each in ours, right:
        each["shared_w13"], each["shared_w2"] = each["shared_w13"][None], each["shared_w2"][None]
    assert_all_close(ours, right, torch.bfloat16)
