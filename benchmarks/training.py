"""Time training steps, forward and backward: `python -m benchmarks.training [-o FILE]`.

`ragged_dot` runs beside JAX's own and beside the same call from torch, and a transformers MoE
layer beside its `grouped_mm` implementation. Contenders are checked, then timed in turns by the
wall clock, as a trainer would see them. No launch rule was fitted to a shape marked `held_out`.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rocm_moe_plugin import grouped_gemm
from rocm_moe_plugin.planning.self_check import worst_row_error
from rocm_moe_plugin.runtime import device

from .cells import OURS
from .timing import extra_bytes

DEVICE = "cuda"
ROUNDS, TURN_SECONDS = 5, 0.05
PRODUCTS = [
    dict(zip(("groups", "rows", "k", "n", "held_out"), each, strict=True))
    for each in (
        (8, 8192, 4096, 2048, False),
        (128, 32768, 2048, 1024, False),
        (256, 32768, 7168, 2048, False),
        (8, 12000, 2560, 6912, True),
        (160, 16000, 2880, 1472, True),
        (384, 12288, 1536, 640, True),
    )
]
LAYERS = [
    dict(zip(("family", "experts", "top_k", "hidden", "width", "tokens"), each, strict=True))
    | {"held_out": True}
    for each in (
        ("qwen3_moe.Qwen3Moe", 128, 8, 2048, 768, 8192),
        ("qwen3_moe.Qwen3Moe", 128, 8, 2048, 768, 2048),
        ("granitemoe.GraniteMoe", 32, 8, 1024, 512, 8192),
        ("olmoe.Olmoe", 64, 8, 2048, 1024, 4096),
        ("gpt_oss.GptOss", 32, 4, 2880, 2880, 4096),
        ("mixtral.Mixtral", 8, 2, 4096, 14336, 4096),
    )
]
Step = Callable[[], Any]


def _wait(result: Any) -> None:
    if hasattr(result[0], "block_until_ready"):
        result[0].block_until_ready()
    elif result[0].is_cuda:
        torch.cuda.synchronize()


def _turn(step: Step, calls: int) -> float:
    """Return the seconds of one of so many calls, queued one behind another."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        step()
    _wait(step())
    return (time.perf_counter() - start) / calls


def _compare(
    steps: dict[str, Step], errors: Callable[[Any], list[float]], tolerance: float
) -> dict[str, Any]:
    """Return the microseconds of each step that runs and is right, and why any other is absent."""
    entry: dict[str, Any] = {"us": {}, "spread": {}, "error": {}, "absent": {}}
    calls = {}
    for name, step in steps.items():
        try:
            found = errors(step())
            entry["error"][name] = round(max(found), 5)
            if not all(error <= tolerance for error in found):
                raise ArithmeticError(f"the worst rows are off by {found}")
            once = min(_turn(step, 1) for _ in range(2))
            calls[name] = max(1, round(TURN_SECONDS / once))
        except Exception as reason:
            entry["absent"][name] = f"{reason!r:.300}"
    turns = [{name: _turn(steps[name], n) for name, n in calls.items()} for _ in range(ROUNDS)]
    for name in calls:
        seconds = [turn[name] for turn in turns]
        entry["us"][name] = round(1e6 * statistics.median(seconds), 1)
        entry["spread"][name] = round(max(seconds) / min(seconds) - 1, 3)
    entry["over_ours"] = {
        name: round(us / entry["us"][OURS], 3) for name, us in entry["us"].items() if OURS in calls
    }
    return entry


def product(groups: int, rows: int, k: int, n: int, held_out: bool) -> dict[str, Any]:
    """Time `ragged_dot`, JAX's own, and `grouped_gemm` from torch, on the same memory."""
    import jax

    from rocm_moe_plugin.jax import ragged_dot

    x, dy = (torch.randn(rows, side, device=DEVICE, dtype=torch.bfloat16) for side in (k, n))
    w = x.new_empty(groups, k, n).normal_(0, k**-0.5)
    sizes = torch.randint(groups, (rows,), device=DEVICE).bincount(minlength=groups).int()
    _wait([x])
    arrays, compiled, scratch = [jax.dlpack.from_dlpack(t) for t in (x, w, dy, sizes)], {}, {}

    def from_torch(backend: str | None = None) -> list[torch.Tensor]:
        operands = x.detach().requires_grad_(), w.detach().requires_grad_()
        y = grouped_gemm(operands[0], operands[1].mT, sizes, backend=backend)
        return [y.detach(), *torch.autograd.grad(y, operands, dy)]

    def from_jax(name: str, function: Callable[..., Any]) -> Any:
        def step(x: Any, w: Any, dy: Any, sizes: Any) -> Any:
            y, pull_back = jax.vjp(lambda x, w: function(x, w, sizes), x, w)
            return y, *pull_back(dy)

        spread_out = groups * rows * max(k, n) * x.itemsize  # JAX's own copies the rows per group
        if name != OURS and spread_out > _memory() / 2:
            raise MemoryError(f"a copy of the rows for each group is {spread_out >> 30} GiB")
        if name not in compiled:
            compiled[name] = jax.jit(step).lower(*arrays).compile()
            scratch[name] = compiled[name].memory_analysis().temp_size_in_bytes
        return compiled[name](*arrays)

    def sample(results: Any) -> list[torch.Tensor]:
        _wait(results)
        return [torch.from_dlpack(each)[..., ::61, :].clone() for each in results]

    expected = sample(from_torch("torch"))
    steps = {
        OURS: partial(from_jax, OURS, ragged_dot),
        "ours, from torch": from_torch,
        "jax.lax.ragged_dot": partial(from_jax, "jax.lax.ragged_dot", jax.lax.ragged_dot),
    }
    entry = _compare(steps, lambda got: [*map(worst_row_error, sample(got), expected)], 0.01)
    if DEVICE == "cuda":
        scratch["ours, from torch"] = extra_bytes(from_torch) - x.nbytes - dy.nbytes - w.nbytes
    return entry | {"scratch_bytes": scratch}


def _memory() -> int:
    return torch.cuda.get_device_properties(DEVICE).total_memory if DEVICE == "cuda" else 1 << 32


def layer(
    family: str, experts: int, top_k: int, hidden: int, width: int, tokens: int, held_out: bool
) -> dict[str, Any]:
    """Time a family's MoE block, router included, with our experts and with `grouped_mm`."""
    from importlib import import_module

    import transformers

    from rocm_moe_plugin.transformers import register

    register()
    folder, prefix = family.split(".")
    module = vars(import_module(f"transformers.models.{folder}.modeling_{folder}"))
    config = getattr(transformers, f"{prefix}Config")()
    config.update(dict.fromkeys(("num_experts", "num_local_experts"), experts))
    config.update(dict.fromkeys(("intermediate_size", "moe_intermediate_size"), width))
    config.update({"hidden_size": hidden, "num_experts_per_tok": top_k})
    names = (prefix + suffix for suffix in ("SparseMoeBlock", "MoE", "MLP"))
    with torch.device(DEVICE):
        block = next(module[name] for name in names if name in module)(config).bfloat16()
        x, dy = torch.randn(2, 1, tokens, hidden, dtype=torch.bfloat16)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=hidden**-0.5)

    def step(implementation: str) -> list[torch.Tensor]:
        config._experts_implementation = implementation
        y = block(leaf := x.detach().requires_grad_())
        y = y[0] if isinstance(y, tuple) else y
        return [y.detach(), *torch.autograd.grad(y, [leaf, *block.parameters()], dy)]

    def errors(results: list[torch.Tensor]) -> list[float]:
        """Of each whole tensor: the eager experts round as much as the contenders do."""
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        return [float(norm(a - b) / norm(b)) for a, b in zip(results, expected, strict=True)]

    expected = step("eager")
    steps = {OURS: partial(step, "rocm_moe"), "grouped_mm": partial(step, "grouped_mm")}
    entry = _compare(steps, errors, 0.03)
    if DEVICE == "cuda":
        entry["peak_bytes"] = {name: extra_bytes(steps[name]) for name in entry["us"]}
    return entry


PARTS = {"ragged_dot": (product, PRODUCTS), "transformers": (layer, LAYERS)}


def _measure(part: str) -> None:
    """Print a line of JSON for each of a part's problems. One that fails does not stop the rest."""
    function, problems = PARTS[part]
    for problem in problems:
        torch.manual_seed(0)
        try:
            entry = function(**problem)
        except Exception as reason:
            entry = {"absent": {OURS: f"{reason!r:.300}"}}
        print(json.dumps({"part": part} | problem | entry), flush=True)
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("training.json"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--child", choices=PARTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU to time")
    if arguments.child:
        return _measure(arguments.child)

    card, entries = str(device.describe(torch.device(DEVICE))), []
    env = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.65"} | os.environ  # torch needs the rest
    for part in arguments.only:  # each in a process, since JAX keeps the memory that it takes
        command = [sys.executable, "-m", "benchmarks.training", "--child", part]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout:
                print(line, end="", flush=True)
                if line.startswith('{"part"'):
                    entries.append(json.loads(line))
                    content = {"card": card, "torch": torch.__version__, "entries": entries}
                    arguments.output.write_text(json.dumps(content, indent=1) + "\n")
    complete = len(entries) == sum(len(PARTS[part][1]) for part in arguments.only)
    if not complete or any(name.startswith(OURS) for each in entries for name in each["absent"]):
        sys.exit("some of our own steps failed: see `absent`")


if __name__ == "__main__":
    main()
