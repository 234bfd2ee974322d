"""The linear's self-check, against the faults that aiter's kernels have had."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.aiter_tables.installed import installed_tables
from rocm_moe_plugin.gemm.linear import triton_backend
from rocm_moe_plugin.gemm.linear.case import LinearCheck
from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.planning import self_check
from rocm_moe_plugin.planning.choose import choose
from rocm_moe_plugin.planning.operator import Context
from rocm_moe_plugin.planning.selection import Host
from testing.machines import MI355X, write_table

CPU = torch.device("cpu")
PROBLEM = LinearProblem(n=64, k=128, fp8="float8_e4m3fn", max_tokens=8192)


@pytest.fixture
def check_aiter(tables, pretend):
    """Check every launch that serving would, and return {M: the fault or None}."""

    def check(problem=PROBLEM, table=None, **faults):
        ms = [1 << power for power in range(4, 14)]
        write_table(tables["bpreshuffle"], MI355X, [(64, 128)], ms=ms, **table or {})
        pretend(MI355X, **faults)
        choice = choose(
            LINEAR, problem, Context(Host.local(MI355X), installed_tables(), prefer="aiter")
        )
        operands = LinearCheck(problem, choice.layout, CPU)
        kernels = LINEAR.checks.trials(problem, choice, MI355X)
        assert {step.backend for step, _, _ in kernels} == {"aiter"}
        return {m: operands.fault("aiter", m) for _, m, _ in kernels}

    return check


def failing(faults):
    return [m for m, fault in faults.items() if fault]


def test_each_sound_kernel_passes_at_its_largest_and_its_largest_odd_m(check_aiter):
    sizes = [m for power in range(4, 14) for m in (2**power - 1, 2**power)]
    assert check_aiter() == dict.fromkeys(sizes)


@pytest.mark.parametrize("row", [0, 4111, 8190])
def test_one_wrong_row_in_8192_is_found(row, check_aiter, monkeypatch):
    monkeypatch.setattr(self_check, "CHUNK_VALUES", 1 << 16)  # so that there are nine chunks
    faults = check_aiter(wrong_from_m=8000, wrong_rows=[row])
    assert failing(faults) == [8191, 8192] and "rows over it: 1)" in faults[8192]


@pytest.mark.parametrize(
    ("instance", "max_tokens", "found_at"),
    [("padded", 8192, [8191]), ("whole", 8192, [8192]), ("whole", 5000, [4864])],
)
def test_a_fault_in_one_of_a_kernels_two_instances_is_found(
    instance, max_tokens, found_at, check_aiter
):
    problem = replace(PROBLEM, max_tokens=max_tokens)
    assert failing(check_aiter(problem, wrong_from_m=4097, wrong_instance=instance)) == found_at


def test_one_bit_that_changes_between_launches_is_found(check_aiter):
    faults = check_aiter(wrong_from_m=8192, wrong_rows=[77], flicker=True)
    assert failing(faults) == [8192] and "changes between launches" in faults[8192]


def test_split_k_with_atomics_need_not_repeat(check_aiter):
    faults = check_aiter(table={"library": "asm", "split_k": 2}, wrong_from_m=1, flicker=True)
    assert failing(faults) == []


def test_an_untuned_shape_is_checked_on_its_decode_kernel_too(check_aiter):
    untuned = replace(PROBLEM, keep_plain="the model reads it")
    faults = check_aiter(untuned, wrong_layout="plain", wrong_from_m=1, wrong_up_to_m=200)
    assert failing(faults) == [127, 128]


def test_a_kernel_that_drops_the_bias_is_found(pretend, monkeypatch):
    pretend(MI355X)
    check = LinearCheck(replace(PROBLEM, has_bias=True), "plain", CPU)
    assert check.fault("triton", 3) is None and check.fault("aiter", 3) is None
    right = triton_backend.blockscale_linear
    monkeypatch.setattr(
        triton_backend,
        "blockscale_linear",
        lambda x, x_scale, weight, bias, *rest: right(x, x_scale, weight, None, *rest),
    )
    assert "at M=3 with a bias" in check.fault("triton", 3)


def test_rows_left_unwritten_do_not_pass_on_an_earlier_kernels_output(pretend):
    aiter = pretend(MI355X)
    check, reused = LinearCheck(PROBLEM, "plain", CPU), torch.empty(9, 64, dtype=torch.bfloat16)

    def writing(rows):
        def run(x, x_scale):
            y = aiter.gemm_a8w8_blockscale(x, check.weight.data, x_scale, check.weight.scale)
            reused[:rows] = y[:rows]
            return reused

        return run

    assert check.judge(writing(9), 9, (True,)) is None
    assert "not finite" in check.judge(writing(8), 9, (True,))
