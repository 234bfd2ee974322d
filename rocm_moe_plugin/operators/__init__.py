"""The operators that the plugin serves, by name, in the order of the report. Needs no torch."""

from __future__ import annotations

from typing import Any

from ..block.operator import MOE
from ..experts.operator import EXPERTS
from ..gemm.linear.operator import LINEAR
from ..norm_quant.operator import NORM_QUANT
from ..planning.operator import Operator
from ..topk.operator import ROUTER

_ALL: tuple[Operator[Any], ...] = (ROUTER, LINEAR, EXPERTS, MOE, NORM_QUANT)
OPERATORS = {operator.name: operator for operator in _ALL}
