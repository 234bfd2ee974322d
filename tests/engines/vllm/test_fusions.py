"""vLLM's real ROCm fusion passes, and Inductor, over real layers on aiter's double."""

import pytest
import torch

from testing import oracles
from testing.launches import launches
from testing.machines import MI355X, write_table
from testing.vllm_compiler import compile_layers

SHAPES = {
    "self_attn.fused_qkv_a_proj": (704, 256),
    "self_attn.q_b_proj": (384, 128),
    "self_attn.o_proj": (256, 384),
    "mlp.gate_up_proj": (512, 256),
    "mlp.down_proj": (256, 256),
}
COMPILED = {
    "enforce_eager": False,
    "compilation_config": {
        "custom_ops": ["+quant_fp8"],
        "cudagraph_mode": "NONE",
        "pass_config": {"fuse_mla_dual_rms_norm": True},
    },
}


class Block(torch.nn.Module):
    """A DeepSeek layer with the attention left out: every way that a linear gets its input."""

    def __init__(self, vllm):
        from vllm.model_executor.layers.activation import SiluAndMul
        from vllm.model_executor.layers.layernorm import RMSNorm

        super().__init__()
        torch.manual_seed(0)
        self.a, self.q, self.o, self.up, self.down = (
            vllm.linear(name, *shape) for name, shape in SHAPES.items()
        )
        self.norms = torch.nn.ModuleList(RMSNorm(width) for width in (256, 128, 512, 256))
        self.silu = SiluAndMul()

    def forward(self, x):
        q, kv = self.a(self.norms[0](x))[0].split([128, 576], -1)
        kv, rope = kv.split([512, 64], -1)
        q, kv = self.q(self.norms[1](q))[0], self.norms[2](kv)
        hidden, residual = self.norms[3](self.o(q)[0], x)
        return self.down(self.silu(self.up(hidden)[0]))[0], residual, kv, rope


def compile_block(vllm):
    return compile_layers(vllm, Block(vllm))


@pytest.fixture
def vllm(rocm, tables, monkeypatch):
    write_table(tables["bpreshuffle"], MI355X, SHAPES.values(), ms=(16, 32))
    started = rocm(plug_in=False, **COMPILED)
    import vllm.compilation.passes.pass_manager as passes
    from vllm.compilation.counter import compilation_counter
    from vllm.ir import enable_torch_wrap

    for name in ("RMSNormQuantFusionPass", "ActivationQuantFusionPass"):
        monkeypatch.setattr(passes, name, passes.NoOpEliminationPass)
    monkeypatch.setattr(compilation_counter, "num_models_seen", 1)  # as a compiled model leaves it
    with enable_torch_wrap(True):
        yield started


def aiter_launches(vllm, compiled, x):
    with torch.compiler.set_stance("fail_on_recompile"):
        vllm.aiter.calls.clear()
        return compiled(x), list(vllm.aiter.calls)


def test_vllms_own_shuffled_gemm_forgoes_fusions_that_we_keep(vllm):
    """vLLM 0.30 alone has one. Its quantiser transposes the scales, and no pattern matches that."""
    if vllm.release != (0, 30):
        pytest.skip("this vLLM has no shuffled GEMM of its own")
    x, sides = oracles.random_input(19, 256), []
    for _ in "stock", "ours":
        compiled, matches = compile_block(vllm)
        fused = [matches[f"RocmAiter{n}QuantFusionPass"] for n in ("RMSNorm", "SiluMulFp8Group")]
        sides.append((fused, len(aiter_launches(vllm, compiled, x)[1])))
        vllm.plug_in()
    assert sides == [([1, 0], 11), ([3, 1], 9)]


def test_fusions_match_as_often_and_no_launch_is_added(vllm, monkeypatch):
    x = oracles.random_input(19, 256)
    with monkeypatch.context() as patch:
        if vllm.release == (0, 30):  # compare with its plain GEMM, as in every other release
            tuned = "vllm._aiter_ops.rocm_aiter_ops.is_blockscale_bpreshuffle_tuned"
            patch.setattr(tuned, lambda n, k: False)
        stock, stock_matches = compile_block(vllm)
    expected, stock_calls = aiter_launches(vllm, stock, x)

    ours, matches = compile_block(vllm.plug_in())
    assert matches.pop("QuantizePass") == 5
    assert matches.pop("NormQuantPass") == 0
    assert matches == stock_matches
    assert matches["RocmAiterRMSNormQuantFusionPass"] == 3
    assert vllm.is_older or matches["MLADualRMSNormFusionPass"] == 1
    assert matches["RocmAiterSiluMulFp8GroupQuantFusionPass"] == 1

    from rocm_moe_plugin.gemm.linear import aiter_backend

    by_column, convert = [], aiter_backend._to_aiter_scale_layout
    monkeypatch.setattr(
        aiter_backend,
        "_to_aiter_scale_layout",
        lambda s: by_column.append(s.T.is_contiguous()) or convert(s),
    )
    actual, calls = aiter_launches(vllm, ours, x)
    assert by_column == [True] * 4  # so no scale is copied; the fifth linear quantises for itself
    # The same kernels, with the GEMMs shuffled, and ours in place of aiter's SiLU.
    shuffled = [
        c.replace("blockscale", "blockscale_bpreshuffle") for c in stock_calls if "act_mul" not in c
    ]
    assert calls == shuffled
    # Ours quantises SiLU's result unrounded, so `down_proj`'s input is rounded to FP8 afresh: 2.7%
    # a value, on each side. Nothing else differs.
    assert oracles.worst_row(actual[0], expected[0]) < 0.05
    assert all(map(torch.equal, actual[1:], expected[1:]))
    with launches() as seen:
        torch.ops.rocm_moe.rocm_aiter_rmsnorm_fp8_group_quant_transposed(x, x[0], 1e-6, 128)
    assert seen == ["fused_rms_fp8_group_quant"]


def test_a_producer_that_fails_its_check_is_replaced_by_the_original_and_a_copy(
    vllm, monkeypatch, caplog
):
    from aiter.ops.triton import fused_fp8_quant

    right = fused_fp8_quant.fused_rms_fp8_group_quant
    monkeypatch.setattr(
        fused_fp8_quant,
        "fused_rms_fp8_group_quant",
        lambda *a, **k: right(*a, **k | {"transpose_scale": False}),
    )
    vllm.plug_in().linear("mlp.gate_up_proj", 512, 256)
    assert "a copy transposes them instead" in caplog.text
    arguments = oracles.random_input(5, 256), torch.ones(256), 1e-6, 128
    _, scale = torch.ops.rocm_moe.rocm_aiter_rmsnorm_fp8_group_quant_transposed(*arguments)
    assert scale.stride() == (1, 5)
    assert torch.equal(scale, torch.ops.vllm.rocm_aiter_rmsnorm_fp8_group_quant(*arguments)[1])


def test_after_a_fused_all_reduce_shuffling_must_pay_for_a_copy(vllm, tables):
    vllm.config.compilation_config.pass_config.fuse_allreduce_rms = True
    write_table(tables["plain"], MI355X, [(704, 256), (256, 384)], ms=(16, 32), us=10.5)
    write_table(tables["plain"], MI355X, [(512, 256)], ms=(16, 32), us=13.0)
    vllm.plug_in()
    entries = {name: vllm.entry(vllm.linear(name, *shape)) for name, shape in SHAPES.items()}
    assert entries["self_attn.fused_qkv_a_proj"].backend == "engine"
    assert entries["self_attn.o_proj"].backend == "aiter"
    assert entries["mlp.gate_up_proj"].backend == "aiter"
    assert "one more launch" in entries["mlp.gate_up_proj"].notes[0]


def test_a_model_that_is_never_traced_pays_for_no_copy(vllm, tables, monkeypatch):
    """GLM-5 and DeepSeek-V3.2 on ROCm: the mode is on, but nothing supports `torch.compile`."""
    monkeypatch.setattr("vllm.compilation.counter.compilation_counter.num_models_seen", 0)
    vllm.config.compilation_config.pass_config.fuse_allreduce_rms = True
    write_table(tables["plain"], MI355X, [(704, 256)], ms=(16, 32), us=10.5)
    entry = vllm.plug_in().entry(vllm.linear("self_attn.fused_qkv_a_proj", 704, 256))
    assert (entry.backend, entry.notes) == ("aiter", ())
    assert "fused_rms_fp8_group_quant" not in vllm.aiter.calls  # no producer is checked


def test_the_custom_op_passes_torchs_own_checks(vllm):
    layer = vllm.plug_in().linear()
    kernel, x = layer.quant_method.fp8_linear, oracles.random_input(5, 384)
    arguments = x, None, layer.weight.data, layer.weight_scale_inv.data, x.dtype, kernel.plan, True
    checks = torch.library.opcheck(
        torch.ops.rocm_moe.vllm_linear,
        arguments,
        test_utils=("test_faketensor", "test_aot_dispatch_dynamic"),
    )
    assert set(checks.values()) == {"SUCCESS"}
