"""Counting what would be kernel launches on a GPU."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if op.namespace != "aten":  # a custom op: look inside it
            with self:
                return op.redispatch(_CPU, *args, **(kwargs or {}))
        if not op.is_view and "empty" not in name and name != "_unsafe_view":
            self._calls.append(name)
        return op(*args, **(kwargs or {}))


@contextmanager
def launches():
    """A list of the aiter double's kernels, and of torch's own that compute or copy, in order."""
    import aiter

    seen, start = [], len(aiter.calls)
    with _Recorder(aiter.calls):
        yield seen
    seen += aiter.calls[start:]


@contextmanager
def our_functions():
    """A list of the package's Python functions that run, in order."""
    seen = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("rocm_moe_plugin"):
            seen.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield seen
    finally:
        sys.setprofile(None)


@contextmanager
def triton_launches():
    """A list of the Triton kernels that would run, and of torch's own, in order. None is run."""
    calls = []

    def record(kernel, *args, **kwargs):
        calls.append(kernel.fn.__name__.removesuffix("_kernel"))

    with patch.object(InterpretedFunction, "run", record), _Recorder(calls):
        yield calls


@contextmanager
def triton_runs():
    """A list of the Triton kernels that run, in order."""
    calls, run = [], InterpretedFunction.run

    def record(kernel, *args, **kwargs):
        calls.append(kernel.fn.__name__.removesuffix("_kernel"))
        return run(kernel, *args, **kwargs)

    with patch.object(InterpretedFunction, "run", record):
        yield calls
