"""The keys of a request's log line that only a replay needs.

A replay must know which prompts began alike, and the log must not tell what they said. So a line has a short hash of
the prompt's first block, of its first two, and so on up a ladder whose rungs grow further apart. Two prompts are alike
for as far as their hashes are. Each hash is of a prefix-cache key, under a secret that is drawn as the process starts
and is never written down. Without it, nobody can test a guess at a prompt.

An upstream's prompt is keyed by its text. Its ladder is in blocks of bytes, and its line tells their size in tokens.
"""

import platform
import secrets
from base64 import urlsafe_b64encode
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2s
from typing import Any

from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.gateway.text_keys import BLOCK_BYTES, TextKeys
from kvgate.policies.contract.model import BackendSpec, Contract

# In blocks: 0 to 8, then four to each doubling. The hash of no blocks tells which lines have one secret.
RUNGS = (0, 1, 2, 3, *(step << doubling for doubling in range(18) for step in range(4, 8)))
HASH_CHARS = 4  # of base64; a hash counts only where all before it match, so 24 bits are enough

_HOST = platform.node()
_KEYED = blake2s(key=secrets.token_bytes(32), digest_size=3)


def replay_fields(record: RequestRecord, contract: Contract) -> dict[str, Any]:
    admission, classified = record.admission, record.classified
    fields: dict[str, Any] = {"cached_tokens": admission.usage.cached_tokens if admission else 0, "prefix_hashes": None}
    if classified:
        prompt = classified.primary.prompt
        keys, tokens = prompt.block_keys, record.prompt_tokens
        if keys and tokens and (prompt.is_estimate or len(prompt.tokens) == tokens):  # it is the only one, and uncut
            fields["prefix_hashes"] = prefix_hashes(keys)
            if isinstance(keys, TextKeys):
                fields["prefix_block_tokens"] = round(tokens * BLOCK_BYTES / keys.text_bytes, 2)
        if classified.session_is_named:
            fields["session_is_named"] = True
    if backend := record.backend:
        fields["server"] = server_id(contract.backends[backend])
    if admission and record.finish_reason == "length":
        fields["length_limit"] = admission.candidate.max_tokens
    fields["contract"] = short_digest(contract)
    return fields


def prefix_hashes(block_keys: Sequence[bytes]) -> str:
    if isinstance(block_keys, TextKeys):
        keys = list(map(block_keys.within, RUNGS[1 : bisect_right(RUNGS, block_keys.keyed_bytes // BLOCK_BYTES)]))
    else:
        keys = [block_keys[blocks - 1] for blocks in RUNGS[1 : bisect_right(RUNGS, len(block_keys))]]
    hashes = [_KEYED.digest()]
    for key in keys:
        keyed = _KEYED.copy()
        keyed.update(key)
        hashes.append(keyed.digest())
    return urlsafe_b64encode(b"".join(hashes)).decode()


@lru_cache(maxsize=64)
def _server_id(*traits: object) -> str:
    return blake2s(repr(traits).encode(errors="backslashreplace"), digest_size=4).hexdigest()


def server_id(backend: BackendSpec) -> str:
    """By it a profile and a log line tell that they are of one server: an address, or an engine on this host."""
    if upstream := backend.upstream:
        return _server_id(upstream.kind, upstream.model, upstream.urls)
    engine = backend.engine
    arithmetic = engine.dtype, engine.quantization, engine.kv_dtype, engine.ranks
    return _server_id(_HOST, engine.model, engine.device, *arithmetic)


def short_digest(contract: Contract) -> str:
    return contract.digest[:12]
