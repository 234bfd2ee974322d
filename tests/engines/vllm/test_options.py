"""Each refusal that the docs promise, brought about by vLLM's real option on its real model."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from testing import expert_formats as formats
from testing.checkpoints import FP8
from testing.families import family_config
from testing.machines import MI300X, MI355X
from testing.vllm_layers import AITER, FUSED_SHARED, NO_AITER, said, start_up, warnings

ALL = ("router", "linear", "experts", "block", "norm_quant")
GLM = "Glm4MoeForCausalLM"
MLA = {"family": "DeepseekV3ForCausalLM", "env": AITER}
EP = {"tp": 2, "enable_expert_parallel": True}
DP = {"ranks": {"dp": 2, "ep": 2}, "data_parallel_size": 2}
ELASTIC = {"enable_elastic_ep": True, "enable_eplb": True, "eplb_config": {"use_async": False}} | EP
SHARING = {"model_share_config": {"export": True}}
SPARSE_UPDATES = {"weight_transfer_config": {"backend": "sparse_nccl"}}
INT4 = {"quantization": formats.INT4}
NAMED = AITER | {"ROCM_MOE_EXPERTS": "triton"}
COMPILED = {"enforce_eager": False}


def without_deepep(vllm):
    """vLLM asks DeepEP, which is not installed, how to pad the hidden size."""
    from vllm.model_executor.layers.fused_moe import all2all_utils

    unpadded = SimpleNamespace(maybe_roundup_layer_hidden_size=lambda hidden: hidden)
    vars(all2all_utils).setdefault("DeepEPLLPrepareAndFinalize", unpadded)


@pytest.fixture
def report(rocm, shared_buffer, monkeypatch):
    """`report(**options)` gives each operator's entries for a model that is built with them."""

    def run(since=(0, 0), gpu=MI300X, env=NO_AITER, quantization=FP8, ranks=(), **options):
        import vllm

        if vllm.__version_tuple__[:2] < since:
            pytest.skip("this vLLM has no such option")
        before, family = options.pop("before", lambda vllm: None), options.pop("family", GLM)
        model = family_config(family, quantization, n_shared_experts=1)
        server = rocm(
            gpu, env | {"ROCM_MOE_AUTOTUNE": "0"}, model=model, ranks=dict(ranks), **options
        )
        shared_buffer()
        before(server)
        entries = start_up(server, monkeypatch).layers.values()
        return {name: [e for e in entries if e.operator == name] for name in ALL}

    rocm(env=NO_AITER, plug_in=False)  # so that vLLM can be imported
    return run


def assert_left(entries, reason):
    assert entries and all(e.backend == "engine" and reason in said(e) for e in entries), entries


def test_with_no_option_every_operator_is_ours(report):
    entries = report(**COMPILED, since=(0, 35))
    assert {name: {e.backend for e in entries[name]} for name in ALL} == {
        n: {"triton"} for n in ALL
    }


@pytest.mark.parametrize(
    ("options", "operators", "reason"),
    [
        ({"kernel_config": {"monokernel": True}, "since": (0, 33)}, ALL, "--monokernel"),
        (
            {"additional_config": {"decode_backend": "latency_specialized"}, "since": (0, 35)},
            ALL,
            "--monokernel",
        ),
        ({"env": NO_AITER | {"VLLM_BATCH_INVARIANT": "1"}}, ALL, "VLLM_BATCH_INVARIANT=1"),
        ({"load_format": "ipc_cache", "since": (0, 31)}, ("linear",), "weight cache"),
        (SHARING | {"since": (0, 36)}, ("linear",), "--model-share-config"),
        (SHARING | INT4 | {"since": (0, 36)}, ("experts",), "--model-share-config"),
        (SPARSE_UPDATES | INT4, ("experts",), "sparse_nccl weight transfer"),
        ({"load_format": "sharded_state"} | INT4, ("experts",), "--load-format sharded_state"),
        ({"enable_lora": True}, ("experts", "block"), "LoRA"),
        (EP | {"env": FUSED_SHARED}, ("router", "experts"), "under expert parallelism"),
        (ELASTIC | {"env": AITER}, ("experts",), "elastic expert parallelism"),
        (ELASTIC | INT4, ("experts",), "elastic expert parallelism"),
        (
            DP
            | {"env": AITER, "enable_expert_parallel": True, "all2all_backend": "mori_low_latency"},
            ("experts",),
            "all-to-all",
        ),
        (
            DP
            | {
                "enable_expert_parallel": True,
                "all2all_backend": "deepep_low_latency",
                "before": without_deepep,
            },
            ("experts",),
            "batched format",
        ),
        (
            {
                "quantization": formats.QUARK_MXFP4,
                "gpu": MI355X,
                "env": AITER | {"VLLM_STRICT_QUANT_SCHEME": "1"},
            },
            ("experts",),
            "VLLM_STRICT_QUANT_SCHEME=1",
        ),
        ({"enable_return_routed_experts": True}, ("block",), "--enable-return-routed-experts"),
        (EP | {"enable_eplb": True}, ("block",), "EPLB"),
        (DP, ("block",), "tokens are exchanged"),
        (
            MLA | {"ranks": {"pcp": 2, "ep": 2}, "prefill_context_parallel_size": 2},
            ("block",),
            "tokens are exchanged",
        ),
        ({}, ("norm_quant",), "does not compile"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_leaves_its_layers_to_vllm(options, operators, reason, report):
    entries = report(**options)
    for operator in operators:
        assert_left(entries[operator], reason)


def test_a_norm_that_vllm_fuses_with_the_all_reduce_stays_so(report):
    passes = {"compilation_config": {"pass_config": {"fuse_allreduce_rms": True}}}
    norms = report(since=(0, 35), tp=2, **COMPILED, **passes)["norm_quant"]
    assert_left([entry for entry in norms if "residual" in entry.shape], "fuse_allreduce_rms")


@pytest.mark.parametrize(
    ("options", "since"),
    [
        ({"load_format": "ipc_cache"}, (0, 31)),
        (SHARING, (0, 36)),
        (SPARSE_UPDATES, (0, 0)),
        ({"load_format": "tensorizer"}, (0, 0)),
    ],
    ids=["ipc_cache", "model share", "sparse updates", "tensorizer"],
)
def test_where_others_read_the_bytes_a_named_backend_takes_vllms_layout(options, since, report):
    entries = report(since, MI355X, NAMED | {"ROCM_MOE_LINEAR": "triton"}, **options)
    assert {(e.backend, e.layout) for e in entries["experts"]} == {("triton", "bpreshuffle")}
    assert "bpreshuffle" not in {entry.layout for entry in entries["linear"]}


def test_the_weight_caches_daemon_is_known_by_a_module_that_exists(report, monkeypatch):
    import vllm

    from rocm_moe_plugin.engines.vllm.compat import DAEMON_MODULES

    folder = vllm.__path__[0]
    found = [name for name in DAEMON_MODULES if find_module(folder, name)]
    assert found or vllm.__version_tuple__[:2] < (0, 31)
    for name in found:
        monkeypatch.setitem(sys.modules, name, sys)
        assert_left(report()["linear"], "weight cache")


def find_module(folder, name):
    return Path(folder, *name.split(".")[1:]).with_suffix(".py").exists()


@pytest.mark.parametrize(
    ("path", "operators"),
    [
        ("aux_output_config.enable_return_routed_experts", ("block",)),
        ("kernel_config.monokernel", ALL),
        ("model_share_config", ("linear", "experts")),
    ],
)
def test_an_option_that_has_been_renamed_is_not_taken_for_off(
    path, operators, report, monkeypatch, caplog
):
    def rename(server):
        *parents, name = path.split(".")
        owner = getattr(server.config, *parents) if parents else server.config
        stock = type(owner).__getattribute__

        def without_it(self, wanted):  # for the plugin alone: vLLM would use the new name
            asker = sys._getframe(1).f_globals["__name__"]
            if wanted == name and asker.startswith("rocm_moe_plugin"):
                raise AttributeError(wanted)
            return stock(self, wanted)

        monkeypatch.setattr(type(owner), "__getattribute__", without_it, raising=False)

    entries = report(since=(0, 36), before=rename)
    for operator in operators:
        assert_left(entries[operator], f"has no {path.rpartition('.')[2]}")
    assert warnings(caplog)


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        ("router", "router.engine_kernel"),
        ("linear", "stock.describe"),
        ("experts", "experts_choice.engine_kernel"),
        ("block", "block._pose"),
        ("norm_quant", "norm_quant._graph_refusal"),
    ],
)
def test_an_exception_costs_only_the_layer_that_raised_it(operator, function, report, monkeypatch):
    def fail(*_, **__):
        raise KeyError("surprise")

    target = f"rocm_moe_plugin.engines.vllm.{function}"
    entries = report(before=lambda _: monkeypatch.setattr(target, fail))
    assert_left(entries[operator], "KeyError('surprise')")
    assert {entry.backend for entry in entries["router" if operator == "linear" else "linear"]} == {
        "triton"
    }
