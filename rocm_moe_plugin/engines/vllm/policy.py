"""What vLLM leaves to the plugin, decided on plain facts. Imports neither vLLM nor torch.

The hooks call the functions here with facts from the running engine. `VllmPolicy` calls them with
the facts that the newest release would have under its default options.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...experts.problem import ExpertsProblem, format_refusal
from ...forecast.fusion_rules import LINEAR_NOT_SERVED, Block, Norm, Parts, block_problem
from ...forecast.policy import (
    SIXTEEN_BIT_INPUTS,
    Policy,
    ServerFacts,
    named_baseline,
    unknown_baseline,
    width_refusal,
)
from ...formats.spec import BLOCK_FP8, BPRESHUFFLE, FLYDSL, LAYOUTS, PLAIN, SILU
from ...gemm.linear.problem import LinearProblem
from ...models.families import family_of
from ...models.shard import SharedExperts, SharedLayout
from ...norm_quant.problem import shape_refusal
from ...planning.selection import EITHER, ENGINE, FALLBACK, PRIVATE, EngineKernel, Ownership, Plan
from ...runtime.device import AITER_ARCHS, Device
from ...settings import Settings
from ...topk.problem import RouterProblem, Routing, aiter_groups_refusal
from ..mx_sharing import SAMPLE_DECIDES, UNRACED, Sharing
from . import compat, formats, options
from .release import RELEASES

SHARED_UNDER_EP = "under expert parallelism, vLLM deals out fused shared experts for aiter"
AITER_SHARED_ROUTER = "vLLM has a router of its own for softmax with fused shared experts"
MONOLITHIC = "the experts' kernel does its own routing"
NO_KERNEL = "nothing: vLLM has no kernel for them"
NOT_ON_FLYDSL = "the plugin does not race vLLM's FlyDSL experts with {}"
FLYDSL_KERNEL = EngineKernel(
    "fused_flydsl_moe",
    is_aiter=True,
    keep=named_baseline("--moe-backend", "flydsl"),
    weights=Ownership("engine", FLYDSL),
)
_CANNOT_RUN = NO_KERNEL, "MarlinExperts"  # some releases pick Marlin on ROCm, which lacks it
_OFF_ROCM = "only a server's report can say whether ours race vLLM's MXFP4 kernel on this GPU"
OFFLOADED = "its weights are offloaded, so it cannot be raced"
NOT_COMPILED = "vLLM does not compile this model"
INDUCTOR_QUANTIZES = "Inductor compiles the norm and the quantiser together"
_PLAIN_KINDS = "silu", "gelu", "gelu_tanh", "relu2"  # activations with no constants
PADDED_BLOCK = "vLLM pads the experts' input, but not the gate's"
_EXPANDS_MXFP8 = "VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD"
_FUSED_EPSILONS = (1e-5, 1e-6)  # vLLM has patterns for these alone
_KERNEL_OPTIONS = {"experts": "moe_backend", "linear": "linear_backend"}
_AITER_SWITCHES = {"linear": "LINEAR", "norm_quant": "LINEAR"}
_AFTER_ALL_REDUCE = ("self_attn.fused_qkv_a_proj", "self_attn.qkv_proj", "mlp.gate_up_proj")


def router_kernel(
    routing: Routing, arch: str, *, grouped: bool, aiter: bool, dsv4: bool
) -> EngineKernel:
    """Return vLLM's router. `dsv4` says that it has a Triton kernel for DeepSeek-V4's shape."""
    kernel = functools.partial(EngineKernel, "vLLM", weights=FALLBACK)
    if aiter and arch not in AITER_ARCHS:
        return kernel(is_aiter=True, keep=f"vLLM runs aiter's router on {arch}")
    if dsv4 and routing.scoring == "sqrtsoftplus":
        return kernel(keep="vLLM has a kernel of its own for this shape")
    if aiter and routing.has_bias and routing.scoring == "sigmoid":
        if aiter_groups_refusal(routing):
            return kernel(is_wrong=True)
        # Our aiter backend calls the same kernel without rounding the bias, and so stands for
        # vLLM's call. Only with shared columns does that one save launches.
        if (grouped or _invents_groups(routing)) and not routing.shared_experts:
            return kernel(vendor="aiter")
    return kernel(is_aiter=aiter, weights=EITHER)


def _invents_groups(routing: Routing) -> bool:
    """Whether vLLM sends an ungrouped router to aiter's grouped one, in groups of up to 32."""
    divisors = range(math.ceil(routing.experts / 32), 9)
    fitting = [groups for groups in divisors if routing.experts % groups == 0]
    built = [groups for groups in fitting if groups.bit_count() == 1]  # aiter has kernels for these
    return bool(built) and built[0 if built[0] == fitting[0] else -1] <= routing.top_k


def linear_refusal(architecture: str) -> str | None:
    manages_layout = family_of(architecture).vllm_manages_layout
    return f"{architecture} lays out its own weights" if manages_layout else None


def copies_scales(layer: str, *, fused_all_reduce: bool, inductor_quantizes: bool = False) -> bool:
    """Return whether a compiled model feeds this linear from a quantiser that cannot transpose."""
    if ".shared_experts." in layer:  # inside the opaque MoE op, where we quantise
        return False
    return inductor_quantizes or (fused_all_reduce and layer.endswith(_AFTER_ALL_REDUCE))


def experts_refusal(problem: ExpertsProblem) -> str | None:
    if problem.format == BLOCK_FP8:  # where vLLM has not refined the scales' grid
        return width_refusal(problem.width)
    return format_refusal(problem, PLAIN)


def experts_kernel(
    name: str,
    problem: ExpertsProblem,
    device: Device,
    *,
    is_aiter: bool = False,
    is_tuned: bool = False,
    four_bit_inputs: bool = False,
    sharing: Sharing | None = None,
) -> EngineKernel:
    """Describe the class of experts that vLLM would run."""
    keep = "vLLM has a HIP kernel for this GPU" if name.lower().startswith("rdna") else None
    row, activation = formats.ROWS[problem.format], problem.activation
    is_plain_mlp = activation.kind in _PLAIN_KINDS and not (activation.limit or problem.has_bias)
    reads_ours = name in row.plain_readers or (name == "TritonWNA16Experts" and is_plain_mlp)
    weights = Ownership("shared", PLAIN) if reads_ours else PRIVATE
    if is_aiter and problem.format.layouts == LAYOUTS and device.facts.has_aiter:
        weights = Ownership("shared", BPRESHUFFLE)
    if row.keeps_method and weights.layout:
        weights = weights._replace(kind="engine")
    # On gfx1250, aiter's Triton rounds activations to FP8, and so would not agree with ours.
    on_sample = name in formats.SAMPLED and device.arch != "gfx1250"
    if sharing:
        weights = Ownership("engine", sharing.layout)
    elif on_sample:
        keep = SAMPLE_DECIDES
    elif row.must_race and name not in _CANNOT_RUN and not is_aiter:
        keep = UNRACED
    elif row.must_race and is_aiter:
        keep = f"the plugin cannot read them as this vLLM lays them out for {name}"
    caveat = SIXTEEN_BIT_INPUTS if four_bit_inputs else None
    kernel = EngineKernel(name, is_aiter, is_tuned, keep=keep, weights=weights, caveat=caveat)
    return replace(kernel, other_names=compat.other_names(name), races_on_sample=on_sample)


def flydsl_refusal(
    problem: ExpertsProblem, dp: int, shared_experts: int, release: tuple[int, ...] | None
) -> str | None:
    """Return why INT4 experts do not race vLLM's FlyDSL kernel: mostly, what that would ignore."""
    if compat.has_unread_layouts(release):
        return "the plugin reads vLLM's FlyDSL layout from 0.36 on"
    unusual = {
        "expert parallelism": problem.global_experts or dp > 1,
        "fused shared experts": shared_experts,
        str(problem.activation): problem.activation != SILU,
        "biases": problem.has_bias,
        problem.dtype: problem.dtype != "bfloat16",
    }
    return next((NOT_ON_FLYDSL.format(name) for name, applies in unusual.items() if applies), None)


def layout_refusal(problem: ExpertsProblem, kernel: EngineKernel) -> str | None:
    """Return why experts whose weights vLLM always prepares must stay with its kernel, or None."""
    is_unread = formats.ROWS[problem.format].keeps_method and not kernel.weights.layout
    return f"vLLM lays them out for {kernel.name}, as we do not read them" if is_unread else None


def expansion_refusal(environ: Mapping[str, str], named: str | None) -> str | None:
    """Return why MXFP8 experts that vLLM's ModelOpt method emulates are left to it, or None."""
    if named or not POLICY.flag(environ, _EXPANDS_MXFP8, True):
        return None
    return f"vLLM expands them to bf16, where ours cannot race it; {_EXPANDS_MXFP8}=0 lets it"


def fused_block(parts: Parts, dtype: str, settings: Settings, *, is_guest: bool) -> Block | str:
    """Return the block for these layers, or why they run apart."""
    takes_padding = parts.module.takes_padding and not is_guest
    if dtype == "float16":  # vLLM may then scale the shared expert's result on its own
        parts = parts._replace(shared=())
    block = block_problem(parts, settings)
    is_padded = not isinstance(block, str) and block.problem.experts.hidden_padding
    return PADDED_BLOCK if is_padded and not takes_padding else block


def norm_kernel(
    norm: Norm, *, feeds_ours: bool, aiter: bool, fuse_norm_quant: bool, fuse_allreduce_rms: bool
) -> EngineKernel | str:
    """Return the norm of a compiled model, or why it must stay. The last two are vLLM's passes."""
    problem, readers = norm.problem, norm.readers
    if fuse_allreduce_rms and readers.has_residual:
        return "vLLM fuses it with the all-reduce (fuse_allreduce_rms)"
    has_one_reader = len(readers.linears) == 1 and not readers.has_indexer
    if aiter and fuse_norm_quant and norm.epsilon in _FUSED_EPSILONS and has_one_reader:
        return "vLLM fuses it with aiter's quantiser (fuse_norm_quant)"
    if norm.weight_dtype != problem.dtype:
        return f"its weight is {norm.weight_dtype}, not {problem.dtype}"
    if reason := norm.kind_refusal() or shape_refusal(problem.hidden, problem.dtype):
        return reason
    # With no layout there is no race: Inductor's norm exists only inside a graph.
    return EngineKernel("vLLM's norm", is_aiter=aiter) if feeds_ours else LINEAR_NOT_SERVED


class VllmPolicy(Policy):
    package = "vllm"
    name = "vLLM"
    entry_points = "vllm.general_plugins"
    plugin_filter = "VLLM_PLUGINS"
    aiter_flag = "VLLM_ROCM_USE_AITER"
    true_values = ("1", "true")
    releases = RELEASES
    option_kinds, option_spellings = options.KINDS, options.SPELLINGS

    def ranks(self, tp: int, ep: int, given: Mapping[str, Any]) -> tuple[int, int]:
        dp = given.get("dp", 1)
        return (tp * dp, 1) if given.get("enable_expert_parallel") else (ep, dp)

    def option_refusal(self, operator: str, server: ServerFacts) -> str | None:
        return options.refusal(operator, server.options)

    def allowed_plugins(self, environ: Mapping[str, str]) -> list[str] | None:
        return [] if environ.get(self.plugin_filter) == "" else super().allowed_plugins(environ)

    def switched_off(
        self, operator: str, settings: Settings, environ: Mapping[str, str]
    ) -> str | None:
        if reason := super().switched_off(operator, settings, environ):
            return reason
        return "VLLM_BATCH_INVARIANT=1" if environ.get("VLLM_BATCH_INVARIANT", "0") != "0" else None

    def aiter_off_for(
        self, operator: str, settings: Settings, environ: Mapping[str, str]
    ) -> str | None:
        switch = self._aiter_switch(operator)
        is_on = self.flag(environ, switch, True) or settings.preferred(operator) == "aiter"
        return None if is_on else f"{switch}=0"

    def _aiter_switch(self, operator: str) -> str:
        return f"{self.aiter_flag}_{_AITER_SWITCHES.get(operator, 'MOE')}"

    def _for(self, operator: str, server: ServerFacts) -> ServerFacts:
        """Return the server with aiter off, if a switch or an option says so for this operator."""
        is_on = self.flag(server.environ, switch := self._aiter_switch(operator), True)
        if is_on and _named_kernel(operator, server) != "triton":
            return server
        return replace(server, host=replace(server.host, aiter_off=f"{switch}=0"))

    def problem(self, operator: str, problem: Any, layer: str, server: ServerFacts) -> Any:
        if operator == "experts":
            return formats.as_loaded(problem, self._for("experts", server))
        if operator == "router":
            routing = replace(problem.routing, shared_experts=server.shared_experts)
            return replace(problem, routing=routing)
        if operator != "linear":
            return problem
        problem = replace(problem, has_bias=False)  # the hook adds it after the GEMM
        if reason := options.relayout_refusal(server.options):
            problem = replace(problem, keep_plain=reason)
        if not _compiles(server):
            return problem
        fused = _fuses_all_reduce(server)
        return replace(problem, copies_scales=copies_scales(layer, fused_all_reduce=fused))

    def shared_layout(self, shared: SharedExperts, server: ServerFacts) -> SharedLayout:
        environ, fusion = server.environ, family_of(shared.architecture).vllm_fusion
        fuses = (
            self.flag(environ, "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS")
            and self._for("router", server).runs_aiter
            and server.quant_method in ("", "fp8", "quark")
            and (fusion == "always" or (fusion == "without EP" and server.ep == 1))
        )
        return "fused" if fuses and shared.fusable else "cut"

    def kernel(self, operator: str, problem: Any, server: ServerFacts) -> EngineKernel | str:
        if isinstance(kernel := super().kernel(operator, problem, server), str):
            return kernel
        name = compat.name_in(server.release, kernel.name)
        kernel = replace(kernel, name=name, other_names=compat.other_names(name))
        return _under_options(operator, problem, kernel, server)

    def router(self, problem: RouterProblem, server: ServerFacts) -> EngineKernel | str:
        routing, device = problem.routing, server.host.device
        # vLLM drops a grouping of one, unless only the grouped router could apply the scale.
        grouped = problem.grouped and (routing.num_groups > 1 or routing.scale != 1)
        unbiased_softmax = routing.scoring == "softmax" and not routing.has_bias
        if routing.shared_experts and unbiased_softmax and not grouped:
            return AITER_SHARED_ROUTER
        if routing.shared_experts and server.ep > 1:
            return SHARED_UNDER_EP
        dsv4 = (
            (device.arch == "gfx950" or device.is_nvidia)
            and (routing.experts, routing.top_k) in ((256, 6), (384, 6))
            and routing.has_bias
            and routing.renormalize
        )
        own = self._for("router", server)
        stays = server.experts and formats.ROWS[server.experts.format].keeps_method
        is_named = server.settings.preferred("experts") not in (None, "aiter")
        stays = stays or not (is_named or server.sample_won)
        if stays and formats.routes_in_experts(self._for("experts", server)):
            return MONOLITHIC
        aiter = own.runs_aiter or (device.arch == "gfx1250" and not own.host.aiter_off)
        return router_kernel(routing, device.arch, grouped=grouped, aiter=aiter, dsv4=dsv4)

    def linear(self, problem: LinearProblem, server: ServerFacts) -> EngineKernel | str:
        if reason := linear_refusal(server.architecture):
            return reason
        server, aiter = self._for("linear", server), "AiterFp8BlockLinearKernel"
        config = f"model_executor/layers/quantization/utils/configs/N={problem.n},K={problem.k}"
        kernel = self._by_device(aiter, "TritonFp8BlockLinearKernel", config, server)
        if _runs_aiter_triton(problem, server):
            kernel = EngineKernel(aiter, is_aiter=True, is_aiter_triton=True)
        return replace(kernel, weights=EITHER)

    def experts(self, problem: ExpertsProblem, server: ServerFacts) -> EngineKernel | str:
        spec, device, own = problem.format, server.host.device, self._for("experts", server)
        row = formats.ROWS.get(spec)
        if not row or (row.quant_methods and server.quant_method not in row.quant_methods):
            return formats.OTHER_FORMAT
        strict = self.inputs_refusal(server.environ) if server.four_bit_inputs else None
        if reason := strict or experts_refusal(problem):
            return reason
        if not device.is_amd:
            keep = _OFF_ROCM if row.must_race and device.is_gpu else None
            return EngineKernel(server.timed or "vLLM's own kernel", keep=keep)
        if server.shared_experts and server.ep > 1:
            return SHARED_UNDER_EP
        kernel = functools.partial(
            experts_kernel,
            problem=problem,
            device=device,
            four_bit_inputs=server.four_bit_inputs,
            sharing=formats.expected_sharing(problem, own),
        )
        if vendor := row.vendor(problem, own):
            own_kernel = kernel(vendor, is_aiter=vendor.startswith("Aiter"))
            return layout_refusal(problem, own_kernel) or own_kernel
        named = server.settings.preferred("experts")
        expands = server.quant_method in row.expanded_from
        if expands and (reason := expansion_refusal(server.environ, named)):
            return reason
        dtype, block = formats.tuning_key(spec)
        blocks = f",block_shape=[{block},{block}]" if block else ""
        typed = f",dtype={dtype}" if dtype else ""
        name = f"device_name={device.name.replace(' ', '_')}{typed}{blocks}.json"
        path = f"model_executor/layers/fused_moe/configs/E={problem.experts},N={problem.width},"
        tuned = bool(self.folder and (self.folder / f"{path}{name}").exists())
        return kernel(row.triton, is_tuned=tuned)

    def block(self, parts: Parts, dtype: str, server: ServerFacts) -> Block | str:
        is_guest = self.release(server.environ) is None
        return fused_block(parts, dtype, server.settings, is_guest=is_guest)

    def runs_norm_apart(self, server: ServerFacts) -> bool:
        is_cut = server.tp > 1 and options.fuses(server.options, "enable_sp", False)
        return _compiles(server) and not (_fuses_all_reduce(server) or is_cut)

    def norm(self, norm: Norm, linears: Sequence[Plan], server: ServerFacts) -> EngineKernel | str:
        if not _compiles(server):
            return NOT_COMPILED
        if server.quant_method == "quark" and server.host.aiter_off:
            return INDUCTOR_QUANTIZES  # vLLM does not see that Quark's scales are by block
        return norm_kernel(
            norm,
            feeds_ours=any(plan.backend != ENGINE or plan.engine_layout for plan in linears),
            aiter=not server.host.aiter_off,
            fuse_norm_quant=options.fuses(server.options, "fuse_norm_quant", True),
            fuse_allreduce_rms=_fuses_all_reduce(server),
        )

    def inputs_refusal(self, environ: Mapping[str, str]) -> str | None:
        """Return why 16-bit activations may not stand in for those that a checkpoint asks for."""
        strict = environ.get("VLLM_STRICT_QUANT_SCHEME", "0") != "0"
        return "VLLM_STRICT_QUANT_SCHEME=1 forbids 16-bit activations" if strict else None


def _fuses_all_reduce(server: ServerFacts) -> bool:
    by_default = server.runs_aiter and server.options.get("optimization_level", 2) >= 2
    return server.tp > 1 and options.fuses(server.options, "fuse_allreduce_rms", by_default)


def _compiles(server: ServerFacts) -> bool:
    return family_of(server.architecture).vllm_compiles and options.compiles(server.options)


def _named_kernel(operator: str, server: ServerFacts) -> str | None:
    """Return the kernel that an option names for an operator, if one does."""
    option = _KERNEL_OPTIONS.get(operator)
    return option and options.kernel_option(server.options, option)


def _under_options(
    operator: str, problem: Any, kernel: EngineKernel, server: ServerFacts
) -> EngineKernel | str:
    """Return vLLM's kernel on the terms that the server's options set, or why it must stay."""
    if named := _named_kernel(operator, server):
        flag = f"--{_KERNEL_OPTIONS[operator].replace('_', '-')}"
        is_int4 = operator == "experts" and FLYDSL in problem.format.layouts
        if named == "flydsl" and is_int4 and server.host.device.arch == "gfx950":
            reason = flydsl_refusal(problem, server.dp, server.shared_experts, server.release)
            return reason or FLYDSL_KERNEL
        if named != "triton" and str(named).partition("_")[0] != "aiter":
            return unknown_baseline(flag, named)
        if (operator, named) != ("linear", "aiter") and kernel.name != NO_KERNEL:
            kernel = replace(kernel, keep=named_baseline(flag, named))
    if operator != "experts":
        return kernel
    given, is_packed = server.options, problem.format.is_packed
    all2all = given.get("all2all_backend", "auto") if server.ep > server.tp else "auto"
    if all2all.endswith(("low_latency", "batched")) and not all2all.startswith("mori"):
        return options.BATCHED
    suits_ours = (kernel.name, problem.format) == ("TritonExperts", BLOCK_FP8)
    if all2all not in ("auto", "allgather_reducescatter") and not suits_ours:
        return options.all2all_refusal(all2all)
    if given.get("enable_elastic_ep") and (is_packed or server.runs_aiter):
        return options.ELASTIC_FOUR_BIT if is_packed else options.ELASTIC_AITER
    if reason := options.relayout_refusal(given):
        if kernel.weights.layout is None or (is_packed and kernel.weights.kind != "engine"):
            return reason
        return replace(kernel, weights=kernel.weights._replace(kind="engine"))
    if kernel.races_on_sample and (reason := options.sample_refusal(given)):
        return replace(kernel, keep=reason, races_on_sample=False)
    return kernel


def _runs_aiter_triton(problem: LinearProblem, server: ServerFacts) -> bool:
    """Return whether vLLM takes aiter's Triton GEMM: on gfx950 and Radeon, for tuned shapes."""
    arch, spec = server.host.device.arch, importlib.util.find_spec("aiter")
    if server.host.aiter_off or not (spec and spec.origin and arch.startswith(("gfx95", "gfx1"))):
        return False
    name = f"GEMM-A8W8_BLOCKSCALE-N={problem.n}-K={problem.k}.json"
    configs = Path(spec.origin).parent / "ops/triton/configs"
    return (configs / f"gemm/{arch}-{name}").exists() or any(
        configs.glob(f"{arch}/*/gemm/*/{name}")
    )


POLICY = VllmPolicy()
