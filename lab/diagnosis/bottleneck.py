"""Bottleneck analysis of the evidence, with the contract keys that would relieve it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from kvgate.gateway.telemetry.outcome import Outcome, Stage
from kvgate.lab.diagnosis.evidence import NO_CLASS, Evidence, RequestStats
from kvgate.lab.diagnosis.findings import Diagnosis, Remedy
from kvgate.lab.diagnosis.rejections import diagnose_rejections, rejection_facts
from kvgate.lab.results.text import percent
from kvgate.policies.decisions import Decision

_SIGNIFICANT_MISSES = 5
_TOLERATED_SHARE = 0.05  # of rejections, since some caller is always getting something wrong

_MEANINGS = {
    Stage.ADMISSION: "A limit on waiting or on size turns requests away, or cuts them.",
    Stage.PREFILL: "Prompts take too long to read, so requests are late or turned away.",
    Stage.DECODE: "Replies come too slowly, or leave no room for more.",
    Stage.KV: "The KV pool, or a ceiling on it, is full.",
    Stage.BACKEND: "A backend is down or failing.",
}
_SESSIONS_FULL = "The backend has no room for more sessions, so new ones are turned away."
_QUEUED_INSIDE = "Observed requests queue in the backend, for prefill or for a slot, so first tokens come late."
_STORE_DOWN = "Redis is down, so gateways share no quotas or load."
_STORE_CHANGES = (
    Remedy("state.redis.url", "check it, and the server that it names"),
    Remedy("state.on_outage", "local serves meanwhile on each gateway's own counts, and refuse does not"),
)


def diagnose(evidence: Evidence) -> Diagnosis:
    """An outage comes first, since all else may follow from it. Then whichever cost more: misses or rejections."""
    missing = {name: stats for name, stats in evidence.classes.items() if stats.misses_slo or stats.breaks_sessions}
    misses, rejections = _diagnose_misses(missing, evidence), diagnose_rejections(evidence)
    has_more_misses = sum(stats.missed for stats in missing.values()) > evidence.total.rejected
    found = [_diagnose_outage(missing, evidence), *((misses, rejections) if has_more_misses else (rejections, misses))]
    first, *others = [each for each in found if each] or [Diagnosis(None, _all_clear(evidence), [], [])]
    also = [f"Also: {each.summary}" for each in others if each.summary != first.summary]
    context = [*_sessions(evidence), *_observed(evidence), *evidence.now, *rejection_facts(evidence)]
    return replace(first, evidence=[*first.evidence, *also, *evidence.warnings, *context])


def _all_clear(evidence: Evidence) -> str:
    total = evidence.total
    if not total.offered:
        return "No request has tested the promise."
    served = f"{total.offered - total.missed:,} of {total.offered:,} requests were served whole and within budget"
    caveats = list(evidence.warnings)
    if total.rejected > _TOLERATED_SHARE * (total.offered + total.rejected):
        caveats.append(f"Another {total.rejected:,} were rejected.")
    if shed := sum(stats.would[Decision.REFUSE] for stats in evidence.classes.values()):
        caveats.append(f"Enforcing would have refused {shed:,}.")
    return " ".join([f"No bottleneck: {served}.", *caveats]) if caveats else f"All is well: {served}."


def _diagnose_outage(missing: Mapping[str, RequestStats], evidence: Evidence) -> Diagnosis | None:
    facts = [f"Backend {name} is {state}." for name, state in evidence.down.items()]
    if evidence.store_failure:
        facts.append(f"Redis is down ({evidence.store_failure}).")
    if evidence.down:
        worst_class = max(missing, key=lambda name: missing[name].missed, default="NAME")
        changes = list(_remedies(Stage.BACKEND, worst_class, evidence))
        return Diagnosis(Stage.BACKEND.value, _MEANINGS[Stage.BACKEND], facts, changes)
    return Diagnosis("store", _STORE_DOWN, facts, list(_STORE_CHANGES)) if facts else None


def _diagnose_misses(missing: Mapping[str, RequestStats], evidence: Evidence) -> Diagnosis | None:
    if not missing:
        return None
    facts = []
    stages = sum((stats.missed_in for stats in missing.values()), Counter[Stage]())
    outcomes = sum((stats.outcomes for stats in missing.values()), Counter[Outcome]())
    stage, missed = max(Stage, key=lambda each: stages[each]), sum(stats.missed for stats in missing.values())
    worst_class = max(missing, key=lambda name: missing[name].missed_in[stage])
    kinds = (Outcome.REFUSED, Outcome.LATE, Outcome.REDUCED, Outcome.BATCH_LANE, Outcome.FAILED)
    if short := [name for name, stats in missing.items() if stats.misses_slo]:
        facts.append(f"Classes under 95% within budget: {', '.join(short)}.")
    if breaking := [name for name, stats in missing.items() if stats.breaks_sessions]:
        facts.append(f"Classes in which over 5% of sessions broke midway: {', '.join(breaking)}.")
    if missed:  # a session can also break on a turn that is rejected for its size
        facts += [
            "Their misses: " + ", ".join(f"{outcomes[kind]:,} {kind}" for kind in kinds if outcomes[kind]) + ".",
            "Charged to: " + ", ".join(f"{name} {count:,}" for name, count in stages.most_common()) + ".",
        ]
    if missed < _SIGNIFICANT_MISSES:
        facts.append("That is too few to be sure of a pattern.")
    meaning, changes = _MEANINGS[stage], list(_remedies(stage, worst_class, evidence))
    if 2 * sum(stats.sessions.refused for stats in missing.values()) > missed:
        meaning, changes = _SESSIONS_FULL, list(_room_for_sessions(worst_class, evidence))
    total = evidence.total
    would_shed = sum(stats.would[each] for stats in missing.values() for each in (Decision.REFUSE, Decision.ROUTE))
    if would_shed:
        meaning = _QUEUED_INSIDE if stage is Stage.PREFILL else meaning
        enforce = "set it to enforce, to shed the excess so that the rest is on time; `kvgate diff` shows whose"
        changes.insert(0, Remedy(f"traffic_classes.{worst_class}.mode", enforce))
    # Admission turns a flood away. Requests that start and then run slowly would do so for any tenant.
    is_slow = stage in (Stage.PREFILL, Stage.DECODE) and 2 * outcomes[Outcome.LATE] > missed and not would_shed
    if stage is not Stage.BACKEND and not is_slow and (tenant := evidence.dominant_tenant):
        unserved = would_shed or total.missed
        is_flood, fact = _weigh_tenant(tenant, evidence.tenants, 1 - unserved / max(total.offered, 1))
        facts.append(fact)
        if is_flood:
            summary = f"Tenant {tenant!r} sends most of the load. {meaning}"
            quota = Remedy(f"tenants.{tenant}.quotas.tokens_per_minute", "set or lower it, to cap this tenant alone")
            weight = Remedy(f"tenants.{tenant}.weight", "lower it, if the other tenants are the ones that miss")
            return Diagnosis("tenant", summary, facts, [quota, weight, changes[0]], tenant)
    return Diagnosis(stage.value, meaning, facts, changes)


def _sessions(evidence: Evidence) -> Iterator[str]:
    for name, stats in evidence.classes.items():
        if any(sessions := stats.sessions):
            begun, refused, broken = sessions
            yield (
                f"Sessions of {name}: {broken:,} of {begun:,} broke midway. {refused:,} first turns got sessions_full; "
                "other refusals are not counted here."
            )


def _observed(evidence: Evidence) -> Iterator[str]:
    for name, stats in evidence.classes.items():
        if not stats.would:
            continue
        would = ", ".join(f"{each} {stats.would[each]:,}" for each in Decision if stats.would[each])
        yield f"Class {name} is only observed. Of {stats.would.total():,} requests, enforcing would {would}."
        requests, ratio, within_2x = stats.forecast
        if ratio is not None:
            yield (
                f"The TTFT of {name} was {ratio:,.2f} times its forecast at the median, and within a factor of two "
                f"for {percent(within_2x)} of {requests:,} requests."
            )


def _weigh_tenant(name: str, tenants: Mapping[str, RequestStats], served_share: float) -> tuple[bool, str]:
    """Whether the largest tenant is the cause, and the grounds. Some tenant is the largest in any overload."""
    own, others = tenants[name], [stats for other, stats in tenants.items() if other != name]
    next_share = max((stats.work_share for stats in others), default=0.0)
    offered, missed = sum(stats.offered for stats in others), sum(stats.missed for stats in others)
    fact = f"{name!r} asked for {own.work_share:.0%} of the work"
    if offered < _SIGNIFICANT_MISSES:
        return False, f"{fact}. Hardly anyone else calls, so this is plain overload."
    if 1 - own.work_share > served_share:
        return False, f"{fact}, but the others alone ask for more than is served, so this is plain overload."
    return True, (
        f"{fact}, and the next tenant for {next_share:.0%}. It missed {own.missed:,} of {own.offered:,}, and the "
        f"others {missed:,} of {offered:,}."
    )


def _room_for_sessions(worst_class: str, evidence: Evidence) -> Iterator[Remedy]:
    backend = next(iter(evidence.backends), "NAME")
    yield Remedy(f"backends.{backend}", "add a replica: in engine.replicas, or in upstream.urls")
    yield _route_excess(worst_class)


def _route_excess(traffic_class: str) -> Remedy:
    route = "with queue_policy delay_or_route, send the excess to another backend or `batch`"
    return Remedy(f"traffic_classes.{traffic_class}.route_to", route)


def _remedies(stage: Stage, worst_class: str, evidence: Evidence) -> Iterator[Remedy]:
    """A size limit is that of the class which brings the most tokens, where the source tells."""

    def heaviest(tokens: Callable[[RequestStats], int]) -> str:
        classes = evidence.classes
        return "traffic_classes." + max(classes, key=lambda name: (tokens(classes[name]), name == worst_class))

    own, backend = f"traffic_classes.{worst_class}", next(iter([*evidence.down, *evidence.backends]), "NAME")
    match stage:
        case Stage.ADMISSION:
            stats = evidence.classes[worst_class]
            if 2 * stats.outcomes[Outcome.REDUCED] > stats.missed:
                yield Remedy(f"{own}.max_prompt_tokens", "raise it, so that fewer prompts are cut")
                return
            yield Remedy(f"{own}.queue_policy", "if it is refuse or route, let requests wait: delay or delay_or_route")
            yield Remedy(f"{own}.max_queue_ms", "set or raise it, if late is better than refused")
        case Stage.PREFILL:
            lower = "lower it, so that prompts take less time; `kvgate validate --profile` gives the largest that fits"
            yield Remedy(f"{heaviest(lambda stats: stats.prompt_tokens)}.max_prompt_tokens", lower)
            yield Remedy(f"{own}.p95_ttft_ms", "raise it, if callers can wait longer")
        case Stage.DECODE:
            yield Remedy(f"{own}.p95_tpot_ms", "raise it, so that more replies may share a step")
            shorten = "set it, or lower max_output_tokens, so that replies end sooner under load"
            yield Remedy(f"{heaviest(lambda stats: stats.generated_tokens)}.reduce.output", shorten)
        case Stage.KV:
            if backend in evidence.upstreams:
                yield Remedy(f"backends.{backend}.upstream.urls", "add a replica, or give each a larger pool")
            else:
                larger = "raise it, if there is memory, and restart; an upstream's pool is set on its own servers"
                yield Remedy(f"backends.{backend}.engine.kv_cache.tokens", larger)
            ceiling = "set it, to keep room for other classes; raise it, if this class is held by its own"
            yield Remedy(f"{heaviest(lambda stats: stats.prompt_tokens)}.max_kv_percent", ceiling)
        case Stage.BACKEND:
            yield Remedy(f"backends.{backend}", "the server's own log has the cause")
    if worst_class != NO_CLASS:
        yield _route_excess(worst_class)
