"""Rejections, which attainment leaves out: who is mostly rejected, for what reason, and by which key."""

from collections import Counter
from collections.abc import Iterator, Mapping

from kvgate.gateway.errors import STATUS_OF_REASON
from kvgate.lab.diagnosis.evidence import NO_CLASS, Evidence, RequestStats
from kvgate.lab.diagnosis.findings import Diagnosis, Remedy
from kvgate.policies.decisions import Reason

LEAST_REJECTED = 3  # of one class or tenant
_LISTED = 5

# Neither a status nor a log counts rules, so each reason stands for its usual key. A plan may set a tenant's.
_KEYS_BY_REASON: Mapping[str, tuple[str, str]] = {
    Reason.UNKNOWN_CLASS: ("traffic_classes", "add the class that callers name, or have them name one that exists"),
    Reason.PROMPT_EXCEEDS_CLASS_BUDGET: ("{cls}.max_prompt_tokens", "raise it, or set reduce.prompt to cut prompts"),
    Reason.OUTPUT_EXCEEDS_CLASS_BUDGET: ("{cls}.max_output_tokens", "raise it, or have callers lower max_tokens"),
    Reason.EXCEEDS_TENANT_LIMIT: ("{tenant}.quotas", "raise the limit, here or in its plan, that a request exceeds"),
    Reason.EXCEEDS_MODEL_CONTEXT: ("{cls}.reduce.prompt", "set it, to cut prompts to the model's window"),
    Reason.EXCEEDS_KV_CAPACITY: ("{cls}.reduce.prompt", "set it, or enlarge the KV pool"),
    Reason.DEADLINE_UNREACHABLE: ("", "Callers send deadlines that even an idle backend cannot meet."),
    Reason.MISSING_TENANT: ("guards.reject_without_tenant_id", "turn it off, or have callers send X-Tenant-Id"),
    Reason.INVALID_API_KEY: ("tenants.NAME.api_keys", "check that the keys which callers send are listed and current"),
    Reason.UNKNOWN_TENANT: ("tenants", 'list the tenant, or add "*" for any other'),
    Reason.CLASS_NOT_ALLOWED: ("{tenant}.classes", "add the class, here or in its plan"),
    Reason.MODEL_NOT_ALLOWED: ("{tenant}.backends", "add the backend or the adapter, here or in its plan"),
    Reason.UNKNOWN_MODEL: ("backends.NAME.model_names", "add the `model` that callers send"),
    Reason.QUOTA_EXCEEDED: ("{tenant}.quotas", "raise the quota, here or in its plan, unless it is meant to bind"),
    Reason.HOST_NOT_ALLOWED: ("allowed_hosts", "add the host name that callers use"),
    Reason.ORIGIN_NOT_ALLOWED: ("cors.origins", "add the origin of the page that calls"),
}
_NO_KEY = ("", "No key of the contract cures that. The reply to each request says what is wrong with it.")


def diagnose_rejections(evidence: Evidence) -> Diagnosis | None:
    """None unless most requests are rejected: of all, or of one class or tenant."""
    total = evidence.total
    tenants, classes = _mostly_rejected(evidence.tenants), _mostly_rejected(evidence.classes)
    groups = [(f"Tenant {name!r}", stats) for name, stats in tenants.items()]
    groups += [(f"Class {name}", stats) for name, stats in classes.items()]
    if not (groups or total.is_mostly_rejected):
        return None
    subject, worst = ("The service", total) if total.is_mostly_rejected else groups[0]
    reason = next((name for name, _ in worst.rejected_for.most_common(1)), "")
    is_one_tenant = bool(tenants) and not total.is_mostly_rejected
    tenant = next(iter(tenants)) if is_one_tenant else _most_rejected(evidence.tenants, reason)
    key, how = _KEYS_BY_REASON.get(reason, _NO_KEY)
    in_class = _most_rejected(evidence.classes, reason)
    key = key.format(cls=f"traffic_classes.{in_class or 'NAME'}", tenant=f"tenants.{tenant or 'NAME'}")
    summary = _told(subject, worst, 1).removesuffix(".") + (f", by {key}." if key else ".")
    if tenant and not is_one_tenant:
        summary += f" {evidence.tenants[tenant].rejected_for[reason]:,} of those came from tenant {tenant!r}."
    facts = [_told(who, stats, _LISTED) for who, stats in groups[:_LISTED]]
    if len(groups) > _LISTED:
        facts.append(f"{len(groups) - _LISTED:,} more tenants or classes are mostly rejected, which --json lists.")
    if rule := evidence.rules.get((tenant, reason)):
        facts.append(f"The latest such rejection was by {rule}.")
    if not key and reason:
        facts.append(how)
    return Diagnosis("rejections", summary, facts, [Remedy(key, how)] if key else [], tenant)


def rejection_facts(evidence: Evidence) -> Iterator[str]:
    if (total := evidence.total).rejected:
        counts = Counter({name: stats.rejected for name, stats in evidence.tenants.items()})
        most = "".join(f" {count:,} of them came from {name!r}." for name, count in counts.most_common(1) if count)
        yield f"Attainment leaves out {total.rejected:,} rejected requests{_reasons(total, _LISTED)}.{most}"


def _mostly_rejected(by_name: Mapping[str, RequestStats]) -> dict[str, RequestStats]:
    ranked = sorted(by_name.items(), key=lambda item: (-item[1].rejected, item[0]))
    return {n: s for n, s in ranked if n != NO_CLASS and s.is_mostly_rejected and s.rejected >= LEAST_REJECTED}


def _most_rejected(by_name: Mapping[str, RequestStats], reason: str) -> str | None:
    counts = +Counter({name: by_name[name].rejected_for[reason] for name in sorted(by_name) if name != NO_CLASS})
    return next((name for name, _ in counts.most_common(1)), None)


def _told(subject: str, stats: RequestStats, most: int) -> str:
    asked = stats.rejected + stats.offered
    return f"{subject} had {stats.rejected:,} of {asked:,} requests rejected{_reasons(stats, most)}."


def _reasons(stats: RequestStats, most: int) -> str:
    statuses: Mapping[str, int] = {reason.value: status for reason, status in STATUS_OF_REASON.items()}
    counted = [
        f"{count:,} for {reason}" + (f" ({statuses[reason]})" if reason in statuses else "")
        for reason, count in stats.rejected_for.most_common(most)
    ]
    return f": {', '.join(counted)}" if counted else ""
