"""The live page, and the style that the HTML reports share with it."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files


def asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def content_policy(style: str, script: str | None = None) -> str:
    """A Content-Security-Policy that allows only this inline style, and this script with calls to its own server."""
    allowed = ["default-src 'none'", "base-uri 'none'", "form-action 'none'", "img-src data:"]
    allowed.append(f"style-src {_digest(style)}")
    if script is not None:
        allowed += [f"script-src {_digest(script)}", "connect-src 'self'", "require-trusted-types-for 'script'"]
    return "; ".join(allowed)


@cache
def live_page() -> tuple[bytes, dict[str, str]]:
    """One document and its headers, the same for every gateway: all its data comes from /kvgate/status."""
    style = asset("shared.css") + asset("live.css")
    script = "".join(map(asset, ("parts.js", "verdict.js", "sections.js", "key.js", "live.js")))
    html = asset("live.html").replace("<style></style>", f"<style>{style}</style>")
    html = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    headers = {
        "content-security-policy": f"{content_policy(style, script)}; frame-ancestors 'none'",
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-store",
    }
    return html.encode(), headers


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
