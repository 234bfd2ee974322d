"""Remembered races: what they are keyed by, and a folder that is shared, broken or full."""

import errno
import os
from contextlib import suppress
from dataclasses import replace

import pytest

from harness.machines import MI300X
from harness.racing import set_speeds
from rocm_moe_plugin.race import cache
from rocm_moe_plugin.selection import EngineKernel, Host
from rocm_moe_plugin.settings import Settings

from .test_race import FAST_DECODE

RACED = [(16, "triton"), (64, "engine")]


@pytest.fixture
def timed(monkeypatch):
    return set_speeds(monkeypatch, FAST_DECODE)


def test_a_warm_start_times_nothing_and_says_the_same(server, timed):
    cold = server().start()
    timed.clear()
    warm = server().start()
    assert not timed and (warm.runs(), warm.entry) == (RACED, cold.entry)
    assert warm.planner.report.checked_kernels  # a remembered winner is still checked


def test_the_cache_is_a_tuning_file(server, timed):
    path = server().start().planner.report.race.cache
    tuned = server(environ={"ROCM_MOE_TUNING": path, "ROCM_MOE_AUTOTUNE": "0"}).start()
    assert [backend for _, backend in tuned.runs()] == ["triton"] * 3 + ["engine"] * 2
    assert tuned.decisions[128, 256].intended.shared


@pytest.mark.parametrize("change", ["library", "kernels", "gpu", "engine's kernel", "tables"])
def test_a_race_is_run_again_after_a_change(server, timed, monkeypatch, pretend, change):
    server().start()
    timed.clear()
    options = {}
    if change == "library":
        monkeypatch.setattr(cache, "installed_versions", lambda: {"triton": "9.9"})
    elif change == "kernels":
        monkeypatch.setattr(cache, "_source", lambda: b"other")
    elif change == "gpu":
        pretend(replace(MI300X, name="MI325X"))
    elif change == "tables":
        monkeypatch.setenv("AITER_CONFIG_FMOE", "mine.csv")
    else:
        options["kernel"] = EngineKernel("Another", is_aiter=True, layout="plain")
    assert server(**options).start().runs() == RACED and timed


def test_a_larger_batch_limit_races_only_what_is_new(server, monkeypatch):
    timed = set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": lambda m: 5.0})
    server(max_tokens=24).start()
    timed.clear()
    assert server().start().runs() == [(64, "triton")]
    assert {tokens for _, tokens in timed} == {25, 32, 33, 64}


@pytest.mark.parametrize("junk", [b"", b'{"format": "rocm-moe-tun', b"\0\xff", b"[1]"])
def test_a_corrupt_cache_costs_a_warning_and_is_replaced(server, timed, caplog, junk):
    with open(server().start().planner.report.race.cache, "wb") as file:
        file.write(junk)
    assert server().start().runs() == RACED and caplog.text.count("racing afresh") == 1
    timed.clear()
    assert server().start().runs() == RACED and not timed


@pytest.mark.parametrize("fault", ["a file", errno.EROFS, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_costs_a_warning(
    server, timed, caplog, monkeypatch, tmp_path, fault
):
    def fail(descriptor):
        raise OSError(fault, os.strerror(fault))

    if fault == "a file":
        (tmp_path / "cache").touch()
    else:
        monkeypatch.setattr(os, "fsync", fail)
    assert server(environ={"ROCM_MOE_STRICT": "1"}).start().runs() == RACED
    assert caplog.text.count("so the next start races again") == 1


def test_a_contender_that_killed_a_start_is_skipped_by_the_next(
    server, monkeypatch, caplog, tmp_path
):
    left = {}

    def die(tokens):  # a killed process leaves the files that it had, and none of its locks
        left.update({path: path.read_bytes() for path in (tmp_path / "cache").iterdir()})
        raise KeyboardInterrupt

    set_speeds(monkeypatch, FAST_DECODE | {"triton": die})
    with pytest.raises(KeyboardInterrupt):
        server().start()
    for path, content in left.items():
        path.write_bytes(content)

    timed = set_speeds(monkeypatch, FAST_DECODE)
    skipping = server().start()
    assert skipping.runs() == [(64, "engine")] and not timed
    assert "triton is not raced: an earlier start died while it ran" in caplog.text
    os.remove(skipping.entry.notes[-1].split("(delete ")[1].removesuffix(" to retry)"))
    assert server().start().runs() == RACED


def test_neither_a_live_race_nor_an_interrupted_one_counts_as_a_death(tmp_path):
    ours, theirs = (cache.RaceCache(tmp_path, Host.assumed(MI300X), "toy") for _ in range(2))
    with suppress(KeyboardInterrupt), theirs.running("triton"):
        assert list(tmp_path.iterdir()) and ours.died_running("triton") is None
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_the_default_folder_follows_xdg():
    assert str(Settings.read({"XDG_CACHE_HOME": "/c"}).cache) == "/c/rocm-moe"
    assert str(Settings.read({"XDG_CACHE_HOME": "/c", "ROCM_MOE_CACHE": "/d"}).cache) == "/d"
