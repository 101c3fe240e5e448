"""The input files of `explain` and `test`: a request, a load, and cases. Each reader raises CaseError or OSError."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from kvgate.gateway.api.openai_body import MAX_COUNT, parse_description
from kvgate.gateway.api.overrides import MAX_DEADLINE_MS
from kvgate.lab.cases import CaseError
from kvgate.lab.cases.load import BackendLoad, EarlierRequests, StatedLoad
from kvgate.lab.traffic import Arrival
from kvgate.lab.traffic.rows import MAX_SEQUENCES
from kvgate.policies.contract.diagnostics import Code, ContractError, printable, quote, suggest
from kvgate.policies.contract.document import Document, KeyPath
from kvgate.policies.contract.load import load_document, read_bytes
from kvgate.policies.contract.model import Contract, Priority
from kvgate.policies.contract.schema import FLAG, VERSION_1, Schema, choice, mapping, number
from kvgate.policies.contract.source import MAX_FILE_BYTES
from kvgate.policies.decisions import Decision, Reason, RefusedError
from kvgate.policies.request import AdmissionParams
from kvgate.policies.text import decode_text

MAX_EARLIER_REQUESTS = 20_000  # in one load
MAX_EARLIER_S = 600

_TEXT = {"type": "string", "minLength": 1}
_REQUEST = mapping(
    {"prompt_tokens": "The prompt's length."},
    prompt_tokens=number(1, MAX_COUNT),
    max_tokens=number(1, MAX_COUNT),
    tenant_id=_TEXT,
    task_type=_TEXT,
    model=_TEXT,
    priority=choice(priority.name.lower() for priority in Priority),
    deadline_ms=number(1, MAX_DEADLINE_MS, "number"),
    n=number(1, MAX_SEQUENCES),
    structured=FLAG,
    max_tokens_is_ceiling=FLAG,
    request_id=_TEXT,  # these two decide nothing, but a request for `explain` may have them
    stream=FLAG,
)
_BUSY = mapping(
    kv_percent=number(0, 100, "number"), decoding=number(1, 10**5), prefill_tokens=number(0, MAX_COUNT), down=FLAG
)
_EARLIER = mapping(
    {"request": "The request that came earlier."},
    request=_REQUEST,
    count=number(1, MAX_EARLIER_REQUESTS),
    over_seconds=number(0, MAX_EARLIER_S, "number"),
)
_EXPECT = mapping(
    {"decision": "One of accept, delay, reduce, route and refuse."},
    decision=choice(Decision),
    reason=choice(Reason),
    rule=_TEXT,
    traffic_class=_TEXT,
    backend=_TEXT,
    prompt_tokens=number(1, MAX_COUNT),
    max_tokens=number(1, MAX_COUNT),
)

_LOAD = mapping(
    backends={"type": "object", "properties": {}, "additionalProperties": _BUSY},
    earlier={"type": "array", "items": _EARLIER},
    tokens_today=number(0, 10**15),
)
_CASE = mapping(
    {"name": "What the case shows.", "request": "The request to decide.", "expect": "The decision that it should get."},
    name=_TEXT,
    request=_REQUEST,
    load=_LOAD,
    expect=_EXPECT,
)
_LOAD_FILE = mapping(version=VERSION_1, **_LOAD["properties"])
_CASES_FILE = mapping(
    {"cases": "A list of requests, each with its expected decision."},
    version=VERSION_1,
    cases={"type": "array", "items": _CASE, "minItems": 1},
)

_Read = TypeVar("_Read")
_Data = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Case:
    """One test of a contract: a request, a load, and the expected decision."""

    name: str
    line: int
    request: Arrival
    load: StatedLoad
    expected: _Data  # some keys of an answer


def read_request(file: str) -> Arrival:
    """A body for /kvgate/decide, read by the server's own parser."""
    content = read_bytes(file)
    if len(content) > MAX_FILE_BYTES:
        raise CaseError(f"{file}: the file is larger than {MAX_FILE_BYTES} bytes")
    try:
        parsed = parse_description(decode_text(content).encode(), {})
    except UnicodeError:
        raise CaseError(f"{file}: this is not Unicode text; save it as UTF-8") from None
    except RefusedError as error:
        raise CaseError(printable(f"{file}: {error}")) from None
    if unread := [*parsed.ignored, *parsed.extensions]:  # a misspelt field would change the answer unseen
        fix = suggest(unread[0], _REQUEST["properties"])
        raise CaseError(f"{file}: no decision depends on a field named {quote(unread[0])}; {fix}")
    if parsed.stated_tokens is None:
        raise CaseError(f"{file}: no tokenizer is loaded here, so give `prompt_tokens` in place of the prompt")
    return _arrival(parsed.stated_tokens, parsed.tenant_id, parsed.params)


def read_load(file: str, contract: Contract) -> StatedLoad:
    return _read(file, _LOAD_FILE, "load", lambda document: _load(document, (), document.data, contract, file))


def read_cases(file: str, contract: Contract) -> list[Case]:
    def cases(document: Document) -> Iterator[Case]:
        for index, data in enumerate(document.data["cases"]):
            path = "cases", index
            load = _load(document, (*path, "load"), data["load"], contract, file) if "load" in data else StatedLoad()
            yield Case(data["name"], document.line(path), _request(data["request"]), load, data["expect"])

    return _read(file, _CASES_FILE, "cases file", lambda document: list(cases(document)))


def _read(file: str, file_schema: Schema, kind: str, build: Callable[[Document], _Read]) -> _Read:
    try:
        return load_document(read_bytes(file), file, file_schema, kind, build)
    except ContractError as error:
        raise CaseError(str(error)) from None


def _load(document: Document, path: KeyPath, data: _Data, contract: Contract, file: str) -> StatedLoad:
    backends = {name: BackendLoad(**state) for name, state in data.get("backends", {}).items()}
    for name in backends.keys() - contract.backends.keys():
        message, fix = f"the contract has no backend named {quote(name)}", suggest(name, contract.backends)
        document.report(Code.UNKNOWN_NAME, (*path, "backends", name), message, fix, at_key=True)
    earlier = tuple(
        EarlierRequests(**group | {"request": _request(group["request"])}) for group in data.get("earlier", ())
    )
    if (count := sum(group.count for group in earlier)) > MAX_EARLIER_REQUESTS:
        message = f"this load has {count} earlier requests, and the limit is {MAX_EARLIER_REQUESTS}"
        document.report(Code.OUT_OF_RANGE, (*path, "earlier"), message, "`kvgate simulate` plays more", at_key=True)
    return StatedLoad(backends, earlier, data.get("tokens_today"), f"{file}:{document.line(path)}")


def _request(data: _Data) -> Arrival:
    priority = Priority[data["priority"].upper()] if "priority" in data else None
    keys = ("max_tokens", "max_tokens_is_ceiling", "deadline_ms", "n", "structured")
    stated = {key: data[key] for key in keys if key in data}
    params = AdmissionParams(data.get("model"), data.get("task_type"), priority, **stated)
    return _arrival(data["prompt_tokens"], data.get("tenant_id"), params)


def _arrival(prompt_tokens: int, tenant: str | None, params: AdmissionParams) -> Arrival:
    """A request whose reply runs until a limit ends it."""
    return Arrival(
        at_s=0.0,
        prompt_tokens=prompt_tokens,
        output_tokens=MAX_COUNT,
        max_tokens=params.max_tokens,
        traffic_class=params.traffic_class,
        tenant=tenant,
        deadline_ms=params.deadline_ms,
        priority=params.priority,
        model=params.model,
        n=params.n,
        structured=params.structured,
        max_tokens_is_ceiling=params.max_tokens_is_ceiling,
    )
