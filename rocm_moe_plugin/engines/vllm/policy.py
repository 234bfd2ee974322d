"""What vLLM leaves to the plugin, decided on plain facts. Imports neither vLLM nor torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...experts.problem import ExpertsProblem
from ...gemm.problem import LinearProblem
from ...selection import EngineKernel
from ...settings import Settings
from ...topk.problem import RouterProblem
from ..policy import Policy, Situation, width_refusal


class VllmPolicy(Policy):
    package = "vllm"
    name = "vLLM"
    entry_points = "vllm.general_plugins"
    plugin_filter = "VLLM_PLUGINS"
    aiter_flag = "VLLM_ROCM_USE_AITER"
    true_values = ("1", "true")

    def allowed_plugins(self, environ: Mapping[str, str]) -> list[str] | None:
        return [] if environ.get(self.plugin_filter) == "" else super().allowed_plugins(environ)

    def switched_off(
        self, operator: str, settings: Settings, environ: Mapping[str, str]
    ) -> str | None:
        if reason := super().switched_off(operator, settings, environ):
            return reason
        if environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
            return "VLLM_BATCH_INVARIANT=1"
        switch = f"VLLM_ROCM_USE_AITER_{'LINEAR' if operator == 'linear' else 'MOE'}"
        kept = self.flag(environ, self.aiter_flag) and not self.flag(environ, switch, True)
        return f"{switch}=0" if kept and not settings.preferred(operator) else None

    def router(self, problem: RouterProblem, situation: Situation) -> EngineKernel | str:
        return EngineKernel(self.name)

    def linear(self, problem: LinearProblem, situation: Situation) -> EngineKernel | str:
        own = ("DeepseekV4", "DeepSeekV4", "KimiK3", "KimiLinear", "MiniMaxM3")
        if situation.architecture.startswith(own):
            return f"{situation.architecture} lays out its own weights"
        config = f"model_executor/layers/quantization/utils/configs/N={problem.n},K={problem.k}"
        names = "AiterFp8BlockScaledMMKernel", "TritonFp8BlockScaledMMKernel"
        return replace(self._by_device(*names, config, situation), accepts_plain_weight=True)

    def experts(self, problem: ExpertsProblem, situation: Situation) -> EngineKernel | str:
        config = f"model_executor/layers/fused_moe/configs/E={problem.experts},N={problem.width}"
        return width_refusal(problem.width) or self._by_device(
            "AiterFp8BlockExperts", "TritonExperts", config, situation
        )

    def hook_faults(self, settings: Settings) -> list[str]:
        from .install import install

        planner = install(settings)
        return list(planner.missing_hooks.values()) if planner else ["the plugin stands aside"]


POLICY = VllmPolicy()
