"""Why traffic that was not made for a contract is rejected by it. Attainment leaves those requests out."""

from collections.abc import Iterable, Iterator

from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.lab.results.summary import Summary
from kvgate.lab.traffic.arrival import DEFAULT_TENANT, Arrival
from kvgate.policies.contract.diagnostics import quote
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Reason

_OF_A_TENANT = (
    Reason.INVALID_API_KEY,
    Reason.UNKNOWN_TENANT,
    Reason.CLASS_NOT_ALLOWED,
    Reason.EXCEEDS_TENANT_LIMIT,
    Reason.QUOTA_EXCEEDED,
)


def misfit_notes(contract: Contract, arrivals: Iterable[Arrival], summary: Summary) -> Iterator[str]:
    classes = contract.traffic_classes
    if count := summary.total.refusals.get(Reason.UNKNOWN_CLASS):
        named = (arrival.traffic_class for arrival in arrivals)
        if first := next((name for name in named if name and name not in classes), None):
            yield f"{count:,} requests name a class such as {quote(first)}, and the contract has {', '.join(classes)}"
    unnamed = None if DEFAULT_TENANT in contract.tenants else summary.tenants.get(DEFAULT_TENANT)
    if unnamed and any(reason in unnamed.refusals for reason in _OF_A_TENANT):
        yield (
            f"traffic that names no tenant is all from one, `{DEFAULT_TENANT}`, which had "
            f"{unnamed.outcomes[Outcome.REJECTED]:,} of {unnamed.requests:,} requests rejected; name tenants in the "
            f"traffic, or list `{DEFAULT_TENANT}` in the contract"
        )
