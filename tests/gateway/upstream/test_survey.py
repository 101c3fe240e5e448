"""Reading an upstream's own figures."""

import asyncio
import json

import pytest

from kvgate.gateway.backends.upstream.wire.dialects import DIALECTS
from kvgate.gateway.backends.upstream.wire.link import Address, Link, open_session
from kvgate.gateway.backends.upstream.wire.survey import read_gauges
from kvgate.policies.contract.model import UpstreamKind
from support.gate import PATIENCE_S
from support.upstream import upstreams


@pytest.mark.parametrize(("more", "running"), [({"swapped": 4}, 7), ({}, 3)])
def test_a_kvgate_upstreams_swapped_replies_count_as_running(more, running):
    async def read(url):
        async with open_session() as session:
            link = Link(session, Address(url), "m", DIALECTS[UpstreamKind.KVGATE], None)
            return await read_gauges(link, UpstreamKind.KVGATE, PATIENCE_S)

    backend = {"model": "m", "kv": {"pressure_percent": 50}, "queues": {"admission": 0, "prefill": 1, "decode": 2}}
    backend["queues"] |= more
    with upstreams(1) as [upstream]:
        upstream.pages["/kvgate/status"] = json.dumps({"backends": {"main": backend}})
        assert asyncio.run(read(upstream.url)).running == running
