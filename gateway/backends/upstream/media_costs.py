"""What an image or another media part is forecast to cost on an upstream, learned from the server's own counts."""

from collections import Counter
from collections.abc import Callable, Sequence

from kvgate.gateway.prompts.parts import Part
from kvgate.gateway.sessions.table import TenantTable

_MAX_ENTRIES = 10_000
_LIFETIME_S = 3600.0
_NEW_WEIGHT = 0.5
_MOST_TOKENS = 1 << 17  # for one part, whatever a server says
_TEXT_ERROR = 0.02  # of the gateway's count of the text, as far as it may be mistaken for the media


class MediaCosts:
    """The forecasts of one backend. Each tenant has its own, so that odd images mislead only whoever sent them."""

    def __init__(self, image_tokens: int, clock: Callable[[], float]) -> None:
        self._image_tokens = image_tokens
        self._clock = clock
        self._learned = TenantTable[float](_MAX_ENTRIES, _LIFETIME_S)

    def forecast(self, tenant: str, media: Part) -> int:
        """Any thread may call it."""
        return round(self._learned.get(tenant, _kind(media), self._clock()) or self._image_tokens)

    def learn(self, tenant: str, media: Sequence[Part], text_tokens: int, prompt_tokens: int) -> None:
        """`prompt_tokens` is the server's count. The parts share the excess in the proportions of their forecasts."""
        if (excess := prompt_tokens - text_tokens) < max(len(media), _TEXT_ERROR * text_tokens):
            return
        now_s, counts = self._clock(), Counter(map(_kind, media))
        known = {kind: self._learned.get(tenant, kind, now_s) for kind in counts}
        ratio = excess / sum([count * (known[kind] or self._image_tokens) for kind, count in counts.items()])
        for kind, before in known.items():
            tokens = before * (1 + _NEW_WEIGHT * (ratio - 1)) if before else self._image_tokens * ratio
            self._learned.put(tenant, kind, min(max(tokens, 1.0), _MOST_TOKENS), now_s)


def _kind(media: Part) -> int:
    return hash((media["type"], media[media["type"]].get("detail") == "low"))
