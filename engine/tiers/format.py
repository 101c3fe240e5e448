"""How a block is named and sealed in the shared tier.

Both come from its chain key, which is never stored. So whoever can write there but does not know a prompt and its scope
cannot make a value that passes for that prompt's.
"""

import hmac
from hashlib import sha256

FORMAT_VERSION = 1
SEAL_BYTES = 32


class BlockFormat:
    def __init__(self, identity: str) -> None:
        """`identity` differs whenever the bytes of the same tokens' KV would."""
        self._identity = sha256(f"{FORMAT_VERSION}:{identity}".encode()).digest()

    def name(self, key: bytes) -> str:
        return f"kvgate:kv:v{FORMAT_VERSION}:{sha256(b'name:' + self._identity + key).hexdigest()}"

    def seal(self, key: bytes, block: memoryview) -> bytes:
        return self._checksum(key, block) + block

    def unseal(self, key: bytes, value: bytes, into: memoryview) -> bool:
        """False, with nothing written, unless it is this key's block, whole."""
        block = memoryview(value)[SEAL_BYTES:]
        is_whole = len(block) == len(into) and hmac.compare_digest(value[:SEAL_BYTES], self._checksum(key, block))
        if is_whole:
            into[:] = block
        return is_whole

    def _checksum(self, key: bytes, block: memoryview) -> bytes:
        return hmac.digest(self._identity + key, block, "sha256")
