"""Choosing: a pure function from a problem and its context to a plan. Needs no torch."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from ..formats.spec import PLAIN
from .operator import Context, Operator, P
from .report import Entry, batch_sizes, left_to_engine
from .selection import ENGINE, REFERENCE, Plan, Step, first_usable
from .tuning import (
    TUNING,
    Measurement,
    UnfitError,
    backends_to_run,
    extended,
    primary_backend,
    read_launch,
)

_NOT_FASTER = "rocm-moe tune did not find it faster"


def choose(operator: Operator[P], problem: P, context: Context) -> Plan:
    """Return the plan for serving: the tuning file's if that holds here, or else the rules'."""
    default = _by_rule(operator, problem, context)
    measurement = operator.measurement(problem, context.tuning, context.host.device)
    if measurement is None:
        return default
    try:
        return _follow(operator, measurement, default.backend, problem, context)
    except UnfitError as reason:
        note = f"the tuning file's entry is not used: {reason}"
        return replace(default, notes=(note, *default.notes))


def conclude(operator: Operator[P], problem: P, plan: Plan, context: Context) -> tuple[Plan, Entry]:
    """Return the plan to serve with once `plan` has passed its check, and its report entry."""
    engine, notes = context.engine, plan.notes
    if engine and engine.same_as == plan.backend and not (context.prefer or plan.tuned):
        reason = f"the engine already runs it on {plan.backend}"
        entry = left_to_engine(operator.name, str(problem), reason)
        plan = plan if plan.engine_layout else Plan(ENGINE)
        return replace(plan, backend=ENGINE, passed_over=entry.passed_over, steps=()), entry
    if engine and engine.caveat and plan.backend != ENGINE:
        notes = (*notes, engine.caveat)
    if engine and ENGINE in plan.backends:
        note = operator.engine_note.format(engine.name)
        notes = (*notes, note if plan.backend == ENGINE else f"{note} as the engine")
    layout = plan.layout if operator.owns_layout or plan.layout != PLAIN else None
    return plan, Entry(operator.name, str(problem), plan.backend, plan.passed_over, layout, notes)


def _by_rule(operator: Operator[P], problem: P, context: Context) -> Plan:
    def passed_over(backend: str) -> str | None:
        keep = context.engine.keep if context.engine and backend != context.prefer else None
        return keep or operator.rule(backend, problem, context)

    order = dict.fromkeys(filter(None, (context.prefer, *operator.order(problem))))
    plan = first_usable(order, passed_over, ENGINE if context.engine else REFERENCE)
    plan = replace(plan, layout=operator.layout(plan.backend, problem, context))
    if layout := _shared_layout(operator, plan, problem, context):
        name = plan.backend
        if name != ENGINE and (reason := operator.refusal(name, problem, layout, context.host)):
            plan = Plan(ENGINE, (*plan.passed_over, (name, reason)))
        plan = replace(plan, layout=layout, engine_layout=True)
    plan = operator.complete(plan, problem, context, forced=plan.backend == context.prefer)
    return replace(plan, contenders=_contenders(operator, plan, problem, context))


def _shared_layout(operator: Operator[P], plan: Plan, problem: P, context: Context) -> str | None:
    """Return the engine's layout, if the weight is to keep it so that both sides can race."""
    layout = context.engine.weights.layout if context.engine else None
    if context.engine and context.engine.weights.kind == "engine":
        return layout
    if context.engine_layout is not None or layout is None:
        return layout if context.engine_layout else None
    if plan.backend == "aiter" and plan.layout != layout:
        return None  # aiter's own tables have decided against the engine's layout
    if plan.backend != ENGINE and operator.refusal(plan.backend, problem, layout, context.host):
        return None
    if plan.backend != ENGINE and plan.layout == layout and not operator.owns_layout:
        return layout  # with a race or without, the two are compared
    shared = replace(plan, layout=layout, engine_layout=True)
    return layout if _contenders(operator, shared, problem, context) else None


def _contenders(operator: Operator[P], plan: Plan, problem: P, context: Context) -> tuple[str, ...]:
    """Return the backends that race the engine's kernel, or else the plan's backend."""
    engine = context.engine
    if not (context.races and engine) or context.prefer:
        return ()
    if plan.engine_layout and operator.engine_is_unsound(problem, context):
        return ()
    if not plan.engine_layout and plan.backend in (ENGINE, engine.same_as):
        return ()  # the hook cannot take calls away from it
    baseline = engine.same_as if plan.engine_layout else plan.backend
    return tuple(
        name
        for name, backend in operator.backends.by_name.items()
        if name != baseline
        and (name == plan.backend or not backend.may_abort)
        and not operator.unable(name, problem, plan.layout, context)
    )


def _follow(
    operator: Operator[P], measurement: Measurement, default: str, problem: P, context: Context
) -> Plan:
    both = measurement.both_modes()
    layout, measured = both.layout, both.backends
    is_ours, mixed = layout in operator.layouts(problem), len(measured) > 1
    prepares = bool(context.engine and context.engine.weights.kind == "engine")
    shared = bool(context.engine and context.engine.weights.layout == layout) and (
        prepares
        or not is_ours
        or (measured != [ENGINE] and not operator.owns_layout)
        or (ENGINE in measured and (mixed or layout != PLAIN))
    )
    if not shared and (prepares or not is_ours):
        raise UnfitError(f"this weight cannot be laid out as {layout!r:.40}")
    if not shared and layout != PLAIN and ENGINE in measured:
        raise UnfitError("the engine cannot read a weight that we have shuffled")
    if mixed and not (shared or operator.owns_layout):
        raise UnfitError(f"the {operator.name} cannot change backends with the batch size")
    if TUNING in context.failed:
        raise UnfitError(context.failed[TUNING])
    if context.engine_layout not in (None, shared):
        raise UnfitError("the weight has been laid out for another plan")
    if context.prefer and measured != [context.prefer]:
        raise UnfitError(f"{context.prefer} is asked for by name")
    backends = backends_to_run(both, default, context.engine, shared=shared)
    for backend in dict.fromkeys(backends):
        if backend != ENGINE and (reason := operator.unable(backend, problem, layout, context)):
            raise UnfitError(f"it needs {backend}: {reason}")

    steps = []
    for backend, step in zip(backends, both.steps, strict=True):
        kind = operator.search.launch_types.get(backend) if backend == step.backend else None
        launch = read_launch(kind, step.launch) if kind and step.launch else None
        if launch and not operator.search.fits(launch, step.tokens, problem):
            raise UnfitError(f"{launch} does not fit M={step.tokens}")
        steps.append(Step(step.tokens, backend, launch))
    primary = primary_backend(backends)
    passed_over = tuple(
        (name, operator.unable(name, problem, layout, context) or _NOT_FASTER)
        for name in takewhile(primary.__ne__, operator.order(problem))
    )

    def fits(launch: object, tokens: int) -> bool:
        return operator.search.fits(launch, tokens, problem)

    bare = Plan(primary, passed_over, layout, tuned=True, engine_layout=shared)
    captured, eager = steps[: len(measurement.steps)], steps[len(measurement.steps) :]
    plan = replace(bare, steps=extended(captured, fits))
    plan = replace(plan, notes=(_tuning_note(plan, measurement),))
    plan = operator.complete(plan, problem, context, forced=True)
    if not eager or eager == captured:
        return plan
    own = replace(bare, steps=extended(eager, fits))
    note = f"in eager calls, {_tuning_note(own, measurement.in_mode(eager=True))}"
    own = operator.complete(own, problem, context, forced=True)
    return replace(plan, notes=(*plan.notes, note)).with_eager(own)


def _tuning_note(plan: Plan, measurement: Measurement) -> str:
    runs, spans = primary_backend(plan.backends), plan.spans(measurement.steps[-1].tokens)
    if len(plan.backends) > 1:
        runs = ", ".join(
            f"{backend} at M={batch_sizes(m for m, step in spans if step.backend == backend)}"
            for backend in dict.fromkeys(step.backend for _, step in spans)
        )
    if plan.backends != set(measurement.backends):
        return f"from the tuning file: {runs}"
    return f"from the tuning file: {runs}, {measurement.speedup:.2f}x the default when timed"
