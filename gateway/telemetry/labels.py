"""Label values of bounded cardinality, so that what callers send cannot multiply a metric's series."""

from bisect import bisect_left
from collections.abc import Iterable

from kvgate.policies.contract.model import OTHER_TENANTS, Contract

OTHER = "other"
_LARGEST_SIZES = (256, 1024, 4096, 16384)
_SIZE_LABELS = ("0-256", "257-1024", "1025-4096", "4097-16384", "16385+")


class TenantLabels:
    """The tenants that are labelled by name: listed ones, then the first seen, up to a cap. The rest are `other`."""

    def __init__(self, contract: Contract, seen: Iterable[str] = ()) -> None:
        self.named = dict.fromkeys(label for label in seen if label != OTHER)
        self.reload(contract)

    def reload(self, contract: Contract) -> None:
        self._cap = contract.observability.max_tenant_labels
        names = dict.fromkeys(name for name in (*contract.tenants, *self.named) if name != OTHER_TENANTS)
        self.named = dict.fromkeys(list(names)[: self._cap])

    def label(self, tenant: str) -> str:
        if tenant not in self.named:
            if len(self.named) >= self._cap:
                return OTHER
            self.named[tenant] = None
        return tenant


def prompt_size(tokens: int) -> str:
    return _SIZE_LABELS[bisect_left(_LARGEST_SIZES, tokens)]
