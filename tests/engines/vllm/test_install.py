"""Switching on and off, missing seams, and the compile cache's key."""

import pytest

from rocm_moe_plugin.engines.planner import StrictModeError
from testing.machines import MI355X, write_table
from testing.vllm_layers import (
    AITER,
    NO_AITER,
    backend,
    is_ours,
    logits,
    make_experts,
    make_router,
    route,
    survey,
    warnings,
)


@pytest.mark.parametrize(
    ("env", "on"),
    [
        ({}, False),
        ({"SGLANG_USE_AITER": "1"}, False),
        ({"VLLM_ROCM_USE_AITER": "True"}, True),
        ({"VLLM_ROCM_USE_AITER": "yes"}, False),  # as vLLM reads it
        (AITER | {"ROCM_MOE_PLUGIN": "0"}, False),
        (AITER | {"ROCM_MOE_PLUGIN": "of"}, True),
        ({"ROCM_MOE_PLUGIN": "1"}, True),
        ({"ROCM_MOE_LINEAR": "tirton"}, False),
    ],
)
def test_on_or_off(env, on, rocm):
    assert is_ours(rocm(env=env, max_num_batched_tokens=8, max_model_len=8).linear()) == on


def test_a_misspelt_value_stops_the_start_and_lists_the_valid_ones(rocm):
    with pytest.raises(ValueError, match=r"ROCM_MOE_LINEAR='tirton'.*auto, off, aiter, triton"):
        rocm(env=AITER | {"ROCM_MOE_LINEAR": "tirton"})


def test_patches_are_applied_once_listed_and_undone(rocm, monkeypatch):
    vllm = rocm(plug_in=False)
    from vllm.envs import compile_factors

    from rocm_moe_plugin.engines.vllm import install

    stock_key = compile_factors()
    vllm.plug_in()
    targets = [patch.target for patch in install.applied]
    assert {"RoutedExperts._get_quant_method", "WorkerBase.__init__"} <= set(targets)
    monkeypatch.setenv("ROCM_MOE_LINEAR", "triton")  # other settings, the same process
    vllm.plug_in()
    assert [patch.target for patch in install.applied] == targets

    install.uninstall()
    assert compile_factors() == stock_key and not is_ours(vllm.linear())


@pytest.mark.parametrize(
    "env",
    [{"ROCM_MOE_ROUTER": "off"}, {"VLLM_BATCH_INVARIANT": "1"}],
)
def test_the_router_can_be_left_to_the_engine(env, rocm):
    vllm = rocm(env=NO_AITER | env)
    layer = make_experts(vllm)
    survey(vllm, layer)
    assert backend(layer.router) == "engine" and "_compute_routing" not in vars(layer.router)


@pytest.mark.parametrize(
    ("version", "taken_for", "is_guest"),
    [
        ("{}+rocm723", "", False),
        ("0.26.1rc1.dev681+g1234abc", "", False),
        ("0.37.0rc2.dev9+g1234abc", "{}", False),
        ("dev", "{}", False),
        ("0.37.0rc2.dev9+g1234abc", "", True),
        ("0.1.dev4+ge6821ceac", "", True),
        ("dev", "", True),
        ("0.25.1", "", True),
        ("1.0.0", "", True),
        ("{}", "0.99", True),
    ],
)
def test_which_builds_it_is_a_guest_in(version, taken_for, is_guest, rocm, monkeypatch):
    vllm = rocm(env=NO_AITER, plug_in=False)
    real = "{}.{}.0".format(*vllm.release)
    monkeypatch.setattr("vllm.__version__", version.format(real))
    monkeypatch.setenv("ROCM_MOE_ENGINE_VERSION", taken_for.format(real))
    assert is_ours(vllm.plug_in().linear()) != is_guest
    assert ("ROCM_MOE_ENGINE_VERSION" in vllm.planner.report.text()) == is_guest


def test_a_missing_seam_is_one_warning_and_the_rest_works(rocm, monkeypatch, caplog):
    vllm = rocm(plug_in=False)
    with monkeypatch.context() as older:
        older.delattr("vllm.model_executor.kernels.linear._LINEAR_BACKEND_KERNEL_MAP")
        vllm.plug_in()
    (warning,) = warnings(caplog)
    assert "linear hook stands aside" in warning
    router = make_router()
    route(router, logits())
    assert router.rocm_moe_plan.entry.backend == "aiter" and not is_ours(vllm.linear())


def test_a_seam_with_other_parameters_counts_as_missing(rocm, monkeypatch, caplog):
    vllm = rocm(plug_in=False)
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.quantization import fp8

    monkeypatch.setattr(RoutedExperts, "_get_quant_method", lambda self, quant_config: None)
    vllm.plug_in()
    (warning,) = warnings(caplog)
    assert "experts hook stands aside: this vLLM lacks a seam" in warning
    assert not hasattr(fp8.select_fp8_moe_backend, "__wrapped__")  # nor is it half applied


def test_a_bug_of_ours_is_not_called_a_missing_seam(rocm, monkeypatch, caplog):
    vllm = rocm(plug_in=False)
    monkeypatch.delattr("rocm_moe_plugin.engines.vllm.quantize_pass.patch")
    assert not is_ours(vllm.plug_in().linear())
    (warning,) = warnings(caplog)
    assert "a bug in the plugin" in warning and "seam" not in warning
    assert "Traceback" in caplog.text


def test_strict_stops_on_a_missing_seam(rocm, monkeypatch):
    vllm = rocm(env=AITER | {"ROCM_MOE_STRICT": "1"}, plug_in=False)
    monkeypatch.delattr("vllm.model_executor.kernels.linear._POSSIBLE_FP8_BLOCK_KERNELS")
    with pytest.raises(StrictModeError, match="_POSSIBLE_FP8_BLOCK_KERNELS"):
        vllm.plug_in()


def test_the_compile_cache_key(rocm, tables, monkeypatch):
    vllm = rocm(plug_in=False)
    from vllm.envs import compile_factors

    keys = [compile_factors()]
    for change in (
        vllm.plug_in,
        lambda: monkeypatch.setenv("ROCM_MOE_LINEAR", "triton"),
        lambda: write_table(tables["bpreshuffle"], MI355X, [(256, 384)]),
        lambda: monkeypatch.setattr("rocm_moe_plugin.engines.vllm.cache_key.__version__", "9"),
        vllm.linear,
    ):
        change()
        assert compile_factors() not in keys
        keys.append(compile_factors())
    monkeypatch.setenv("ROCM_MOE_REPORT", "elsewhere.json")
    assert compile_factors() == keys[-1]
