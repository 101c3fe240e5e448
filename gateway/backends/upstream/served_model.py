"""Notices when a replica serves another model than it did. Not every server minds which one a request names."""

from collections.abc import Mapping

from kvgate.gateway.backends.upstream.wire.failure import Fault, UpstreamError


class ServedModel:
    def __init__(self, wanted: str, names: dict[str, str], origin: str) -> None:
        """`names` has the first that was seen at each origin. The addresses of a DNS name have one origin."""
        self._wanted = wanted
        self._names = names
        self._origin = origin
        self._name: str | None = None
        self._weights: dict[str, str] = {}
        self._has_other_weights = False

    def recognize(self, name: str | None, weights: Mapping[str, str]) -> None:
        """Raises UpstreamError. What the server leaves unsaid is taken to be as it was."""
        if name is not None and name not in (first := self._names.setdefault(self._origin, name), self._wanted):
            raise _other_model(f"{name!r} in place of {first!r}. If that is meant, restart the gateway")
        if name not in (None, self._name):  # it has been given the right model, so the wrong one's weights do not bind
            self._name, self._weights = name, {}
        for fact, value in weights.items():
            if (first := self._weights.setdefault(fact, value)) != value:
                self._has_other_weights = True
                raise _other_model(f"its {fact} is {value!r}, and was {first!r}. If that is meant, reload (SIGHUP)")

    def accept_other_weights(self) -> bool:
        """Whether it had any."""
        had_other, self._has_other_weights = self._has_other_weights, False
        if had_other:
            self._weights.clear()
        return had_other


def _other_model(detail: str) -> UpstreamError:
    error = UpstreamError(Fault.UNFIT, "it serves another model", detail)
    error.hide("")
    return error
