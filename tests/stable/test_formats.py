"""What earlier releases wrote, or were given, still opens and means the same.

The samples of the two SQLite files are with their stores' tests, in gateway/quotas and gateway/batches.
"""

import asyncio
import json

import pytest
from stable.formats import COMMANDS, READERS, SAMPLES, plain, result_of

from kvgate.policies.admission.peers import PeerWaiter
from kvgate.policies.admission.replica_load import ExternalLoad
from support.gate import PATIENCE_S
from support.programs import redis_server
from support.quotas import Clock, contract, shared_store


@pytest.fixture(autouse=True)
def _among_the_inputs(monkeypatch):
    monkeypatch.chdir(SAMPLES / "inputs")


def stored(path):
    return json.loads((SAMPLES / path).read_text())


def without_additions(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_additions, now, then))
    return now


def shape_of(value, path=""):
    """Each leaf's path and kind. A null has no kind, since it can stand for any."""
    if isinstance(value, dict):
        return {each for key, child in value.items() for each in shape_of(child, f"{path}.{key}")} | {path}
    if isinstance(value, list):
        return {each for child in value for each in shape_of(child, f"{path}[]")} | {path}
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {path} if value is None else {path, f"{path} is a {kind}"}


def test_every_sample_is_opened():
    assert {path.name for path in (SAMPLES / "inputs").iterdir()} == set(READERS)
    assert {path.stem for path in (SAMPLES / "results").iterdir()} == set(COMMANDS)


@pytest.mark.parametrize("file", READERS)
def test_an_input_means_what_it_did(file):
    # No sample turns n-gram speculation off. Left unstated, it is now on for a CPU, where it changes no reply.
    meaning = (SAMPLES / f"meanings/{file.partition('.')[0]}.json").read_text()
    then = json.loads(meaning.replace('"ngram_speculation": false', '"ngram_speculation": null'))
    assert without_additions(plain(READERS[file](file)), then) == then


@pytest.mark.parametrize("command", COMMANDS)
def test_a_result_has_its_version_and_every_key_that_it_had(command):
    """The samples' long lists were cut to their first two items."""
    now, then = result_of(command), stored(f"results/{command}.json")
    assert now["version"] == then["version"]
    assert shape_of(then) - shape_of(now) == set()


def test_a_gateway_joins_an_earlier_one_on_redis_and_outlives_it(tmp_path):
    """That one had served 9 tokens, and had a request running and another waiting."""
    sample = stored("redis/gateways.json")
    limits = "requests_per_minute: 60, tokens_per_minute: 6000, tokens_per_day: 1000, max_concurrent_requests: 3"
    [replica] = [key.partition(":replica:")[2] for key in sample["keys"] if ":replica:" in key]
    clock = Clock(float(sample["keys"]["kvgate:v1:{api}:tenant:acme"]["hash"]["seen_s"]))

    async def join(url):
        async with shared_store(url, contract(limits), clock, lease_s=PATIENCE_S) as store:

            async def left():
                await store.redis.ask(["renew"])
                return [quota["remaining"] for quota in (await store.usage())["acme"].values()]

            assert await left() == [57, 5983, 967, 1]
            _, (*load, sent) = await store.redis.ask(["load", replica, [0] * 5])
            assert (ExternalLoad(*load), sent) == (
                ExternalLoad(prefill_tokens=0, decodes=1, context_tokens=6, blocks=1),
                10,
            )
            [rival] = (PeerWaiter(*json.loads(entry)) for entry in await store.redis.ask(["waiting", "main", "", 1]))
            assert (rival.priority, rival.tenant, rival.lead_once_served, rival.replicas) == (1, "acme", -2, 1)
            _, news = await store.redis.ask(["served", "0-0", ""])
            assert list(map(json.loads, news)) == [[["main", "acme", 1, tokens]] for tokens in (9, 13)]
            clock.now_s += 30  # its leases have run out
            assert await left() == [60, 6000, 991, 3]

    with redis_server(tmp_path) as redis:
        for key, value in sample["keys"].items():
            match value:
                case {"hash": fields}:
                    redis.client.hset(key, mapping=fields)
                case {"zset": scores}:
                    redis.client.zadd(key, scores)
                case {"stream": entries}:
                    for entry_id, fields in entries.items():
                        redis.client.xadd(key, fields, entry_id)
                case _:
                    redis.client.set(key, value["string"])
        asyncio.run(join(redis.url))
