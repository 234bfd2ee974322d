"""Choosing a linear's backend, for GPUs that are not here."""

import dataclasses
import random
from pathlib import Path

import pytest

from rocm_moe_plugin.aiter_tables.installed import GEMM_FAMILIES, AiterTables
from rocm_moe_plugin.gemm.linear.aiter_coverage import AiterCoverage
from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.planning.choose import choose
from rocm_moe_plugin.planning.operator import Context
from rocm_moe_plugin.planning.selection import EngineKernel, Host
from rocm_moe_plugin.runtime.device import Device
from testing.machines import MI250X, MI300X, MI308X, MI355X, R9700, RX7900, write_table

ITS_AITER = EngineKernel("aiter", is_aiter=True)
ITS_TRITON = EngineKernel("triton")
ITS_TUNED_TRITON = EngineKernel("triton", is_tuned=True)
H100 = Device("H100", "sm_90", 132)
SHUFFLED_AITER = ("aiter", "bpreshuffle")


@pytest.fixture
def chosen(tables):
    def ask(
        gpu, n=2112, k=7168, engine=ITS_AITER, absent=(), aiter_off=None, prefer=None, **fields
    ):
        host = Host(
            gpu, lambda name: "absent" if name.startswith(absent) else None, aiter_off=aiter_off
        )
        paths = {GEMM_FAMILIES[layout].variable: str(path) for layout, path in tables.items()}
        problem = LinearProblem(n=n, k=k, fp8=gpu.fp8, **fields)
        return choose(LINEAR, problem, Context(host, AiterTables(None, paths), engine, prefer))

    for gpu in (MI355X, MI308X):
        write_table(tables["bpreshuffle"], gpu, [(2112, 7168)])
    return ask


def outcome(choice):
    return choice.backend, choice.layout


@pytest.mark.parametrize(
    ("gpu", "engine", "expected", "reason"),
    [
        (MI355X, ITS_AITER, SHUFFLED_AITER, ""),
        (MI308X, ITS_AITER, SHUFFLED_AITER, ""),
        (
            MI300X,
            ITS_AITER,
            ("engine", "plain"),
            "no bpreshuffle rows for this shape on gfx942 with 304 CUs",
        ),
        (MI300X, None, ("triton", "bpreshuffle"), "untuned"),
        (MI250X, ITS_TRITON, ("triton", "bpreshuffle"), "not gfx90a"),
        (RX7900, ITS_TRITON, ("triton", "plain"), "not gfx1100"),
        (R9700, ITS_TRITON, ("triton", "plain"), "not gfx1201"),
        (R9700, ITS_AITER, ("engine", "plain"), "faster than the engine's aiter kernel"),
        (Device("MI455X", "gfx1250", 256, (7, 2)), ITS_AITER, ("engine", "plain"), "not gfx1250"),
        (
            dataclasses.replace(MI355X, rocm=(7, 0)),
            ITS_AITER,
            ("triton", "bpreshuffle"),
            "before 7.2",
        ),
        (H100, ITS_TRITON, ("triton", "plain"), "not sm_90"),
    ],
)
def test_by_gpu(gpu, engine, expected, reason, chosen):
    choice = chosen(gpu, engine=engine)
    assert outcome(choice) == expected and reason in str(choice)


@pytest.mark.parametrize(("n", "k", "reason"), [(2120, 7168, "N=2120"), (2112, 192, "K=192")])
def test_a_shape_guard_hands_over_to_triton(n, k, reason, chosen):
    choice = chosen(MI355X, n, k)
    assert outcome(choice) == ("triton", "plain") and reason in str(choice)


def test_a_row_for_one_n_does_not_cover_a_nearby_one(chosen):
    assert chosen(MI355X, n=2176).backend == "engine"


def test_with_aiter_off(chosen):
    assert outcome(chosen(MI355X, engine=ITS_TRITON, aiter_off="off")) == ("triton", "bpreshuffle")
    assert chosen(MI300X, engine=ITS_TUNED_TRITON, aiter_off="off").backend == "engine"
    assert (
        chosen(MI300X, engine=ITS_TUNED_TRITON, aiter_off="off", prefer="triton").backend
        == "triton"
    )
    assert chosen(MI355X, engine=ITS_TRITON, aiter_off="off", prefer="aiter").passed_over == (
        ("aiter", "off"),
    )


def test_the_hardware_is_blamed_before_a_switch(chosen):
    assert "gfx90a" in dict(chosen(MI250X, aiter_off="off").passed_over)["aiter"]


def test_past_triton(chosen):
    assert chosen(H100, 2048, engine=ITS_TRITON, absent="triton").backend == "sgl_kernel"
    assert chosen(H100, 2048, engine=ITS_TRITON, absent=("triton", "sgl")).backend == "engine"
    assert chosen(MI250X, 2048, engine=None, absent="triton").backend == "torch"


@pytest.mark.parametrize(
    ("plain_us", "copies_scales", "backend"),
    [
        (9.0, False, "engine"),
        (10.5, False, "aiter"),
        (10.5, True, "engine"),
        (11.5, True, "aiter"),
        (0, False, "aiter"),
        (0, True, "engine"),
    ],
)
def test_the_tables_times_decide(plain_us, copies_scales, backend, chosen, tables):
    write_table(tables["plain"], MI355X, [(2112, 7168)], us=plain_us)  # against 10; 0 is unmeasured
    assert chosen(MI355X, copies_scales=copies_scales).backend == backend


def test_a_weight_that_must_stay_plain(chosen):
    assert outcome(chosen(MI355X, keep_plain="read directly")) == ("engine", "plain")
    assert outcome(chosen(MI355X, keep_plain="read directly", prefer="aiter")) == ("aiter", "plain")


def test_naming_aiter_allows_its_untuned_kernel_where_that_fits(chosen):
    assert outcome(chosen(MI300X, prefer="aiter")) == SHUFFLED_AITER
    assert chosen(MI300X, n=2096, prefer="aiter").backend == "engine"


def test_fp16_on_rows_that_write_only_bf16(chosen, tables):
    write_table(tables["bpreshuffle"], MI355X, [(256, 256)], library="asm")
    assert chosen(MI355X, 256, 256).backend == "aiter"
    assert chosen(MI355X, 256, 256, out_dtype="float16").backend == "engine"


def test_aiters_triton_gemm_stays_where_only_its_compiled_ones_are_unsound(chosen):
    old, engine = (
        dataclasses.replace(MI355X, rocm=(7, 0)),
        dataclasses.replace(ITS_AITER, is_aiter_triton=True),
    )
    assert chosen(old, engine=engine).backend == "engine"


def test_an_aiter_whose_shuffled_gemm_alone_is_unsound_leaves_the_engine_its_plain_one(chosen):
    choice = chosen(MI355X, absent="aiter>=")
    assert choice.backend == "engine" and "get a few rows wrong" in str(choice)


def test_a_kernel_that_the_engine_keeps_yields_only_to_a_name(chosen):
    engine = dataclasses.replace(ITS_AITER, keep="it is specialised")
    assert dict(chosen(MI355X, engine=engine).passed_over)["aiter"] == "it is specialised"
    assert outcome(chosen(MI355X, engine=engine, prefer="aiter")) == SHUFFLED_AITER


@pytest.mark.parametrize(("layout", "note"), [("plain", True), ("bpreshuffle", False)])
def test_the_plain_tables_split_k_is_a_log2(layout, note, chosen, tables):
    write_table(tables[layout], MI355X, [(256, 256)], split_k=1)
    plain = "read directly" if layout == "plain" else None
    notes = chosen(MI355X, 256, 256, prefer="aiter", keep_plain=plain).notes
    assert any("not bitwise repeatable at M=1-16,33-64" in text for text in notes) == note


@pytest.mark.parametrize("seed", range(6))
def test_a_plans_steps_are_aiters_own_lookup_at_every_m(seed, chosen, tables):
    rng, n = random.Random(seed), (256, 7168)[seed % 2]
    sizes = [rng.randrange(1, 80) * rng.choice((1, 16, 32, 64, 128)) for _ in range(20)]
    write_table(
        tables["bpreshuffle"],
        MI355X,
        [(n, 256)],
        ms={*sizes, *rng.sample([2**p for p in range(15)], 6)},
    )
    found = AiterTables(None, {GEMM_FAMILIES["bpreshuffle"].variable: str(tables["bpreshuffle"])})
    coverage = AiterCoverage(
        LinearProblem(n=n, k=256, fp8=MI355X.fp8), "bpreshuffle", MI355X, found
    )
    plan = chosen(MI355X, n, 256)
    assert [m for m in range(1, 20000) if plan.at(m).kernel != coverage.kernel(m)] == []


def test_aiters_own_tables():
    folder = Path(__file__).parents[4] / "shared/data/aiter-tables/head-bpreshuffle"
    if not folder.is_dir():
        pytest.skip("no copy of aiter's tables lies beside the repository")
    tables, problem = AiterTables(folder), LinearProblem(n=2112, k=7168, fp8=MI355X.fp8)
    choice = choose(LINEAR, problem, Context(Host.assumed(MI355X), tables, ITS_AITER))
    assert outcome(choice) == SHUFFLED_AITER
    assert all(step.kernel for _, step in choice.spans(problem.max_tokens))
    assert not tables.rows("bpreshuffle", ("gfx942", 304, 2112, 7168))
