"""Each engine's policy, by the name of its package."""

from .sglang.policy import POLICY as SGLANG
from .vllm.policy import POLICY as VLLM

ENGINES = {policy.package: policy for policy in (VLLM, SGLANG)}
