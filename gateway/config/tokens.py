"""JSON Web Tokens: an issuer's public keys, kept fresh, and the tokens that they have verified.

No message here quotes a token, or an error of PyJWT's, which might.
"""

import asyncio
import json
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha256
from math import inf
from typing import Any, NamedTuple

import aiohttp
import jwt

from kvgate.gateway.limits import Limits
from kvgate.policies.contract.model import JwtSpec
from kvgate.policies.decisions import Reason, RefusedError

# A symmetric one would let whoever can read the keys sign tokens.
ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
MAX_TOKEN_CHARS = 16 << 10
MAX_JWKS_BYTES = 1 << 20
MAX_JWKS_KEYS = 100
MAX_CACHED_TOKENS = 50_000
MIN_RSA_BITS = 2048
NOT_BEFORE_LEEWAY_S = 60  # the issuer's clock may be ahead; `exp` gets none

_MALFORMED = "is not a JSON Web Token"
_FAULTS: Mapping[type[Exception], tuple[str, str]] = {
    jwt.ExpiredSignatureError: ("has expired", "identity"),
    jwt.ImmatureSignatureError: ("is not valid yet, by its `nbf`", "identity"),
    jwt.InvalidIssuerError: ("is from another issuer", "jwt.issuer"),
    jwt.InvalidAudienceError: ("is for another audience", "jwt.audience"),
    jwt.MissingRequiredClaimError: ("lacks one of the claims `exp`, `iss` and `aud`", "identity"),
}

log = logging.getLogger(__name__)


class Claims(NamedTuple):
    """What a verified token says."""

    tenant: str
    plan: str | None
    expires_s: int  # Unix time


class KeySet:
    """The keys at one JWKS URL, as they were last fetched."""

    def __init__(self, url: str, limits: Limits, clock: Callable[[], float]) -> None:
        self.url = url
        self.keys: list[jwt.PyJWK] = []  # a new list only when they have changed
        self.last_failure: str | None = None  # of the last fetch
        self.retry_s = limits.jwks_retry_s
        self._limits = limits
        self._clock = clock
        self._published: object = None
        self._fetch: asyncio.Task[None] | None = None
        self._due_s = self._may_look_s = -inf

    async def refresh_if_due(self) -> None:
        if self._clock() >= self._due_s:
            await self._refresh()

    async def look_for_new_keys(self) -> None:
        """Anyone can cause this, so it fetches only now and then. It always waits for a fetch that is under way."""
        if self._fetch is None:
            if (now_s := self._clock()) < self._may_look_s:
                return
            self._may_look_s = now_s + self.retry_s
        await self._refresh()

    def close(self) -> None:
        if self._fetch:
            self._fetch.cancel()

    async def _refresh(self) -> None:
        self._fetch = self._fetch or asyncio.create_task(self._update())
        await asyncio.shield(self._fetch)  # other requests may be waiting for it too

    async def _update(self) -> None:
        try:
            published = await self._download()
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = str(error) or f"no answer in {self._limits.jwks_timeout_s:g} s"
            if self.last_failure is None:
                effect = "the keys last fetched stay in use" if self.keys else "no token can be verified"
                log.error("cannot fetch jwt.jwks, so %s: %s", effect, cause)
            self.last_failure, self._due_s = cause, self._clock() + self.retry_s
        else:
            if self.last_failure:
                log.info("jwt.jwks can be fetched again")
            self.last_failure, self._due_s = None, self._clock() + self._limits.jwks_refresh_s
            if published != self._published:
                self._published, self.keys = published, list(filter(None, map(_signing_key, published)))
                level = logging.INFO if self.keys else logging.ERROR
                log.log(level, "jwt.jwks has %d keys, of which %d can verify tokens", len(published), len(self.keys))
        finally:
            self._fetch = None

    async def _download(self) -> list[Any]:
        timeout, content = aiohttp.ClientTimeout(self._limits.jwks_timeout_s), bytearray()
        async with aiohttp.request("GET", self.url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                raise ValueError(f"it answered HTTP {response.status}")
            async for piece in response.content.iter_any():
                content += piece
                if len(content) > MAX_JWKS_BYTES:
                    raise ValueError(f"it is larger than {MAX_JWKS_BYTES} bytes")
        keys = None
        with suppress(ValueError, RecursionError, LookupError, TypeError):
            keys = json.loads(content)["keys"]
        if not isinstance(keys, list):
            raise ValueError("it is not JSON with a list of `keys`. Give the issuer's `jwks_uri`")
        if len(keys) > MAX_JWKS_KEYS:
            raise ValueError(f"it has over {MAX_JWKS_KEYS} keys")
        return keys


class TokenVerifier:
    """A verifier that remembers each token until it expires or the keys change, so most requests cost one lookup."""

    def __init__(self, spec: JwtSpec, key_set: KeySet) -> None:
        self.key_set = key_set
        self._spec = spec
        self._verified: OrderedDict[bytes, Claims] = OrderedDict()  # by digest, the longest unused first
        self._verified_by = key_set.keys

    async def verify(self, token: str | None) -> Claims:
        """Raises RefusedError. It waits only if no key that is known has signed the token."""
        if not token:
            message = "This service identifies tenants by JWT, and the request has none. Send `Authorization: Bearer`."
            raise RefusedError(Reason.INVALID_API_KEY, message, rule="identity")
        if len(token) > MAX_TOKEN_CHARS or not token.isascii():
            raise _refusal(f"{_MALFORMED} of at most {MAX_TOKEN_CHARS} characters")
        digest = sha256(token.encode()).digest()
        if (claims := self._cache().get(digest)) is None:
            claims = self._claims_in(await self._payload_of(token))
            self._cache()[digest] = claims
            if len(self._verified) > MAX_CACHED_TOKENS:
                self._verified.popitem(last=False)
        self._verified.move_to_end(digest)
        if claims.expires_s <= time.time():
            raise _refusal(*_FAULTS[jwt.ExpiredSignatureError])
        return claims

    def _cache(self) -> OrderedDict[bytes, Claims]:
        if self._verified_by is not self.key_set.keys:
            self._verified_by, self._verified = self.key_set.keys, OrderedDict()
        return self._verified

    async def _payload_of(self, token: str) -> dict[str, Any]:
        try:
            header = jwt.get_unverified_header(token)
        except jwt.PyJWTError:
            raise _refusal(_MALFORMED) from None
        if header.get("alg") not in ALGORITHMS:
            raise _refusal(f"is signed by none of the algorithms {', '.join(ALGORITHMS)}")
        key_set, key_id = self.key_set, header.get("kid")
        if (payload := self._decode(token, key_id)) is None:
            await key_set.look_for_new_keys()
            payload = self._decode(token, key_id)
        if payload is not None:
            return payload
        if key_set.last_failure and not self._keys_named(key_id):
            message = "The issuer's keys cannot be fetched, so the token cannot be verified. Retry in a few seconds."
            raise RefusedError(Reason.BACKEND_UNAVAILABLE, message, rule="jwt.jwks", retry_after_s=key_set.retry_s)
        raise _refusal("is not signed by any of the issuer's keys", "jwt.jwks")

    def _keys_named(self, key_id: str | None) -> list[jwt.PyJWK]:
        return [key for key in self.key_set.keys if key_id is None or key.key_id in (key_id, None)]

    def _decode(self, token: str, key_id: str | None) -> dict[str, Any] | None:
        """None if no key has signed it. Raises RefusedError for a token that is signed, and wrong."""
        for key in self._keys_named(key_id):
            try:
                return jwt.decode(
                    token,
                    key,
                    ALGORITHMS,
                    {"require": ["exp"], "verify_iat": False, "verify_sub": False, "verify_jti": False},
                    audience=self._spec.audience,
                    issuer=self._spec.issuer,
                    leeway=NOT_BEFORE_LEEWAY_S,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError, jwt.InvalidKeyError):
                continue
            except jwt.PyJWTError as error:
                raise _refusal(*_FAULTS.get(type(error), (_MALFORMED,))) from None
        return None

    def _claims_in(self, payload: dict[str, Any]) -> Claims:
        spec = self._spec
        if not (tenant := _text_of(payload, spec.tenant_claim, "jwt.tenant_claim")):
            raise _refusal(f"has no claim `{spec.tenant_claim}` to name its tenant", "jwt.tenant_claim")
        plan = spec.plan_claim and _text_of(payload, spec.plan_claim, "jwt.plan_claim")
        return Claims(tenant, plan, int(payload["exp"]))


def _signing_key(published: Any) -> jwt.PyJWK | None:
    """A set may also hold keys for encryption, or of kinds that are not accepted. One with `d` is no longer secret."""
    if not isinstance(published, dict) or published.get("use", "sig") != "sig" or "d" in published:
        return None
    try:
        key = jwt.PyJWK(published)
    except Exception:  # a member of the wrong type can fail anywhere in the library, and must not stop the gateway
        return None
    if key.algorithm_name not in ALGORITHMS or (key.key_type == "RSA" and key.key.key_size < MIN_RSA_BITS):
        return None
    return key


def _text_of(payload: dict[str, Any], claim: str, rule: str) -> str | None:
    """A claim's name may hold dots, as a URL does. If no claim has that name, the dots are a path."""
    value: Any = payload
    for part in [claim] if claim in payload else claim.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    if value is not None and type(value) not in (str, int):
        raise _refusal(f"has a claim `{claim}` that is not text or a whole number", rule)
    return None if value is None else str(value)


def _refusal(fault: str, rule: str = "identity") -> RefusedError:
    return RefusedError(Reason.INVALID_API_KEY, f"The token {fault}. Get another from the issuer.", rule=rule)
