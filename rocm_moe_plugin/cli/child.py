"""Running kernels in a child process, so that the command survives one that aborts or hangs."""

from __future__ import annotations

import multiprocessing
import os
import pkgutil
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar, overload

from ..runtime.files import InputError
from .output import progress

T = TypeVar("T")
PATIENCE = 30.0  # seconds of silence before the user is told what is taking so long
GRACE = 5.0  # seconds that an interrupted aiter build gets to clean up
_parent: Connection | None = None


def announce(what: str, token: object = None) -> None:
    """Tell the parent what runs next, so that it can name the cause of a crash or a hang."""
    if _parent:
        _parent.send(("doing", (what, token)))


class ChildFailedError(Exception):
    """The child raised, crashed or hung. `token` is the one that it announced last."""

    def __init__(self, fate: str, doing: str, token: object, details: str) -> None:
        super().__init__(f"{fate} in {doing}" + (f": {details}" if details else ""))
        self.token = token


class Child:
    """A worker process that keeps its state between calls, and is restarted after a failure."""

    def __init__(self, timeout: float, environ: Mapping[str, str] | None = None) -> None:
        self.timeout, self._environ = timeout, dict(environ or {})
        self._process: Any = None

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @overload
    def call(self, function: Callable[..., T], *arguments: object) -> T: ...
    @overload
    def call(self, function: str, *arguments: object) -> Any: ...
    def call(self, function: Callable[..., object] | str, *arguments: object) -> object:
        """Return `function(*arguments)`, run in the child. It may be silent for `timeout` seconds.

        A "module:function" string is imported in the child alone, which keeps torch out of here.
        """
        self.begin(function, *arguments)
        return self.result()

    def begin(self, function: Callable[..., object] | str, *arguments: object) -> None:
        if self._process is None:
            self._start()
        with suppress(ConnectionError):  # it has died, which `result` reports
            self._pipe.send((function, arguments))

    def result(self) -> Any:
        doing: tuple[str, object] = ("starting up", None)
        try:
            while self._wait(doing[0]):
                kind, value = self._pipe.recv()
                if kind == "returned":
                    return value
                if kind == "refused":
                    raise InputError(value)
                if kind == "raised":  # a GPU fault would break every later call, so restart
                    raise self._failure("it raised", *doing, value)
                doing = value
        except (EOFError, ConnectionError):
            raise self._failure(self._fate(), *doing, self._log_tail()) from None
        fate = f"it gave no answer for {self.timeout:g} s"
        raise self._failure(fate, *doing, self._log_tail())

    def _start(self) -> None:
        from .process_tree import ProcessTree

        descriptor, self._log_name = tempfile.mkstemp(prefix="rocm-moe-", suffix=".log")
        self._log = os.fdopen(descriptor, "rb")
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        leads = _parent is None  # a child's own children stay in its group, and end with it
        process = context.Process(
            target=_serve, args=(theirs, self._log_name, self._environ, leads)
        )
        process.start()
        self._process = process
        theirs.close()
        assert process.pid
        self._tree = ProcessTree(process.pid)

    def _wait(self, doing: str) -> bool:
        """Wait for a message, and return False on a timeout. aiter's build time does not count."""
        waited = idle = 0.0
        while idle < self.timeout:
            if self._pipe.poll(pause := min(1.0, self.timeout - idle)):
                return True
            # A grandchild may hold the pipe open after the child has died.
            if not self._process.is_alive() and not self._pipe.poll():
                raise EOFError
            waited += pause
            building = self._held_locks()
            idle = 0.0 if building else idle + pause
            if waited % PATIENCE < pause:
                why = "aiter is building a kernel" if building else "a first call may compile"
                progress(f"  still in {doing} after {waited:.0f} s ({why})")
        return False

    def _fate(self) -> str:
        self._process.join(5)
        code = self._process.exitcode or 0
        with suppress(ValueError):
            return f"the process died of {signal.Signals(-code).name}"
        return f"the process exited with status {code}"

    def _log_tail(self) -> str:
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 600))
        lines = self._log.read().decode(errors="replace").splitlines()
        return " / ".join([line.strip() for line in lines if line.strip()][-3:])

    def _failure(self, fate: str, doing: str, token: object, details: str) -> ChildFailedError:
        self.stop()
        if locks := " ".join(map(str, _aiter_build_locks())):
            details += f" (aiter waits on these locks; delete them if no build is running: {locks})"
        return ChildFailedError(fate, doing, token, details.strip())

    def _held_locks(self) -> list[Path]:
        """Return the lock files of the child's aiter builds, which it keeps open."""
        return [
            path
            for path in self._tree.open_files()
            if (path.match("build/lock_*") or path.match("build/lock")) and path.exists()
        ]

    def stop(self) -> None:
        """End the child and every process that it started, and leave none of its locks behind.

        aiter waits for ever on the lock of a killed build, here and in the next server.
        """
        if self._process is None:
            return
        try:
            if self._held_locks():
                self._tree.send(signal.SIGINT)
                deadline = time.monotonic() + GRACE
                while self._held_locks() and time.monotonic() < deadline:
                    time.sleep(0.05)
        finally:  # a second Ctrl-C only cuts the wait short
            locks = self._held_locks()
            self._tree.kill()
            self._process.kill()
            self._process.join()
            self._process = None
            self._pipe.close()
            self._log.close()
            for path in (*locks, Path(self._log_name)):
                path.unlink(missing_ok=True)


def _aiter_build_locks() -> list[Path]:
    """Return the build locks of any process, in aiter's folders, without importing aiter."""
    if folder := os.environ.get("AITER_JIT_DIR"):
        folders = [Path(folder)]
    else:
        package = spec.submodule_search_locations if (spec := find_spec("aiter")) else None
        folders = [Path(root, "jit") for root in (*(package or ()), os.path.expanduser("~/.aiter"))]
    return sorted(lock for folder in folders for lock in folder.glob("build/lock_*"))


def _serve(parent: Connection, log: str, environ: Mapping[str, str], leads: bool) -> None:
    global _parent
    _parent = parent
    if leads:
        os.setsid()  # so that Ctrl-C reaches only the parent
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    os.environ.update(environ)
    with open(log, "ab") as file:  # libraries print, and stdout may be JSON
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.unlink(log)  # both have it open, and either may be killed
    try:
        while True:
            parent.send(_answer(*parent.recv()))
    finally:  # the parent is gone
        os.kill(0 if leads else os.getpid(), signal.SIGKILL)


def _answer(
    function: Callable[..., object] | str, arguments: tuple[object, ...]
) -> tuple[str, object]:
    try:
        run = pkgutil.resolve_name(function) if isinstance(function, str) else function
        return "returned", run(*arguments)
    except InputError as error:
        return "refused", str(error)
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return "raised", f"{error!r:.400} at {Path(frame.filename).name}:{frame.lineno}"
