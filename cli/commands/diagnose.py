"""Name the bottleneck of a live server or a request log, and the contract key to change."""

import argparse
import json
import os
import re
from typing import Any

from kvgate.cli.commands.serve import DEFAULT_PORT
from kvgate.cli.output import ProgressBar
from kvgate.gateway.telemetry.outcome import Outcome, Stage
from kvgate.lab import LabError
from kvgate.lab.diagnosis.bottleneck import diagnose
from kvgate.lab.diagnosis.evidence import NO_CLASS, Evidence, RequestStats
from kvgate.lab.diagnosis.findings import Diagnosis
from kvgate.lab.diagnosis.live import read_server
from kvgate.lab.diagnosis.log import read_log
from kvgate.lab.diagnosis.request import read_request_timeline
from kvgate.lab.diagnosis.request_text import timeline_json, timeline_text
from kvgate.lab.results.text import milliseconds, percent, table
from kvgate.policies.contract.diagnostics import printable
from kvgate.policies.decisions import Decision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        default=f"http://127.0.0.1:{DEFAULT_PORT}",
        metavar="URL|FILE",
        help="a server, whose key is read from KVGATE_ADMIN_KEY, or a request log; default: %(default)s",
    )
    parser.add_argument("--minutes", type=_minutes, metavar="N", help="only the last N minutes of a log")
    parser.add_argument(
        "--request", metavar="ID", help="say what this request of a log waited behind; its id or its request_id"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    if args.request is not None:
        return _explain_request(args)
    evidence = _evidence(args.source, args.minutes)
    diagnosis = diagnose(evidence)
    print(json.dumps(_json(evidence, diagnosis), indent=2) if args.json else _text(args.source, evidence, diagnosis))
    return int(diagnosis.bottleneck is not None)


def _explain_request(args: argparse.Namespace) -> int:
    if _is_url(args.source):
        raise LabError("--request needs a request log, since a server keeps no history of who ran when")
    if args.minutes is not None:
        raise LabError("--request looks in the whole log, so it takes no --minutes")
    with ProgressBar("reading") as progress:
        timeline = read_request_timeline(args.source, args.request, progress)
    print(json.dumps(timeline_json(timeline), indent=2) if args.json else timeline_text(timeline))
    return 0


def _is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def _minutes(text: str) -> float:
    if not re.fullmatch(r"\d{1,7}(\.\d{1,2})?", text, re.ASCII) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of minutes above 0")
    return float(text)


def _evidence(source: str, minutes: float | None) -> Evidence:
    if _is_url(source):
        if minutes is not None:
            raise LabError("--minutes is for a log; a server has its own window")
        return read_server(source, os.environ.get("KVGATE_ADMIN_KEY", "").strip())
    if ":" in source and not os.path.lexists(source):
        raise LabError(f"there is no file {source}, and a server's address starts with http://")
    with ProgressBar("reading") as progress:
        return read_log(source, minutes, progress)


def _json(evidence: Evidence, diagnosis: Diagnosis) -> dict[str, Any]:
    def stats_json(by_name: dict[str, RequestStats]) -> dict[str, Any]:
        return {
            name: {
                "offered": stats.offered,
                "attainment": stats.attainment,
                "outcomes": {outcome: stats.outcomes[outcome] for outcome in Outcome},
                "missed_in": {stage: stats.missed_in[stage] for stage in Stage},
                "rejected_for": dict(stats.rejected_for.most_common()),
                "p95_ttft_ms": stats.p95_ttft_ms,
                "p95_tpot_ms": stats.p95_tpot_ms,
            }
            for name, stats in by_name.items()
        }

    classes, tenants = stats_json(evidence.classes), stats_json(evidence.tenants)
    for name, stats in evidence.tenants.items():
        tenants[name]["work_share"] = stats.work_share
    for name, stats in evidence.classes.items():
        classes[name]["sessions"] = stats.sessions._asdict()
        classes[name]["would"] = {"observed": stats.would.total()} | {each: stats.would[each] for each in Decision}
        classes[name]["forecast"] = stats.forecast._asdict()
    return {
        "version": 1,
        "passed": diagnosis.bottleneck is None,
        "bottleneck": diagnosis.bottleneck,
        "tenant": diagnosis.tenant,
        "summary": diagnosis.summary,
        "evidence": diagnosis.evidence,
        "changes": [change._asdict() for change in diagnosis.changes],
        "window": evidence.window,
        "classes": classes,
        "tenants": tenants,
        "notes": evidence.notes,
    }


def _text(source: str, evidence: Evidence, diagnosis: Diagnosis) -> str:
    def against(p95_ms: float | None, budget_ms: float | None) -> str:
        return milliseconds(p95_ms) + ("" if budget_ms is None else f" of {milliseconds(budget_ms)}")

    rows = [["class", "offered", "within budget", "rejected", "p95 TTFT ms", "p95 TPOT ms"]]
    for name, stats in evidence.classes.items():
        if name == NO_CLASS and not (stats.offered or stats.rejected):
            continue
        latencies = against(stats.p95_ttft_ms, stats.ttft_budget_ms), against(stats.p95_tpot_ms, stats.tpot_budget_ms)
        rows.append([name, f"{stats.offered:,}", percent(stats.attainment), f"{stats.rejected:,}", *latencies])
    headline = f"Bottleneck: {diagnosis.bottleneck}. " if diagnosis.bottleneck else ""
    lines = [headline + diagnosis.summary, "", f"From {source}, over {evidence.window}:", *table(rows)]
    if diagnosis.evidence or evidence.notes:
        lines += ["", *(f"- {fact}" for fact in (*diagnosis.evidence, *evidence.notes))]
    if diagnosis.changes:
        lines += ["", "Change one of these:", *(f"  {key}: {how}" for key, how in diagnosis.changes)]
    return "\n".join(map(printable, lines))
