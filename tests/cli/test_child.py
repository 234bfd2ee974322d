"""The child process that kernels run in."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rocm_moe_plugin.cli import child as child_module
from rocm_moe_plugin.cli.child import Child, ChildFailedError
from rocm_moe_plugin.runtime.files import InputError

ANNOUNCE = "from rocm_moe_plugin.cli.child import announce; announce('the asm kernel', 7)\n"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (
            "import os; os.write(2, b'AITER_CHECK failed\\n'); os.abort()",
            "died of SIGABRT in the asm kernel: AITER_CHECK failed",
        ),
        ("import os; os._exit(3)", "exited with status 3 in the asm kernel"),
        ("raise RuntimeError('HIP error')", "raised in the asm kernel: RuntimeError('HIP error')"),
    ],
)
def test_a_death_is_named_and_the_next_call_has_a_new_process(code, said):
    with Child(60) as child:
        first = child.call(os.getpid)
        assert child.call(os.getpid) == first != os.getpid()
        with pytest.raises(ChildFailedError) as failure:
            child.call(
                exec, f"import resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0))\n{ANNOUNCE}{code}"
            )
        assert said in str(failure.value) and failure.value.token == 7
        assert child.call(os.getpid) != first


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def ends(pid):
    deadline = time.monotonic() + 30
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not is_running(pid)


@pytest.mark.parametrize("apart", ["", "preexec_fn=os.setpgrp", "start_new_session=True"])
def test_a_hang_is_named_and_ended_with_all_that_it_started(apart):
    start = f"(lambda os: __import__('subprocess').Popen(['sleep', '600'], {apart}).pid)"
    with Child(60) as child:
        compiler = child.call(eval, f"{start}(__import__('os'))")
        child.timeout = 0.5
        with pytest.raises(ChildFailedError, match=r"no answer for 0\.5 s in the asm kernel"):
            child.call(exec, f"{ANNOUNCE}import time; time.sleep(600)")
    assert ends(compiler)


def test_what_a_crashed_child_started_is_ended():
    with Child(60) as child:
        compiler = child.call(eval, "__import__('subprocess').Popen(['sleep', '600']).pid")
        with pytest.raises(ChildFailedError):
            child.call(os._exit, 1)
    assert ends(compiler)


def test_it_does_not_outlive_a_parent_that_is_killed():
    code = (
        "import os; from rocm_moe_plugin.cli.child import Child; child = Child(60)\n"
        "print(child.call(os.getpid), flush=True); os.kill(os.getpid(), 9)"
    )
    parent = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True
    )
    assert ends(int(parent.stdout))


def test_what_it_prints_stays_out_of_our_output_and_bad_input_stays_bad_input(capfd):
    with Child(60, {"SET_FOR_IT": "yes"}) as child:
        child.call(os.write, 1, b"[aiter] noise")
        assert child.call(os.getenv, "SET_FOR_IT") == "yes"
        with pytest.raises(InputError, match="no good"):
            child.call(
                exec, "from rocm_moe_plugin.runtime.files import *; raise InputError('no good')"
            )
    assert capfd.readouterr().out == "" and "SET_FOR_IT" not in os.environ


def test_a_function_named_by_a_string_is_imported_in_the_child_alone():
    with Child(60) as child:
        assert child.call("colorsys:rgb_to_hsv", 1, 0, 0) == (0, 1, 1)
        with pytest.raises(ChildFailedError, match="ModuleNotFoundError"):
            child.call("no_such_module:run")


@pytest.fixture
def lock(tmp_path, monkeypatch):
    monkeypatch.setenv("AITER_JIT_DIR", str(tmp_path))
    (tmp_path / "build").mkdir()
    return tmp_path / "build/lock_module_gemm"


def build(lock, work):
    """Code that holds the lock as aiter does: an open file, which a `finally` removes."""
    return f"""
import os, pathlib, signal, time
lock = pathlib.Path({str(lock)!r})
descriptor = os.open(lock, os.O_CREAT | os.O_EXCL | os.O_WRONLY)
try:
    {work}
finally:
    lock.with_name("cleaned").touch()
    os.close(descriptor)
    lock.unlink()
"""


@pytest.mark.parametrize("obeys", [True, False])
def test_an_interrupted_build_leaves_no_lock(obeys, lock, monkeypatch):
    monkeypatch.setattr(child_module, "GRACE", 60 if obeys else 0.2)
    ignore = "" if obeys else "signal.signal(signal.SIGINT, signal.SIG_IGN); "
    work = f"{ignore}lock.with_name('begun').touch(); time.sleep(600)"
    with Child(60) as child:  # Ctrl-C leaves the block in mid-call, as here
        child.call(os.getpid)
        child.begin(exec, build(lock, work))
        while not lock.with_name("begun").exists():
            time.sleep(0.02)
    assert not lock.exists() and lock.with_name("cleaned").exists() == obeys


def test_a_build_may_outlast_the_timeout(lock):
    with Child(60) as child:
        child.call(os.getpid)
        child.begin(exec, build(lock, "time.sleep(2.5)"))
        while not lock.exists():
            time.sleep(0.02)
        child.timeout = 1
        child.result()
    assert lock.with_name("cleaned").exists()


def test_a_lock_of_another_process_is_named_and_kept(lock):
    lock.touch()
    with Child(60) as child:
        child.call(os.getpid)
        child.timeout = 0.2
        with pytest.raises(ChildFailedError, match=f"no build is running: {lock}"):
            child.call(time.sleep, 600)
    assert lock.exists()
