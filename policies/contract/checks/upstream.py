"""The checks on `upstream` backends that a schema cannot make. Any key may be absent."""

from urllib.parse import urlsplit

from kvgate.policies.contract.diagnostics import Code
from kvgate.policies.contract.document import Document, KeyPath


def check_upstreams(document: Document) -> None:
    for name, spec in document.data.get("backends", {}).items():
        if "upstream" not in spec:
            continue
        path, upstream = ("backends", name, "upstream"), spec["upstream"]
        if "engine" in spec:
            message, fix = "a backend has an `engine` or an `upstream`, not both", "make them two backends"
            document.report(Code.CONTRADICTION, path, message, fix, at_key=True)
        for index, url in enumerate(upstream.get("urls", ())):
            _check_url(document, (*path, "urls", index), url, upstream.get("kind"))
        if upstream.get("kind") == "llama.cpp" and upstream.get("adapters"):
            message = "`adapters` selects nothing, because llama.cpp does not choose an adapter by a request's `model`"
            fix = "give each adapter a server and a backend of its own"
            document.report(Code.UNUSED_SETTING, (*path, "adapters"), message, fix, at_key=True)


def _check_url(document: Document, path: KeyPath, url: str, kind: str | None) -> None:
    try:
        parts = urlsplit(url)
        if parts.port == 0 or not (parts.hostname or "").encode("idna"):
            raise ValueError
    except ValueError:
        message, fix = "this URL's host or port cannot exist", "write it as in http://127.0.0.1:8001/v1"
        document.report(Code.INVALID_VALUE, path, message, fix)
        return
    route = parts.path.rstrip("/")
    if route.endswith("/completions") or (kind not in (None, "openai") and not route.endswith("/v1")):
        message, fix = "this is not a server's base URL", "end it with /v1, as for an OpenAI client"
        document.report(Code.INVALID_VALUE, path, message, fix)
