"""Bottleneck analysis of the evidence, with the contract keys that would relieve it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvgate.gateway.telemetry.outcome import Outcome, Stage
from kvgate.lab.diagnosis.evidence import NO_CLASS, Evidence, RequestStats

_SIGNIFICANT_MISSES = 5
_FLOOD_SHARE = 2 / 3  # of all that was offered
_FLOOD_OVER_NEXT = 3  # times the next tenant's

_MEANINGS = {
    Stage.ADMISSION: "A limit on waiting or on size turns requests away, or cuts them.",
    Stage.PREFILL: "Prompts take too long to read, so requests are late or turned away.",
    Stage.DECODE: "Replies come too slowly, or leave no room for more.",
    Stage.KV: "The KV pool, or a ceiling on it, is full.",
    Stage.BACKEND: "A backend is down or failing.",
}
_SESSIONS_FULL = "The backend has no room for more sessions, so new ones are turned away."


class Suggestion(NamedTuple):
    """A contract key, and how to change it."""

    key: str
    how: str


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The bottleneck, the facts that point to it, and the suggested changes."""

    bottleneck: str | None  # a Stage or "tenant"; None if all is well
    summary: str
    evidence: list[str]
    changes: list[Suggestion]  # the likeliest first
    tenant: str | None = None


def diagnose(evidence: Evidence) -> Diagnosis:
    missing = {name: stats for name, stats in evidence.classes.items() if stats.misses_slo or stats.breaks_sessions}
    facts = [f"Backend {name} is {state}." for name, state in evidence.down.items()]
    context = [*_sessions(evidence), *evidence.now, *_rejections(evidence)]
    if evidence.down:  # whatever else is missed may follow from that
        worst_class = max(missing, key=lambda name: missing[name].missed, default="NAME")
        changes = list(_suggestions(Stage.BACKEND, worst_class, evidence))
        return Diagnosis(Stage.BACKEND.value, _MEANINGS[Stage.BACKEND], [*facts, *context], changes)
    if not missing:
        offered = sum(stats.offered for stats in evidence.classes.values())
        kept = offered - sum(stats.missed for stats in evidence.classes.values())
        summary = f"All is well: {kept:,} of {offered:,} requests were served whole and within budget."
        return Diagnosis(None, summary if offered else "No request has tested the promise.", context, [])

    stages = sum((stats.missed_in for stats in missing.values()), Counter[Stage]())
    outcomes = sum((stats.outcomes for stats in missing.values()), Counter[Outcome]())
    stage, missed = max(Stage, key=lambda each: stages[each]), sum(stats.missed for stats in missing.values())
    worst_class = max(missing, key=lambda name: missing[name].missed_in[stage])
    kinds = (Outcome.REFUSED, Outcome.LATE, Outcome.REDUCED, Outcome.BATCH_LANE, Outcome.FAILED)
    if short := [name for name, stats in missing.items() if stats.misses_slo]:
        facts.append(f"Classes under 95% within budget: {', '.join(short)}.")
    if breaking := [name for name, stats in missing.items() if stats.breaks_sessions]:
        facts.append(f"Classes in which over 5% of sessions broke midway: {', '.join(breaking)}.")
    facts += [
        "Their misses: " + ", ".join(f"{outcomes[kind]:,} {kind}" for kind in kinds if outcomes[kind]) + ".",
        "Charged to: " + ", ".join(f"{name} {count:,}" for name, count in stages.most_common()) + ".",
    ]
    if missed < _SIGNIFICANT_MISSES:
        facts.append("That is too few to be sure of a pattern.")
    meaning, changes = _MEANINGS[stage], list(_suggestions(stage, worst_class, evidence))
    if 2 * sum(stats.sessions.refused for stats in missing.values()) > missed:
        meaning, changes = _SESSIONS_FULL, list(_room_for_sessions(worst_class, evidence))
    # Admission turns a flood away. Requests that start and then run slowly would do so for any tenant.
    is_slow = stage in (Stage.PREFILL, Stage.DECODE) and 2 * outcomes[Outcome.LATE] > missed
    if stage is not Stage.BACKEND and not is_slow and (noisy := _noisy_tenant(evidence)):
        tenant, fact = noisy
        summary = f"Tenant {tenant!r} sends most of the load. {meaning}"
        quota = Suggestion(f"tenants.{tenant}.quotas.tokens_per_minute", "set or lower it, to cap this tenant alone")
        weight = Suggestion(f"tenants.{tenant}.weight", "lower it, if the other tenants are the ones that miss")
        return Diagnosis("tenant", summary, [*facts, fact, *context], [quota, weight, changes[0]], tenant)
    return Diagnosis(stage.value, meaning, [*facts, *context], changes)


def _sessions(evidence: Evidence) -> Iterator[str]:
    for name, stats in evidence.classes.items():
        if any(sessions := stats.sessions):
            begun, refused, broken = sessions
            yield (
                f"Sessions of {name}: {broken:,} of {begun:,} broke midway. {refused:,} first turns got sessions_full; "
                "other refusals are not counted here."
            )


def _rejections(evidence: Evidence) -> Iterator[str]:
    counts = Counter({name: stats.outcomes[Outcome.REJECTED] for name, stats in evidence.tenants.items()})
    if total := max(counts.total(), sum(stats.outcomes[Outcome.REJECTED] for stats in evidence.classes.values())):
        most = "".join(f", {count:,} of them from {name!r}" for name, count in counts.most_common(1) if count)
        yield f"Not counted: {total:,} rejected for a quota or a fault of their own{most}."


def _noisy_tenant(evidence: Evidence) -> tuple[str, str] | None:
    measures: dict[str, Callable[[RequestStats], int]] = {
        "requests": lambda stats: stats.offered,
        "prompt tokens": lambda stats: stats.prompt_tokens,
    }
    for unit, measure in measures.items():
        sent = +Counter({name: measure(stats) for name, stats in evidence.tenants.items()})
        if len(sent) < 2:
            continue
        (name, most), (_, next_most) = sent.most_common(2)
        if name != evidence.pooled_tenant and most >= max(_FLOOD_SHARE * sent.total(), _FLOOD_OVER_NEXT * next_most):
            own = evidence.tenants[name]
            others = [stats for other, stats in evidence.tenants.items() if other != name]
            return name, (
                f"{name!r} sent {most / sent.total():.0%} of the {unit}, {most / next_most:,.0f} times the next "
                f"tenant's. It missed {own.missed:,} of {own.offered:,}, and the others "
                f"{sum(stats.missed for stats in others):,} of {sum(stats.offered for stats in others):,}."
            )
    return None


def _room_for_sessions(worst_class: str, evidence: Evidence) -> Iterator[Suggestion]:
    backend = next(iter(evidence.backends), "NAME")
    yield Suggestion(f"backends.{backend}", "add a replica: in engine.replicas, or in upstream.urls")
    yield _route_excess(worst_class)


def _route_excess(traffic_class: str) -> Suggestion:
    route = "with queue_policy delay_or_route, send the excess to another backend or `batch`"
    return Suggestion(f"traffic_classes.{traffic_class}.route_to", route)


def _suggestions(stage: Stage, worst_class: str, evidence: Evidence) -> Iterator[Suggestion]:
    """A size limit is that of the class which brings the most tokens, where the source tells."""

    def heaviest(tokens: Callable[[RequestStats], int]) -> str:
        classes = evidence.classes
        return "traffic_classes." + max(classes, key=lambda name: (tokens(classes[name]), name == worst_class))

    own, backend = f"traffic_classes.{worst_class}", next(iter([*evidence.down, *evidence.backends]), "NAME")
    match stage:
        case Stage.ADMISSION:
            stats = evidence.classes[worst_class]
            if 2 * stats.outcomes[Outcome.REDUCED] > stats.missed:
                yield Suggestion(f"{own}.max_prompt_tokens", "raise it, so that fewer prompts are cut")
                return
            yield Suggestion(
                f"{own}.queue_policy", "if it is refuse or route, let requests wait: delay or delay_or_route"
            )
            yield Suggestion(f"{own}.max_queue_ms", "set or raise it, if late is better than refused")
        case Stage.PREFILL:
            lower = "lower it, so that prompts take less time; `kvgate validate --profile` gives the largest that fits"
            yield Suggestion(f"{heaviest(lambda stats: stats.prompt_tokens)}.max_prompt_tokens", lower)
            yield Suggestion(f"{own}.p95_ttft_ms", "raise it, if callers can wait longer")
        case Stage.DECODE:
            yield Suggestion(f"{own}.p95_tpot_ms", "raise it, so that more replies may share a step")
            shorten = "set it, or lower max_output_tokens, so that replies end sooner under load"
            yield Suggestion(f"{heaviest(lambda stats: stats.generated_tokens)}.reduce.output", shorten)
        case Stage.KV:
            if backend in evidence.upstreams:
                yield Suggestion(f"backends.{backend}.upstream.urls", "add a replica, or give each a larger pool")
            else:
                larger = "raise it, if there is memory, and restart; an upstream's pool is set on its own servers"
                yield Suggestion(f"backends.{backend}.engine.kv_cache.tokens", larger)
            ceiling = "set it, to keep room for other classes; raise it, if this class is held by its own"
            yield Suggestion(f"{heaviest(lambda stats: stats.prompt_tokens)}.max_kv_percent", ceiling)
        case Stage.BACKEND:
            yield Suggestion(f"backends.{backend}", "the server's own log has the cause")
    if worst_class != NO_CLASS:
        yield _route_excess(worst_class)
