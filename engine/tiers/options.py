"""Which tiers an engine has. It imports no torch, so the gateway can make one."""

from dataclasses import dataclass, field

from kvgate.engine.scheduling.plan import BLOCK_TOKENS


@dataclass(frozen=True, slots=True)
class TierOptions:
    """Raises ValueError for a bad value."""

    host_tokens: int
    keeps_prefixes: bool = True  # False where every cache scope is one request's own, so the tier is only for swaps
    shared_url: str | None = field(default=None, repr=False)  # a secret
    shared_lifetime_s: int = 3600

    def __post_init__(self) -> None:
        for name, least in (("host_tokens", BLOCK_TOKENS), ("shared_lifetime_s", 1)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        if self.shared_url is not None and not self.keeps_prefixes:
            raise ValueError("a shared tier holds only prefixes, so it needs prefix sharing")
