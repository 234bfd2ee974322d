"""What the plugin leaves to SGLang, decided on plain facts. Imports neither SGLang nor torch.

The hooks call these with facts from the running server, and the commands with predicted ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from ...experts.problem import ExpertsProblem
from ...gemm.problem import LinearProblem
from ...models.families import family_of
from ...models.shard import SharedExperts, SharedLayout
from ...selection import EngineKernel, Host
from ...settings import Settings
from ...topk.problem import RouterProblem
from ...topk.routing import Routing
from ..allow_list import SHUFFLEABLE
from ..policy import Policy, Situation, width_refusal
from .flags import TRUE_VALUES, is_on

AITER_LINEAR, TRITON_LINEAR = "aiter_w8a8_block_fp8_linear", "triton_w8a8_block_fp8_linear"
TRITON_EXPERTS = "SGLang's Triton experts"
AITER_TRITON = (
    "SGLang runs this shape on aiter's Triton GEMM, and nothing shows another kernel to be faster "
    "(`rocm-moe tune` times them)"
)
HASH_ROUTER = "a hash layer looks its experts up by token id"
JIT_ROUTER = "SGLANG_OPT_USE_JIT_KERNEL_GROUPED_TOPK"
RADIX_ROUTER = "SGLANG_K3_RADIX4_TOPK"
GFX942_CK = "SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK"
# On gfx950, the [N, K] of the linears that SGLang keeps plain, for aiter's Triton GEMM.
AITER_TRITON_SHAPES = frozenset(
    (n, k)
    for k, widths in {
        256: (7168,),
        1024: (8192,),
        1536: (3072, 16384),
        2048: (7168,),
        2304: (7168,),
        7168: (512, 2112, 4096, 4608),
        8192: (1024, 32768),
        32768: (8192,),
    }.items()
    for n in widths
)

# Loaders that hand over a checkpoint's own bytes. Others bring weights in SGLang's layout.
_CHECKPOINT_LOADERS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "instanttensor",
    "layered",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
)
# Options under which SGLang runs an operator, or reads, slices or moves its weights, by other
# means than the ones that we hook. Each has the values at which it does not.
_EVERY_OPERATOR = {
    "enable_amd_monokernel": (False,),
    "enable_deterministic_inference": (False,),
    "enable_nvidia_megakernel": (False,),
}
HARMLESS_OPTIONS: dict[str, Mapping[str, tuple[object, ...]]] = {
    "router": _EVERY_OPERATOR,
    "linear": {
        **_EVERY_OPERATOR,
        "cpu_offload_gb": (0,),
        "dcp_replicate_q_proj": (False,),
        "dense_dwdp_size": (1,),
        "enable_cp_decode_attn_tp": (False,),
        "modelexpress_config": (),
        "offload_group_size": (-1, 0),
        "remote_instance_weight_loader_start_seed_via_transfer_engine": (False,),
        "shared_experts_dwdp_size": (1,),
        "startup_weight_load_mode": ("serial",),
        "weight_cache_mode": ("off",),
    },
    "experts": {
        **_EVERY_OPERATOR,
        "dwdp_size": (1,),
        "enable_lora": (False,),
        "enable_paged_experts": (False,),
    },
}


def option_refusal(
    operator: str, settings: Settings, option: Callable[[str], object]
) -> str | None:
    """Return the server option that leaves every layer of an operator to SGLang, if any.

    `option` gives an option's value, or None in a release that lacks it.
    """
    for name, harmless in HARMLESS_OPTIONS[operator].items():
        if option(name) not in (None, *harmless):
            return f"it stands aside under --{name.replace('_', '-')}"
    if operator != "linear":
        return None
    if (loader := option("load_format")) not in (None, *_CHECKPOINT_LOADERS):
        return f"--load-format {loader} may bring weights that SGLang has laid out already"
    if option("moe_a2a_backend") == "megamoe":  # it takes in the shared experts
        return "it stands aside under --moe-a2a-backend megamoe"
    named = option("fp8_gemm_runner_backend")
    if named not in (None, "auto", "aiter") and not settings.preferred("linear"):
        return f"--fp8-gemm-backend {named} names another kernel"
    return None


def runs_aiter(host: Host) -> bool:
    """Whether SGLang takes its aiter code paths."""
    return host.device.is_amd and not host.aiter_off


def router_kernel(
    problem: RouterProblem,
    fuses_shared: bool,
    architecture: str,
    host: Host,
    environ: Mapping[str, str],
) -> EngineKernel | str:
    """Return SGLang's router, or why it must stay."""
    routing, aiter = problem.routing, runs_aiter(host)
    grouped = problem.grouped and routing.has_bias
    if routing.scoring == "softmax" and routing.has_bias:
        return "SGLang's softmax routers disagree on whether a correction bias counts"
    # With aiter on, SGLang appends the shared experts' columns itself.
    ours_to_write = routing.shared_experts == 1 and routing.renormalize and grouped
    if (routing.shared_experts and not ours_to_write) or (
        fuses_shared and aiter and is_on(environ, JIT_ROUTER)
    ):
        return (
            "shared experts are fused into this kind of routing; "
            "--disable-shared-experts-fusion lets the plugin route"
        )
    # SGLang also sends biased groups to aiter, but without the guards that keep it right.
    on_aiter = aiter and routing.scoring != "sigmoid" and routing.num_groups == 1
    keep = _specialised_router(routing, architecture, host, environ)
    return EngineKernel("SGLang", is_aiter=on_aiter, keep=keep)


def _specialised_router(
    routing: Routing, architecture: str, host: Host, environ: Mapping[str, str]
) -> str | None:
    """Return the router that SGLang or the user picked for this model, if there is one."""
    if routing.scoring == "sigmoid" and routing.has_bias and is_on(environ, JIT_ROUTER):
        return f"{JIT_ROUTER} selects SGLang's Triton router"
    if not runs_aiter(host):
        return None
    shape = routing.scoring, routing.experts, routing.top_k, routing.num_groups
    if architecture == "KimiK31ForConditionalGeneration" and host.device.arch == "gfx950":
        environ = {RADIX_ROUTER: "1", **environ}  # SGLang's default there
    if shape == ("sigmoid", 896, 16, 1) and is_on(environ, RADIX_ROUTER):
        return f"{RADIX_ROUTER} selects SGLang's radix router"
    if shape == ("softmax", 512, 10, 1):
        return "SGLang picks a router for this shape by batch size"
    if architecture == "DeepseekV41ForCausalLM":
        return "SGLang's decode router also sums the gate's split-K partials"
    return None


def linear_kernel(kernel: EngineKernel, architecture: str) -> EngineKernel | str:
    """Return SGLang's linear with the terms on which it is replaced, or why it must stay."""
    if architecture not in SHUFFLEABLE and kernel.name != TRITON_LINEAR:
        return f"{architecture} is not on the allow-list, and may count on {kernel.name}"
    return replace(
        kernel,
        accepts_plain_weight=kernel.name == TRITON_LINEAR,
        keep=AITER_TRITON if kernel.is_aiter_triton else None,
    )


def runner_refusal(runner: str) -> str | None:
    """Return why experts on this MoE runner are left to SGLang, or None."""
    if runner == "triton":
        return None
    return f"SGLang runs them on {runner}; ours take the place of --moe-runner-backend triton"


class SglangPolicy(Policy):
    """Predicts the facts of a server that has its default options, and applies the rules above."""

    package = "sglang"
    name = "SGLang"
    entry_points = "sglang.srt.plugins"
    plugin_filter = "SGLANG_PLUGINS"
    aiter_flag = "SGLANG_USE_AITER"
    true_values = TRUE_VALUES

    def shared_layout(self, shared: SharedExperts, situation: Situation) -> SharedLayout:
        family, device = family_of(shared.architecture), situation.host.device
        capable = device.is_gpu and device.arch != "gfx90a"
        like_deepseek = (256, 384) if situation.quant_method == "quark" else (256,)
        fuses = {
            "always": capable,
            "with 256 experts": capable and shared.routed in like_deepseek and shared.fusable == 1,
            "with aiter": runs_aiter(situation.host),
            "on gfx950": device.arch == "gfx950",
        }.get(family.sglang_fusion)
        if fuses and shared.fusable and (situation.ep == 1 or device.is_amd):
            return "fused"
        whole = self.flag(situation.environ, "SGLANG_SHARED_EXPERT_TP1")
        return "whole" if whole and family.sglang_scaling_block == "DeepseekV2MoE" else "cut"

    def finest_scale_block(self, situation: Situation) -> int:
        if runs_aiter(situation.host):  # it pads the width
            return 1
        return 32 if situation.host.device.is_nvidia else 128

    def router(self, problem: RouterProblem, situation: Situation) -> EngineKernel | str:
        model, host = situation.architecture, situation.host
        return router_kernel(problem, situation.shared_experts, model, host, situation.environ)

    def linear(self, problem: LinearProblem, situation: Situation) -> EngineKernel | str:
        config, device = f"**/configs/N={problem.n},K={problem.k}", situation.host.device
        kernel = self._by_device(AITER_LINEAR, TRITON_LINEAR, config, situation)
        if not (device.is_gpu or situation.timed):
            kernel = EngineKernel(TRITON_LINEAR)
        if kernel.is_aiter:
            on_triton = (
                (problem.n, problem.k) in AITER_TRITON_SHAPES
                if device.arch == "gfx950"
                else not self.flag(situation.environ, GFX942_CK, default=True)
            )
            kernel = replace(kernel, is_aiter_triton=on_triton, same_as="aiter")
        return linear_kernel(kernel, situation.architecture)

    def experts(self, problem: ExpertsProblem, situation: Situation) -> EngineKernel | str:
        config = f"srt/layers/moe/**/configs/*/E={problem.experts},N={problem.width}"
        return (
            runner_refusal("aiter" if runs_aiter(situation.host) else "triton")
            or width_refusal(problem.width)
            or self._by_device("aiter", TRITON_EXPERTS, config, situation)
        )


POLICY = SglangPolicy()
