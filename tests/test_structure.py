"""The package's shape: how it imports, and what a new backend costs."""

import ast
import graphlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "rocm_moe_plugin"
ORDER = (  # each may import from itself, and from those after it
    *("__main__", "cli", "jax", "transformers", "engines", "forecast", "measure", "models"),
    *("settings", "operators"),
    *("block", "experts", "norm_quant", "gemm", "topk"),
    *("planning", "aiter_tables", "kernels", "formats", "runtime", "__init__"),
)


def imports():
    """For each module, those of the package that it imports anywhere, but only for their types."""
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}
    graph = {}
    for module, path in paths.items():
        tree = ast.parse(path.read_text())
        tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
        graph[module] = set()
        for node in (n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)):
            relative = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            for name in node.names:
                found = (f"{source}.{name.name}", source, f"{source}.__init__")
                graph[module].update([each for each in found if each in paths][:1])
    return graph


def test_there_is_no_import_cycle_not_even_through_a_late_import():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 100


def test_imports_run_one_way():
    def depth(module):
        return ORDER.index(module.split(".")[1])

    edges = ((a, b) for a, used in imports().items() for b in used)
    assert [(a, b) for a, b in edges if depth(b) < depth(a)] == []


def test_the_top_holds_only_the_api_and_the_settings():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "settings"}


def test_the_shared_kernels_import_no_torch():
    modules = ", ".join(
        m.removesuffix(".__init__")
        for m in imports()
        if ".kernels" in m and m.split(".")[1] == "kernels"
    )
    code = f"import sys; sys.modules['torch'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_only_the_tests_import_the_tests():
    folders = "rocm_moe_plugin", "benchmarks", "emulator", "examples", "testing"
    sources = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    assert [p for p in sources if re.search(r"(from|import) tests\b", p.read_text())] == []


def test_only_records_and_tables_name_a_format():
    """Block FP8 is the linear's own format and the default, so any file may name that one."""
    others = r"\b(CHANNEL_FP8|INT4_BY_GROUP|MXFP4|NVFP4|BLOCK_FP8_BY_SIZE)\b"
    naming = {
        str(path.relative_to(PACKAGE))
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Name | ast.Attribute) and re.search(others, ast.unparse(node))
    }
    allowed = (
        r"formats/.*|engines/(\w+/formats|mxfp4_scales).py|models/(schemes|targets|quantization).py"
    )
    assert naming and [name for name in naming if not re.fullmatch(allowed, name)] == []


TOY = """
def guard(problem, layout, host):
    return None if problem.n == 384 else "takes N=384 only"


def blockscale_linear(*arguments):
    from . import torch_backend

    print("the toy ran", file=open("toy.log", "a"))
    return torch_backend.blockscale_linear(*arguments)
"""
# In every process: the CPU is an MI250X with no Triton, so that the test is quick.
PRETEND = """
from rocm_moe_plugin.runtime import device, libraries
device.describe = lambda where: device.KNOWN_DEVICES["mi250x"]
load = libraries._load
libraries._load = lambda name: "it is hidden" if name == "triton" else load(name)
"""
USE = """
import json, os, sys, torch
from contextlib import redirect_stdout
import rocm_moe_plugin as moe
from rocm_moe_plugin.cli import main
from rocm_moe_plugin.engines.planner import Planner
from rocm_moe_plugin.operators import OPERATORS
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.planning.selection import EngineKernel
from rocm_moe_plugin.settings import Settings

weight = torch.ones(384, 256).to(torch.float8_e4m3fn), torch.ones(3, 2)
moe.blockscale_linear(torch.ones(1, 256), moe.prepare_weight(*weight, layout="plain"))
os.rename("toy.log", "api.log")
planner = Planner(Settings.read({"ROCM_MOE_ROUTER": "auto"}), "an engine", None)
problem = LinearProblem(n=384, k=256, fp8="float8_e4m3fn", max_tokens=8)
served = planner.plan(OPERATORS["linear"], problem, EngineKernel("stock"), torch.device("cpu"))
print(served.entry.backend, Settings.read({"ROCM_MOE_LINEAR": "toy"}).linear)
os.rename("toy.log", "self-check.log")
options = ["--engine=none", "--jobs=1"]
commands = ["explain", "--device=mi250x"], ["check", *options], ["tune", "-o", "t.json", *options]
for command, *flags in commands:
    with open(f"{command}.json", "w") as file, redirect_stdout(file):
        main([command, "config.json", "--max-tokens=8", "--json", *flags])
"""
MODEL = {
    "architectures": ["Glm4MoeForCausalLM"],
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "num_attention_heads": 1,
    "head_dim": 128,
    "intermediate_size": 128,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def test_a_backend_is_one_file_and_one_line(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    (copy / "gemm/linear/toy_backend.py").write_text(TOY)
    listing, before = copy / "gemm/linear/problem.py", '        Backend("triton"'
    listing.write_text(listing.read_text().replace(before, f'        Backend("toy"),\n{before}'))

    (tmp_path / "sitecustomize.py").write_text(PRETEND)
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    env = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.check_output([sys.executable, "-c", USE], cwd=tmp_path, env=env, text=True)
    explain, check, tune = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("explain", "check", "tune")
    )
    assert said.split() == ["toy", "toy"]
    forecast = {entry["shape"]: entry for entry in explain["entries"]}
    assert forecast["384x256"]["backend"] == "toy"
    assert forecast["256x128"]["passed_over"]["toy"] == "takes N=384 only"
    checked = [(case["shape"], case["backend"], case["fault"]) for case in check["kernels"]]
    assert checked == [("384x256", "toy", None)]
    assert [(entry["problem"]["n"], entry["backend"]) for entry in tune["entries"]] == [
        (384, "toy")
    ]
