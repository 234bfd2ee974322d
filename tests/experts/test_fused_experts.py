"""`fused_experts` against float64."""

import dataclasses
import functools
import random

import pytest
import torch

from rocm_moe_plugin import BackendUnavailableError, fused_experts, prepare_weight
from rocm_moe_plugin.experts import launch
from rocm_moe_plugin.experts.dispatch import run_experts
from rocm_moe_plugin.experts.launch import ExpertsLaunch
from rocm_moe_plugin.kernels.launch import Launch
from testing import oracles
from testing.launches import triton_launches
from testing.machines import AMD, MI250X, MI355X
from testing.oracles import DEVICE, random_picks, random_weights, worst_row

backends = pytest.mark.parametrize("backend", ["triton", "torch"])
ROW_ERROR = 0.006  # two roundings to bf16: of each pick's result, and of their sum


def few_bits(values, *shape):
    values = torch.tensor(values, device=DEVICE)
    return values[torch.randint(len(values), shape, device=DEVICE)]


class Layer:
    """Gate and up are exact in any order of summation, so the FP8 rounding of the activation,
    which would magnify the last bit to several percent, is the same in every implementation."""

    def __init__(self, experts=6, hidden=256, width=128, layout="plain"):
        self.experts, self.hidden = experts, hidden
        w13 = few_bits([-1.5, -1, -0.5, 0, 0.5, 1, 1.5], experts, 2 * width, hidden).to(oracles.FN)
        scale = few_bits([1 / 8, 1 / 16, 1 / 32], experts, 2 * width // 128, hidden // 128)
        self.raw = (w13, scale), random_weights(experts, hidden, width)
        self.weights = [prepare_weight(*pair, layout=layout) for pair in self.raw]

    def inputs(self, tokens, top_k=2, dtype=torch.bfloat16):
        x = few_bits([-1.75, -0.875, 0.875, 1.75], tokens, self.hidden)
        x *= few_bits([0.5, 1, 2], tokens, self.hidden // 128).repeat_interleave(128, 1)
        return x.to(dtype), *random_picks(tokens, self.experts, top_k)

    def __call__(self, x, weights, ids, **options):
        return fused_experts(x, *self.weights, weights, ids, **{"backend": "triton"} | options)

    def assert_right(self, y, x, weights, ids):
        """But for a tie in that rounding, which sigmoid's last bit may tip either way."""
        problem = x, *self.raw, weights, ids, self.weights[0].data.dtype
        low, high = (oracles.experts(*problem, nudge) for nudge in (-5e-7, 5e-7))
        allowed = ROW_ERROR * low.norm(dim=1) + (high - low).norm(dim=1)
        assert y.dtype == x.dtype and ((y - low).norm(dim=1) <= allowed).all()


@backends
@pytest.mark.parametrize("seed", range(8))
def test_random_layers(seed, backend):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    experts, layout = rng.choice([1, 3, 5, 9]), rng.choice(["plain", "bpreshuffle"])
    layer = Layer(experts, rng.choice([128, 384]), rng.choice([128, 256]), layout)
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
    x, weights, ids = layer.inputs(
        rng.choice([1, 2, 7, 70]), rng.randint(1, min(experts, 3)), dtype
    )
    ids = ids.to(rng.choice([torch.int32, torch.int64]))
    layer.assert_right(layer(x, weights, ids, backend=backend), x, weights, ids)


@pytest.mark.parametrize("tokens", [3, 19])
@pytest.mark.parametrize(
    ("search", "splits", "quantizes", "left"),
    [(64, 0, True, True), (64, 3, True, True), (64, 1, False, True), (0, 2, False, False)],
)
def test_every_way_to_launch(search, splits, quantizes, left, tokens):
    layer = Layer(experts=2, hidden=512)  # so that one expert takes several tiles
    x, weights, ids = layer.inputs(tokens)
    gate_up = Launch(16, 128, splits, weight_left=left, quantizes=quantizes)
    launch = ExpertsLaunch(gate_up, Launch(16, 128, weight_left=left), search, run=splits + 1)
    y = run_experts("triton", x, None, *layer.weights, weights, ids, None, launch=launch)
    layer.assert_right(y, x, weights, ids)


@pytest.mark.parametrize("gpu", AMD.values(), ids=lambda gpu: gpu.name)
def test_each_amd_gpus_launches(gpu, pretend):
    pretend(gpu)
    layer = Layer(experts=3, hidden=384, layout=None)
    for tokens in (1, 40):
        inputs = layer.inputs(tokens)
        layer.assert_right(layer(*inputs), *inputs)


@pytest.mark.parametrize("tokens", [5, 150])
def test_one_expert_gets_every_token(tokens):
    layer = Layer()
    x, weights, ids = layer.inputs(tokens)
    ids[:] = 4  # twice over, even
    layer.assert_right(layer(x, weights, ids), x, weights, ids)


@backends
@pytest.mark.parametrize("tokens", [4, 40])
def test_an_id_that_names_no_expert_adds_exactly_zero(tokens, backend):
    layer = Layer()
    x, weights, ids = layer.inputs(tokens, top_k=3)
    right = layer(x, weights[:, ::2], ids[:, ::2], backend=backend)
    ids = ids.long()
    ids[:, 1] = torch.tensor([-1, -7, 6, 2**32 + 1] * (tokens // 4))
    weights[:, 1], ids[2], x[2], right[2] = torch.nan, -1, torch.nan, 0
    assert torch.equal(layer(x, weights, ids, backend=backend), right)


@backends
@pytest.mark.parametrize("tokens", [2, 30])
def test_expert_parallel_shards_sum_to_the_whole(tokens, backend):
    layer = Layer()
    x, weights, ids = layer.inputs(tokens, top_k=3)
    total = 0
    for owned in ([4, 0], [5], [1, 3, 2]):
        expert_map = torch.full((6,), -1, dtype=torch.int32, device=DEVICE)
        expert_map[owned] = torch.arange(len(owned), dtype=torch.int32, device=DEVICE)
        shard = [
            prepare_weight(w.view(torch.uint8)[owned].view(w.dtype), s[owned]) for w, s in layer.raw
        ]
        total += fused_experts(
            x, *shard, weights, ids, expert_map=expert_map, backend=backend
        ).float()
    layer.assert_right(total.to(x.dtype), x, weights, ids)
    assert worst_row(total, layer(x, weights, ids, backend=backend)) < 0.005


def test_a_tokens_result_does_not_depend_on_its_place():
    layer = Layer()
    inputs, order = layer.inputs(40), torch.randperm(40)
    assert torch.equal(layer(*(tensor[order] for tensor in inputs)), layer(*inputs)[order])


def test_a_long_batch_is_chunked(monkeypatch):
    from rocm_moe_plugin.experts import triton_backend

    layer, batches = Layer(experts=2), []
    inputs = layer.inputs(50)
    monkeypatch.setattr(launch, "CHUNK_ELEMENTS", 20 * 2 * 256)
    monkeypatch.setattr(triton_backend, "bucket", lambda tokens: batches.append(tokens) or 32)
    layer.assert_right(layer(*inputs), *inputs)
    assert sorted(set(batches)) == [10, 20]


def test_strided_inputs_and_padded_weights():
    layer = Layer()
    x, weights, ids = layer.inputs(5)
    right = layer(x, weights, ids)
    for i, weight in enumerate(layer.weights):
        padded = torch.nn.functional.pad(weight.data.view(torch.uint8), (0, 256))
        layer.weights[i] = dataclasses.replace(
            weight, data=padded.view(weight.data.dtype)[..., :-256]
        )
    assert torch.equal(layer(*(t.T.contiguous().T for t in (x, weights, ids))), right)


@pytest.mark.parametrize("gpu", [MI355X, MI250X], ids=lambda gpu: gpu.name)
def test_decode_takes_at_most_three_launches_and_no_sort(gpu, pretend):
    pretend(gpu)
    new = functools.partial(torch.empty, device="meta")
    weights = [
        prepare_weight(new(256, n, k, dtype=oracles.FN), new(256, n // 128, k // 128))
        for n, k in ((512, 7168), (7168, 256))
    ]
    for tokens in (1, 16):
        x, ids = new(tokens, 7168, dtype=torch.bfloat16), new(tokens, 8, dtype=torch.int32)
        with triton_launches() as calls:
            fused_experts(x, *weights, new(tokens, 8), ids, backend="triton")
        kernels = [call for call in calls if call != "new_zeros"]  # a GPU keeps its counters
        assert 2 <= len(kernels) <= 3 and "prepare" not in kernels, calls


@backends
def test_no_tokens(backend):
    layer = Layer()
    assert layer(*layer.inputs(0), backend=backend).shape == (0, 256)


def test_it_compiles_as_one_graph():
    layer = Layer()
    inputs = layer.inputs(3)
    compiled = torch.compile(layer.__call__, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), layer(*inputs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": lambda x: x[:, :128]}, ValueError, r"\(tokens, 256\); got \(3, 128\)"),
        ({"x": lambda x: x.double()}, TypeError, "torch.float64"),
        ({"x": lambda x: x.to("meta")}, ValueError, "x is on meta"),
        ({"w13": lambda w: w.data}, TypeError, "w13 must come from prepare_weight"),
        ({"w13": lambda w: w.expert(0)}, ValueError, r"got \(256, 256\)"),
        (
            {"w2": lambda _: prepare_weight(*random_weights(6, 256, 256))},
            ValueError,
            r"\(6, 256, 128\)",
        ),
        ({"topk_ids": lambda ids: ids[:2]}, ValueError, r"\(3, k\).*got \(2, 2\)"),
        ({"topk_ids": lambda ids: ids.float()}, TypeError, "torch.float32"),
        ({"topk_weights": lambda w: w[:, :1]}, ValueError, r"\(3, 2\); got \(3, 1\)"),
        ({"expert_map": lambda _: [0, 1]}, TypeError, "expert_map must be a torch.Tensor"),
        ({"backend": lambda _: "sgl_kernel"}, BackendUnavailableError, "has no fused_experts"),
    ],
)
def test_bad_arguments(change, error, message):
    layer = Layer()
    names = "x", "topk_weights", "topk_ids", "w13", "w2"
    arguments = dict(zip(names, [*layer.inputs(3), *layer.weights], strict=True))
    with pytest.raises(error, match=message):
        fused_experts(**arguments | {name: f(arguments.get(name)) for name, f in change.items()})
