"""The checks on `engine` backends that a schema cannot make. Any key may be absent."""

from math import prod

from kvgate.policies.contract.build import PARALLEL_KEYS, Data
from kvgate.policies.contract.diagnostics import Code, quote
from kvgate.policies.contract.document import Document, KeyPath

MOST_PROCESSES = 64  # of one backend, over all its replicas


def check_engines(document: Document) -> None:
    for name, spec in document.data.get("backends", {}).items():
        path, engine = ("backends", name, "engine"), spec.get("engine", {})
        _check_device(document, path, engine)
        _check_processes(document, path, engine)
        _check_tiers(document, (*path, "kv_cache"), engine)
        _check_host_room(document, name, engine.get("kv_cache", {}))


def _check_device(document: Document, path: KeyPath, engine: Data) -> None:
    device = engine.get("device", "auto")
    if device == "cpu" and engine.get("quantization") == "fp8":
        fix = "write `int8`, which takes the same memory"
        document.report(Code.INVALID_VALUE, (*path, "quantization"), "fp8 weights need a GPU, not `device: cpu`", fix)
    if device.startswith("cuda") and engine.get("kv_cache", {}).get("dtype") == "float32":
        message = "a GPU computes in 16 bits, so it keeps no float32 KV cache"
        document.report(Code.INVALID_VALUE, (*path, "kv_cache", "dtype"), message, "write `auto`, or remove the key")


def _check_processes(document: Document, path: KeyPath, engine: Data) -> None:
    sizes = {key: engine[key] for key in (*PARALLEL_KEYS, "replicas") if engine.get(key, 1) > 1}
    if (processes := prod(sizes.values())) > MOST_PROCESSES >= max(sizes.values()):
        product = " times ".join(f"`{key}: {size}`" for key, size in sizes.items())
        message = f"{product} is {processes} processes, and the limit is {MOST_PROCESSES}"
        fix = "lower one of them; to span hosts, use an `upstream`"
        document.report(Code.OUT_OF_RANGE, (*path, list(sizes)[-1]), message, fix)


def _check_tiers(document: Document, path: KeyPath, engine: Data) -> None:
    if "shared" not in (kv_cache := engine.get("kv_cache", {})):
        return
    if engine.get("weights") == "random":
        message = "random weights differ between devices, so their KV cannot be `shared`"
        document.report(Code.CONTRADICTION, (*path, "shared"), message, "remove one of them", at_key=True)
    if "host_tokens" not in kv_cache and not document.has_fault((*path, "host_tokens")):
        message = "`shared` needs `host_tokens`, because its blocks pass through host memory"
        fix = "add `host_tokens`, with room for at least twice the longest prompt"
        document.report(Code.MISSING_KEY, (*path, "shared"), message, fix, at_key=True)
    if kv_cache.get("prefix_sharing") == "none":
        message = "`shared` holds prefixes for reuse, and `prefix_sharing: none` reuses none"
        document.report(Code.CONTRADICTION, (*path, "shared"), message, "remove one of them", at_key=True)


def _check_host_room(document: Document, backend: str, kv_cache: Data) -> None:
    """Only half the host tier may wait to be sent, and a prompt can be computed before any of it has gone."""
    path = ("backends", backend, "engine", "kv_cache")
    is_shared = "url" in kv_cache.get("shared", {}) and kv_cache.get("prefix_sharing") != "none"
    if not is_shared or "host_tokens" not in kv_cache or document.has_fault(path):
        return
    prompts = {
        name: spec.get("max_prompt_tokens", 0)
        for name, spec in document.data.get("traffic_classes", {}).items()
        if backend in (spec.get("backend", backend), *spec.get("route_to", ()))
    }
    longest = max(prompts, key=prompts.__getitem__, default=None)
    if longest is not None and kv_cache["host_tokens"] < (needed := 2 * prompts[longest]):
        message = (
            f"class {quote(longest)} allows prompts of {prompts[longest]} tokens, but only half of `host_tokens` "
            "can wait to be sent to `shared`, and the rest is dropped"
        )
        fix = f"raise it to {needed}, twice the longest prompt"
        document.report(Code.HOST_TIER_TOO_SMALL, (*path, "host_tokens"), message, fix)
