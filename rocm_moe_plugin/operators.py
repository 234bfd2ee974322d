"""The operators that the plugin serves, by name, in the order of the report. Needs no torch."""

from __future__ import annotations

from typing import Any

from .experts.operator import EXPERTS
from .gemm.operator import LINEAR
from .moe.operator import MOE
from .norm.operator import NORM_QUANT
from .operator_base import Operator
from .topk.operator import ROUTER

_ALL: tuple[Operator[Any], ...] = (ROUTER, LINEAR, EXPERTS, MOE, NORM_QUANT)
OPERATORS = {operator.name: operator for operator in _ALL}
