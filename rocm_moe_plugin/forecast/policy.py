"""What an engine leaves to the plugin, decided on plain facts. Imports neither it nor torch.

Each adapter's `policy.py` subclasses `Policy`. Its hooks take the facts from the running engine,
and `explain`, `check` and `tune` take them from a model's configuration.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ..models.shard import ExpertsShape, SharedExperts, SharedLayout
from ..planning.selection import EngineKernel, Host, Plan
from ..runtime.libraries import installed_versions
from ..settings import Settings
from .fusion_rules import Block, Norm, Parts
from .releases import SWITCH, Releases

SIXTEEN_BIT_INPUTS = "the checkpoint asks for FP4 activations; they stay in 16 bits here"


@dataclass(frozen=True, kw_only=True)
class ServerFacts:
    """A server that is not running, as the commands describe it."""

    host: Host
    settings: Settings
    environ: Mapping[str, str]  # with the engine's aiter flag as the command assumes it
    architecture: str
    tp: int = 1
    ep: int = 1
    quant_method: str = "fp8"  # as `quantization_config` names it, in lower case
    four_bit_inputs: bool = False  # the checkpoint asks for FP4 activations in its experts
    experts: ExpertsShape | None = None  # of the first MoE layer in a format of ours
    shared_experts: int = 0  # how many are fused into the routed experts
    dp: int = 1  # see `shard_of`
    options: Mapping[str, Any] = field(default_factory=dict)  # those of `option_kinds` that are set
    timed: str | None = None  # the engine's kernel for this problem, if a tuning file names it
    release: tuple[int, ...] | None = None  # the engine's, if the plugin knows it
    sample_won: bool = False  # this layer's experts are ours, by a remembered race on a sample

    @property
    def runs_aiter(self) -> bool:
        """Whether the engine would run aiter's compiled kernels."""
        return self.host.device.facts.has_aiter and not self.host.aiter_refusal()


@dataclass(frozen=True)
class Policy:
    """A subclass has a method for each operator, under the operator's name. It takes a problem
    and a `ServerFacts`, and returns the engine's kernel, or why the layer is left to the engine."""

    package: ClassVar[str]
    name: ClassVar[str]
    entry_points: ClassVar[str]
    plugin_filter: ClassVar[str]  # the variable that limits which plugins the engine loads
    aiter_flag: ClassVar[str]
    true_values: ClassVar[tuple[str, ...]]
    releases: ClassVar[Releases]
    # The server's own options that change a choice: each one's type, and its other spellings.
    option_kinds: ClassVar[Mapping[str, type]]
    option_spellings: ClassVar[Mapping[str, str]]

    @property
    def folder(self) -> Path | None:
        """The engine's package folder, if it is installed."""
        try:
            spec = importlib.util.find_spec(self.package)
        except ValueError:  # imported already, and with no spec
            return None
        return Path(spec.origin).parent if spec and spec.origin else None

    def version(self, environ: Mapping[str, str]) -> str:
        """Return the release that is stated, or else installed, or else the newest that we know."""
        stated = environ.get(SWITCH, "").strip()
        return stated or _installed_version(self.package) or self.releases.last

    def release(self, environ: Mapping[str, str]) -> tuple[int, ...] | None:
        """Return the number of `version`, or None if the plugin would be its guest."""
        known = self.releases.known(self.version(environ), environ)
        return known.release if known else None

    def flag(self, environ: Mapping[str, str], name: str, default: bool = False) -> bool:
        """Read one of the engine's on/off variables as the engine does."""
        return environ[name].lower() in self.true_values if name in environ else default

    def allowed_plugins(self, environ: Mapping[str, str]) -> list[str] | None:
        """Return the only plugins that the engine would load, or None if it loads all."""
        listed = environ.get(self.plugin_filter)
        return listed.replace(" ", "").split(",") if listed else None

    def switched_off(
        self, operator: str, settings: Settings, environ: Mapping[str, str]
    ) -> str | None:
        """Return the switch that leaves every layer of an operator to the engine, if any."""
        return f"ROCM_MOE_{operator.upper()}=off" if settings.mode(operator) == "off" else None

    def aiter_off_for(
        self, operator: str, settings: Settings, environ: Mapping[str, str]
    ) -> str | None:
        """Return the engine's switch that forbids aiter for this operator alone, if any."""
        return None

    def ranks(self, tp: int, ep: int, given: Mapping[str, Any]) -> tuple[int, int]:
        """Return the `ep` and the `dp` of `shard_of` that a server's options amount to."""
        raise NotImplementedError

    def option_refusal(self, operator: str, server: ServerFacts) -> str | None:
        """Return the server's option that leaves every layer of an operator to the engine."""
        raise NotImplementedError

    def shared_layout(self, shared: SharedExperts, server: ServerFacts) -> SharedLayout:
        """Return how the engine holds a model's shared experts."""
        return "cut"

    def finest_scale_block(self, server: ServerFacts) -> int:
        """Return the number that must divide a rank's width for block-FP8 experts to load."""
        return 32

    def problem(self, operator: str, problem: Any, layer: str, server: ServerFacts) -> Any:
        """Return the problem that this engine makes of a model's layer."""
        return problem

    def kernel(self, operator: str, problem: Any, server: ServerFacts) -> EngineKernel | str:
        """Return what the engine would run for a problem, or why it is left to the engine."""
        return getattr(self, operator)(problem, server)

    def block(self, parts: Parts, dtype: str, server: ServerFacts) -> Block | str:
        """Return the fused block for these layers, or why they run apart."""
        raise NotImplementedError

    def runs_norm_apart(self, server: ServerFacts) -> bool:
        """Return whether the norm before a block is a launch of its own in the engine."""
        raise NotImplementedError

    def norm(self, norm: Norm, linears: Sequence[Plan], server: ServerFacts) -> EngineKernel | str:
        """Return the engine's norm before linears with these plans, or why it is not fused."""
        raise NotImplementedError

    def _by_device(self, aiter: str, triton: str, config: str, server: ServerFacts) -> EngineKernel:
        """Return the engine's aiter or Triton kernel. `config` is where the latter's tuning lies.

        Off ROCm the engine's kernel cannot be predicted, so the tuning file's name is used.
        """
        device = server.host.device
        if not device.is_amd:
            return EngineKernel(server.timed or f"{self.name}'s own kernel")
        if server.runs_aiter:
            return EngineKernel(aiter, is_aiter=True)
        name = device.name.replace(" ", "_")
        pattern = f"{config},device_name={name},dtype=fp8_w8a8,block_shape=?128,*128?.json"
        return EngineKernel(triton, is_tuned=bool(self.folder and any(self.folder.glob(pattern))))


@functools.cache
def _installed_version(package: str) -> str | None:
    return installed_versions().get(package)


def named_baseline(option: str, value: str) -> str:
    """Return why only a measurement replaces the kernel that an engine's option names."""
    return f"{option} {value} names the baseline, and no race has shown a faster kernel"


def unknown_baseline(option: str, value: str) -> str:
    """Return why a forecast stops at a kernel that an engine's option names."""
    return f"only a server's report can say whether we read the weights of {option} {value!r:.40}"


def width_refusal(width: int) -> str | None:
    """Return why block-FP8 experts of this width per rank are not served, or None."""
    remedy = "use expert parallelism, or a lower TP"
    return f"a width of {width} cuts a scale block ({remedy})" if width % 128 else None
