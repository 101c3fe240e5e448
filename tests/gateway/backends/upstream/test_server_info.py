"""Reading an upstream's own figures."""

import asyncio
import json

import pytest

from kvgate.gateway.backends.upstream.client import Address, UpstreamClient
from kvgate.gateway.backends.upstream.connections import ConnectionPool
from kvgate.gateway.backends.upstream.dialects import DIALECTS
from kvgate.gateway.backends.upstream.server_info import ServerLoad, read_server_info, read_server_load
from kvgate.policies.contract.model import UpstreamKind
from support.gate import PATIENCE_S
from support.upstream import upstreams


def survey(read, kind, pages):
    async def ask(url):
        async with ConnectionPool() as connections:
            return await read(UpstreamClient(connections, Address(url), "m", DIALECTS[kind], None), kind, PATIENCE_S)

    with upstreams(1) as [upstream]:
        upstream.pages |= pages
        return asyncio.run(ask(upstream.url))


@pytest.mark.parametrize(("more", "running"), [({"swapped": 4}, 7), ({}, 3)])
def test_a_kvgate_upstreams_swapped_replies_count_as_running(more, running):
    backend = {"model": "m", "kv": {"pressure_percent": 50}, "queues": {"admission": 0, "prefill": 1, "decode": 2}}
    backend["queues"] |= more
    pages = {"/kvgate/status": json.dumps({"backends": {"main": backend}})}
    assert survey(read_server_load, UpstreamKind.KVGATE, pages).running == running


def test_sglangs_requests_count_once_though_it_lists_them_by_priority_and_by_stage():
    lines = [
        f'sglang:{name}{{model_name="m",pp_rank="{stage}",priority="{priority}",tp_rank="0"}} {value}'
        for stage in (0, 1)
        for name, values in {"num_running_reqs": (5, 2, 3), "num_queue_reqs": (1, 0, 1), "token_usage": (0.5,)}.items()
        for priority, value in zip(("", "0", "3"), values, strict=False)
    ]
    assert survey(read_server_load, UpstreamKind.SGLANG, {"/metrics": "\n".join(lines)}) == ServerLoad(5, 1, 0.5)


@pytest.mark.parametrize("route", ["/server_info", "/get_server_info"])
def test_sglangs_size_is_the_sum_of_what_its_ranks_chose(route):
    ranks = [{"effective_max_running_requests_per_dp": 48}] * 2
    info = {"max_total_num_tokens": 8000, "max_running_requests": None, "dp_size": 1, "internal_states": ranks}
    size = survey(read_server_info, UpstreamKind.SGLANG, {route: json.dumps(info)})
    assert (size.kv_tokens, size.sequences) == (16_000, 96)


def test_an_sglang_that_does_not_list_its_ranks_has_a_pool_for_each_all_the_same():
    info = {"max_total_num_tokens": 8000, "max_running_requests": 96, "dp_size": 2}
    size = survey(read_server_info, UpstreamKind.SGLANG, {"/get_server_info": json.dumps(info)})
    assert (size.kv_tokens, size.sequences) == (16_000, 96)


@pytest.mark.parametrize(
    ("label", "tokens"), [('kv_cache_size_tokens="3000",', 6000), ('kv_cache_size_tokens="None",', 8000), ("", 8000)]
)
def test_the_pools_of_vllms_data_parallel_engines_count_once(label, tokens):
    lines = [f'vllm:cache_config_info{{block_size="16",engine="{n}",{label}num_gpu_blocks="500"}} 1.0' for n in (0, 1)]
    assert survey(read_server_info, UpstreamKind.VLLM, {"/metrics": "\n".join(lines)}).kv_tokens == tokens
