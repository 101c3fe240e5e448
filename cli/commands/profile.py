"""Measure a backend's step costs and KV capacity into a file, or take them from a table or a GPU's data sheet."""

import argparse
import json
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvgate import contracts
from kvgate.cli.output import ProgressBar
from kvgate.costs.profile import Origin, Profile, ProfileError
from kvgate.costs.step import NO_WORK
from kvgate.lab.profiling.estimate import GpuNode, estimate_profile, read_shape
from kvgate.lab.profiling.profile_file import profile_json, write_profile
from kvgate.lab.profiling.table import fit_table
from kvgate.policies import Contract, load_contract
from kvgate.policies.contract.model import Task

_LEAST_S, _MOST_S = 1, 3600
_SUSPECT_MISS = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("contract", nargs="?", type=Path, metavar="CONTRACT", help="the contract file; default: the packaged one")
    add("--output", type=Path, required=True, metavar="FILE", help="where to write the profile")
    add("--backend", metavar="NAME", help="the backend to profile; default: the contract's first")
    add("--model", help="a hub id or a folder in place of the backend's model; with --gpu, also a config file")
    add("--seconds", type=_seconds, help="how long to measure, after loading; default: 25")
    add("--gpu", metavar="[Nx]NAME", help="estimate for this GPU, such as h100 or 4xa100-80gb, and run nothing")
    add("--table", type=Path, metavar="FILE", help="with --gpu: fit the costs to this CSV of measured step times")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="rows of the table to use; also !=")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    _check_usage(args)
    contract, backend = _contract(args)
    if args.gpu:
        profile, fit = _estimated(args, contract, backend)
        longest = profile.capacity.context_tokens
    else:
        (profile, longest), fit = _measured(args, contract, backend), None
    write_profile(profile, args.output)
    result = {"version": 1, "file": str(args.output), "profile": profile_json(profile), "table": fit}
    print(json.dumps(result, indent=2) if args.json else _text(args.output, profile, fit, longest))
    return 0


def _seconds(text: str) -> int:
    if not (text.isdecimal() and _LEAST_S <= int(text) <= _MOST_S):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {_LEAST_S} to {_MOST_S}")
    return int(text)


def _check_usage(args: argparse.Namespace) -> None:
    if args.where and not args.table:
        raise ProfileError("--where chooses rows of a --table, and there is none")
    if args.table and not args.gpu:
        raise ProfileError("a table does not give the KV pool's size, so name its hardware too, as in --gpu 4xh100")
    if args.gpu and args.seconds:
        raise ProfileError("--seconds is for measuring, and --gpu measures nothing")
    if args.output.is_dir() or not args.output.parent.is_dir():  # before minutes are spent on measuring
        raise ProfileError(f"cannot write {args.output}: name a file in a folder that exists")
    for source in (args.contract, args.table, args.model and Path(args.model)):
        if source and source.is_file() and args.output.exists() and args.output.samefile(source):
            raise ProfileError(f"--output would replace {source}; name another file")


def _contract(args: argparse.Namespace) -> tuple[Contract, str]:
    contract = load_contract(args.contract or Path(contracts.__file__).with_name("default.yaml"))
    name = args.backend or next(iter(contract.backends))
    if name not in contract.backends:
        raise ProfileError(f"no backend is named {name!r}; the contract has {', '.join(contract.backends)}")
    if (task := contract.backends[name].task) is not Task.GENERATE:
        raise ProfileError(f"backend {name} has `task: {task}`, and a profile is of generation; see --backend")
    if args.model:
        spec = contract.backends[name].with_model(args.model)
        contract = replace(contract, backends={**contract.backends, name: spec})
    return contract, name


def _measured(args: argparse.Namespace, contract: Contract, backend: str) -> tuple[Profile, int]:
    """Also the longest prompt that was timed."""
    seconds, spec = args.seconds or 25, contract.backends[backend]
    if upstream := spec.upstream:
        if not all(map(find_spec, ("aiohttp", "tokenizers", "jinja2"))):
            raise ProfileError("measuring an upstream needs the `gateway` extra: in a clone, pip install '.[gateway]'")

        from kvgate.lab.profiling.upstream import measure_upstream

        print(f"Probing backend {backend}, then measuring for {seconds} s. Keep other traffic off it.", file=sys.stderr)
        with ProgressBar("measuring") as progress:
            return measure_upstream(contract, backend, upstream, seconds, progress)
    if not find_spec("torch"):
        raise ProfileError("measuring needs the `serve` extra: in a clone, pip install '.[serve]'. --gpu does not")

    from kvgate.gateway.backends.fleet import model_loader
    from kvgate.lab.profiling.measure import measure_engine

    spec = replace(spec, engine=replace(spec.engine, host_tokens=None))  # made-up prompts must not fill a shared tier
    print(f"Loading backend {backend}, then measuring for {seconds} s. Keep the machine quiet.", file=sys.stderr)
    with ProgressBar("measuring") as progress:
        return measure_engine(contract, backend, model_loader(spec), seconds, progress)


def _estimated(args: argparse.Namespace, contract: Contract, backend: str) -> tuple[Profile, dict[str, Any] | None]:
    node = GpuNode.parse(args.gpu)
    spec = contract.backends[backend]
    if spec.engine.ranks not in (1, node.count):
        wanted = f"{spec.engine.ranks}x{node.gpu}"
        raise ProfileError(f"each replica of backend {backend} runs on {spec.engine.ranks} GPUs; write --gpu {wanted}")
    if spec.engine.pipeline_parallel > 1 and not args.table:
        raise ProfileError("--gpu estimates GPUs that share each layer, not a pipeline; measure it, or add a --table")
    shape = replace(read_shape(spec.model), quantization=spec.engine.quantization, kv_dtype=spec.engine.kv_dtype)
    profile = estimate_profile(shape, node)
    if not args.table:
        return profile, None
    fit = fit_table(args.table, args.where)
    return replace(profile, origin=Origin.TABLE, costs=fit.costs), {
        "rows": fit.rows,
        "rows_used": fit.rows_used,
        "prefill_error": round(fit.mean_miss("prompt_time"), 3),
        "decode_error": round(fit.mean_miss("token_time"), 3),
        "worst": {"column": fit.misses[0].column, "shape": fit.misses[0].shape, "error": round(fit.misses[0].share, 3)},
    }


def _text(path: Path, profile: Profile, fit: dict[str, Any] | None, longest_prompt: int) -> str:
    """Its figures are for prompts no longer than `longest_prompt`, so that none is an extrapolation."""
    costs, sizes = profile.costs, profile.capacity
    prompt, replies = min(sizes.step_tokens, longest_prompt), min(16, sizes.step_sequences)
    context = min(512, longest_prompt)
    prefill_s = costs.of_step(NO_WORK.with_chunk(0, prompt))
    one_ms, many_ms = (1000 * costs.of_step(costs.decoding(count, count * context)) for count in (1, replies))
    lines = [
        f"Wrote {path}: {profile.label}.",
        f"  prefill  {prompt / prefill_s:,.0f} tokens a second, on {prompt:,} tokens",
        f"  decode   {one_ms:,.1f} ms a token for one reply, and {many_ms:,.1f} ms for {replies}, "
        f"after {context} tokens",
        f"  KV pool  {sizes.kv_tokens:,} tokens, with a window of {sizes.context_tokens:,}",
    ]
    if profile.origin is Origin.MEASURED:
        lines.append(f"  fit      within {costs.error:.0%} of a step's time on average")
    if fit:
        worst = fit["worst"]
        lines[-1] += "; computed from the GPU's memory, not measured"
        lines += [
            f"  fit      to {fit['rows_used']:,} of {fit['rows']:,} rows: within {fit['prefill_error']:.0%} for "
            f"prefill and {fit['decode_error']:.0%} for decode on average",
            f"           at worst {worst['error']:+.0%}, for the {worst['column']} of {worst['shape']}",
        ]
        if abs(worst["error"]) > _SUSPECT_MISS:
            lines.append("If those rows are wrong, leave them out with --where COLUMN!=VALUE.")
    return "\n".join(lines)
