"""Switching on and off, missing seams, and the compile cache's key."""

import pytest

from rocm_moe_plugin.engines.planner import StrictModeError
from testing.machines import MI355X, write_table
from testing.vllm_layers import (
    AITER,
    NO_AITER,
    decision,
    is_ours,
    logits,
    make_router,
    route,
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

    stock_key, stock_routing = compile_factors(), type(make_router())._compute_routing
    vllm.plug_in()
    targets = [patch.target for patch in install.applied]
    assert {"GroupedTopKRouter._compute_routing", "WorkerBase.__init__"} <= set(targets)
    monkeypatch.setenv("ROCM_MOE_LINEAR", "triton")  # other settings, the same process
    vllm.plug_in()
    assert [patch.target for patch in install.applied] == targets
    assert type(make_router())._compute_routing.__wrapped__ is stock_routing

    install.uninstall()
    assert compile_factors() == stock_key and not is_ours(vllm.linear())
    assert type(make_router())._compute_routing is stock_routing


@pytest.mark.parametrize(
    "env",
    [{"ROCM_MOE_ROUTER": "off"}, {"VLLM_BATCH_INVARIANT": "1"}],
)
def test_the_router_can_be_left_to_the_engine(env, rocm):
    rocm(env=AITER | env)
    assert not hasattr(type(make_router())._compute_routing, "__wrapped__")


@pytest.mark.parametrize("version", ["0.25.1", "0.37.0", "1.0.0", "0.1.dev4+ge6821ceac", "dev"])
def test_an_unknown_vllm_is_one_warning(version, rocm, monkeypatch, caplog):
    vllm = rocm(plug_in=False)
    monkeypatch.setattr("vllm.__version__", version)
    assert not is_ours(vllm.plug_in().linear())
    (warning,) = warnings(caplog)
    assert f"0.26 to 0.36, not {version}" in warning and "ROCM_MOE_ENGINE_VERSION" in warning


@pytest.mark.parametrize(
    ("version", "taken_for", "layout"),
    [
        ("0.36.0+rocm723", "", "bpreshuffle"),
        ("0.28.1rc1.dev681+g1234abc", "", "bpreshuffle"),
        ("0.37.0rc2.dev9+g1234abc", "", "plain"),
        ("0.37.0rc2.dev9+g1234abc", "0.36.0", "bpreshuffle"),
        ("dev", "0.36.0", "bpreshuffle"),
    ],
)
def test_nightlies_and_untagged_builds(version, taken_for, layout, rocm, monkeypatch):
    vllm = rocm(env=NO_AITER | {"ROCM_MOE_ENGINE_VERSION": taken_for}, plug_in=False)
    monkeypatch.setattr("vllm.__version__", version)
    assert decision(vllm.plug_in(), vllm.linear()) == ("triton", layout)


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
    cls = type(make_router(8, 4))
    monkeypatch.setattr(cls, "_compute_routing", lambda self, router_logits, indices_type: None)
    vllm.plug_in()
    (warning,) = warnings(caplog)
    assert "router hook stands aside: this vLLM lacks a seam" in warning
    assert not hasattr(type(make_router())._compute_routing, "__wrapped__")  # nor is half applied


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
