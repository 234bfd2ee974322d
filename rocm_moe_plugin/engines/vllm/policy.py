"""What vLLM leaves to the plugin, decided on plain facts. Imports neither vLLM nor torch.

The hooks call the functions here with facts from the running engine. `VllmPolicy` calls them with
the facts that the newest release would have under its default options.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...experts.problem import ExpertsProblem
from ...formats.spec import BLOCK_FP8, SILU
from ...gemm.problem import LinearProblem
from ...models.families import family_of
from ...models.shard import SharedExperts, SharedLayout
from ...selection import AITER_ARCHS, EngineKernel
from ...settings import Settings
from ...topk.problem import RouterProblem
from ...topk.routing import Routing
from ..policy import Policy, Situation, width_refusal

NOT_BLOCK_FP8 = "they are not from a block-FP8 checkpoint"
NOT_PLAIN_SILU = "the experts are not a plain SiLU(gate) * up, with no bias or clamp"
_AFTER_ALL_REDUCE = ("self_attn.fused_qkv_a_proj", "self_attn.qkv_proj", "mlp.gate_up_proj")


def router_kernel(routing: Routing, arch: str, *, aiter: bool, dsv4: bool) -> EngineKernel:
    """Return vLLM's router. `dsv4` says that it has a Triton kernel for DeepSeek-V4's shape."""
    if aiter and arch not in AITER_ARCHS:
        return EngineKernel("vLLM", is_aiter=True, keep=f"vLLM runs aiter's router on {arch}")
    if dsv4 and routing.scoring == "sqrtsoftplus":
        return EngineKernel("vLLM", keep="vLLM has a kernel of its own for this shape")
    # Biased sigmoid does not count: where our guard refuses aiter's kernel, it misroutes.
    on_aiter = routing.scoring == "softmax" or not routing.has_bias
    return EngineKernel("vLLM", is_aiter=aiter and on_aiter)


def linear_refusal(architecture: str) -> str | None:
    manages_layout = family_of(architecture).vllm_manages_layout
    return f"{architecture} lays out its own weights" if manages_layout else None


def copies_scales(layer: str, *, fused_all_reduce: bool, inductor_quantizes: bool = False) -> bool:
    """Return whether a compiled model feeds this linear from a quantiser that cannot transpose."""
    if ".shared_experts." in layer:  # inside the opaque MoE op, where we quantise
        return False
    return inductor_quantizes or (fused_all_reduce and layer.endswith(_AFTER_ALL_REDUCE))


def experts_refusal(problem: ExpertsProblem) -> str | None:
    if reason := width_refusal(problem.width) if problem.format.is_fp8 else None:
        return reason
    if problem.format != BLOCK_FP8:
        return NOT_BLOCK_FP8
    return NOT_PLAIN_SILU if problem.activation != SILU or problem.has_bias else None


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
        switch = self._aiter_switch(operator)
        kept = self.flag(environ, self.aiter_flag) and not self.flag(environ, switch, True)
        return f"{switch}=0" if kept and not settings.preferred(operator) else None

    def _aiter_switch(self, operator: str) -> str:
        return f"{self.aiter_flag}_{'LINEAR' if operator == 'linear' else 'MOE'}"

    def _for(self, operator: str, situation: Situation) -> Situation:
        """Return the situation with aiter off, if vLLM's switch for this operator says so."""
        if self.flag(situation.environ, switch := self._aiter_switch(operator), True):
            return situation
        return replace(situation, host=replace(situation.host, aiter_off=f"{switch}=0"))

    def problem(self, operator: str, problem: Any, layer: str, situation: Situation) -> Any:
        if operator != "linear" or not family_of(situation.architecture).vllm_compiles:
            return problem
        fused = situation.tp > 1 and situation.runs_aiter
        return replace(problem, copies_scales=copies_scales(layer, fused_all_reduce=fused))

    def shared_layout(self, shared: SharedExperts, situation: Situation) -> SharedLayout:
        environ, fusion = situation.environ, family_of(shared.architecture).vllm_fusion
        fuses = (
            self.flag(environ, "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS")
            and self._for("experts", situation).runs_aiter
            and situation.quant_method in ("", "fp8", "quark")
            and (fusion == "always" or (fusion == "without EP" and situation.ep == 1))
        )
        return "fused" if fuses and shared.fusable else "cut"

    def router(self, problem: RouterProblem, situation: Situation) -> EngineKernel | str:
        routing, device = problem.routing, situation.host.device
        dsv4 = (
            (device.arch == "gfx950" or device.is_nvidia)
            and (routing.experts, routing.top_k) in ((256, 6), (384, 6))
            and routing.has_bias
            and routing.renormalize
        )
        own = self._for("router", situation)
        aiter = own.runs_aiter or (device.arch == "gfx1250" and not own.host.aiter_off)
        return router_kernel(routing, device.arch, aiter=aiter, dsv4=dsv4)

    def linear(self, problem: LinearProblem, situation: Situation) -> EngineKernel | str:
        if reason := linear_refusal(situation.architecture):
            return reason
        situation, aiter = self._for("linear", situation), "AiterFp8BlockScaledMMKernel"
        config = f"model_executor/layers/quantization/utils/configs/N={problem.n},K={problem.k}"
        kernel = self._by_device(aiter, "TritonFp8BlockScaledMMKernel", config, situation)
        if _runs_aiter_triton(problem, situation):
            kernel = EngineKernel(aiter, is_aiter=True, is_aiter_triton=True)
        return replace(kernel, accepts_plain_weight=True)

    def experts(self, problem: ExpertsProblem, situation: Situation) -> EngineKernel | str:
        config = f"model_executor/layers/fused_moe/configs/E={problem.experts},N={problem.width}"
        return experts_refusal(problem) or self._by_device(
            "AiterFp8BlockExperts", "TritonExperts", config, self._for("experts", situation)
        )


def _runs_aiter_triton(problem: LinearProblem, situation: Situation) -> bool:
    """Return whether vLLM takes aiter's Triton GEMM: on gfx950 and Radeon, for tuned shapes."""
    arch, spec = situation.host.device.arch, importlib.util.find_spec("aiter")
    if situation.host.aiter_off or not (
        spec and spec.origin and arch.startswith(("gfx95", "gfx1"))
    ):
        return False
    name = f"GEMM-A8W8_BLOCKSCALE-N={problem.n}-K={problem.k}.json"
    configs = Path(spec.origin).parent / "ops/triton/configs"
    return (configs / f"gemm/{arch}-{name}").exists() or any(
        configs.glob(f"{arch}/*/gemm/*/{name}")
    )


POLICY = VllmPolicy()
