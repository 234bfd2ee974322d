"""What the plugin leaves to SGLang, decided on plain facts. Imports neither SGLang nor torch.

The hooks call these with facts from the running server, and the commands with predicted ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

from ...experts.problem import ExpertsProblem
from ...forecast.fusion_rules import LINEAR_NOT_SERVED, Block, Norm, Parts, block_problem
from ...forecast.policy import (
    SIXTEEN_BIT_INPUTS,
    Policy,
    ServerFacts,
    named_baseline,
    unknown_baseline,
)
from ...formats.spec import BLOCK, BPRESHUFFLE, LAYOUTS, PLAIN, WeightFormat
from ...gemm.linear.problem import LinearProblem
from ...models.allow_list import SHUFFLEABLE
from ...models.families import family_of
from ...models.shard import SharedExperts, SharedLayout
from ...norm_quant.problem import shape_refusal
from ...planning.selection import (
    EITHER,
    ENGINE,
    FALLBACK,
    PRIVATE,
    EngineKernel,
    Host,
    Ownership,
    Plan,
)
from ...runtime.device import Device
from ...settings import SGLANG_TRUE_VALUES, Settings, is_on
from ...topk.problem import RouterProblem, Routing, aiter_groups_refusal
from ..mx_sharing import SAMPLE_DECIDES, Sharing, no_sample_under
from . import formats
from .formats import ROWS, NotServedError
from .release import RELEASES

AITER_LINEAR, TRITON_LINEAR = "aiter_w8a8_block_fp8_linear", "triton_w8a8_block_fp8_linear"
AITER_EXPERTS, TRITON_EXPERTS = "aiter's experts", "SGLang's Triton experts"
NO_KERNEL = "nothing: SGLang has no kernel for them"
NO_RUNNER = "a kernel of their method's own"
AITER_TRITON = (
    "SGLang runs this shape on aiter's Triton GEMM, and nothing shows another kernel to be faster "
    "(`rocm-moe tune` times them)"
)
ALL_TO_ALL = "an all-to-all backend arranges their tokens"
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
Option = Callable[[str], object]  # a server option's value, by its name
Harmless = Mapping[str, tuple[object, ...]]  # by option, its harmless values besides None

# Options under which SGLang runs an operator, or reads, slices or moves its weights, by other
# means than the ones that we hook. Each has the values at which it does not.
_EVERY_OPERATOR = {
    "enable_amd_monokernel": (False,),
    "enable_deterministic_inference": (False,),
    "enable_nvidia_megakernel": (False,),
    # Layers then allocate from a pool that grows only by a collective, so a rank must not race
    # alone, nor run a kernel that another rank has passed over.
    "enable_symm_mem": (False,),
}
# A call then gets a copy of each weight, without its marks, and a race would read host memory.
_OFFLOADING = {"cpu_offload_gb": (0,), "offload_group_size": (-1, 0)}
# Under these, weights are copied as bytes, or after we have planned them.
_COPYING = {
    "modelexpress_config": (),
    "remote_instance_weight_loader_start_seed_via_transfer_engine": (False,),
    "startup_weight_load_mode": ("serial",),
    "weight_cache_mode": ("off",),
}
HARMLESS_OPTIONS: dict[str, Harmless] = {
    "router": {**_EVERY_OPERATOR, **_OFFLOADING},
    "linear": {
        **_EVERY_OPERATOR,
        **_OFFLOADING,
        **_COPYING,
        "dcp_replicate_q_proj": (False,),
        "dense_dwdp_size": (1,),
        "enable_cp_decode_attn_tp": (False,),
        "shared_experts_dwdp_size": (1,),
    },
    "experts": {
        **_EVERY_OPERATOR,
        "dwdp_size": (1,),
        "enable_lora": (False,),
        "enable_paged_experts": (False,),
        "moe_a2a_backend": ("none",),  # some keep the standard dispatcher, and bypass it
    },
    "block": {
        **_EVERY_OPERATOR,
        **_OFFLOADING,
        "enable_eplb": (False,),
        "enable_lora": (False,),
        "enable_return_routed_experts": (False,),
        "enable_waterfill": (False,),
        "ep_dispatch_algorithm": (),
        "ep_num_redundant_experts": (0,),
        "expert_distribution_recorder_mode": (),
        "init_expert_location": ("trivial",),
    },
    "norm_quant": {**_EVERY_OPERATOR, **_OFFLOADING, "enable_aiter_allreduce_fusion": (False,)},
}
# Further options that the commands obey, each with its default.
_OTHER_OPTIONS: Harmless = {
    "attn_dp_size": (1,),
    "disable_shared_experts_fusion": (False,),
    "enable_dp_attention": (False,),
    "enable_elastic_expert_backup": (False,),
    "enable_memory_saver": (False,),
    "fp8_gemm_runner_backend": ("auto",),
    "moe_runner_backend": ("auto",),
    "speculative_algorithm": (),
}


def option_refusal(operator: str, option: Option) -> str | None:
    """Return the server option that leaves every layer of an operator to SGLang, if any."""
    if reason := _first_harmful(HARMLESS_OPTIONS[operator], option):
        return reason
    if operator != "linear":
        return None
    if reason := _loader_refusal(option("load_format")):
        return reason
    if option("moe_a2a_backend") == "megamoe":  # it takes in the shared experts
        return "it stands aside under --moe-a2a-backend megamoe"
    option("fp8_gemm_runner_backend")  # each layer reads it, so a renamed one must stop them all
    return None


def offload_refusal(option: Option, *, repacked: bool = False) -> str | None:
    """Return the option that offloads experts. Those that SGLang would repack are never raced."""
    return None if repacked else _first_harmful(_OFFLOADING, option)


def layout_refusal(option: Option) -> str | None:
    """Return the option under which experts must be stored exactly as SGLang stores them."""
    copying = {**_COPYING, "enable_elastic_expert_backup": (False,)}
    return _first_harmful(copying, option) or _loader_refusal(option("load_format"))


def sample_refusal(option: Option) -> str | None:
    """Return the option that rules out a race on a sample layer, if any.

    Under the first, a model loads in a memory pool that the race's graphs cannot share. Under
    EPLB, ours would serve with a slower decoder than the one that is raced. The rest offload.
    """
    harmless = {"enable_memory_saver": (False,), "enable_eplb": (False,), **_OFFLOADING}
    names = (name for name, values in harmless.items() if option(name) not in (None, *values))
    return next(map(no_sample_under, names), None)


def _first_harmful(options: Harmless, option: Option) -> str | None:
    for name, harmless in options.items():
        if option(name) not in (None, *harmless):
            return f"it stands aside under --{name.replace('_', '-')}"
    return None


def _loader_refusal(loader: object) -> str | None:
    """Return why the loaded bytes may not be the checkpoint's own, or None."""
    if loader in (None, *_CHECKPOINT_LOADERS):
        return None
    return f"--load-format {loader} may bring weights that SGLang has laid out already"


def runs_aiter(host: Host) -> bool:
    """Return whether SGLang takes its aiter code paths."""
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
    kernel = EngineKernel("SGLang", weights=EITHER)
    on_aiter = aiter and routing.scoring != "sigmoid" and routing.num_groups == 1
    if keep := _specialised_router(routing, architecture, host, environ):
        return replace(kernel, is_aiter=on_aiter, keep=keep, weights=FALLBACK)
    if not (aiter and routing.scoring == "sigmoid" and routing.has_bias):
        return replace(kernel, is_aiter=on_aiter)
    if aiter_groups_refusal(routing):  # SGLang sends these to aiter too, without our guards
        return replace(kernel, is_wrong=True, weights=FALLBACK)
    return replace(kernel, vendor="aiter")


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


def linear_kernel(kernel: EngineKernel, architecture: str, *, shuffles: bool) -> EngineKernel | str:
    """Return SGLang's linear with the terms on which it is replaced, or why it must stay.

    `shuffles` says whether SGLang shuffles this weight for it. A model that is not on the
    allow-list may count on that, so its weights are only ever prepared by SGLang.
    """
    is_listed, kernel = architecture in SHUFFLEABLE, with_layout(kernel, shuffles)
    if not (is_listed or kernel.weights.layout):
        return f"{architecture} is not on the allow-list, and may count on {kernel.name}"
    is_sglangs = kernel.is_aiter and not is_listed
    return replace(kernel, weights=kernel.weights._replace(kind="engine")) if is_sglangs else kernel


def with_layout(kernel: EngineKernel, shuffles: bool) -> EngineKernel:
    """Return SGLang's linear with the weight layout on which ours can share its calls."""
    known = {AITER_LINEAR: Ownership("shared", BPRESHUFFLE if shuffles else PLAIN)}
    weights = (known | {TRITON_LINEAR: EITHER}).get(kernel.name, PRIVATE)
    return replace(kernel, weights=weights, keep=AITER_TRITON if kernel.is_aiter_triton else None)


def shuffles_linear(kernel: EngineKernel, n: int, device: Device) -> bool:
    """Return whether SGLang shuffles an `fp8` checkpoint's weight for this kernel, from 1.0 on."""
    if not kernel.is_aiter or kernel.is_aiter_triton:
        return False
    return n % 64 == 0 if device.arch == "gfx942" else (device.rocm or (0, 0)) >= (7, 2)


def runner_refusal(runner: str, format: WeightFormat, device: Device, named: bool) -> str | None:
    """Return why experts on this MoE runner are left to SGLang, or None.

    `named` says that the user asks for a backend other than aiter.
    """
    if shares_mx_with_aiter(runner, format, device, named):
        return None
    if runner == "aiter" and device.arch in ROWS[format].aiter_archs and not named:
        return "SGLang runs aiter's own MXFP4 experts; ROCM_MOE_EXPERTS=triton replaces them"
    if runner == "aiter" and not (ROWS[format].repacks or format.layouts == LAYOUTS):
        return f"SGLang lays {format} out for aiter, as we do not read it"
    if runner in ("aiter", "triton") or (runner == NO_RUNNER and ROWS[format].repacks):
        return None
    return f"SGLang runs them on {runner}; ours take the place of its triton and aiter runners"


def shares_mx_with_aiter(runner: str, format: WeightFormat, device: Device, named: bool) -> bool:
    """Return whether ours read MX experts as SGLang lays them out for aiter.

    For a `named` backend, MXFP4 stays as the checkpoint has it.
    """
    is_mx_on_aiter = runner == "aiter" and format.shuffles_scales(BPRESHUFFLE)
    return is_mx_on_aiter and device.arch == "gfx950" and not (named and ROWS[format].repacks)


def names_our_experts(settings: Settings) -> bool:
    return settings.preferred("experts") not in (None, "aiter")


def experts_kernel(
    problem: ExpertsProblem,
    runner: str,
    *,
    tuned: bool,
    four_bit_inputs: bool = False,
    is_gptq: bool = False,
    sharing: Sharing | None = None,
    runs_repacked: bool = False,  # it has a kernel that runs on what it repacks
) -> EngineKernel:
    """Return SGLang's experts. Unless it repacks them, ours read the weights that it prepares."""
    caveat = SIXTEEN_BIT_INPUTS if four_bit_inputs else None
    if sharing:
        weights = Ownership("engine", sharing.layout)
        return EngineKernel(AITER_EXPERTS, is_aiter=True, weights=weights, caveat=caveat)
    if ROWS[problem.format].repacks:
        name, keep = f"SGLang's {problem.format} experts", SAMPLE_DECIDES if runs_repacked else None
        return EngineKernel(name, keep=keep, caveat=caveat, races_on_sample=runs_repacked)
    if is_gptq and problem.activation.kind != "silu":  # its method for GPTQ and AWQ asserts that
        return EngineKernel(NO_KERNEL)
    if runner == "aiter":
        return EngineKernel(AITER_EXPERTS, is_aiter=True, weights=Ownership("engine", BPRESHUFFLE))
    return EngineKernel(TRITON_EXPERTS, is_tuned=tuned, weights=Ownership("engine", PLAIN))


def norm_kernel(
    norm: Norm, architecture: str, host: Host, *, feeds_ours: bool
) -> EngineKernel | str:
    """Return SGLang's norm, or why it must stay."""
    problem, aiter = norm.problem, not host.aiter_off
    # In these families, nothing changes a norm's result in place before the linear reads it.
    if architecture not in SHUFFLEABLE:
        return f"{architecture} is not on the allow-list"
    if aiter and host.device.arch != "gfx942":
        return f"with aiter on {host.device.arch}, fusing norms is left to SGLang"
    if aiter and not problem.has_residual:
        return "aiter norms the query and the latent in one launch"
    if reason := norm.kind_refusal() or (not feeds_ours and LINEAR_NOT_SERVED):
        return reason
    if len(norm.readers.linears) > 1:
        return "it feeds two linears, which may want their scales in different layouts"
    if {problem.dtype, norm.weight_dtype} != {"bfloat16"}:
        return "it is not in bf16, which SGLang's linears write from FP8 input"
    kernel = EngineKernel("SGLang's norm", is_aiter=aiter, weights=Ownership("shared", PLAIN))
    return shape_refusal(problem.hidden, problem.dtype) or kernel


class SglangPolicy(Policy):
    """Predicts the facts of a server that has its default options, and applies the rules above."""

    package = "sglang"
    name = "SGLang"
    entry_points = "sglang.srt.plugins"
    plugin_filter = "SGLANG_PLUGINS"
    aiter_flag = "SGLANG_USE_AITER"
    true_values = SGLANG_TRUE_VALUES
    releases = RELEASES
    option_kinds: ClassVar = {
        name: type(harmless[0]) if harmless else str
        for table in (*HARMLESS_OPTIONS.values(), _OFFLOADING, _COPYING, _OTHER_OPTIONS)
        for name, harmless in table.items()
    }
    option_spellings: ClassVar = {
        "attention_data_parallel_size": "attn_dp_size",
        "fp8_gemm_backend": "fp8_gemm_runner_backend",
        "speculative_algo": "speculative_algorithm",
    }

    def ranks(self, tp: int, ep: int, given: Mapping[str, Any]) -> tuple[int, int]:
        deals_all = given.get("enable_expert_parallel") or _exchanges_tokens(given)
        groups = given.get("dp", 1) if given.get("enable_dp_attention") else 1
        return tp if deals_all else ep, max(given.get("attn_dp_size", groups), 1)

    def option_refusal(self, operator: str, server: ServerFacts) -> str | None:
        return option_refusal(operator, server.options.get)

    def shared_layout(self, shared: SharedExperts, server: ServerFacts) -> SharedLayout:
        family, device = family_of(shared.architecture), server.host.device
        capable = device.is_gpu and device.arch != "gfx90a"
        like_deepseek = (256, 384) if server.quant_method == "quark" else (256,)
        fuses = {
            "always": capable,
            "with 256 experts": capable and shared.routed in like_deepseek and shared.fusable == 1,
            "with aiter": runs_aiter(server.host),
            "on gfx950": device.arch == "gfx950",
        }.get(family.sglang_fusion)
        if (
            fuses
            and shared.fusable
            and not _exchanges_tokens(server.options)
            and (server.ep == 1 or device.is_amd)
        ):
            return "fused"
        whole = self.flag(server.environ, "SGLANG_SHARED_EXPERT_TP1")
        return "whole" if whole and family.sglang_scaling_block == "DeepseekV2MoE" else "cut"

    def finest_scale_block(self, server: ServerFacts) -> int:
        if server.quant_method != "fp8":
            return BLOCK
        return 1 if runs_aiter(server.host) else 32  # it pads the width, or refines the blocks

    def problem(self, operator: str, problem: Any, layer: str, server: ServerFacts) -> Any:
        if operator == "experts":
            with suppress(NotServedError):  # `experts` gives the reason
                if _shares_mx(problem, server):
                    return formats.as_aiter_has_them(problem, server.quant_method, server.environ)
            return formats.as_loaded(
                problem, server.quant_method, server.host.device.arch, aiter=runs_aiter(server.host)
            )
        if operator == "router" and not runs_aiter(server.host):
            routing = replace(problem.routing, shared_experts=server.shared_experts)
            return replace(problem, routing=routing)
        return problem

    def router(self, problem: RouterProblem, server: ServerFacts) -> EngineKernel | str:
        model, host = server.architecture, server.host
        return router_kernel(problem, bool(server.shared_experts), model, host, server.environ)

    def linear(self, problem: LinearProblem, server: ServerFacts) -> EngineKernel | str:
        config, device = f"**/configs/N={problem.n},K={problem.k}", server.host.device
        named = server.options.get("fp8_gemm_runner_backend", "auto")
        if named not in ("auto", "aiter", "triton"):
            return unknown_baseline("--fp8-gemm-backend", named)
        own = replace(server, host=server.host.without_aiter(named if named == "triton" else None))
        kernel = self._by_device(AITER_LINEAR, TRITON_LINEAR, config, own)
        if not (device.is_gpu or server.timed):
            kernel = EngineKernel(TRITON_LINEAR)
        if kernel.is_aiter:
            on_triton = (
                (problem.n, problem.k) in AITER_TRITON_SHAPES
                if device.arch == "gfx950"
                else not self.flag(server.environ, GFX942_CK, default=True)
            )
            kernel = replace(kernel, is_aiter_triton=on_triton)
        shuffles = shuffles_linear(kernel, problem.n, device)
        if server.quant_method == "fp8":
            kernel = replace(kernel, same_as="aiter" if kernel.is_aiter else None)
        elif server.quant_method != "compressed-tensors":
            return f"the plugin does not read SGLang's {server.quant_method} linears"
        elif shuffles and device.arch == "gfx950":  # misread: that scheme never shuffles
            kernel, shuffles = EngineKernel(TRITON_LINEAR), False
        else:
            shuffles = False
        found = linear_kernel(kernel, server.architecture, shuffles=shuffles)
        if named != "triton" or isinstance(found, str):
            return found
        return replace(found, keep=named_baseline("--fp8-gemm-backend", named))

    def experts(self, problem: ExpertsProblem, server: ServerFacts) -> EngineKernel | str:
        row = ROWS.get(problem.format)
        if not row or (row.quant_methods and server.quant_method not in row.quant_methods):
            return f"the plugin does not read SGLang's {server.quant_method} {problem.format}"
        gpu = server.host.device
        if gpu.is_amd and not formats.loads(problem.format, server.quant_method, gpu.arch):
            return f"SGLang does not load {problem.format} experts on {gpu.arch}"
        given, runner = server.options.get, _runner(problem, server)
        shares = _shares_mx(problem, server)
        if reason := offload_refusal(given, repacked=row.repacks and not shares):
            return reason
        if problem.format.is_packed and not shares and (reason := layout_refusal(given)):
            return reason
        named, method, sharing = names_our_experts(server.settings), server.quant_method, None
        if shares:
            try:  # by the model's own activation, which `problem` has as aiter computes it
                own = replace(problem, activation=(server.experts or problem).activation)
                sharing = formats.aiter_sharing(own, method, server.environ)
            except NotServedError as error:
                return str(error)
        if reason := runner_refusal(runner, problem.format, server.host.device, named):
            return reason
        kernel = experts_kernel(
            problem,
            runner,
            tuned=self._has_tuned(problem, server.host),
            four_bit_inputs=server.four_bit_inputs,
            is_gptq=problem.format.is_packed and method in formats.GPTQ_METHODS,
            sharing=sharing,
            runs_repacked=formats.has_own_mxfp4_kernel(problem, method, server.host),
        )
        if kernel.races_on_sample and (reason := sample_refusal(given)):
            return replace(kernel, keep=reason, races_on_sample=False)
        return kernel

    def block(self, parts: Parts, dtype: str, server: ServerFacts) -> Block | str:
        routed = parts._replace(shared=(), gated_picks=0)  # the model runs or gates a shared expert
        return block_problem(routed, server.settings)

    def runs_norm_apart(self, server: ServerFacts) -> bool:
        return not _norm_refusal(server)

    def norm(self, norm: Norm, linears: Sequence[Plan], server: ServerFacts) -> EngineKernel | str:
        ours = any(plan.backends != {ENGINE} or plan.contenders for plan in linears)
        return _norm_refusal(server) or norm_kernel(
            norm, server.architecture, server.host, feeds_ours=ours
        )

    def _has_tuned(self, problem: ExpertsProblem, host: Host) -> bool:
        width, dtype, block, per_channel = formats.tuning_key(problem)
        name = f"E={problem.experts},N={width},device_name={host.device.name.replace(' ', '_')}"
        name += f",dtype={dtype}" if dtype else ""
        name += f",block_shape=?{block}, {block}?" if block else ""
        name += ",per_channel_quant=True" if per_channel else ""
        folder = self.folder if host.device.is_amd else None
        return bool(folder and any(folder.glob(f"srt/layers/moe/**/configs/*/{name}.json")))


def _norm_refusal(server: ServerFacts) -> str | None:
    """Return the option that SGLang sets by itself for this model, if it keeps the norms."""
    fused = server.host.device.is_amd and server.architecture == "GlmMoeDsaForCausalLM"
    return option_refusal("norm_quant", {"enable_aiter_allreduce_fusion": fused}.get)


def _exchanges_tokens(given: Mapping[str, Any]) -> bool:
    return given.get("moe_a2a_backend", "none") != "none"


def _shares_mx(problem: ExpertsProblem, server: ServerFacts) -> bool:
    named, runner = names_our_experts(server.settings), _runner(problem, server)
    return shares_mx_with_aiter(runner, problem.format, server.host.device, named)


def _runner(problem: ExpertsProblem, server: ServerFacts) -> str:
    """Return the MoE runner that SGLang, with our hooks, gives experts."""
    format, device, method = problem.format, server.host.device, server.quant_method
    if (named := server.options.get("moe_runner_backend", "auto")) != "auto":
        return named
    if format.is_packed and device.is_nvidia:
        return "marlin"
    if ROWS[format].repacks:
        has_kernel = device.arch in ROWS[format].aiter_archs and not names_our_experts(
            server.settings
        )
        on_aiter = has_kernel and (runs_aiter(server.host) or method == "quark")
    else:
        on_aiter = runs_aiter(server.host) and formats.runs_on_aiter(problem, method, device.arch)
    return "aiter" if on_aiter else "triton"


POLICY = SglangPolicy()
