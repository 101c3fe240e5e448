"""Where the kinds of server differ."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvgate.policies.contract.model import UpstreamKind


@dataclass(frozen=True, slots=True)
class Dialect:
    health_path: str  # one that starts with a slash is beside /v1, and any other is under it
    priorities: tuple[int | str, ...] = ()  # for high, normal, low and the batch lane
    takes_salt: bool = False
    counts_as_it_goes: bool = False  # it can put the usage so far in every chunk
    abort_s: float = 0.0  # how long it may go on with a request whose connection has closed
    seeds: int = 2**64  # how many it has
    hangs_up: bool = False  # after each stream, unannounced, so a request sent at once on that connection is lost
    is_hosted: bool = False  # it may charge for a request, and its capacity is its owner's concern
    is_llama_cpp: bool = False  # it has its own words for schemas, named tools and the repetition penalty
    gbnf_field: str | None = None  # where it takes a grammar, in GBNF alone, if it has no `structured_outputs`
    takes_template_variables: bool = True  # as `chat_template_kwargs`
    takes_bookkeeping: bool = False  # it is a hosted API, or may have one behind it
    calls_or_answers: bool = False  # a response format leaves it free to call a tool
    adapter_field: str | None = None  # where it takes an adapter's name, if not as `model`
    no_top_k: int | None = -1  # its word for no filter, if it has one
    lacks: tuple[str, ...] = ()  # parameters; `echo` stands for the prompt's log-probabilities


_NOT_JSON = ("structured_outputs.regex", "structured_outputs.choice", "structured_outputs.grammar")

DIALECTS: Mapping[UpstreamKind, Dialect] = {
    UpstreamKind.VLLM: Dialect("/health", (0, 1, 2, 3), takes_salt=True, counts_as_it_goes=True),
    # SGLang's /health may generate a token.
    UpstreamKind.SGLANG: Dialect(
        "models",
        (3, 2, 1, 0),
        takes_salt=True,
        counts_as_it_goes=True,
        abort_s=2.0,
        gbnf_field="ebnf",
        adapter_field="lora_path",
    ),
    UpstreamKind.LLAMA_CPP: Dialect(
        "/health",
        abort_s=1.0,
        seeds=2**32,
        hangs_up=True,
        is_llama_cpp=True,
        gbnf_field="grammar",
        no_top_k=0,
        lacks=("stop_token_ids", "echo", "structured_outputs.regex"),
    ),
    UpstreamKind.KVGATE: Dialect(
        "/ready",
        ("high", "normal", "low", "low"),
        takes_salt=True,
        counts_as_it_goes=True,
        takes_template_variables=False,
        takes_bookkeeping=True,
        calls_or_answers=True,
    ),
    UpstreamKind.OPENAI: Dialect(
        "models",
        is_hosted=True,
        takes_template_variables=False,
        takes_bookkeeping=True,
        calls_or_answers=True,
        no_top_k=None,
        lacks=("min_p", "repetition_penalty", "stop_token_ids", "echo", *_NOT_JSON),
    ),
}
