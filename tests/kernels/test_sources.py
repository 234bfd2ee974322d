"""Faults that Triton's interpreter cannot show, since it runs a kernel as plain Python."""

import ast
from pathlib import Path

import rocm_moe_plugin


def lost_in_loops(source):
    """Triton carries a variable round a loop only if one pass changes its value. Of two names for
    one value, the one that a loop sets from the other seems unchanged, and stays as it began."""
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef):
            continue
        loops = [node for node in ast.walk(function) if isinstance(node, ast.For | ast.While)]
        for assign in (node for node in ast.walk(function) if isinstance(node, ast.Assign)):
            names = {n.id for n in (*assign.targets, assign.value) if isinstance(n, ast.Name)}
            for loop in (loop for loop in loops if loop.lineno > assign.lineno):
                inside = [node for node in ast.walk(loop) if isinstance(node, ast.Name)]
                if len(names & {n.id for n in inside if isinstance(n.ctx, ast.Store)}) > 1:
                    yield function.name, assign.lineno


def test_no_loop_starts_with_two_names_for_one_value():
    faulty = "def f(a):\n b = a\n for i in range(2):\n  a, b = b, i"
    assert list(lost_in_loops(faulty)) == [("f", 2)]
    sources = Path(rocm_moe_plugin.__file__).parent.rglob("*.py")
    kernels = [path for path in sources if "import triton" in path.read_text()]
    assert kernels
    assert [fault for path in kernels for fault in lost_in_loops(path.read_text())] == []
