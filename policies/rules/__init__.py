"""Every rule that does not depend on load: a request goes in, and an Order or a refusal comes out."""

from kvgate.policies.rules.fitting import oversized_limits
from kvgate.policies.rules.ordering import Rules

__all__ = ["Rules", "oversized_limits"]
