"""What later starts do after one has died, in real processes."""

import multiprocessing
import os
import resource
import signal
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

from rocm_moe_plugin.gemm.linear import triton_backend
from rocm_moe_plugin.measure.race import crashes
from testing.racing import set_speeds

from .conftest import UNTUNED
from .test_race import FAST_DECODE

RACED, ENGINE_ONLY = [(16, "triton"), (64, "engine")], [(64, "engine")]


def dies(work, how):
    """Run `work(die)` in a child process, and return whether it called `die`."""

    def child():
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        work(lambda *_: os.kill(os.getpid(), how))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode in (0, -how)
    return bool(process.exitcode)


@pytest.fixture
def start_dies(server, monkeypatch):
    set_speeds(monkeypatch, FAST_DECODE)

    def run(how, where):
        def start(die):
            if where == "self-check":
                monkeypatch.setattr(triton_backend, "blockscale_linear", die)
            elif where == "timing":
                monkeypatch.setitem(FAST_DECODE, "triton", die)
            options = {"engine_result": die} if where == "engine" else {}
            server(kernel=UNTUNED, **options).start()

        return dies(start, how)

    return run


def test_one_kill_bars_nobody(server, start_dies):
    assert start_dies(signal.SIGKILL, "timing")
    assert server(kernel=UNTUNED).start().runs() == RACED


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGABRT])
def test_deaths_in_the_engines_own_first_call_bar_nobody(server, start_dies, how):
    assert start_dies(how, "engine") and start_dies(how, "engine")
    assert server(kernel=UNTUNED).start().runs() == RACED


@pytest.mark.parametrize("where", ["self-check", "timing"])
@pytest.mark.parametrize(("how", "deaths"), [(signal.SIGABRT, 1), (signal.SIGKILL, 2)])
def test_a_kernel_that_aborts_or_hangs_causes_no_crash_loop(server, start_dies, where, how, deaths):
    assert [start_dies(how, where) for _ in range(3)] == [True] * deaths + [False] * (3 - deaths)
    for environ in {}, {"ROCM_MOE_AUTOTUNE": "0"}, {"ROCM_MOE_LINEAR": "triton"}:
        started = server(kernel=UNTUNED, environ=environ).start()
        assert started.runs() == ENGINE_ONLY
        assert "an earlier start died while it ran" in dict(started.entry.passed_over)["triton"]


def test_it_is_tried_again_after_a_day_or_once_its_markers_are_deleted(
    server, start_dies, monkeypatch, tmp_path
):
    assert start_dies(signal.SIGSEGV, "timing")
    with monkeypatch.context() as later:
        tomorrow = time.time() + crashes.DAY + 60
        later.setattr(crashes, "time", SimpleNamespace(time=lambda: tomorrow))
        assert server().start().runs() == RACED
    reason = dict(server(kernel=UNTUNED).start().entry.passed_over)["triton"]
    pattern = os.path.basename(reason.split("(delete ")[1].removesuffix(" to retry)"))
    for marker in (tmp_path / "cache").glob(pattern):
        marker.unlink()
    assert server().start().runs() == RACED


def test_ranks_that_are_killed_together_count_once(tmp_path):
    ranks = [crashes.Crashes(tmp_path, "software") for _ in range(3)]

    def run(rank, die):
        with rank.running("triton"):
            die()

    assert not any(rank.bar("triton") for rank in ranks)
    assert all(dies(lambda die, rank=rank: run(rank, die), signal.SIGKILL) for rank in ranks)
    assert crashes.Crashes(tmp_path, "software").bar("triton") is None


def test_a_kernel_that_is_running_or_was_interrupted_has_not_died(tmp_path):
    with suppress(KeyboardInterrupt), crashes.Crashes(tmp_path, "software").running("triton"):
        [marker] = tmp_path.iterdir()
        marker.rename(marker.with_suffix(".5"))
        assert crashes.Crashes(tmp_path, "software").bar("triton") is None
        marker.with_suffix(".5").rename(marker)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
