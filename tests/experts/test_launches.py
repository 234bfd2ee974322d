"""Launch settings that a GPU's rules choose, and the interpreter's do not."""

from dataclasses import replace

import pytest

from rocm_moe_plugin.experts import launch as rules
from rocm_moe_plugin.experts import triton_backend, tuned
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.formats.spec import FORMATS
from rocm_moe_plugin.kernels.launch import Launch
from rocm_moe_plugin.runtime.device import KNOWN_DEVICES, Device
from testing.formats import Layer

H200 = Device("NVIDIA H200", "sm_90", 132)


@pytest.fixture
def as_nvidia_loads(monkeypatch):
    """Whatever the device, weights are loaded in the order of NVIDIA's lanes."""
    constants = triton_backend.tile_constants
    triton_backend._bindings.cache_clear()
    monkeypatch.setattr(
        triton_backend,
        "tile_constants",
        lambda gpu, launch, *rest, **options: constants(gpu, launch, *rest, **options)._replace(
            MMA_WARPS=launch.warps
        ),
    )
    yield
    triton_backend._bindings.cache_clear()


@pytest.mark.parametrize("kind", ["int4_g32_zero", "mxfp4", "nvfp4", "plain", "fp8_channel"])
def test_a_gemv_step_of_three_blocks(kind, as_nvidia_loads):
    tile = Launch(8, 256, 2, warps=2, stages=1, weight_left=True, quantizes=True, block_k=384)
    layer = Layer(kind, 2, 768, 384 if kind == "plain" else 352)
    layer.check_launch(rules.ExpertsLaunch(tile, tile, gemv=True), 1)


AITERS = ["mxfp4_shuffled", "mxfp4_gate-up", "int4_flydsl"]


@pytest.mark.parametrize("nvidia", [False, True], ids=["CDNA's lanes", "NVIDIA's"])
@pytest.mark.parametrize("kind", AITERS)
def test_aiters_layouts_in_gemv_steps_of_three_blocks(kind, nvidia, request):
    if nvidia:
        request.getfixturevalue("as_nvidia_loads")
    tile = Launch(8, 256, 2, warps=2, stages=1, weight_left=True, quantizes=True, block_k=384)
    Layer(kind, 2, 768, 384).check_launch(rules.ExpertsLaunch(tile, tile, gemv=True), 1)


@pytest.mark.parametrize("block_k", [128, 256])
@pytest.mark.parametrize("kind", AITERS)
def test_aiters_layouts_with_scales_a_step_ahead(kind, block_k, as_nvidia_loads):
    tile = Launch(8, 128, 2, stages=3, weight_left=True, block_k=block_k)
    layer = Layer(kind, 2, 640, 384)
    layer.check_launch(rules.ExpertsLaunch(tile, tile, 16), 3)
    layer.check_launch(rules.ExpertsLaunch(*[replace(tile, splits=5)] * 2, gemv=True), 1)


@pytest.mark.parametrize("splits", [0, 2])
def test_scales_and_zero_points_that_are_loaded_a_step_ahead(splits, as_nvidia_loads):
    tile = Launch(8, 128, splits, stages=3, weight_left=True, block_k=256)
    Layer("int4_g64_zero", 2, 832, 320).check_launch(rules.ExpertsLaunch(tile, tile, 16), 3)


@pytest.mark.parametrize(
    ("kind", "hidden", "width"), [("mxfp8", 352, 160), ("mxfp8_shuffled", 256, 256)]
)
def test_mxfp8_with_its_groups_folded(kind, hidden, width):
    tile = Launch(8, 128, 0, weight_left=True)
    Layer(kind, 2, hidden, width).check_launch(rules.ExpertsLaunch(tile, tile, 32), 9)


@pytest.mark.parametrize(
    "gpu", [H200, *map(KNOWN_DEVICES.get, ("mi300x", "mi355x", "8060s"))], ids=str
)
@pytest.mark.parametrize("name", FORMATS)
def test_every_rule_gives_settings_that_a_tuning_file_may_hold(gpu, name):
    for hidden, width in (7168, 256), (2048, 768), (3072, 3072), (4096, 384):
        sizes = {"experts": 128, "hidden": hidden, "width": width, "top_k": 8}
        problem = ExpertsProblem(**sizes, fp8=gpu.fp8, format=FORMATS[name])
        for tokens in 1, 2, 4, 8, 32, 64, 4096:
            assert tuned.fits(tuned.rule(problem, tokens, gpu), tokens, problem), (sizes, tokens)
