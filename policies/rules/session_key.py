"""The key by which admission knows a session. It is a digest, so no table that holds one holds a caller's text."""

from hashlib import blake2b
from itertools import count

from kvgate.policies.contract.model import Task
from kvgate.policies.request import AdmissionParams

_lone_requests = count()


def session_key(tenant: str, params: AdmissionParams) -> bytes:
    """Empty for pooling and for a line of a batch job. A request with no name and no id gets a key of its own."""
    if params.batch or params.task is not Task.GENERATE:
        return b""
    if params.session:
        source = b"name" + params.session.encode(errors="surrogatepass")
    else:
        source = b"id" + params.unnamed_session if params.unnamed_session else b"lone%d" % next(_lone_requests)
    owner = tenant.encode(errors="surrogatepass")
    return blake2b(b"%d:%b%b" % (len(owner), owner, source), digest_size=16).digest()
