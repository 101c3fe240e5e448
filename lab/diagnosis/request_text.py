"""A request's timeline as text and as JSON."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from kvgate.gateway.telemetry.outcome import Outcome, Stage
from kvgate.lab.diagnosis.evidence import NO_CLASS
from kvgate.lab.diagnosis.log_entry import LogEntry
from kvgate.lab.diagnosis.request import Timeline, utc
from kvgate.lab.results.text import milliseconds, table
from kvgate.policies.contract.diagnostics import printable

_SHOWN = 10
_MOST = 0.5
_GROUPS: dict[str, Callable[[LogEntry], str]] = {
    "tenant": lambda entry: entry.tenant or NO_CLASS,
    "class": lambda entry: entry.traffic_class or NO_CLASS,
}


def timeline_text(timeline: Timeline) -> str:
    entry, blockers = timeline.entry, timeline.blockers
    lines = [_summary(timeline), "", *(f"- {fact}" for fact in (*_facts(timeline), *timeline.notes))]
    if blockers:
        rows = [["request", "tenant", "class", "share", "prompt tokens read", "decode ms", "KV blocks"]]
        for each in blockers[:_SHOWN]:
            names = (each.entry.id or "-", *(name_of(each.entry) for name_of in _GROUPS.values()))
            held = f"{each.prefill_tokens:,.0f}", f"{1000 * each.decode_s:,.0f}", f"{each.kv_blocks:,.0f}"
            rows.append([*names, f"{each.share:.0%}", *held])
        when = "was waiting or decoding" if entry.missed_in is Stage.DECODE and entry.ttft_s else "waited"
        lines += ["", f"What others held while it {when}. Shares are estimated:", *table(rows)]
        if len(blockers) > _SHOWN:
            lines.append(f"And {len(blockers) - _SHOWN:,} more, which --json lists.")
        for group in _GROUPS:
            shares = _shares(timeline, group)[:_SHOWN]
            rows = [[name, f"{share:.0%}", f"{requests:,}"] for name, share, requests in shares]
            lines += ["", *table([[group, "share", "requests"], *rows])]
    return "\n".join(map(printable, lines))


def timeline_json(timeline: Timeline) -> dict[str, Any]:
    def names(entry: LogEntry) -> dict[str, Any]:
        return {"id": entry.id, "request_id": entry.request_id, "tenant": entry.tenant, "class": entry.traffic_class}

    def shares(group: str) -> list[dict[str, Any]]:
        return [{group: name, "share": share, "requests": n} for name, share, n in _shares(timeline, group)]

    entry = timeline.entry
    ending = {"outcome": entry.outcome, "missed_in": entry.missed_in, "rejection_reason": entry.refusal}
    return {
        "version": 1,
        "passed": True,
        "summary": _summary(timeline),
        "request": names(entry) | {"arrived_at": entry.arrived_at, "backend": entry.backend} | ending,
        "time_ms": _times_ms(timeline),
        "own_share": timeline.own_share,
        "unexplained_share": timeline.unexplained_share,
        "queued_ahead": timeline.queued_ahead,
        "waited_behind": [
            names(each.entry)
            | {"share": each.share, "prefill_tokens": round(each.prefill_tokens), "kv_blocks": round(each.kv_blocks)}
            | {"decode_ms": round(1000 * each.decode_s, 1)}
            for each in timeline.blockers
        ],
        "tenants": shares("tenant"),
        "classes": shares("class"),
        "notes": timeline.notes,
    }


def _times_ms(timeline: Timeline) -> dict[str, float]:
    phases = timeline.phases
    spans = zip(("queue", "prefill", "decode"), phases, phases[1:], strict=False)
    return {name: round(1000 * (end - start), 1) for name, start, end in spans}


def _shares(timeline: Timeline, group: str) -> list[tuple[str, float, int]]:
    shares, requests = defaultdict[str, float](float), Counter[str]()
    for each in timeline.blockers:
        shares[name := _GROUPS[group](each.entry)] += each.share
        requests[name] += 1
    return [(name, shares[name], requests[name]) for name in sorted(shares, key=lambda name: -shares[name])]


def _summary(timeline: Timeline) -> str:
    entry, times = timeline.entry, _times_ms(timeline)
    subject, reason = f"Request {entry.id or entry.request_id}", f" ({entry.refusal})" if entry.refusal else ""
    if entry.outcome is Outcome.REJECTED and not entry.backend:
        return f"{subject} was rejected{reason} for a quota or a fault of its own, so it waited behind nothing."
    ending = str(entry.outcome).replace("_", " ") + reason
    if entry.ttft_s is not None:
        fate = f"got its first token after {milliseconds(1000 * entry.ttft_s)} ms, and is {ending}"
    elif entry.backend:
        fate = f"started after {milliseconds(times['queue'])} ms, got no token, and is {ending}"
    else:
        verb = "refused" if entry.outcome is Outcome.REFUSED else "given up"
        fate = f"was {verb}{reason} " + (
            f"after {milliseconds(times['queue'])} ms" if times["queue"] >= 1 else "at once"
        )
    if entry.missed_in is Stage.BACKEND:
        return f"{subject} {fate}. The backend was down or failed it."
    if not timeline.blockers:
        return f"{subject} {fate}. No other request of this log held the backend meanwhile."
    if timeline.own_share > _MOST:
        return f"{subject} {fate}. About {timeline.own_share:.0%} of the work was its own."
    if timeline.unexplained_share > _MOST:
        return f"{subject} {fate}. The log does not explain most of that: the backend was slow, or busy with others."
    tenant, share, requests = _shares(timeline, "tenant")[0]
    what = "KV" if timeline.is_kv_wait else "backend's time"
    held = f"{requests:,} request{'s' * (requests != 1)} of tenant {tenant!r}, with about {share:.0%} of the {what}"
    among = "Chief among those ahead" if len(timeline.blockers) > requests else "Ahead"
    return f"{subject} {fate}. {among} of it {'was' if requests == 1 else 'were'} {held}."


def _facts(timeline: Timeline) -> Iterator[str]:
    entry, times = timeline.entry, _times_ms(timeline)
    known = {"tenant": entry.tenant, "class": entry.traffic_class, "backend": entry.backend}
    known["request_id"] = entry.request_id if entry.request_id != entry.id else None
    yield "; ".join([f"It arrived at {utc(entry.arrived_at)}", *(f"{k} {v}" for k, v in known.items() if v)]) + "."
    if entry.ttft_s is not None:
        queue, prefill, decode = map(milliseconds, times.values())
        yield (
            f"It spent {queue} ms at the gateway, {prefill} ms on the backend until its first token "
            f"({entry.prefill_tokens:,.0f} prompt tokens to read), and {decode} ms on "
            f"{entry.generated_tokens or 0:,.0f} tokens of reply."
        )
    elif entry.prompt_tokens:
        yield f"Its prompt had {entry.prompt_tokens:,.0f} tokens."
    if timeline.blockers and not timeline.is_kv_wait:
        yield f"Its own work is about {timeline.own_share:.0%}, and {timeline.unexplained_share:.0%} is unexplained."
    if entry.decisions:
        charged = f" The miss is charged to {entry.missed_in}." if entry.missed_in else ""
        yield f"Decisions: {entry.decisions}{f' ({entry.reasons})' if entry.reasons else ''}.{charged}"
    if entry.would:
        reason = f" ({entry.would_reason})" if entry.would_reason else ""
        yield f"It was only observed. Enforcing would {entry.would}{reason}."
    if timeline.queued_ahead:
        yield f"Queued at the gateway as it arrived, and served later: {timeline.queued_ahead:,}."
