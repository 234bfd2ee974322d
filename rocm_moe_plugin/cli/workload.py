"""MODEL and its options, as the problems that serving would plan on one rank."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from pathlib import Path

from ..aiter_tables.families import ALL_FAMILIES
from ..aiter_tables.installed import installed_tables
from ..forecast.deployment import Deployment, Work, problems
from ..forecast.loading import as_loaded
from ..forecast.policy import Policy
from ..measure.tuning_file import load_tuning
from ..models.builtin import BUILTIN_MODELS
from ..models.config import load_config
from ..models.shard import Shard, shard_of
from ..planning.report import counted
from ..planning.selection import Host
from ..settings import Settings
from .arguments import whole_number
from .engines import VLLM, forecast_engine

MAX_TOKENS = 8192
INTERPRETED_TOKENS = 32


def add_model_arguments(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    """Add MODEL, and the server's options that decide its shapes under the engines' spellings."""
    parser.add_argument(
        "model",
        nargs="?" if optional else None,
        metavar="MODEL",
        help="a config.json, a folder that holds one, a Hugging Face id, or one of "
        + ", ".join(BUILTIN_MODELS),
    )
    ranks = whole_number(1, 4096)
    parser.add_argument(
        *("--tp", "-tp", "--tp-size", "--tensor-parallel-size"),
        type=ranks,
        default=1,
        metavar="N",
        help="tensor-parallel ranks (default: 1)",
    )
    experts = parser.add_mutually_exclusive_group()
    experts.add_argument(
        *("--ep", "--ep-size", "--expert-parallel-size"),
        type=ranks,
        default=1,
        metavar="N",
        help="ranks that the experts are dealt to (default: 1)",
    )
    experts.add_argument(
        "--enable-expert-parallel", "-ep", action="store_true", help="--ep equal to --tp"
    )
    parser.add_argument(
        *("--max-tokens", "--max-num-batched-tokens", "--chunked-prefill-size"),
        type=whole_number(1, 1 << 18),
        metavar="N",
        help=f"the engine's limit on tokens in a batch (default: {MAX_TOKENS})",
    )
    parser.add_argument(
        "--no-aiter", action="store_true", help="as if the engine's aiter flag were off"
    )
    parser.add_argument(
        "--disable-shared-experts-fusion", action="store_true", help="as SGLang's option does"
    )


def read_shard(arguments: argparse.Namespace) -> Shard:
    """Return one rank's shard of MODEL. This settles `arguments.ep` and `arguments.config`."""
    if arguments.enable_expert_parallel:
        arguments.ep = arguments.tp
    engine = "vllm" if arguments.engine == "none" else forecast_engine(arguments).package
    arguments.config = replace(load_config(arguments.model), engine=engine)
    return shard_of(arguments.config, arguments.tp, arguments.ep)


def input_files(arguments: argparse.Namespace) -> list[Path]:
    """Return the files that `read_shard` read and aiter's tables, which no command may write."""
    tables = installed_tables()
    aiters = (path for family in ALL_FAMILIES.values() for path in tables.family_files(family))
    return [*arguments.config.files, *aiters]


def read_deployment(
    arguments: argparse.Namespace,
    shard: Shard,
    engine: Policy | None,
    *,
    follow_tuning: bool = True,
) -> Deployment:
    """Read the switches as serving would, but take aiter to be on unless it is turned off."""
    settings = Settings.read(os.environ)
    aiter_off = "--no-aiter is given" if arguments.no_aiter else None
    if engine and not engine.flag(os.environ, engine.aiter_flag, default=True):
        aiter_off = aiter_off or f"{engine.aiter_flag} is not 1"
    unfused = arguments.disable_shared_experts_fusion
    return Deployment(
        engine=engine.package if engine else None,
        policy=engine or VLLM,
        aiter_off=aiter_off,
        settings=settings,
        tuning=load_tuning(settings.tuning if follow_tuning else None),
        architecture=shard.architecture,
        tp=arguments.tp,
        ep=arguments.ep,
        quant_method=shard.quant_method,
        four_bit_inputs=shard.four_bit_inputs,
        experts=next(iter(shard.experts), None),
        shared=shard.shared._replace(fusable=0) if unfused else shard.shared,
    )


def read_works(
    arguments: argparse.Namespace, shard: Shard, deployment: Deployment, host: Host
) -> list[Work]:
    """Return the problems that the engine would pose, or raise if it would not load the model."""
    return works_of(arguments, as_loaded(shard, deployment, host), deployment, host)


def works_of(
    arguments: argparse.Namespace, loaded: Shard, deployment: Deployment, host: Host
) -> list[Work]:
    """Return the problems of a shard that the engine has loaded."""
    tokens = arguments.max_tokens or (MAX_TOKENS if host.device.is_gpu else INTERPRETED_TOKENS)
    copies = max(deployment.ep // deployment.tp, 1)
    return deployment.works(problems(loaded, host.device, tokens, copies), host)


def remarks(shard: Shard) -> list[str]:
    """Return notes on the checkpoint, and what the plugin leaves alone."""
    nouns = {"linear": "linear", "experts": "expert layer"}
    notes = list(shard.notes)
    if stands_in := shard.config.stands_in:
        formats = " and ".join(dict.fromkeys(shape.format.title for shape in shard.experts))
        notes.append(
            f"{stands_in}. The built-in {shard.name} stands in for it, with "
            f"{formats} experts; if yours has another format, name its config.json"
        )
    return notes + [
        f"not served, so left to the engine: {counted(len(layers), nouns.get(name, name))} ({kind})"
        for (name, kind), layers in shard.unserved.items()
    ]
