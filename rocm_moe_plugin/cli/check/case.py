"""The records that pass between `check` and its child."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...forecast.deployment import Work


@dataclass(frozen=True)
class Case:
    work: Work
    backend: str | None  # None: whatever ROCM_MOE_TUNING has serving run
    layout: str | None = None

    @property
    def backend_name(self) -> str:
        return self.backend or "tuning file"

    @property
    def runs(self) -> str:
        return f"{self.backend_name}, {self.layout}" if self.shown_layout else self.backend_name

    @property
    def shown_layout(self) -> str | None:
        operator = self.work.operator
        usual = operator.backends.by_name[self.backend].layouts[0] if self.backend else None
        return self.layout if operator.owns_layout or self.layout != usual else None


@dataclass
class Verdict:
    tokens: list[int] = field(default_factory=list)
    worst_error: float | None = None
    fault: str | None = None
