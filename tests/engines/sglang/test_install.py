"""Switching on and off, and hooks that SGLang could not apply."""

import functools
import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from packaging.version import Version

from rocm_moe_plugin.engines import sglang as plugin
from rocm_moe_plugin.engines.planner import StrictModeError
from testing.engine import HARNESS
from testing.machines import MI355X
from testing.sglang.runner import RELEASE, server_args
from testing.sglang.server import environment

DP_ATTENTION = (
    {"attn_dp_size": 8} if RELEASE >= (0, 5, 22) else {"enable_dp_attention": True, "dp_size": 8}
)


@pytest.fixture
def registry(engine, monkeypatch):
    """What would be handed to SGLang's registry by one more, fresh, `install`."""
    from rocm_moe_plugin.engines.sglang import hooks, install

    targets = []
    monkeypatch.setattr(install, "hooks", {})
    monkeypatch.setattr(install, "install", install.install.__wrapped__)
    monkeypatch.setattr(hooks.HookRegistry, "register", lambda target, *_: targets.append(target))

    def register(**switches):
        for name, value in switches.items():
            monkeypatch.setenv(name, value)
        plugin.register()
        return [target.rpartition(".")[2] for target in targets]

    return register


@pytest.mark.parametrize(
    ("switches", "rocm", "on"),
    [
        ({}, True, False),
        ({"VLLM_ROCM_USE_AITER": "1"}, True, False),
        ({"SGLANG_USE_AITER": "1"}, True, True),
        ({"SGLANG_USE_AITER": "True"}, True, True),
        ({"SGLANG_USE_AITER": "1"}, False, False),
        ({"SGLANG_USE_AITER": "1", "ROCM_MOE_PLUGIN": "0"}, True, False),
        ({"ROCM_MOE_PLUGIN": "1"}, False, True),
        ({"ROCM_MOE_LINEAR": "tirton"}, True, False),
    ],
)
def test_on_or_off(switches, rocm, on, registry, monkeypatch):
    monkeypatch.setattr("torch.version.hip", "7.2.0" if rocm else None)
    assert bool(registry(**switches)) == on


def test_off_sglang_loads_the_installed_plugin_and_nothing_changes(tmp_path):
    code = """
import json, sys
from sglang.srt import plugins
before = set(sys.modules)
plugins.load_plugins()
print(json.dumps([sorted(set(sys.modules) - before), list(plugins.HookRegistry._hooks)]))
"""
    env = environment(tmp_path, {"SGLANG_PLUGINS": "rocm_moe_plugin"})
    output = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=tmp_path, text=True)
    imported, hooks = json.loads(output.splitlines()[-1])
    ours = ["", ".engines", ".engines.sglang", ".settings"]
    assert (imported, hooks) == ([f"rocm_moe_plugin{name}" for name in ours], [])


def test_an_operator_that_is_off_is_not_hooked(registry):
    hooked = registry(ROCM_MOE_PLUGIN="1", ROCM_MOE_ROUTER="off", ROCM_MOE_LINEAR="off")
    assert "load_model" in hooked and not {"fused_topk", "_initialize_model"} & set(hooked)


def test_a_misspelt_value_stops_the_process(registry):
    with pytest.raises(SystemExit, match=r"ROCM_MOE_LINEAR='tirton'.*auto, off, aiter, triton"):
        registry(ROCM_MOE_PLUGIN="1", ROCM_MOE_LINEAR="tirton")


@pytest.mark.parametrize("version", ["0.5.10.post1", "1.1.0", "0.0.0.dev0"])
def test_in_an_unknown_sglang_nothing_that_builds_a_model_is_hooked(version, registry, monkeypatch):
    monkeypatch.setattr("sglang.__version__", version)
    hooked = registry(ROCM_MOE_PLUGIN="1")
    assert [name for name in hooked if "topk" not in name] == ["load_model"]


def test_an_untagged_build_is_taken_for_the_stated_release(registry, monkeypatch):
    monkeypatch.setattr("sglang.__version__", "0.0.0.dev0")
    stated = ".".join(map(str, RELEASE))
    switches = {"ROCM_MOE_PLUGIN": "1", "ROCM_MOE_STRICT": "1", "ROCM_MOE_ENGINE_VERSION": stated}
    assert {"fused_topk", "_initialize_model"} <= set(registry(**switches))


def test_a_missing_seam_costs_only_its_operator(registry, monkeypatch, caplog):
    monkeypatch.delattr("sglang.srt.layers.moe.topk.fused_topk_native")
    hooked = registry(ROCM_MOE_PLUGIN="1")
    assert "_initialize_model" in hooked and "biased_grouped_topk" not in hooked
    assert "router hook stands aside" in caplog.text
    with pytest.raises(SystemExit, match="router hook stands aside"):
        registry(ROCM_MOE_STRICT="1")


def test_a_missing_module_is_a_missing_seam(registry, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "rocm_moe_plugin.engines.sglang.linear")
    schemes = "sglang.srt.layers.quantization.compressed_tensors.schemes"
    monkeypatch.setitem(sys.modules, schemes, None)
    assert "_initialize_model" not in registry(ROCM_MOE_PLUGIN="1")
    assert "linear hook stands aside: this SGLang lacks a seam" in caplog.text


@pytest.mark.parametrize("bug", [AttributeError("a typo"), ImportError("a typo", name="ours")])
def test_a_bug_of_ours_stops_the_process_with_its_traceback(bug, registry, monkeypatch, capsys):
    monkeypatch.setattr("rocm_moe_plugin.engines.sglang.router.wrappers", Mock(side_effect=bug))
    with pytest.raises(SystemExit, match="rocm-moe-plugin: a typo"):
        registry(ROCM_MOE_PLUGIN="1")
    assert "in _attach" in capsys.readouterr().err


def test_hooks_are_listed_and_can_be_undone(start, checkpoint, monkeypatch, request):
    from sglang.srt.plugins.hook_registry import HookRegistry

    from rocm_moe_plugin.engines.patches import Patch
    from rocm_moe_plugin.engines.sglang import install

    hooks = [hook for listed in install.hooks.values() for hook in listed]
    patches = [hook for hook in hooks if isinstance(hook, Patch)]
    assert {hook.target for hook in hooks if hook not in patches} == HookRegistry._patched
    monkeypatch.setattr(install, "hooks", dict(install.hooks))
    for hook in hooks:  # so that each is restored
        if hook in patches:
            request.addfinalizer(hook.apply)
        else:
            monkeypatch.setattr(hook, "active", True)
    install.uninstall()
    engine = start("router", "linear", "experts")
    model = engine.load(checkpoint("minimax"))
    assert not engine.planner.report.layers
    assert not any(hasattr(layer, "rocm_moe_entry") for layer in model.modules())


@pytest.mark.parametrize("stamp", ["0.5.11", "0.5.12", "0.5.14", "0.5.15", "0.5.20", "1.0.1"])
def test_a_nightly_with_the_wrong_number_is_served_alike(
    stamp, registry, start, checkpoint, monkeypatch
):
    from rocm_moe_plugin.engines.sglang import server_facts, stock

    if Version(stamp).release > RELEASE:
        pytest.skip("a nightly's number is never too high")

    def observe():
        engine = start("router", "linear", "experts", gpu=MI355X, SGLANG_USE_AITER="")
        engine.load(checkpoint("minimax"))
        monkeypatch.setattr(stock.fp8_utils, "_use_aiter_bpreshuffle_gfx95", True)
        chunk = server_facts.option(engine.runner, "mem_fraction_static")
        return dict(engine.planner.report.layers), chunk, stock.producers_transpose_scales()

    hooked, right = registry(ROCM_MOE_PLUGIN="1", ROCM_MOE_STRICT="1"), observe()
    monkeypatch.setattr("sglang.__version__", f"{stamp}.dev20260101+g1234abc")
    assert registry() == hooked * 2
    assert observe() == right


def test_a_hook_that_did_not_take_is_found_before_loading(start, checkpoint, monkeypatch, caplog):
    """Here, one that keeps updates right: without it, no weight may be shuffled."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    applied = {t for t in HookRegistry._patched if not t.endswith("update_weights_from_tensor")}
    monkeypatch.setattr(HookRegistry, "_patched", applied)
    engine = start("linear")
    engine.load(checkpoint("minimax"))
    assert engine.why("o_proj").startswith("engine; not the plugin: SGLang did not apply the hook")
    assert "linear hook stands aside" in caplog.text
    with pytest.raises(StrictModeError, match="update_weights_from_tensor"):
        start("linear", ROCM_MOE_STRICT="1").load(checkpoint("minimax"))


def test_each_option_that_we_watch_is_sglangs_and_harmless_by_default(engine):
    from rocm_moe_plugin.engines.sglang import policy

    if RELEASE < (1, 0):
        pytest.skip("older releases lack some")
    for options in policy.HARMLESS_OPTIONS.values():
        for name, harmless in options.items():
            assert getattr(engine.runner.server_args, name) in (None, *harmless), name


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"chunked_prefill_size": 4096}, 4096),
        ({"chunked_prefill_size": 4096, "dp_size": 2}, 4096),
        ({"chunked_prefill_size": 4096, **DP_ATTENTION}, 32768),
        ({"chunked_prefill_size": -1, "max_prefill_tokens": 16384}, 20000),
    ],
)
def test_the_self_check_reaches_the_longest_batch(options, tokens, engine):
    from rocm_moe_plugin.engines.sglang import server_facts

    model_config = SimpleNamespace(context_len=20000)
    runner = SimpleNamespace(server_args=server_args(options), model_config=model_config)
    assert server_facts.max_tokens(runner) == tokens


def test_the_serve_example_switches_the_plugin_on(tmp_path):
    sglang = tmp_path / "sglang"
    sglang.write_text('#!/bin/sh\necho "$SGLANG_USE_AITER $ROCM_MOE_STRICT $*"\n')
    sglang.chmod(0o755)
    example, env = HARNESS.parent / "examples/serve-sglang.sh", {"PATH": f"{tmp_path}:{os.defpath}"}
    run = functools.partial(subprocess.run, env=env, capture_output=True, text=True)
    assert run([example, "m", "--tp-size=4"]).stdout == "1 1 serve --model-path m --tp-size=4\n"
    refused = run([example, "--tp-size=4"])
    assert refused.returncode == 2 and refused.stderr.startswith("usage:")
