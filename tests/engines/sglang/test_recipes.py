"""Serve commands through `explain`, against SGLang's own parser and the layers that it builds.

The harness has one rank, so each command loses its TP.
"""

import json
import os
import re
from unittest import mock

import pytest

from rocm_moe_plugin.cli import main
from testing.checkpoints import write_config
from testing.racing import set_speeds
from testing.recipes import SGLANG
from testing.sglang.runner import RELEASE

from .test_explain import by_layer

pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="they are the newest release's flags")
OPERATORS = "router", "linear", "experts", "block", "norm_quant"


@pytest.mark.parametrize("recipe", SGLANG.values(), ids=SGLANG)
def test_explain_agrees_with_the_servers_report(
    recipe, start, acts_on, tmp_path, monkeypatch, capsys
):
    from sglang.srt.layers.moe import MoeRunnerBackend
    from sglang.srt.runtime_context import get_flags

    recipe = recipe._replace(command=re.sub(r"--tp\S* \d+", "", recipe.command))
    set_speeds(monkeypatch, {})  # so that the server, too, expects a race
    engine = start(*OPERATORS, gpu=recipe.gpu, options=recipe.flags, **recipe.variables)
    monkeypatch.setattr(engine.planner, "race", lambda gather: None, raising=False)
    acts_on("moe_runner_backend", "disable_shared_experts_fusion")
    runner = MoeRunnerBackend(engine.runner.server_args.moe_runner_backend)
    monkeypatch.setattr(get_flags().moe, "runner_backend", runner)  # its copy
    folder = write_config(tmp_path / "model", recipe.config(1))
    served = by_layer(engine.report_on_dummy_weights(folder, recipe.gpu, monkeypatch))

    capsys.readouterr()
    command = [str(folder), f"--device={recipe.gpu.name}", "--max-tokens=8", "--json"]
    with mock.patch.dict(os.environ):
        assert main(["explain", *command, "--", *recipe.words]) == 0
    explained = by_layer(json.loads(capsys.readouterr().out))
    for layer in explained | served:
        assert explained.get(layer) == served.get(layer), layer
    assert "experts" in {operator for operator, _ in served}
