"""Remembered races: what they are keyed by, and a folder that is shared, broken or full."""

import copy
import errno
import os
import re
from dataclasses import replace
from pathlib import Path

import filelock
import pytest

from rocm_moe_plugin.block.operator import MOE
from rocm_moe_plugin.block.problem import MoeProblem
from rocm_moe_plugin.experts.operator import EXPERTS
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.formats.spec import MXFP4, Activation
from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.measure.race import fingerprint, heats
from rocm_moe_plugin.runtime.files import update_file
from rocm_moe_plugin.settings import Settings
from rocm_moe_plugin.topk.operator import ROUTER
from rocm_moe_plugin.topk.problem import RouterProblem, Routing
from testing.machines import MI300X, write_table
from testing.racing import set_speeds

from .conftest import AITER
from .test_race import FAST_DECODE

RACED = [(16, "triton"), (64, "engine")]
OTHER = {"format": MXFP4, "activation": Activation(limit=7.0)}
FOUR_EXPERTS = ExpertsProblem(experts=4, hidden=256, width=128, top_k=2, fp8=MI300X.fp8)


@pytest.fixture
def timed(monkeypatch):
    return set_speeds(monkeypatch, FAST_DECODE)


def test_a_warm_start_times_nothing_and_says_the_same(server, timed):
    cold = server().start()
    timed.clear()
    warm = server().start()
    assert not timed and (warm.runs(), warm.entry) == (RACED, cold.entry)
    assert warm.planner.report.checked_kernels  # a remembered winner is still checked


def test_warming_has_no_time_limit_and_leaves_nothing_to_write(
    server, timed, monkeypatch, caplog, tmp_path
):
    monkeypatch.setattr(heats, "COMPILING_SECONDS", 1e-9)
    assert "wait for the next start" in server().start().planner.report.race.unfinished
    with caplog.at_level("INFO", "rocm_moe_plugin"):
        assert not server(environ={"ROCM_MOE_WARMING": "1"}).start().planner.report.race.unfinished
    done, total = map(int, re.findall(r"has run (\d+) of (\d+) races", caplog.text)[-1])
    assert done == total > 0

    def read_only(path, mode="r", *rest, **options):
        if mode[0] != "r" and tmp_path / "cache" in path.parents:
            raise OSError(errno.EROFS, "Read-only file system")
        return stock(path, mode, *rest, **options)

    stock, before = Path.open, {p: p.stat().st_mtime_ns for p in (tmp_path / "cache").iterdir()}
    monkeypatch.setattr(Path, "open", read_only)
    timed.clear(), caplog.clear()
    assert server(environ={"ROCM_MOE_STRICT": "1"}).start().runs() == RACED
    assert not timed and not caplog.text
    assert {p: p.stat().st_mtime_ns for p in (tmp_path / "cache").iterdir()} == before


def test_the_cache_is_a_tuning_file(server, timed):
    path = server().start().planner.report.race.cache
    tuned = server(environ={"ROCM_MOE_TUNING": path, "ROCM_MOE_AUTOTUNE": "0"}).start()
    assert [backend for _, backend in tuned.runs()] == ["triton"] * 3 + ["engine"] * 2
    assert tuned.decisions[128, 256].intended.engine_layout


CHANGES = "library", "kernels", "gpu", "engine's kernel", "its tuning", "a switch", "tables", "bias"


@pytest.mark.parametrize("change", CHANGES)
def test_a_race_is_run_again_after_a_change(server, timed, monkeypatch, pretend, tables, change):
    server().start()
    timed.clear()
    options = {}
    if change == "library":
        monkeypatch.setattr(fingerprint, "installed_versions", lambda: {"triton": "9.9"})
    elif change == "kernels":
        monkeypatch.setattr(fingerprint, "_source", lambda: "other")
    elif change == "gpu":
        pretend(replace(MI300X, name="MI325X"))
    elif change == "tables":  # in place
        write_table(tables["plain"], MI300X, [(128, 256)])
    elif change == "a switch":
        monkeypatch.setenv("VLLM_ROCM_FP8_PADDING", "0")
    elif change == "bias":
        options["has_bias"] = True
    elif change == "its tuning":
        options["kernel"] = replace(AITER, is_tuned=True)
    else:
        options["kernel"] = replace(AITER, name="Another")
    assert server(**options).start().runs() == RACED and timed


@pytest.mark.parametrize(
    ("operator", "problem"),
    [
        (LINEAR, LinearProblem(n=128, k=256, fp8=MI300X.fp8)),
        (EXPERTS, FOUR_EXPERTS),
        (ROUTER, RouterProblem(routing=Routing(4, 2))),
        (MOE, MoeProblem(routing=Routing(4, 2), experts=FOUR_EXPERTS)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_every_field_of_a_problem_tells_its_races_apart(operator, problem):
    def variants(record):
        for name, value in vars(record).items():
            if isinstance(value, Routing | ExpertsProblem):
                others = variants(value)
            elif name in ("max_tokens", "keep_plain", "grouped"):  # the ranges, layout and baseline
                continue
            else:
                others = [OTHER.get(name, value + 1 if type(value) in (int, float) else "other")]
            for other in others:
                changed = copy.copy(record)
                vars(changed)[name] = other
                yield changed

    same = [
        each for each in variants(problem) if operator.race_key(each) == operator.race_key(problem)
    ]
    assert not same


@pytest.mark.parametrize("first_winner", ["triton", "engine"])
def test_a_larger_batch_limit_races_only_what_is_new(server, monkeypatch, first_winner):
    def ours(m):
        return 11.0 if m <= 24 and first_winner == "engine" else 5.0

    timed = set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": ours})
    server(max_tokens=24).start()
    timed.clear()
    runs = server().start().runs()
    assert (runs[0][1], runs[-1]) == (first_winner, (64, "triton"))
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


def test_a_stuck_lock_is_waited_for_once(server, timed, monkeypatch, caplog):
    path, waits = Path(server(shapes=((128, 128),)).start().planner.report.race.cache), []
    lock = filelock.FileLock

    def impatient(path, wait):
        waits.append(wait)
        return lock(path, 0)

    def start_while_locked():
        monkeypatch.setattr(filelock, "FileLock", impatient)
        assert server(shapes=((128, 256), (256, 128))).start().runs() == RACED
        return path.read_text()

    update_file(path, start_while_locked)
    assert len(waits) > 1 and sum(waits) <= 5
    assert caplog.text.count("another process holds its lock") == 1


def test_a_cache_file_that_may_not_be_read_is_left_alone(server, timed, monkeypatch):
    path = Path(server(shapes=((128, 128),)).start().planner.report.race.cache)
    theirs, stock = path.read_bytes(), Path.open

    def as_another_user(file, *arguments, **options):  # no mode would stop root
        if file == path:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return stock(file, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", as_another_user)
        assert server().start().runs() == RACED
    assert path.read_bytes() == theirs


def test_the_default_folder_follows_xdg():
    assert str(Settings.read({"XDG_CACHE_HOME": "/c"}).cache) == "/c/rocm-moe"
    assert str(Settings.read({"XDG_CACHE_HOME": "/c", "ROCM_MOE_CACHE": "/d"}).cache) == "/d"
