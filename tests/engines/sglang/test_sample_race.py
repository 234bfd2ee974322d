"""The race on a sample layer, where SGLang repacks Quark's MXFP4 for `triton_kernels`.

SGLang's layers and its calls of that package are real. The package is a double, and the test sets
the times.
"""

import gc
import json

import pytest
import torch

from rocm_moe_plugin.cli import main
from testing import repacked_mxfp4
from testing.expert_formats import QUARK_MXFP4
from testing.machines import MI300X
from testing.racing import set_speeds
from testing.sglang.runner import RELEASE, is_untouched

from . import test_formats
from .test_formats import FOUR_BIT_ERROR, MOE, SIZE, error

pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="they are served from SGLang 1.0 on")
model = test_formats.model
BEHIND_BY_2 = {"engine": lambda tokens: 100.0, "triton": lambda tokens: [50.0, 102.0][tokens - 1]}
BEHIND_BY_4 = {"engine": lambda tokens: 100.0, "triton": lambda tokens: [50.0, 104.0][tokens - 1]}


@pytest.fixture
def server(start, monkeypatch):
    def restart(options=None, **switches):
        options = {"chunked_prefill_size": 2} | (options or {})
        engine = start("experts", gpu=MI300X, options=options, compare=True, **switches)
        return engine, repacked_mxfp4.in_sglang(monkeypatch)

    return restart


@pytest.mark.parametrize(
    ("speeds", "backend", "reason"),
    [
        (BEHIND_BY_2, "triton", "ran at 0.98x to 2.00x the speed of SGLang's MXFP4 experts"),
        (BEHIND_BY_4, "engine", "slower than SGLang's MXFP4 experts at M=2 (104 vs 100 us)"),
    ],
    ids=["behind by 2%", "behind by 4%"],
)
def test_one_race_decides_every_layer(speeds, backend, reason, server, model, monkeypatch, capsys):
    timed, folder = set_speeds(monkeypatch, speeds), model(QUARK_MXFP4)
    engine, kernel = server(ROCM_MOE_STRICT="1")
    monkeypatch.setattr(engine.planner, "_package", "sglang")  # the name of a server's cache
    loaded = engine.load(folder)
    entries = [e for e in engine.planner.report.layers.values() if e.operator == "experts"]
    assert [entry.backend for entry in entries] == [backend] * SIZE.layers
    assert reason in engine.why(".experts") and len(timed) == 4
    kernel.batches.clear()
    layer = loaded.get_submodule(MOE)
    assert error(layer, folder) < FOUR_BIT_ERROR
    assert bool(kernel.batches) == is_untouched(loaded) == (backend == "engine")
    twins = (it for it in gc.get_objects() if type(it) is type(layer))
    assert [twin for twin in twins if twin.dispatcher is layer.dispatcher] == [layer]

    capsys.readouterr()
    monkeypatch.setenv("SGLANG_USE_AITER", "1")
    flags = "--device=MI300X", "--engine=sglang", "--max-tokens=2", "--json"
    assert main(["explain", str(folder), *flags]) == 0
    [told] = (e for e in json.loads(capsys.readouterr().out)["entries"] if "format" in e)
    assert told["backend"] == backend and not told["contenders"]
    assert (tuple(told["passed_over"].items()), tuple(told["notes"])) == (
        entries[0].passed_over,
        entries[0].notes,
    )


def out_of_memory(y):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(lambda y: y * 1.1, "triton differs from SGLang's"), (out_of_memory, "no room")],
    ids=["disagrees", "raises"],
)
def test_a_fault_leaves_the_layers_to_sglang(fault, reason, server, model, monkeypatch):
    set_speeds(monkeypatch, BEHIND_BY_2)
    (engine, kernel), folder = server(), model(QUARK_MXFP4)
    kernel.fault = fault
    loaded = engine.load(folder)
    assert reason in engine.why(".experts") and is_untouched(loaded)
    kernel.fault = lambda y: y
    assert error(loaded.get_submodule(MOE), folder) < FOUR_BIT_ERROR


def test_there_is_no_race_in_the_memory_savers_pool(server, model, monkeypatch):
    timed = set_speeds(monkeypatch, BEHIND_BY_2)
    engine, _ = server({"enable_memory_saver": True})
    assert is_untouched(engine.load(model(QUARK_MXFP4))) and not timed
    assert "under --enable-memory-saver" in engine.why(".experts")
