"""The overload benchmark's traffic against a running server: alone, and with kvgate in front of it.

The side `engine` is kvgate's own engine on the same model, while that server idles. The sides take turns on each seed.
Alone, the server is sent each class's priority. Prints one JSON line a run, which `overload_report.py` turns into a
table.
"""

import argparse
import asyncio
import json
import time
from contextlib import ExitStack
from random import Random
from urllib.parse import urlsplit

from harness.overload_cases import CLASSES, CONTRACT, MIX, add_upstream_arguments, in_front_of
from harness.serving import Timing, complete, get, random_prompt, serve, verdict
from overload import tally

from kvgate.gateway.backends.upstream.dialects import DIALECTS
from kvgate.lab.traffic import Arrival, generate
from kvgate.policies.contract.model import Priority, UpstreamKind

_SETTLE_S = 3


async def offer(host: str, port: int, model: str, arrivals: list[Arrival], kind: UpstreamKind | None) -> list[Timing]:
    """Open loop. With a `kind`, the priority is sent as that server takes it; without, the class is named."""
    rng, started_s, requests = Random(), time.perf_counter(), []
    for arrival in arrivals:
        name = str(arrival.traffic_class)
        budget, priorities = CLASSES[name], DIALECTS[kind].priorities if kind else ()
        more = {"priority": priorities[Priority[budget["priority"].upper()]]} if priorities else {}
        headers = {} if kind else {"X-Traffic-Class": name}
        prompt = random_prompt(rng, arrival.prompt_tokens)
        await asyncio.sleep(started_s + arrival.at_s - time.perf_counter())
        request = complete(port, prompt, arrival.output_tokens, headers, host=host, model=model, more=more)
        requests.append(asyncio.create_task(request))
    return await asyncio.gather(*requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("url", help="the server's base, such as http://127.0.0.1:8001/v1")
    add_upstream_arguments(parser)
    add("--sides", nargs="+", choices=["alone", "kvgate", "engine"], default=["alone", "kvgate"])
    add("--rate", type=float, default=2)
    add("--seeds", type=int, nargs="+", default=[1, 2, 3])
    add("--seconds", type=float, default=60)
    args = parser.parse_args()
    url = urlsplit(args.url)
    if url.scheme != "http" or not url.port or url.path.rstrip("/") != "/v1":
        parser.error("the URL must look like http://HOST:PORT/v1")

    with ExitStack() as stack:
        port = stack.enter_context(serve(in_front_of(args)))
        if failure := get(port, "/kvgate/status")["backends"]["default"]["last_failure"]:
            raise SystemExit(f"{args.url} is down: {failure}")
        targets = {"alone": (url.hostname, url.port, args.kind), "kvgate": ("127.0.0.1", port, None)}
        if "engine" in args.sides:
            embedded = CONTRACT | {"backends": {"default": {"engine": {"model": args.model}}}}
            targets["engine"] = "127.0.0.1", stack.enter_context(serve(embedded)), None
        for seed, side in [(seed, side) for seed in args.seeds for side in args.sides]:
            time.sleep(_SETTLE_S)
            arrivals, (host, at, kind) = generate(MIX, args.seconds, seed, args.rate), targets[side]
            timings = asyncio.run(offer(host, at, args.model, arrivals, kind))
            run = {"case": f"{side}-{args.rate:g}", "seed": seed, "seconds": args.seconds}
            run["groups"] = tally(arrivals, timings)
            run["costs"] = get(port if kind else at, "/kvgate/status")["backends"]["default"]["costs"]
            pairs = zip(arrivals, timings, strict=True)
            run["late"] = [
                (a.traffic_class, t.first_token_s, t.tpot_s) for a, t in pairs if verdict(a, t, CLASSES) == "late"
            ]
            print(json.dumps(run), flush=True)


if __name__ == "__main__":
    main()
