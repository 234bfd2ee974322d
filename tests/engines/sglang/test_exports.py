"""An export loads again, with the plugin and without, or is refused before anything is written."""

import shutil
from dataclasses import replace

import pytest
import torch

from testing import oracles
from testing.checkpoints import FP8
from testing.expert_formats import FP4_EXPERTS, GPT_OSS_MXFP4, INT4
from testing.machines import MI300X, MI355X
from testing.sglang.runner import RELEASE

from .test_experts import BLOCKS, REQUANTIZED_ERROR, random_picks, routed_sum
from .test_linear import is_right
from .test_refusals import SIZE, refused

newest = pytest.mark.skipif(RELEASE < (1, 0), reason="the harness runs this on SGLang 1.0 only")
REMEDY = "ROCM_MOE_LINEAR=off and ROCM_MOE_EXPERTS=off"


@pytest.fixture
def assert_refused(tmp_path, caplog):
    def check(engine):
        (folder := tmp_path / "export").mkdir()
        exporter, peer = engine.exporter, ("127.0.0.1", "0")
        for save in exporter.save_sharded_model, exporter.save_remote_model:
            with pytest.raises(RuntimeError, match=REMEDY):
                save(str(folder))
        for done, message in (
            exporter.init_weights_send_group_for_remote_instance(*peer, 0, 1, "group"),
            exporter.send_weights_to_remote_instance(*peer, "group"),
        ):
            assert not done and REMEDY in message
        assert exporter.get_weights_by_name("lm_head.weight") is None and REMEDY in caplog.text
        assert not list(folder.iterdir())

    return check


def assert_computes(model, folder):
    x, picks = oracles.random_input(3, 256), random_picks(absent=False)
    expected = routed_sum(folder, "minimax", x, *picks[:2])
    y = model.get_submodule(BLOCKS["minimax"]).experts(x, picks)
    assert oracles.worst_row(y, expected) < REQUANTIZED_ERROR and is_right(model, folder)


def test_linears_that_we_lay_out_are_refused(start, checkpoint, assert_refused):
    engine = start("linear", gpu=MI355X, ROCM_MOE_LINEAR="aiter")
    engine.load(checkpoint("minimax"))
    assert_refused(engine)


@newest
@pytest.mark.parametrize("quantization", [INT4, FP4_EXPERTS], ids=["INT4", "MXFP4"])
def test_so_are_four_bit_experts(quantization, start, checkpoint, assert_refused):
    engine = start("experts")
    engine.load(checkpoint("qwen", size=SIZE, quantization=quantization))
    assert_refused(engine)


@newest
def test_so_are_scale_blocks_that_we_made_square(start, checkpoint, monkeypatch, assert_refused):
    from sglang.srt.layers.moe.fused_moe_triton import layer as fused

    parallel = fused.get_parallel()
    half = type("Half", (), {"__getattr__": lambda _, name: getattr(parallel, name)})
    half.moe_tp_size = 2
    monkeypatch.setattr(fused, "get_parallel", half)
    engine, folder = start("experts"), checkpoint("qwen", size=replace(SIZE, width=384))
    engine.load(folder)
    assert_refused(engine)

    engine = start("experts", options={"load_format": "presharded"})
    engine.load(folder)
    assert refused(engine, "experts", "their scale blocks are 64x128")  # as SGLang makes them


@newest
def test_so_is_a_model_that_sglang_alone_refuses(start, checkpoint, monkeypatch, assert_refused):
    from sglang.srt.layers.quantization import mxfp4

    monkeypatch.setattr(mxfp4, "_is_hip", True)
    gfx942 = type("Properties", (), {"gcnArchName": "gfx942"})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gfx942)
    monkeypatch.setattr(mxfp4.Mxfp4MoEMethod, "process_weights_after_loading", lambda *_: None)
    folder = checkpoint("gpt-oss", size=SIZE, quantization=GPT_OSS_MXFP4)
    engine = start("experts", gpu=MI300X, SGLANG_USE_AITER="", options={"enable_lora": True})
    engine.load(folder)
    assert refused(engine, "experts", "--enable-lora")
    assert_refused(engine)

    with pytest.raises(ValueError, match="gfx942 not support mxfp4"):
        start("experts", gpu=MI300X, options={"load_format": "presharded"}).load(folder)


@pytest.mark.parametrize("holder", ["another rank", "the draft model"])
def test_so_is_a_part_of_an_export_whose_rest_would_be(
    holder, start, checkpoint, monkeypatch, assert_refused
):
    from rocm_moe_plugin.engines.sglang import weights

    monkeypatch.setattr(weights, "_has_our_layout", {})
    engine = start()
    engine.load(checkpoint("minimax"))
    is_draft = holder == "the draft model"
    with monkeypatch.context() as patch:
        patch.setattr(engine.runner, "is_draft_worker", is_draft)
        gather = (lambda own: [own]) if is_draft else (lambda own: [own, True])
        weights.settle_exports(engine.runner, gather, built_otherwise=is_draft)
    assert_refused(engine)


@pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=lambda gpu: gpu.name)
def test_weights_that_we_only_read_are_exported_and_load_again(
    gpu, start, acts_on, checkpoint, tmp_path
):
    folder, ours = checkpoint("minimax"), {"ROCM_MOE_EXPERTS": "triton"}
    engine = start("linear", "experts", gpu=gpu, **ours)
    engine.load(folder)
    assert engine.entry(".experts").backend == "triton"
    engine.exporter.save_sharded_model(str(tmp_path))
    shutil.copy(folder / "config.json", tmp_path)

    for switches, backend in (ours | {"ROCM_MOE_LINEAR": "triton"}, "triton"), ({}, "engine"):
        engine = start(gpu=gpu, options={"load_format": "sharded_state"}, **switches)
        acts_on("load_format")
        assert_computes(engine.load(tmp_path), folder)
        assert (engine.entry("o_proj").backend, engine.entry(".experts").backend) == (
            "engine",
            backend,
        )


@pytest.mark.parametrize("writes", [True, False], ids=["we write", "we read"])
def test_the_presharded_loaders_files_are_sglangs_own(writes, start, acts_on, checkpoint, tmp_path):
    """It saves the prepared weights at its first start, and loads those at the next."""
    folder = shutil.copytree(checkpoint("minimax", quantization=FP8), tmp_path / "model")
    ours = {"ROCM_MOE_LINEAR": "triton", "ROCM_MOE_EXPERTS": "triton"}
    for with_us in writes, not writes:
        switches = ours if with_us else {}
        engine = start(gpu=MI355X, options={"load_format": "presharded"}, **switches)
        acts_on("load_format")
        assert_computes(engine.load(folder), folder)
        assert refused(engine, "linear", "--load-format presharded") == with_us
        assert list(folder.glob("presharded/*/READY"))
