"""Serve commands through `explain`, against vLLM's own parser and the layers that it builds."""

import json
import os
from dataclasses import fields
from unittest import mock

import pytest

from rocm_moe_plugin.cli import main
from rocm_moe_plugin.engines import sample_race
from rocm_moe_plugin.engines.vllm.policy import POLICY
from testing.racing import set_speeds
from testing.recipes import VLLM
from testing.vllm_layers import start_up

from .test_explain import by_layer

pytestmark = pytest.mark.skipif(POLICY.release({}) < (0, 36), reason="they are the newest's flags")


def engine_options(flags):
    """Return the fields of `EngineArgs` that vLLM's parser sets from some flags."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--port"), parser.add_argument("--api-key")
    parser.add_argument("--tool-call-parser")
    given, default = (vars(parser.parse_args(words)) for words in (flags, []))
    names = (field.name for field in fields(EngineArgs))
    return {name: given[name] for name in names if given.get(name) != default.get(name)}


@pytest.mark.parametrize("recipe", VLLM.values(), ids=VLLM)
def test_explain_agrees_with_the_servers_report(recipe, rocm, shared_buffer, monkeypatch, capsys):
    set_speeds(monkeypatch, {})  # so that the server, too, expects a race
    monkeypatch.setattr(sample_race, "after_race", lambda planner, problem, engine, *_: engine)
    rocm(plug_in=False)
    options = {"enforce_eager": False} | engine_options(recipe.flags)
    tp, dp = options.pop("tensor_parallel_size", 1), options.get("data_parallel_size", 1)
    options["online"] = options.pop("quantization", None)
    ranks = {"dp": dp, "ep": tp * dp} if dp > 1 else None
    variables = {"VLLM_ROCM_USE_AITER": "0"} | recipe.variables
    model = recipe.config(tp * dp)
    vllm = rocm(recipe.gpu, variables, model=model, tp=tp, ranks=ranks, **options)
    shared_buffer()
    served = by_layer(start_up(vllm, monkeypatch).as_json())

    capsys.readouterr()
    command = [vllm.config.model_config.model, f"--device={recipe.gpu.name}", "--max-tokens=32"]
    with mock.patch.dict(os.environ):
        assert main(["explain", *command, "--json", "--", *recipe.words]) == 0
    forecast = json.loads(capsys.readouterr().out)
    explained = by_layer(forecast)
    if any(kind["operator"] == "linear" for kind in forecast["unserved"]):
        for layer in [key for key in served.keys() - explained.keys() if key[0] == "linear"]:
            assert served.pop(layer)["backend"] == "engine"  # in FP8, but not by block
    for layer in explained | served:
        assert explained.get(layer) == served.get(layer), layer
    assert "experts" in {operator for operator, _ in served}
