"""A kernel that differs from the engine's on the loaded layer serves no batch, by any route."""

import pytest
import torch

from rocm_moe_plugin.engines.planner import StrictModeError
from rocm_moe_plugin.gemm.linear import torch_backend, triton_backend
from rocm_moe_plugin.planning.selection import EngineKernel, Ownership
from testing.machines import MI300X, write_table
from testing.racing import set_speeds

from .conftest import UNTUNED
from .test_race import FAST_DECODE

ENGINE_ONLY = [(64, "engine")]
# vLLM's Triton GEMM, on a weight that must stay plain or on a GPU where we leave it so.
TAKES_OUR_WEIGHT = EngineKernel("Stock", weights=Ownership("engine", "plain"))


@pytest.fixture
def spoil(monkeypatch):
    """`spoil(change)` alters our kernel's result on the loaded layer, whose scales are all 1."""

    def apply(change):
        def kernel(x, x_scale, weight, *rest):
            right = torch_backend.blockscale_linear(x, x_scale, weight, *rest[:2])
            return change(right) if (weight.scale == 1).all() else right

        monkeypatch.setattr(triton_backend, "blockscale_linear", kernel)

    return apply


def raises(y):
    raise RuntimeError("an illegal address")


@pytest.mark.parametrize(
    "change",
    [
        lambda y: -y,
        lambda y: y * 1.03,
        lambda y: y.index_fill(0, torch.tensor(len(y) - 1), torch.nan),
        lambda y: y * (1 if len(y) < 40 else 2),
        raises,
    ],
    ids=["the sign", "3% off", "a NaN row", "only in long batches", "an exception"],
)
def test_a_contender_that_is_wrong_at_any_size_serves_none(server, monkeypatch, spoil, change):
    spoil(change)
    set_speeds(monkeypatch, FAST_DECODE)
    started = server(kernel=UNTUNED).start()
    assert started.runs() == started.runs(quantized=True) == ENGINE_ONLY
    assert "triton differs from Stock at M=" in dict(started.entry.passed_over)["triton"]
    assert started.entry.backend == "engine" and not started.entry.swaps


@pytest.mark.parametrize("route", ["remembered", "tuned", "named", "by the rules"])
def test_it_serves_none_by_any_other_route(server, monkeypatch, spoil, caplog, route):
    set_speeds(monkeypatch, FAST_DECODE)
    cache = server(kernel=TAKES_OUR_WEIGHT).start().planner.report.race.cache
    environ = {
        "remembered": {},
        "tuned": {"ROCM_MOE_TUNING": cache},
        "named": {"ROCM_MOE_LINEAR": "triton"},
        "by the rules": {"ROCM_MOE_AUTOTUNE": "0"},
    }[route]
    assert server(kernel=TAKES_OUR_WEIGHT, environ=environ).start().runs()[0][1] == "triton"
    spoil(lambda y: -y)
    assert server(kernel=TAKES_OUR_WEIGHT, environ=environ).start().runs() == ENGINE_ONLY
    assert "triton differs from Stock" in caplog.text
    with pytest.raises(StrictModeError):
        server(kernel=TAKES_OUR_WEIGHT, environ=environ | {"ROCM_MOE_STRICT": "1"}).start()


def test_where_the_engine_cannot_read_the_weight_the_reference_takes_its_batches(
    server, monkeypatch, spoil, tables
):
    write_table(tables["bpreshuffle"], MI300X, [(128, 256)], ms=(16,))  # Triton fills the rest
    set_speeds(monkeypatch, {"aiter": lambda m: 10.0, "triton": lambda m: 5.0})
    spoil(lambda y: -y)
    assert server().start().runs() == [(16, "aiter"), (64, "torch")]


@pytest.mark.parametrize(
    "engine",
    [{"stored_as": "bpreshuffle"}, {"engine_result": lambda y: y * 1.05}],
    ids=["another layout", "one more factor"],
)
def test_a_layer_that_is_not_what_we_take_it_for_stays_with_the_engine(
    server, monkeypatch, caplog, engine
):
    set_speeds(monkeypatch, FAST_DECODE)
    assert server(kernel=UNTUNED, **engine).start().runs() == ENGINE_ONLY
    assert "triton differs from Stock at M=1: so does our reference" in caplog.text


@pytest.mark.parametrize(("noise", "winner"), [(0.0, "engine"), (0.015, "triton")])
def test_the_limit_follows_the_engines_own_error(server, monkeypatch, spoil, noise, winner):
    spoil(lambda y: y * 0.99 if noise else y * 0.975)  # either way, 2.5% from the engine
    set_speeds(monkeypatch, FAST_DECODE)
    assert server(engine_result=lambda y: y * (1 + noise)).start().runs()[0][1] == winner


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_an_output_that_shows_nothing_is_no_verdict(server, monkeypatch, caplog, value):
    set_speeds(monkeypatch, FAST_DECODE)
    started = server(kernel=UNTUNED, weight_size=value).start()
    assert started.runs() == ENGINE_ONLY and not caplog.text
    assert "as with dummy weights" in dict(started.entry.passed_over)["triton"]


def test_an_engine_call_that_raises_is_no_verdict(server, monkeypatch, caplog):
    set_speeds(monkeypatch, FAST_DECODE)
    assert server(kernel=UNTUNED, engine_result=raises).start().runs() == ENGINE_ONLY
    assert "an illegal address" in caplog.text
