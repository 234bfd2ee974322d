"""A model on a machine under an engine, planned as serving would, with no server and no check."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..aiter_tables.installed import AiterTables
from ..experts.problem import ExpertsProblem
from ..formats.spec import BLOCK_FP8, WeightFormat
from ..gemm.linear.problem import LinearProblem
from ..measure.race.cache import RaceCache, cache_name
from ..measure.race.notes import amend
from ..measure.race.race import Race
from ..measure.race.sample import OURS, TOO_LARGE, sample_race
from ..models.allow_list import keep_plain_reason
from ..models.shard import ExpertsShape, Shard, SharedExperts, SharedLayout
from ..operators import OPERATORS
from ..planning.choose import choose, conclude
from ..planning.operator import Context, Operator
from ..planning.report import Entry, counted, left_to_engine
from ..planning.selection import EngineKernel, Host, Plan
from ..planning.tuning import Tuning
from ..runtime.device import Device
from ..runtime.libraries import installed_versions
from ..settings import Settings
from ..topk.problem import RouterProblem
from .policy import Policy, ServerFacts
from .releases import KEEPS_WEIGHTS, NO_READING, as_guest

Problems = dict[tuple[str, Any], list[str]]  # by an operator's name and a problem, its layers


@dataclass(frozen=True)
class Work:
    """One problem, and the layers that share it. It can be sent to a child process."""

    operator_name: str
    problem: Any
    layers: tuple[str, ...]
    engine: EngineKernel | None = None  # of a fused block or norm: it follows from its neighbours
    sample_won: bool = False  # of a router: see `ServerFacts`

    @property
    def operator(self) -> Operator[Any]:
        return OPERATORS[self.operator_name]

    @property
    def format(self) -> WeightFormat | None:
        """The format of its weights. A router has none."""
        return getattr(self.problem, "format", None)

    @property
    def layer_names(self) -> str:
        """The layers in a few words, like "shared_experts.down_proj x58"."""
        if self.operator_name not in ("linear", "norm_quant"):
            return counted(len(self.layers), "layer")
        names = dict.fromkeys(layer.split(".", 4)[-1] for layer in self.layers)
        return f"{'/'.join(names)} x{len(self.layers)}"

    def __str__(self) -> str:
        return self.operator.title(self.problem)


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What a command knows of a server, except its GPU. It can be sent to a child process."""

    engine: str | None  # its package
    policy: Policy  # the engine's, or vLLM's if no engine takes part
    aiter_off: str | None
    settings: Settings
    tuning: Tuning
    architecture: str
    tp: int
    ep: int
    dp: int = 1  # see `shard_of`
    options: Mapping[str, Any] = field(default_factory=dict)  # the server's that change a choice
    quant_method: str = "fp8"
    four_bit_inputs: bool = False
    experts: ExpertsShape | None = None
    shared: SharedExperts = field(default_factory=SharedExperts)

    @property
    def guest_note(self) -> str | None:
        """Why the plugin would be a guest in the engine, and what that costs, or None."""
        version = self.policy.version(os.environ)
        return self.policy.releases.guest_note(version, os.environ) if self.engine else None

    @property
    def copies(self) -> int:
        """How many data-parallel copies of the other layers send the experts their tokens."""
        return max(self.ep // self.tp, self.dp if self.policy.package == "vllm" else 1)

    def server(self, host: Host) -> ServerFacts:
        fused = self.shared.fusable if self.shared_layout(host) == "fused" else 0
        return replace(self._unfused(host), shared_experts=fused)

    def shared_layout(self, host: Host) -> SharedLayout:
        return self.policy.shared_layout(self.shared, self._unfused(host))

    def _unfused(self, host: Host) -> ServerFacts:
        return ServerFacts(
            host=host,
            settings=self.settings,
            environ={**os.environ, self.policy.aiter_flag: "0" if self.aiter_off else "1"},
            architecture=self.architecture,
            tp=self.tp,
            ep=self.ep,
            dp=self.dp,
            options=self.options,
            quant_method=self.quant_method,
            four_bit_inputs=self.four_bit_inputs,
            experts=self.experts,
            release=self.policy.release(os.environ),
        )

    def works(self, problems: Problems, host: Host) -> list[Work]:
        """Return a model's problems as this engine would pose them."""
        posed, server = defaultdict(list), self.server(host)
        for (operator, problem), layers in problems.items():
            for layer in layers:
                adapted = self.policy.problem(operator, problem, layer, server)
                if operator == "linear" and self.guest_note:
                    adapted = replace(adapted, keep_plain=KEEPS_WEIGHTS)
                posed[operator, adapted].append(layer)
        works = [self._as_sent(Work(*key, tuple(layers)), host) for key, layers in posed.items()]
        won = {layer for work in works if self._has_won_sample(work, host) for layer in work.layers}
        return [
            replace(work, sample_won=work.operator_name == "router" and won >= set(work.layers))
            for work in works
        ]

    def _has_won_sample(self, work: Work, host: Host) -> bool:
        if work.operator_name != "experts":
            return False
        engine = self._unraced_kernel(work, host)
        if isinstance(engine, str) or not engine.races_on_sample:
            return False
        return not self._after_sample(work, engine, host).keep

    def _as_sent(self, work: Work, host: Host) -> Work:
        """Return experts with FP8 input, if vLLM's data-parallel ranks send each other that."""
        if self.copies == 1 or work.operator_name != "experts" or work.format != BLOCK_FP8:
            return work
        engine = self.engine_kernel(work, host)
        if isinstance(engine, str) or engine.is_aiter:
            return work
        return replace(work, problem=replace(work.problem, quantized_input=True))

    def engine_kernel(self, work: Work, host: Host) -> EngineKernel | str:
        """Return what the engine would run, or why the layers are left to it."""
        engine = work.engine or self._unraced_kernel(work, host)
        if isinstance(engine, str) or not engine.races_on_sample:
            return engine
        return self._after_sample(work, engine, host)

    def _after_sample(self, work: Work, engine: EngineKernel, host: Host) -> EngineKernel:
        """Return a kernel after its remembered race. It `races_on_sample` if that is unfinished."""
        settled = replace(engine, races_on_sample=False)
        off = self.switched_off("experts", host) or self.settings.preferred("experts")
        if off or not self.settings.autotune:
            return settled
        if not (race := sample_race(work.problem, engine)):
            return replace(settled, keep=TOO_LARGE)
        [result] = race.recall(self._remembered(host), host.device)
        if reason := race.loss(result):
            return replace(settled, keep=reason)
        return engine if race.pending(result) else race.beaten(result)

    def _remembered(self, host: Host) -> Tuning:
        name = cache_name(self.policy.package, bool(self.guest_note))
        return RaceCache(self.settings.cache, host, name).read()

    def _unraced_kernel(self, work: Work, host: Host) -> EngineKernel | str:
        measured = work.operator.measurement(work.problem, self.tuning, host.device)
        timed = measured.engine_kernel if measured else None
        server = replace(self.server(host), timed=timed, sample_won=work.sample_won)
        kernel = self.policy.kernel(work.operator_name, work.problem, server)
        if isinstance(kernel, str) or not self.guest_note:
            return kernel
        if work.operator_name == "router":
            return as_guest(kernel)
        return as_guest(kernel, kernel.weights.layout) if kernel.weights.layout else NO_READING

    def switched_off(self, operator: str, host: Host) -> str | None:
        policy, server = self.policy, self.server(host)
        off = policy.switched_off(operator, self.settings, server.environ)
        return off or policy.option_refusal(operator, server)

    def before_race(self, work: Work, host: Host, tables: AiterTables) -> tuple[Plan | None, Entry]:
        """Return the plan, if the plugin makes one, and its entry, by the rules and tuning file."""
        operator = work.operator
        engine = self.switched_off(operator.name, host) or self.engine_kernel(work, host)
        if isinstance(engine, str):
            return None, left_to_engine(operator.name, str(work.problem), engine)
        prefer = self.settings.preferred(operator.name)
        races = self.settings.autotune and host.device.is_gpu
        off = self.policy.aiter_off_for(operator.name, self.settings, self.server(host).environ)
        context = Context(host.without_aiter(off), tables, engine, prefer, {}, self.tuning, races)
        return conclude(operator, work.problem, choose(operator, work.problem, context), context)

    def forecast(self, work: Work, host: Host, tables: AiterTables) -> tuple[Plan | None, Entry]:
        """Return the plan, if the plugin makes one, and the start-up report's entry.

        A remembered race is followed. The plan names contenders if any race is still to be run.
        """
        plan, entry = self.before_race(work, host, tables)
        engine = self.engine_kernel(work, host)
        if not plan or isinstance(engine, str):
            return plan, entry
        if engine.races_on_sample and not plan.tuned:
            return replace(plan, contenders=(OURS,)), entry
        if plan.contenders:
            race = Race(work.operator, work.problem, plan, engine)
            remembered = self._remembered(host)
            if any(results := race.recall(remembered, host.device)) or not race.pending(None):
                # A form of input with no result is unused by this engine.
                forms = [results[0], *filter(None, results[1:])]
                left = plan.contenders if any(map(race.pending, forms)) else ()
                plan = replace(race.outcome(forms), contenders=left)
                entry = amend(race, entry, forms, None)
        return plan, entry

    def tuning_notes(self, host: Host) -> list[str]:
        warnings = self.tuning.warnings(host.device, installed_versions(), OPERATORS)
        return [f"ROCM_MOE_TUNING: {warning}" for warning in warnings]


def problems(shard: Shard, device: Device, tokens: int, copies: int = 1) -> Problems:
    """Return the shard's problems, linears first: a server loads and compiles in that order.

    The experts take the tokens of all the data-parallel `copies` of the other layers.
    """
    found: Problems = defaultdict(list)
    for (n, k), layers in shard.linears.items():
        for layer in layers:
            linear = LinearProblem(
                n=n,
                k=k,
                fp8=device.fp8,
                out_dtype=shard.dtype,
                max_tokens=tokens,
                keep_plain=keep_plain_reason(shard.architecture, layer, shard.num_layers),
                has_bias=layer in shard.biased,
            )
            found["linear", linear].append(layer)
    if (routing := shard.routing) is None:
        return found
    every_expert = routing.experts + shard.fused_experts
    for shape, layers in shard.experts.items():
        experts = ExpertsProblem(
            **vars(shape),
            top_k=routing.top_k + shard.fused_experts,
            fp8=device.fp8,
            dtype=shard.dtype,
            max_tokens=tokens * copies,
            global_experts=every_expert if shape.experts < every_expert else None,
        )
        found["experts", experts] = layers
    for layers in shard.routers.values():
        grouped = shard.config.family.grouped_router or routing.num_groups > 1
        found["router", RouterProblem(routing=routing, max_tokens=tokens, grouped=grouped)] = layers
    return found
