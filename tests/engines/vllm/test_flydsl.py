"""INT4 experts under `--moe-backend flydsl`, on the bytes that vLLM's own post-load step leaves."""

import pytest
import torch

from testing import expert_formats as formats
from testing.machines import MI355X
from testing.racing import set_speeds
from testing.vllm_layers import AITER, said

from . import test_formats
from .test_formats import SIXTEEN_BIT, skip_before
from .test_mx_race import OURS_AT_ONE_TOKEN, STRICT, error, race

build = test_formats.build


@pytest.fixture
def load(build, monkeypatch):
    """Return a function that gives the loaded experts, and the batch sizes that reach FlyDSL."""
    skip_before((0, 36), "may lay them out otherwise")

    def run(speeds, env=STRICT, **options):
        set_speeds(monkeypatch, speeds)
        served = build(formats.INT4, MI355X, AITER | env, moe_backend="flydsl", **options).load()
        batches = []

        def kernel(x, w13, w2, experts, width, weights, ids, **_):  # from the checkpoint
            batches.append(len(x))
            return served.expected(x, weights, ids).to(x.dtype)

        module = "vllm.model_executor.layers.fused_moe.fused_flydsl_moe"
        monkeypatch.setattr(f"{module}.fused_flydsl_moe", kernel)
        return served, batches

    return run


def test_each_batch_goes_to_its_winner_on_the_one_copy(load):
    served, batches = load(OURS_AT_ONE_TOKEN)
    entry = race(served.routed)
    assert (entry.backend, entry.layout) == ("triton", "flydsl"), said(entry)
    batches.clear()
    assert max(error(served, 1), error(served, 2)) < SIXTEEN_BIT and batches == [2]
    scale = served.routed.w2_weight_scale.data  # the control, and proof that no copy is read
    scale.copy_(scale.roll(1))
    assert error(served, 1) > 0.3


def test_bytes_that_we_would_misread_stay_with_vllms_untouched_method(load):
    served, _ = load(OURS_AT_ONE_TOKEN, env={})
    values = served.routed.w13_weight_packed.data
    values.copy_(torch.roll(values, 8))
    assert "so does our reference" in said(race(served.routed))
    assert type(served.routed.quant_method).__module__.startswith("vllm.")


def test_what_its_kernel_ignores_is_not_raced(load):
    served, _ = load(OURS_AT_ONE_TOKEN, tp=2, enable_expert_parallel=True)
    assert served.entry.backend == "engine" and "with expert parallelism" in said(served.entry)
