"""What SGLang leaves to the plugin, decided on plain facts. Imports neither SGLang nor torch."""

from __future__ import annotations

from dataclasses import replace

from ...experts.problem import ExpertsProblem
from ...gemm.problem import LinearProblem
from ...selection import EngineKernel
from ...settings import Settings
from ...topk.problem import RouterProblem
from ..allow_list import SHUFFLEABLE
from ..policy import Policy, Situation, width_refusal


class SglangPolicy(Policy):
    package = "sglang"
    name = "SGLang"
    entry_points = "sglang.srt.plugins"
    plugin_filter = "SGLANG_PLUGINS"
    aiter_flag = "SGLANG_USE_AITER"
    true_values = ("true", "1", "yes", "y", "on")

    def router(self, problem: RouterProblem, situation: Situation) -> EngineKernel | str:
        return EngineKernel(self.name)

    def linear(self, problem: LinearProblem, situation: Situation) -> EngineKernel | str:
        names = "aiter_w8a8_block_fp8_linear", "triton_w8a8_block_fp8_linear"
        kernel = self._by_device(*names, f"**/configs/N={problem.n},K={problem.k}", situation)
        if (model := situation.architecture) not in SHUFFLEABLE and kernel.name != names[1]:
            return f"{model} is not on the allow-list, and may count on {kernel.name}"
        return replace(kernel, same_as="aiter" if kernel.is_aiter else None)

    def experts(self, problem: ExpertsProblem, situation: Situation) -> EngineKernel | str:
        if situation.runs_aiter:
            return "SGLang runs them on aiter; ours take the place of --moe-runner-backend triton"
        config = f"srt/layers/moe/**/configs/*/E={problem.experts},N={problem.width}"
        return width_refusal(problem.width) or self._by_device(
            "aiter", "SGLang's Triton experts", config, situation
        )

    def hook_faults(self, settings: Settings) -> list[str]:
        from .install import install

        planner = install(settings)
        return list(planner.missing_hooks.values()) if planner else ["the plugin stands aside"]


POLICY = SglangPolicy()
