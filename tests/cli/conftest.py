import json
import os
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from rocm_moe_plugin.cli import child, main


@pytest.fixture(autouse=True)
def _no_hub(hub_cache):
    """No command sees the user's cache, or reaches the Hub."""


@pytest.fixture
def rocm_moe(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder and with no switches set."""
    for name in list(os.environ):
        if name.startswith(("ROCM_MOE_", "VLLM_ROCM_", "SGLANG_USE_", "CU_NUM")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ROCM_MOE_CACHE", str(tmp_path / "races"))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            with patch.dict(os.environ):  # which a serve line may add to
                status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        data = json.loads(out) if "--json" in arguments else None
        return SimpleNamespace(status=status, out=out, err=err, json=data)

    return run


class InThisProcess(child.Child):
    """Where the doubles are. An `Abort` of aiter's double stands for the death of the process."""

    def begin(self, function, *arguments):
        self._call = resolve_name(function) if isinstance(function, str) else function, arguments

    def result(self):
        said = [("starting up", None)]
        with patch.object(child, "_parent", SimpleNamespace(send=lambda m: said.append(m[1]))):
            try:
                return self._call[0](*self._call[1])
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                raise child.ChildFailedError("it died", *said[-1], repr(error)) from error


@pytest.fixture
def kernels(monkeypatch):
    """The commands' children run here, and the reference stands in for our Triton kernels.

    `kernels.ran` has the latest launches, and one that `kernels.wrong` picks gives half its answer.
    """
    from rocm_moe_plugin.planning.selection import backend_module
    from rocm_moe_plugin.topk.dispatch import run_router

    state = SimpleNamespace(ran=[], wrong=lambda launch: False)
    for command in ("check", "tune"):
        monkeypatch.setattr(f"rocm_moe_plugin.cli.{command}.command.Child", InThisProcess)

    def stand_in(package, name, count):
        reference = getattr(backend_module(f"rocm_moe_plugin.{package}", "torch"), name)

        def run(*arguments, launch=None, gated=None, **options):  # the reference runs the gate
            launch = arguments[count] if len(arguments) > count else launch
            state.ran.append(launch)
            result = reference(*arguments[:count], **options)
            if state.wrong(launch):
                (arguments[-1] if result is None else result).mul_(0.5)
            return result

        monkeypatch.setattr(backend_module(f"rocm_moe_plugin.{package}", "triton"), name, run)

    stand_in("block", "fused_moe", 6)  # first, or its imports would keep the others' stand-ins
    stand_in("gemm.linear", "blockscale_linear", 5)
    stand_in("experts", "fused_experts", 8)
    router = backend_module("rocm_moe_plugin.topk", "triton")
    monkeypatch.setattr(router, "select_experts", partial(run_router, "torch"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tensors this small, a second only spins
    yield state
    torch.set_num_threads(threads)


@pytest.fixture
def model(tmp_path):
    """Writes a one-layer model: by default linears of 384x256 and 256x128, and no experts."""

    def write(**fields):
        config = {
            "architectures": ["Glm4MoeForCausalLM"],
            "num_hidden_layers": 1,
            "hidden_size": 256,
            "num_attention_heads": 1,
            "head_dim": 128,
            "intermediate_size": 128,
            "quantization_config": {
                "quant_method": "fp8",
                "weight_block_size": [128, 128],
                "ignored_layers": ["mlp.gate_up_proj", "mlp.down_proj"],
            },
        }
        (tmp_path / "config.json").write_text(json.dumps(config | fields))
        return tmp_path / "config.json"

    return write
