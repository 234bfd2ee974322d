"""SGLang's own FP8 layers, as its model runner loads them from a checkpoint."""

import pytest
import torch
from safetensors.torch import load_file

from rocm_moe_plugin.engines.planner import StrictModeError
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from testing import oracles
from testing.machines import MI300X, MI355X, write_table
from testing.sglang.runner import RELEASE
from tests.measure.examples import measured, write

O_PROJ = "model.layers.1.self_attn.o_proj"
SHAPES = [(256, 256), (768, 256)]  # MiniMax's o_proj and qkv_proj
FORMATS = pytest.mark.parametrize("compressed", [False, True], ids=["fp8", "compressed-tensors"])


def stored(folder, name=O_PROJ):
    tensors = load_file(folder / "model.safetensors")
    scale = next(t for key, t in tensors.items() if key.startswith(f"{name}.weight_scale"))
    return tensors[f"{name}.weight"], scale


def error(model, folder, name=O_PROJ):
    """Of the worst row. Within a block, every quantiser keeps these inputs exactly."""
    weight, scale = stored(folder, name)
    k = weight.shape[1]
    sizes = (torch.rand(3, k // 128) + 0.5).bfloat16().repeat_interleave(128, 1)
    x = sizes * torch.tensor([1, -1, 0.5, -0.25]).bfloat16()[torch.randint(4, (3, k))]
    expected = x.double() @ oracles.dequantized(weight, scale, 128).T
    return oracles.worst_row(model.get_submodule(name)(x)[0], expected)


def is_right(*arguments):
    return error(*arguments) < oracles.ROW_ERROR[torch.bfloat16]


def runs(engine, suffix="o_proj"):
    entry = engine.entry(suffix)
    return entry.backend, entry.layout


@FORMATS
def test_triton_serves_a_shuffled_weight(compressed, start, checkpoint):
    engine, folder = start("linear"), checkpoint("minimax", compressed)
    model = engine.load(folder)
    assert runs(engine) == ("triton", "bpreshuffle") and is_right(model, folder)
    layer = model.get_submodule(O_PROJ)
    assert layer.aiter_bpreshuffled and layer.weight.is_shuffled  # SGLang's own marks
    assert layer(torch.zeros(0, 256, dtype=torch.bfloat16))[0].shape == (0, 256)
    assert layer(torch.zeros(2, 3, 256, dtype=torch.bfloat16))[0].shape == (2, 3, 256)

    layer.weight.data.copy_(stored(folder)[0])  # the wrong layout must show
    assert error(model, folder) > 1


def test_what_mla_reads_directly_stays_plain(start, checkpoint):
    engine, folder = start("linear", gpu=MI355X, ROCM_MOE_LINEAR="aiter"), checkpoint("deepseek")
    model, kv_b = engine.load(folder), "model.layers.1.self_attn.kv_b_proj"
    assert runs(engine, "kv_b_proj") == ("aiter", "plain") and is_right(model, folder, kv_b)
    assert "not shuffled: the model reads it directly" in engine.why("kv_b_proj")
    weight = model.get_submodule(kv_b).weight
    assert torch.equal(weight.view(torch.uint8), stored(folder, kv_b)[0].view(torch.uint8))
    for name in ("fused_qkv_a_proj_with_mqa", "q_b_proj", "o_proj", "gate_up_proj", "down_proj"):
        assert runs(engine, name) == ("aiter", "bpreshuffle")


@pytest.mark.parametrize("tuned", [False, True])
def test_a_layer_that_sglang_runs_on_aiter_is_left_to_it(tuned, start, checkpoint, tables):
    write_table(tables["bpreshuffle"], MI355X, SHAPES * tuned)
    engine, folder = start("linear", gpu=MI355X), checkpoint("minimax")
    model = engine.load(folder)
    assert runs(engine)[0] == "engine" and is_right(model, folder)
    reason = "already runs it on aiter" if tuned else "runs aiter_w8a8_block_fp8_linear"
    assert reason in engine.why("o_proj")


@pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("backend", ["aiter", "triton"])
def test_a_named_backend_takes_it_over_and_shuffles_once(gpu, backend, start, checkpoint):
    engine, folder = start("linear", gpu=gpu, ROCM_MOE_LINEAR=backend), checkpoint("minimax")
    model = engine.load(folder)
    engine.aiter.calls.clear()
    assert runs(engine) == (backend, "bpreshuffle") and is_right(model, folder)
    assert ("gemm_a8w8_blockscale_bpreshuffle" in engine.aiter.calls) == (backend == "aiter")


@pytest.mark.parametrize("backend", ["aiter", "triton"])
def test_so_does_a_tuning_file(backend, start, checkpoint, tmp_path):
    problem = LinearProblem(n=256, k=256, fp8=MI355X.fp8)
    rival = "aiter_w8a8_block_fp8_linear"
    won = measured(problem, {8: backend}, MI355X, "bpreshuffle", "engine", engine_kernel=rival)
    engine = start("linear", gpu=MI355X, ROCM_MOE_TUNING=str(write(tmp_path / "tuned.json", won)))
    folder = checkpoint("minimax")
    assert is_right(engine.load(folder), folder)
    assert (runs(engine), runs(engine, "qkv_proj")[0]) == ((backend, "bpreshuffle"), "engine")


def test_a_miscompiled_aiter_is_passed_over_or_stops_the_start(start, checkpoint, tables):
    write_table(tables["bpreshuffle"], MI355X, SHAPES)
    faulty, folder = {"gpu": MI355X, "double": {"wrong_from_m": 2}}, checkpoint("minimax")
    engine = start("linear", **faulty)
    assert is_right(engine.load(folder), folder)
    assert engine.why("o_proj").startswith("triton; not aiter: failed the self-check")
    with pytest.raises(StrictModeError, match="passing over aiter for linear"):
        start("linear", ROCM_MOE_STRICT="1", **faulty).load(folder)


def test_on_gfx950_compressed_tensors_never_reach_sglangs_shuffled_kernel(
    start, checkpoint, tables, monkeypatch
):
    folder = checkpoint("minimax", True)
    engine = start(gpu=MI355X)
    assert error(engine.load(folder), folder) > 1  # SGLang alone
    assert "not repaired: SGLang's aiter kernel would read" in engine.why("o_proj")
    with pytest.raises(StrictModeError, match="wrong results ahead, as ROCM_MOE_LINEAR=off"):
        start(gpu=MI355X, ROCM_MOE_STRICT="1").load(folder)

    write_table(tables["bpreshuffle"], MI355X, SHAPES[:1])
    engine = start("linear", gpu=MI355X)
    assert is_right(engine.load(folder), folder)
    assert (runs(engine)[0], runs(engine, "qkv_proj")[0]) == ("aiter", "triton")

    tables["bpreshuffle"].write_text("")
    engine = start("linear", gpu=MI355X)
    monkeypatch.setattr(
        "rocm_moe_plugin.planning.selection.Host.triton_refusal", lambda _: "broken"
    )
    assert is_right(engine.load(folder), folder) and runs(engine)[0] == "engine"
    assert "would read this plain weight as a shuffled one" in engine.why("o_proj")


@pytest.mark.parametrize(
    ("options", "backend"),
    [({}, "triton"), ({"cpu_offload_gb": 4}, "engine"), ({"fp8_gemm_backend": "triton"}, "engine")],
)
def test_nor_do_they_off_the_allow_list_or_where_we_stand_aside(
    options, backend, start, checkpoint
):
    engine, folder = start("linear", gpu=MI355X, options=options), checkpoint("qwen", True)
    model = engine.load(folder)
    assert runs(engine)[0] == backend and is_right(model, folder)
    assert "; repaired: SGLang's aiter kernel would read" in engine.why("o_proj")
    weight = model.get_submodule(O_PROJ).weight
    assert torch.equal(weight.view(torch.uint8), stored(folder)[0].view(torch.uint8))


@pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=lambda gpu: gpu.name)
def test_a_shape_that_sglang_runs_on_aiters_triton_gemm_is_not_checked_on_ck(
    gpu, start, checkpoint, tables, monkeypatch
):
    from sglang.srt.layers.quantization import fp8_utils

    write_table(tables["bpreshuffle"], gpu, SHAPES)
    switches = {"ROCM_MOE_STRICT": "1", "SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK": "0"}
    engine = start("linear", gpu=gpu, double={"wrong_from_m": 2}, **switches)
    monkeypatch.setattr(fp8_utils, "use_aiter_triton_gemm_w8a8_tuned_gfx950", lambda n, k: True)
    engine.load(checkpoint("minimax"))
    assert runs(engine)[0] == "engine" and "on aiter's Triton GEMM" in engine.why("o_proj")
    assert engine.planner.report.checked_kernels == 0


@pytest.mark.parametrize("backend", ["aiter", "torch"])
@pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=lambda gpu: gpu.name)
def test_a_quantised_input_in_each_layout_that_sglang_makes(gpu, backend, start, checkpoint):
    folder = checkpoint("minimax")
    layer = start("linear", gpu=gpu, ROCM_MOE_LINEAR=backend).load(folder).get_submodule(O_PROJ)
    q, scale = oracles.quantized(oracles.random_input(3, 256), layer.weight.dtype)
    expected = oracles.linear(q, *stored(folder), x_scale=scale)
    by_column = scale.T.contiguous()
    mislabelled = gpu is MI355X and RELEASE >= (0, 5, 13)
    for given in (by_column.T, by_column.view(3, 2) if mislabelled else scale):
        y = layer.quant_method.apply(layer, (q, given))
        assert y.dtype == torch.bfloat16
        assert oracles.worst_row(y, expected) < oracles.ROW_ERROR[torch.bfloat16]
    with pytest.raises(ValueError, match=r"scales of shape \(3, 2\); got .* of \(3, 1\)"):
        layer.quant_method.apply(layer, (q, scale[:, :1]))


def test_it_compiles_into_one_graph_and_adds_a_bias(start, checkpoint):
    folder = checkpoint("minimax")
    layer = start("linear", gpu=MI355X, ROCM_MOE_LINEAR="aiter").load(folder).get_submodule(O_PROJ)
    x, bias = oracles.random_input(3, 256), torch.randn(256).bfloat16()
    apply = torch.compile(layer.quant_method.apply, backend="aot_eager", fullgraph=True)
    expected = layer.quant_method.apply(layer, x) + bias
    assert torch.equal(apply(layer, x, bias), expected)


def test_an_unlisted_model_keeps_the_layout_that_sglang_gives_it(start, checkpoint):
    engine, folder = start("linear"), checkpoint("qwen")
    assert is_right(engine.load(folder), folder) and runs(engine) == ("triton", "plain")
    engine = start("linear", gpu=MI355X)
    assert is_right(engine.load(folder), folder) and runs(engine)[0] == "engine"
    engine = start("linear", gpu=MI355X, ROCM_MOE_LINEAR="triton")
    model = engine.load(folder)
    engine.aiter.calls.clear()
    assert is_right(model, folder)
    if not hasattr(model.get_submodule(O_PROJ), "aiter_bpreshuffled") and RELEASE < (1, 0):
        assert runs(engine)[0] == "engine" and "does not know" in engine.why("o_proj")
        return  # this SGLang does not mark what it shuffles
    assert runs(engine) == ("triton", "bpreshuffle")
    assert not engine.aiter.calls and "not shuffled" not in engine.why("o_proj")
