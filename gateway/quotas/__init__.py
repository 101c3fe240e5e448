"""Where tenants' spending is kept."""

from kvgate.gateway.quotas.daily import StateError
from kvgate.gateway.quotas.lane import LaneQuotas
from kvgate.gateway.quotas.local import LocalQuotaStore
from kvgate.gateway.quotas.store import QuotaExceededError, QuotaStore, Reservation
from kvgate.policies.quotas import tokens_to_reserve

__all__ = [
    "LaneQuotas",
    "LocalQuotaStore",
    "QuotaExceededError",
    "QuotaStore",
    "Reservation",
    "StateError",
    "tokens_to_reserve",
]
