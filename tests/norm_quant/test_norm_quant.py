"""`norm_quant` against float64, and its self-check against kernels that are wrong."""

import pytest
import torch

from rocm_moe_plugin.norm_quant import triton_backend
from rocm_moe_plugin.norm_quant.dispatch import run_norm_quant
from rocm_moe_plugin.norm_quant.launch import warps
from rocm_moe_plugin.norm_quant.operator import NORM_QUANT
from rocm_moe_plugin.norm_quant.problem import BACKENDS, NormQuantProblem
from rocm_moe_plugin.planning.selection import Host, Plan
from testing.machines import MI300X
from testing.norms import assert_norm_quant, random_norm
from testing.oracles import DEVICE, FN, FNUZ

backends = pytest.mark.parametrize("backend", ["triton", "torch"])
PROBLEM = NormQuantProblem(hidden=384, n=256, fp8="float8_e4m3fn")


@backends
@pytest.mark.parametrize(
    ("k", "has_residual", "dtype", "fp8", "column_major"),
    [
        (7168, True, torch.bfloat16, FNUZ, True),
        (3072, True, torch.float16, FN, False),
        (1536, False, torch.bfloat16, FN, True),
        (128, False, torch.float16, FNUZ, False),
    ],
)
def test_against_float64(backend, k, has_residual, dtype, fp8, column_major):
    operands = random_norm(5, k, has_residual, dtype)
    out = run_norm_quant(backend, *operands, fp8, column_major=column_major, keep_normed=True)
    assert_norm_quant(out, *operands)
    assert out.scale.stride() == ((1, 5) if column_major else (k // 128, 1))


@backends
def test_without_the_normed_values_the_rest_is_the_same_and_no_input_is_written(backend):
    x, residual, *rest = random_norm(3, 384)
    before = x.clone(), residual.clone()
    lean = run_norm_quant(backend, x, residual, *rest, FN)
    assert lean.normed is None and all(map(torch.equal, before, (x, residual)))
    full = run_norm_quant(backend, x, residual, *rest, FN, keep_normed=True)
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(lean[:3], full, strict=False))


def test_any_strides():
    x, residual, weight, epsilon = random_norm(3, 256)
    for operands in (
        (x.T.contiguous().T, x, weight.repeat_interleave(2)[::2], epsilon),
        (residual, residual[:1].expand(3, -1), weight, epsilon),
    ):
        assert_norm_quant(run_norm_quant("triton", *operands, FN, keep_normed=True), *operands)


@backends
def test_a_row_of_zeros_stays_zero_and_nan_stays_in_its_row(backend):
    x, _, weight, epsilon = random_norm(3, 384)
    x[0], x[1, 200] = 0, torch.nan
    q, scale, *_ = run_norm_quant(backend, x, None, weight, epsilon, FN)
    assert not q[0].float().any() and scale[1].isnan().all() and scale[::2].isfinite().all()


def test_an_empty_batch_launches_nothing(monkeypatch):
    monkeypatch.delattr(triton_backend, "norm_quant")
    out = run_norm_quant("triton", *random_norm(0, 256), FN)
    assert (out.q.shape, out.scale.shape, out.residual.shape) == ((0, 256), (0, 2), (0, 256))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, r, w: (x[None], r, w), r"shape \(1, 2, 256\)"),
        (lambda x, r, w: (x, r[:1], w), r"residual is torch.bfloat16 \(1, 256\)"),
        (lambda x, r, w: (x, r.float(), w), "residual is torch.float32"),
        (lambda x, r, w: (x, r, w[:128]), r"weight is torch.bfloat16 \(128,\)"),
        (lambda x, r, w: (x[:, :192], None, w[:192]), "192 is not a multiple of 128"),
        (lambda x, r, w: (x.float(), None, w.float()), "float32, not 16-bit"),
    ],
)
def test_bad_operands_are_quoted(change, message):
    with pytest.raises(ValueError, match=message):
        run_norm_quant("triton", *change(*random_norm(2, 256)[:3]), 1e-6, FN)


def test_a_row_that_would_not_fit_the_registers_is_refused():
    wide = NormQuantProblem(hidden=16512, n=256, fp8="float8_e4m3fn")
    assert "not 16512" in BACKENDS.refusal("triton", wide, "plain", Host.assumed(MI300X))


def test_the_trials_reach_every_build():
    problem = NormQuantProblem(hidden=7168, n=256, fp8=MI300X.fp8)
    trials = NORM_QUANT.checks.trials(problem, Plan("triton"), MI300X)
    builds = {warps(MI300X, m, 7168) for m in range(1, 8193)}
    assert {warps(MI300X, trial.tokens, 7168) for trial in trials} == builds and len(builds) == 2


def scales_by_row(run, x, residual, weight, epsilon, out):
    run(x, residual, weight, epsilon, out._replace(scale=out.scale.as_strided((len(x), 3), (3, 1))))


def stale_residual(run, x, residual, weight, epsilon, out):
    run(x, residual, weight, epsilon, out)
    out.residual[-1] = residual[-1]


FAULTS = {
    "no epsilon": (lambda run, x, r, w, e, out: run(x, r, w, 0.0, out), "normed values"),
    "no weight": (lambda run, x, r, w, e, out: run(x, r, w * 0 + 1, e, out), "normed values"),
    "no stride": (lambda run, x, *rest: run(x.as_strided(x.shape, (384, 1)), *rest), "residual"),
    "scales by row": (scales_by_row, "FP8 values"),
    "stale residual": (stale_residual, "residual values"),
}


def test_the_self_check_passes_the_kernel():
    assert (
        NORM_QUANT.checks.self_check(PROBLEM, "plain", torch.device(DEVICE)).fault("triton", 33)
        is None
    )


@pytest.mark.parametrize("name", FAULTS)
def test_the_self_check_finds(name, monkeypatch):
    (wrong, where), right = FAULTS[name], triton_backend.norm_quant
    monkeypatch.setattr(triton_backend, "norm_quant", lambda *operands: wrong(right, *operands))
    check = NORM_QUANT.checks.self_check(PROBLEM, "plain", torch.device(DEVICE))
    assert where in check.fault("triton", 8)
