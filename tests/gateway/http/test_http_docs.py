import re
from pathlib import Path

from kvgate.gateway import create_app
from kvgate.gateway.generation.work import MAX_LOGPROBS
from kvgate.gateway.http import connection
from kvgate.gateway.limits import Limits
from kvgate.gateway.openai import fields, request, sampling, source
from kvgate.gateway.openai.errors import STATUS_OF_REASON
from kvgate.policies.admission.machine import MAX_WAITING
from kvgate.policies.decisions import Reason
from support.server import write_contract

DOCS = Path(__file__).parents[3] / "docs"


def section(title):
    return (DOCS / "http.md").read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_every_reason_is_listed_with_its_status():
    listed = dict(re.findall(r"^\| `(\w+)` \| ?(\d*) \|", section("Refusals"), re.MULTILINE))
    assert listed == {reason: str(STATUS_OF_REASON.get(reason, "")) for reason in Reason}


def test_every_route_is_listed(tmp_path):
    routes = create_app(write_contract(tmp_path / "contract.yaml")).routes
    assert re.findall(r"^\| `\w+ (\S+)`", section("Routes"), re.MULTILINE) == [route.path for route in routes]


def test_every_field_that_is_refused_or_unused_is_listed_as_a_difference():
    listed = set(re.findall(r"`(\w+)`", (DOCS / "compatibility.md").read_text()))
    assert {*request.UNSUPPORTED_FIELDS, *request.BOOKKEEPING_FIELDS} <= listed


def test_the_stated_limits_are_the_real_ones():
    limits = Limits()
    for stated in (
        f"{connection.MAX_HEAD_BYTES >> 10} KiB, within {connection.HEAD_TIMEOUT_S:g} s",
        f"| Body | {limits.body_bytes >> 20} MiB",
        f"arrive | {limits.body_timeout_s:g} s",
        f"{fields.MAX_DEPTH} levels; {fields.MAX_VALUES:,} values",
        f"{source.MAX_PROMPT_BYTES >> 20} MiB of text, or {source.MAX_PROMPT_IDS:,} token ids",
        f"{source.MAX_MESSAGES:,} messages, each with up to {source.MAX_CONTENT_PARTS:,} parts",
        f"{sampling.MAX_STOP_STRINGS} strings of {sampling.MAX_STOP_CHARS} characters",
        f"{limits.small_backlog:,} bodies of up to {limits.small_body_bytes >> 10} KiB",
        f"{limits.large_backlog_bytes >> 20} MiB of larger ones",
        f"{MAX_WAITING:,} requests",
        f"times the prompts | {request.MAX_CHOICES} |",
        f"{sampling.MAX_BIASED_TOKENS:,}; {sampling.MAX_STOP_TOKENS} token ids",
        f"{MAX_LOGPROBS:,} entries",
        f"{limits.unsent_bytes >> 20} MiB unsent, or one write blocked for {limits.stall_timeout_s:g} s",
    ):
        assert stated in section("Limits")
    for stated in (
        f"no step for {limits.step_timeout_s:g} s",
        f"{limits.restart_timeout_s / 60:g} minutes to load. After {limits.restart_tries} restarts",
        f"have {limits.drain_s:g} s",
    ):
        assert stated in (DOCS / "serving.md").read_text()
