"""What version 0.1.0 offered. Programs are written against it, so it may grow but not change."""

import dataclasses
import inspect
from importlib import import_module

import pytest
import torch

import rocm_moe_plugin
from rocm_moe_plugin import BackendUnavailableError, BlockScaleWeight, Fp4Weight

SIGNATURES = {
    "select_experts": lambda logits, bias, top_k, *, num_groups=1, topk_groups=1, renormalize=True,
        scale=1.0, scoring="sigmoid", backend=None: ...,
    "prepare_weight": lambda weight, scale, *, layout=None: ...,
    "quantize": lambda x, *, dtype=None: ...,
    "blockscale_linear": lambda x, weight, bias=None, *, x_scale=None, out_dtype=None,
        backend=None: ...,
    "fused_experts": lambda x, w13, w2, topk_weights, topk_ids, *, expert_map=None,
        backend=None: ...,
    "grouped_gemm": lambda x, weight, group_sizes, *, num_cu=None, backend=None: ...,
    "prepare_fp4_weight": lambda packed, scale, *, format, global_scale=None: ...,
    "BlockScaleWeight": lambda data, scale, layout: ...,
    "Fp4Weight": lambda data, scale, global_scale, format, small_scales=False: ...,
}  # fmt: skip


def changes(released, current):
    """The parameters for which a call that was valid would now fail, or mean something else."""
    old, new = (inspect.signature(function).parameters for function in (released, current))

    def kept(index, was):
        now = new.get(was.name)
        if now is None or (was.default is not was.empty and now.default != was.default):
            return False
        if was.kind == was.KEYWORD_ONLY:
            return now.kind in (now.KEYWORD_ONLY, now.POSITIONAL_OR_KEYWORD)
        return now.kind == was.kind and list(new).index(was.name) == index

    required = [name for name, p in new.items() if name not in old and p.default is p.empty]
    return [p.name for i, p in enumerate(old.values()) if not kept(i, p)] + required


@pytest.mark.parametrize(
    ("current", "changed"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: ..., []),
        (lambda x, b=1, *, c=2: ..., ["a", "x"]),
        (lambda a, d=0, b=1, *, c=2: ..., ["b"]),
        (lambda a, *, b=1, c=3: ..., ["b", "c"]),
    ],
)
def test_the_comparison_tells_additions_from_changes(current, changed):
    assert changes(lambda a, b=1, *, c=2: ..., current) == changed


@pytest.mark.parametrize("name", SIGNATURES)
def test_released_signatures(name):
    assert name in rocm_moe_plugin.__all__
    assert changes(SIGNATURES[name], getattr(rocm_moe_plugin, name)) == []


def test_released_weights_keep_their_fields_and_methods():
    block = BlockScaleWeight(
        torch.ones(2, 16, 128).to(torch.float8_e4m3fn), torch.full((2, 1, 1), 3.0), "bpreshuffle"
    )
    ones, twos = torch.full((2, 16, 64), 0x22).byte(), torch.full((2, 16, 4), 128).byte()
    for weight in block, Fp4Weight(ones, twos, torch.full((2,), 1.5), "mxfp4"):
        released = inspect.signature(SIGNATURES[type(weight).__name__]).parameters
        assert [field.name for field in dataclasses.fields(weight)][: len(released)] == [*released]
        assert torch.equal(weight.dequantize(), torch.full((2, 16, 128), 3.0))
        assert torch.equal(weight.expert(index=1).dequantize(), torch.full((16, 128), 3.0))
        assert weight in {weight} and dataclasses.replace(weight) != weight  # by identity


def test_the_released_error_is_a_value_error():
    assert "BackendUnavailableError" in rocm_moe_plugin.__all__
    assert issubclass(BackendUnavailableError, ValueError)


@pytest.mark.parametrize(
    ("module", "name"),
    [("cli", "main"), ("engines.vllm", "register"), ("engines.sglang", "register")],
)
def test_released_entry_points(module, name):
    assert changes(lambda: ..., getattr(import_module(f"rocm_moe_plugin.{module}"), name)) == []
