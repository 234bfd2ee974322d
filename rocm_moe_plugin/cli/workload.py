"""MODEL and its options, as the problems that serving would plan on one rank."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..aiter_tables.families import ALL_FAMILIES
from ..aiter_tables.installed import installed_tables
from ..forecast.deployment import Deployment, Work, problems
from ..forecast.loading import as_loaded
from ..forecast.policy import Policy
from ..measure.tuning_file import load_tuning
from ..models.builtin import BUILTIN_MODELS
from ..models.config import Config, load_config
from ..models.shard import Shard, shard_of
from ..planning.report import counted
from ..planning.selection import Host
from ..runtime.files import InputError
from ..settings import Settings
from . import serve_line
from .arguments import take_serve_line, whole_number
from .engines import VLLM, forecast_engine

MAX_TOKENS = 8192
INTERPRETED_TOKENS = 32
LIMITS = {"tp": 4096, "ep": 4096, "dp": 4096, "max_tokens": 1 << 18}
_DTYPES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16"}
# What --quantization makes of a 16-bit checkpoint as it loads.
_ONLINE = {
    "fp8": {"quant_method": "fp8"},
    "fp8_per_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add MODEL, and the server's options that decide its shapes under the engines' spellings."""
    take_serve_line(
        parser,
        "a config.json, a folder that holds one, a Hugging Face id, or one of "
        + ", ".join(BUILTIN_MODELS),
    )
    parser.set_defaults(dp=1, options={})
    ranks = whole_number(1, LIMITS["tp"])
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
        type=whole_number(1, LIMITS["max_tokens"]),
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
    """Return one rank's shard of MODEL. This settles the sizes, `options` and `config`."""
    engine = VLLM if arguments.engine == "none" else forecast_engine(arguments)
    arguments.options = options = serve_line.options(arguments.line.flags, engine)
    _take_sizes(arguments, options)
    if arguments.enable_expert_parallel:
        options["enable_expert_parallel"] = True
    arguments.ep, arguments.dp = engine.ranks(arguments.tp, arguments.ep, options)
    config = _as_served(load_config(arguments.model), options)
    arguments.config = replace(config, engine=engine.package)
    return shard_of(arguments.config, arguments.tp, arguments.ep, dp=arguments.dp)


def _take_sizes(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    """Move the sizes that follow `--` to our own options of the same names."""
    if options.get("max_tokens") == -1:  # SGLang's word for whole prompts
        del options["max_tokens"]
    for name in LIMITS.keys() & options.keys():
        flag, value, own = f"--{name.replace('_', '-')}", options[name], getattr(arguments, name)
        if not 1 <= value <= LIMITS[name]:
            raise InputError(f"{flag} must be from 1 to {LIMITS[name]}; got {value}")
        if own not in (None, 1, value):
            raise InputError(f"{flag} is {own} before `--`, and {value} after it")
        setattr(arguments, name, value)


def _as_served(config: Config, options: Mapping[str, Any]) -> Config:
    """Return a model's configuration as a server's options change it."""
    changes = dict(options.get("overrides", {}))
    if (dtype := options.get("dtype", "auto")) != "auto":
        if dtype not in _DTYPES:
            raise InputError(f"--dtype must be auto, {', '.join(_DTYPES)}; got {dtype!r:.40}")
        changes["dtype"] = _DTYPES[dtype]
    online = options.get("quantization")
    if online and not config.has("quantization_config", "compression_config"):
        if online not in _ONLINE:
            raise InputError(
                f"only a server's report can say what --quantization {online!r:.40} makes of a "
                "16-bit checkpoint; use `rocm-moe bench`"
            )
        changes["quantization_config"] = _ONLINE[online]
    inner = changes.pop("text_config", {})
    if config.text is not config.outer and isinstance(inner, dict):
        own = {name: changes[name] for name in changes.keys() & {"dtype"}}
        changes["text_config"] = {**config.text, **own, **inner}
    return replace(config, outer={**config.outer, **changes})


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
    name = "disable_shared_experts_fusion"
    unfused = getattr(arguments, name) or arguments.options.get(name)
    return Deployment(
        engine=engine.package if engine else None,
        policy=engine or VLLM,
        aiter_off=aiter_off,
        settings=settings,
        tuning=load_tuning(settings.tuning if follow_tuning else None),
        architecture=shard.architecture,
        tp=arguments.tp,
        ep=arguments.ep,
        dp=arguments.dp,
        options=arguments.options,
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
    return deployment.works(problems(loaded, host.device, tokens, deployment.copies), host)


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
