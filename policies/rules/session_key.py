"""The key by which admission knows a session. It is a digest, so no table that holds one holds a caller's text."""

from hashlib import blake2b
from itertools import count

from kvgate.policies.request import AdmissionParams

_lone_requests = count()


def session_key(tenant: str, params: AdmissionParams) -> bytes:
    """Empty for a line of a batch job. A request with neither a name nor an id gets a key that no other has."""
    if params.batch:
        return b""
    if params.session:
        source = b"name" + params.session.encode(errors="surrogatepass")
    else:
        source = b"id" + params.unnamed_session if params.unnamed_session else b"lone%d" % next(_lone_requests)
    owner = tenant.encode(errors="surrogatepass")
    return blake2b(b"%d:%b%b" % (len(owner), owner, source), digest_size=16).digest()
