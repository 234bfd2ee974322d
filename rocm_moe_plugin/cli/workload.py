"""MODEL and its options, as the problems that serving would plan on one rank."""

from __future__ import annotations

import argparse
import os
from collections import defaultdict
from pathlib import Path

from ..device import Device
from ..engines.allow_list import keep_plain_reason
from ..engines.policies import ENGINES
from ..engines.policy import Policy
from ..experts.problem import ExpertsProblem
from ..files import InputError
from ..gemm.problem import LinearProblem
from ..models.builtin import BUILTIN_MODELS
from ..models.config import load_config
from ..models.shard import Shard, shard_of
from ..selection import Host
from ..settings import Settings
from ..topk.problem import RouterProblem
from ..tuning.tuning_file import load_tuning
from .arguments import whole_number
from .deployment import Deployment, Problems, Work
from .output import counted

MAX_TOKENS = 8192
INTERPRETED_TOKENS = 32


def add_model_arguments(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    parser.add_argument(
        "model",
        nargs="?" if optional else None,
        metavar="MODEL",
        help=f"a config.json, a folder that holds one, or one of {', '.join(BUILTIN_MODELS)}",
    )
    ranks = {"type": whole_number(1, 4096), "default": 1, "metavar": "N"}
    parser.add_argument("--tp", **ranks, help="tensor-parallel ranks (default: 1)")  # type: ignore[arg-type]
    parser.add_argument("--ep", **ranks, help="ranks that the experts are dealt to (default: 1)")  # type: ignore[arg-type]
    parser.add_argument(
        "--max-tokens",
        type=whole_number(1, 1 << 18),
        metavar="N",
        help=f"the engine's limit on tokens in a batch (default: {MAX_TOKENS})",
    )
    parser.add_argument(
        "--no-aiter", action="store_true", help="as if the engine's aiter flag were off"
    )


def read_shard(arguments: argparse.Namespace) -> Shard:
    return shard_of(load_config(arguments.model), arguments.tp, arguments.ep)


def input_files(arguments: argparse.Namespace) -> list[Path]:
    """Return the paths that MODEL may have been read from, which no command may write to."""
    model = Path(os.path.expanduser(arguments.model))
    return [model, model / "config.json"]


def read_deployment(
    arguments: argparse.Namespace,
    shard: Shard,
    engine: Policy | None,
    *,
    follow_tuning: bool = True,
) -> Deployment:
    """Read the switches as serving would, but take aiter to be on unless it is turned off."""
    try:
        settings = Settings.read(os.environ)
    except ValueError as error:
        raise InputError(str(error)) from None
    aiter_off = "--no-aiter is given" if arguments.no_aiter else None
    if engine and not engine.flag(os.environ, engine.aiter_flag, default=True):
        aiter_off = aiter_off or f"{engine.aiter_flag} is not 1"
    return Deployment(
        engine=engine.package if engine else None,
        aiter_off=aiter_off,
        settings=settings,
        tuning=load_tuning(settings.tuning if follow_tuning else None),
        architecture=shard.architecture,
        tp=arguments.tp,
        ep=arguments.ep,
    )


def installed_engines() -> list[Policy]:
    return [engine for engine in ENGINES.values() if engine.folder]


def chosen_engines(arguments: argparse.Namespace) -> list[Policy]:
    """Return the installed engines that --engine selects."""
    if arguments.engine is None:
        return installed_engines()
    engine = ENGINES.get(arguments.engine)
    if engine and not engine.folder:
        raise InputError(f"--engine {arguments.engine}: {engine.name} is not installed here")
    return [engine] if engine else []


def read_works(
    arguments: argparse.Namespace, shard: Shard, deployment: Deployment, host: Host
) -> list[Work]:
    tokens = arguments.max_tokens or (MAX_TOKENS if host.device.is_gpu else INTERPRETED_TOKENS)
    return deployment.works(problems(shard, host.device, tokens), host)


def problems(shard: Shard, device: Device, tokens: int) -> Problems:
    """Return the shard's problems, linears first: a server loads and compiles in that order."""
    found: Problems = defaultdict(list)
    for (n, k), layers in shard.linears.items():
        for layer in layers:
            plain = keep_plain_reason(shard.architecture, layer, shard.num_layers)
            linear = LinearProblem(
                n=n, k=k, fp8=device.fp8, out_dtype=shard.dtype, max_tokens=tokens, keep_plain=plain
            )
            found["linear", linear].append(layer)
    for routing, layers in shard.routers.items():
        for shape, names in shard.experts.items():
            experts = ExpertsProblem(
                **vars(shape),
                top_k=routing.top_k,
                fp8=device.fp8,
                dtype=shard.dtype,
                max_tokens=tokens,
                global_experts=routing.experts if shape.experts < routing.experts else None,
            )
            found["experts", experts] = names
        grouped = not shard.architecture.startswith("MiniMax")
        found["router", RouterProblem(routing=routing, max_tokens=tokens, grouped=grouped)] = layers
    return found


def remarks(shard: Shard) -> list[str]:
    """What the plugin does not serve of this checkpoint, and what is uncertain about it."""
    nouns = {"linear": "linear", "experts": "expert layer"}
    return shard.notes + [
        f"not served: {counted(len(layers), nouns[operator])}, being {kind}. The plugin serves "
        "FP8 weights with 128x128 block scales, and leaves these to the engine"
        for (operator, kind), layers in shard.unserved.items()
    ]
