import re
from pathlib import Path

from kvgate.gateway import create_app
from kvgate.gateway.api import openai_body
from kvgate.gateway.extensions import FEATURES
from kvgate.gateway.limits import Limits
from support.server import write_contract

DOCS = Path(__file__).parents[3] / "docs" / "reference"


def section(title):
    return (DOCS / "http.md").read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_every_route_is_listed(tmp_path):
    routes = create_app(write_contract(tmp_path / "contract.yaml")).routes
    listed = re.findall(r"^\| `\w+ (\S+)`", section("Routes"), re.MULTILINE)
    assert sorted(listed) == sorted(route.path_format for route in routes)


def test_every_field_that_is_refused_or_unused_is_listed_as_a_difference():
    listed = set(re.findall(r"`(\w+)`", section("Differences from OpenAI's API")))
    assert {*FEATURES, *openai_body.BOOKKEEPING_FIELDS} <= listed


def test_the_stated_timeouts_are_the_real_ones():
    limits = Limits()
    for stated in (
        f"no step for {limits.step_timeout_s:g} s",
        f"{limits.restart_timeout_s / 60:g} minutes to load. After {limits.restart_tries} restarts",
        f"have {limits.drain_s:g} s",
    ):
        assert stated in " ".join((DOCS / "deployment.md").read_text().split())
