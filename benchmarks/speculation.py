"""Speculation on and off, on the same requests, which must get the same replies.

`ngram`, `draft` and `both` measure the gain through HTTP, with two servers that take turns. `cost` measures what n-gram
speculation costs where it cannot help, and exits with 1 if that is 2% or more. A machine's speed drifts by more than
that, so there two engines in this process take turns at every step, and each is charged its own CPU time.
"""

import argparse
import asyncio
import re
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from random import Random
from statistics import median
from typing import Any, NamedTuple, get_args

from harness.serving import random_prompt, serve
from openai import AsyncOpenAI

from kvgate.engine.core import EngineCore
from kvgate.engine.loading import load_runner
from kvgate.engine.options import EngineOptions, Quantization
from kvgate.engine.scheduling.job import Job, Sampling
from kvgate.engine.scheduling.plan import Runner
from kvgate.engine.speculation.speculator import SpeculativeRunner
from kvgate.engine.text.tokenizer import load_tokenizer

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_COST = 0.02
SETUPS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "ngram": (SMALL, {"ngram": True}),
    "draft": (LARGE, {"ngram": False, "draft_model": SMALL}),
    "both": (LARGE, {"ngram": True, "draft_model": SMALL}),
}

# Model-written.
PASSAGES = (
    "The ferry leaves the north pier at a quarter past seven, provided that the wind stays under thirty knots. "
    "Cyclists board first and stow their machines on the lower deck, behind the mail. The crossing takes fifty "
    "minutes in summer and somewhat longer once the ice arrives. A kiosk sells coffee, rolls and yesterday's "
    "newspaper. On the island a bus meets every sailing, and its driver will stop at any farm gate if you ask before "
    "the bridge.",
    "Our bakery began with one oven and a borrowed van. For three years we rose at two, shaped four hundred loaves by"
    " hand and sold them from a folding table beside the station. When the mill upriver closed, we bought its stones "
    "and learned to grind our own rye. Today eleven people work here, the van has retired, and the starter that "
    "raised the first batch still lives in a blue bucket under the stairs.",
    "Before replacing the pump, close both valves and let the pipe cool for an hour. Put a shallow tray under the "
    "joint, since about a litre of water will escape. Loosen the upper nut first, then the lower one, and keep the "
    "old gaskets for comparison. The arrow on the new housing must point away from the boiler. Afterwards, open the "
    "valves slowly, bleed the highest radiator and check the gauge again the next morning.",
)
TOPICS = (
    *("tides", "volcanoes", "vaccines", "inflation", "rainbows", "bees", "compilers", "glaciers", "chess", "bridges"),
    *("coffee", "satellites", "libraries", "earthquakes", "violins", "batteries", "deserts", "elections", "sleep"),
)


class Workload(NamedTuple):
    prompts: Sequence[str]
    max_tokens: int


class Result(NamedTuple):
    replies: Sequence[str]
    seconds: float
    decode_s: float  # from the last request's first token on


def workloads(run: int, rng: Random) -> dict[str, Workload]:
    questions = [f"Explain {topic} to a curious student." for topic in rng.sample(TOPICS, 16)]
    quoting = f"{PASSAGES[run % len(PASSAGES)]}\n\nRepeat the text above, word for word."
    return {
        "one request that quotes": Workload([quoting], 96),
        "one ordinary request": Workload(questions[:1], 96),
        "16 streams": Workload(questions, 64),
    }


def contract(model: str, speculation: Mapping[str, Any]) -> dict[str, Any]:
    engine = {"model": model, "kv_cache": {"tokens": 8192, "prefix_sharing": "none"}, "speculation": speculation}
    classes = {"any": {"max_prompt_tokens": 512, "max_output_tokens": 128}}
    return {"service": "speculation", "backends": {"main": {"engine": engine}}, "traffic_classes": classes}


async def timed(port: int, model: str, workload: Workload) -> Result:
    first_tokens_s = []

    async def ask(client: AsyncOpenAI, prompt: str) -> str:
        pieces: list[str] = []
        async for chunk in await client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": prompt}],
            max_tokens=workload.max_tokens,
            temperature=0,
            stream=True,
        ):
            if not pieces:
                first_tokens_s.append(time.perf_counter())
            pieces.append(chunk.choices[0].delta.content or "")
        return "".join(pieces)

    async with AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
        started_s = time.perf_counter()
        replies = await asyncio.gather(*[ask(client, prompt) for prompt in workload.prompts])
        ended_s = time.perf_counter()
    return Result(replies, ended_s - started_s, ended_s - max(first_tokens_s))


def draft_counts(port: int) -> list[float]:
    """Accepted, and made, since the start."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10) as reply:
        page = reply.read().decode()
    patterns = [rf"^kvgate_speculation_{name}_total\S* (\S+)" for name in ("accepted", "guessed")]
    return [float(re.findall(pattern, page, re.MULTILINE)[0]) for pattern in patterns]


def compare(setup: str, runs: int, rng: Random) -> None:
    model, speculation = SETUPS[setup]
    rows: dict[str, list[tuple[float, ...]]] = {}
    with serve(contract(model, {"ngram": False})) as off_port, serve(contract(model, speculation)) as on_port:
        for port in (off_port, on_port):
            asyncio.run(timed(port, model, Workload(["Hello"], 2)))
        for run in range(runs):
            for name, workload in workloads(run, rng).items():
                before = draft_counts(on_port)
                ports = (off_port, on_port) if run % 2 else (on_port, off_port)
                results = {port: asyncio.run(timed(port, model, workload)) for port in ports}
                off, on = results[off_port], results[on_port]
                if on.replies != off.replies:
                    raise SystemExit(f"{setup}, {name}: speculation changed a reply")
                counts = [now - then for now, then in zip(draft_counts(on_port), before, strict=True)]
                rows.setdefault(name, []).append((off.seconds / on.seconds, off.decode_s / on.decode_s, *counts))
    for name, row in rows.items():
        whole, decode, accepted, drafted = zip(*row, strict=True)
        print(
            f"{setup}, {model}, {name}: {median(whole):.2f} times as fast ({min(whole):.2f} to {max(whole):.2f}), "
            f"{median(decode):.2f} after the first token; {sum(accepted):.0f} of {sum(drafted):.0f} guesses right",
            flush=True,
        )


class Stopwatched:
    """An engine whose clock runs only during its own steps. `as_library` calibrates it as `Engine` does."""

    def __init__(self, runner: Runner, speculates: bool, as_library: bool) -> None:
        self._offset_s = 0.0
        self.core = EngineCore(SpeculativeRunner(runner, ngram=True) if speculates else runner, self._clock)
        if speculates or not as_library:
            self.core.calibrate(briefly=as_library)
        self.core.submit(Job(0, [1, 2, 3], 8))  # warms up
        while self.core.busy:
            self.core.step()
        self._stopped_s = self._clock()
        self.replies: dict[int, list[int]] = defaultdict(list)

    def _clock(self) -> float:
        return time.thread_time() - self._offset_s

    def step(self, totals: Counter[str], streams: int) -> None:
        self._offset_s = time.thread_time() - self._stopped_s
        report, started_s, self._stopped_s = self.core.step(), self._stopped_s, self._clock()
        totals["prefill_s" if len(self.replies) < streams else "decode_s"] += self._stopped_s - started_s
        totals.update(drafted=report.draft_tokens, accepted=report.accepted_tokens)
        for progress in (each for each in report.progress if each.tokens):
            self.replies[progress.job_id] += progress.tokens
            totals["tokens"] += len(progress.tokens)


def unhelpful_jobs(rng: Random) -> dict[str, list[Job]]:
    """No reply repeats itself much. A prompt's tokens come up in them, so there are matches to be misled by."""
    encode = load_tokenizer(SMALL).encode
    text = encode(" ".join(PASSAGES))
    ways = {"greedy": {"presence_penalty": 2.0, "repetition_penalty": 5.0}, "sampled": {"temperature": 1.5}}
    cases = {}
    for way, settings in ways.items():
        for streams, tokens in ((1, 192), (4, 96), (16, 48)):
            prompts = [encode(f"Explain {topic} to a curious student.") for topic in rng.sample(TOPICS, streams)]
            cases[f"{streams} {way}"] = [
                Job(index, prompt, tokens, Sampling(seed=rng.getrandbits(64), **settings))
                for index, prompt in enumerate(prompts)
            ]
    long_prompt = random_prompt(rng, 2000) + rng.choices(text, k=2000)
    cases["1 sampled, after 4,000 tokens"] = [Job(0, long_prompt, 128, Sampling(1.5, seed=rng.getrandbits(64)))]
    return cases


def measure_cost(runs: int, quantization: Quantization, as_library: bool, rng: Random) -> bool:
    """Each copy of the model serves both ways in turn, since one may lie better in memory."""
    runners = [load_runner(EngineOptions(SMALL, "cpu", 8192, quantization=quantization)) for _ in range(2)]
    pairs = [[Stopwatched(each, each is on, as_library) for each in (off, on)] for off, on in (runners, runners[::-1])]
    cases: dict[str, tuple[Counter[str], Counter[str]]] = defaultdict(lambda: (Counter(), Counter()))
    for pair in pairs * runs:
        for name, jobs in unhelpful_jobs(rng).items():
            for engine in pair:
                engine.replies.clear()
                for job in jobs:
                    engine.core.submit(job)
            turns = list(zip(pair, cases[name], strict=True))[:: 1 if pair is pairs[0] else -1]  # the first is colder
            while turns := [turn for turn in reversed(turns) if turn[0].core.busy]:
                engine, totals = min(turns, key=lambda turn: turn[1]["tokens"])
                engine.step(totals, len(jobs))
            if pair[0].replies != pair[1].replies:
                raise SystemExit(f"cost, {name}: speculation changed a reply")
    for name, (off, on) in cases.items():
        print(
            f"cost, {name}: {on['decode_s'] / off['decode_s'] - 1:+.1%} on the time after the first token, and "
            f"{on['prefill_s'] / off['prefill_s'] - 1:+.1%} before; {on['accepted']} of {on['drafted']} guesses right, "
            f"in {on['tokens']} tokens"
        )
    return all(on["decode_s"] < (1 + MOST_COST) * off["decode_s"] for off, on in cases.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--setups", nargs="+", choices=[*SETUPS, "cost"], default=["ngram", "draft", "cost"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--quantization", choices=get_args(Quantization), default="none", help="for `cost`")
    parser.add_argument("--as-library", action="store_true", help="for `cost`: as in `Engine`, not as in a server")
    args, rng = parser.parse_args(), Random()
    for setup in (each for each in args.setups if each in SETUPS):
        compare(setup, args.runs, rng)
    if "cost" in args.setups and not measure_cost(args.runs, args.quantization, args.as_library, rng):
        raise SystemExit(f"n-gram speculation cost {MOST_COST:.0%} or more")


if __name__ == "__main__":
    main()
