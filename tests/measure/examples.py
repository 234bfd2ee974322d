"""Measurements, as `rocm-moe tune` would have made them."""

from dataclasses import asdict

from rocm_moe_plugin.measure.tuning_file import record
from rocm_moe_plugin.operators import OPERATORS
from rocm_moe_plugin.planning.tuning import Measurement, TimedStep
from testing.machines import MI300X


def measured(problem, winners, gpu=MI300X, layout="plain", default="triton", **fields):
    """`winners` has, by each step's largest batch, a backend's name or a Triton launch."""
    operator = OPERATORS[type(problem).__name__.removesuffix("Problem").lower()]
    steps = tuple(
        TimedStep(tokens, won, None, 8.0, 10.0)
        if isinstance(won, str)
        else TimedStep(tokens, "triton", asdict(won), 8.0, 10.0)
        for tokens, won in winners.items()
    )
    key = operator.tuning_key(problem)
    return Measurement(operator.name, key, gpu, layout, steps, default, **fields)


def write(path, *measurements):
    for measurement in measurements:
        record(path, measurement)
    return path
