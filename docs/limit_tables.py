"""The rows of reference/limits.md, with each figure taken from the constant that enforces it."""

# ruff: noqa: E501

import re

from kvgate.cli.fleet import _MAX_KV_TOKENS, MAX_REPLICAS
from kvgate.engine.checkpoint import MAX_SETTINGS_BYTES
from kvgate.engine.execution.devices import MAX_HEAD_DIM
from kvgate.engine.model.adapters import _LONGEST_HEADER_BYTES
from kvgate.engine.model.weights.cache import KEPT_ENTRIES, MAX_UNUSED_DAYS
from kvgate.engine.process import MAX_UNSENT_BYTES
from kvgate.engine.sampling.grammars import CACHED_CHARACTERS, CACHED_GRAMMARS
from kvgate.engine.text.sandbox import MAX_CPU_S, MAX_MEMORY_BYTES
from kvgate.engine.text.template import MAX_RENDERED_CHARS
from kvgate.engine.text.turns import MAX_BYTES
from kvgate.engine.text.words import MAX_WORDS
from kvgate.gateway.api.call_ids import MAX_CALL_ID_CHARS
from kvgate.gateway.api.conversation import (
    MAX_CONTENT_PARTS,
    MAX_MEDIA_PARTS,
    MAX_MESSAGES,
    MAX_TOOL_CALLS,
)
from kvgate.gateway.api.openai_body import MAX_CHOICES, MAX_COUNT
from kvgate.gateway.api.overrides import MAX_DEADLINE_MS, MAX_SALT_CHARS
from kvgate.gateway.api.pooling import MAX_INPUTS
from kvgate.gateway.api.responses import MAX_ITEMS
from kvgate.gateway.api.structured import MAX_CHOICES as MAX_CHOICE_STRINGS
from kvgate.gateway.api.structured import MAX_TOOL_NAME_CHARS, MAX_TOOLS
from kvgate.gateway.api.template_fields import MAX_TEMPLATE_VARIABLE_BYTES
from kvgate.gateway.backends.upstream.client import _MAX_ERROR_BYTES, _MAX_PAGE_BYTES
from kvgate.gateway.backends.upstream.connections import MAX_REPLY_HEAD_BYTES
from kvgate.gateway.backends.upstream.extra_fields import MAX_EXTRA_BYTES, MAX_EXTRA_BYTES_PER_TOKEN
from kvgate.gateway.backends.upstream.pool import MAX_ADDRESSES
from kvgate.gateway.backends.upstream.pooling.reply import MAX_VECTOR_BYTES
from kvgate.gateway.backends.upstream.stream import _MAX_LOGPROB_BYTES, _MAX_TOKEN_CHARS, MAX_EVENT_BYTES
from kvgate.gateway.backends.upstream.tool_calls import MAX_CALLS
from kvgate.gateway.backends.upstream.tracking import MAX_KEYS
from kvgate.gateway.backends.upstream.validation import MAX_CHECK_WAIT_S
from kvgate.gateway.backends.upstream.vocabulary import MAX_VOCAB_TOKENS
from kvgate.gateway.batches.concurrency import _ALL_BYTES, _TENANT_BYTES
from kvgate.gateway.batches.input_file import MAX_CUSTOM_ID_CHARS
from kvgate.gateway.batches.runner import JOBS_AT_ONCE, MAX_LINES_IN_FLIGHT
from kvgate.gateway.batches.storage.jobs import MAX_LISTED_ERRORS
from kvgate.gateway.batches.worker import MAX_BLANK_LINES
from kvgate.gateway.bounded_json import MAX_DEPTH as MAX_JSON_DEPTH
from kvgate.gateway.bounded_json import MAX_ESCAPES, MAX_PROMPT_IDS, MAX_VALUES
from kvgate.gateway.config.secret import MAX_SECRET_BYTES
from kvgate.gateway.config.tokens import MAX_CACHED_TOKENS, MAX_JWKS_BYTES, MAX_JWKS_KEYS, MAX_TOKEN_CHARS
from kvgate.gateway.fields import MAX_CONSTRAINT_CHARS, MAX_IGNORED_FIELDS, MAX_NAME_CHARS, MAX_REQUEST_ID_CHARS
from kvgate.gateway.generation import MAX_PROMPT_BYTES, MAX_TOKEN_ID
from kvgate.gateway.histories import MAX_HISTORY_BYTES, MAX_HISTORY_S, MAX_RECALLED_BODY_BYTES
from kvgate.gateway.http.batches import (
    _MAX_BATCHES_LISTED,
    _MAX_FILES_LISTED,
    MAX_METADATA_KEY_CHARS,
    MAX_METADATA_PAIRS,
    MAX_METADATA_VALUE_CHARS,
)
from kvgate.gateway.http.connection import (
    HEAD_TIMEOUT_S,
    MAX_CONNECTIONS,
    MAX_HEAD_BYTES,
    MAX_HEADERS,
    MAX_PIPELINED,
    UNREAD_TIMEOUT_S,
)
from kvgate.gateway.http.transfer import MAX_BYTES_BESIDE_FILE, MAX_FILENAME_CHARS, MAX_TENANT_UPLOADS, MAX_UPLOADS
from kvgate.gateway.limits import Limits
from kvgate.gateway.prompts.grammar_cache import MAX_CACHED_BYTES, MAX_WAIT_S
from kvgate.gateway.prompts.grammar_cache import MAX_WAITING as MAX_WAITING_TO_COMPILE
from kvgate.gateway.prompts.text_count import MAX_CACHE_BYTES, MAX_EXACT_BYTES, MAX_LATE_BYTES
from kvgate.gateway.quotas.store import MAX_UNLISTED_IN_USAGE
from kvgate.gateway.requests.preprocess import MAX_LOGPROBS
from kvgate.gateway.sampling import MAX_BIASED_TOKENS, MAX_STOP_CHARS, MAX_STOP_STRINGS, MAX_STOP_TOKENS
from kvgate.gateway.sessions.recogniser import MAX_ALIKE, MAX_MARKS
from kvgate.gateway.telemetry.logs import MAX_WAITING_LINES
from kvgate.gateway.telemetry.metrics import MAX_BUDGET_BOUNDS, MAX_SERIES
from kvgate.gateway.telemetry.sessions import MAX_FOLLOWED
from kvgate.lab.cases.files import MAX_EARLIER_REQUESTS, MAX_EARLIER_S
from kvgate.lab.diagnosis.live import MAX_STATUS_BYTES
from kvgate.lab.diagnosis.request import MAX_NEIGHBOURS
from kvgate.lab.discovery.server import TIMEOUT_S as DISCOVERY_TIMEOUT_S
from kvgate.lab.load.run import MAX_OPEN, MAX_PER_SECOND, MAX_PROMPT_TOKENS
from kvgate.lab.profiling.from_log import MAX_REQUESTS as MAX_FITTED_REQUESTS
from kvgate.lab.profiling.from_log import MIN_REQUESTS as MIN_FITTED_REQUESTS
from kvgate.lab.profiling.profile_file import MAX_FILE_BYTES as MAX_PROFILE_BYTES
from kvgate.lab.profiling.table import MAX_FILE_CHARS
from kvgate.lab.reports.usage import MAX_TABLE_ROWS
from kvgate.lab.results.summary import MAX_TENANTS
from kvgate.lab.suggest.classes import MAX_NAMED_CLASSES
from kvgate.lab.suggest.quotas import MAX_NEW_TENANTS, MAX_TRACKED_TENANTS
from kvgate.lab.suggest.survey import MAX_STRETCH_REQUESTS
from kvgate.lab.traffic.mix import _MAX_PER_SECOND, _MAX_RETRIES, _MAX_SECONDS, MAX_TURNS, MAX_VARIANTS
from kvgate.lab.traffic.prefixes import _MAX_PREFIXES, _MAX_SESSIONS
from kvgate.lab.traffic.rows import MAX_LINE_CHARS, MAX_SEQUENCES, MAX_TOKENS
from kvgate.lab.traffic.rows import MAX_NAME_CHARS as MAX_TRACE_NAME_CHARS
from kvgate.lab.usage.tally import GROUPS_IN_MEMORY
from kvgate.policies.admission.controller import _MAX_RETRIES_SAVED, _RETRIES_PER_ARRIVAL, MAX_WAITING
from kvgate.policies.admission.fair_queue import _MIN_TENANTS_KEPT
from kvgate.policies.admission.request import DEFAULT_MAX_WAIT_S
from kvgate.policies.admission.sessions import MAX_PAUSE_S, MAX_REMEMBERED, MAX_SIDE_CALLS
from kvgate.policies.admission.tier_mirror import MAX_SHARED_KEYS
from kvgate.policies.contract.checks import MAX_PROCESSES
from kvgate.policies.contract.schema import contract_schema, keys_of
from kvgate.policies.contract.source import MAX_ERRORS, MAX_FILE_BYTES
from kvgate.policies.contract.tree import MAX_DEPTH, MAX_NODES, MAX_VALUE_CHARS
from kvgate.policies.identity import MAX_TENANT_ID_CHARS
from kvgate.policies.rules.fitting import MAX_OBSERVED_REPLY_TOKENS

KEYS = dict(keys_of(contract_schema()))
ENGINE = "backends.NAME.engine"
LIMITS = Limits()


def size(count):
    """A count of bytes in the largest unit that divides it."""
    unit, name = next(each for each in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")) if count % each[0] == 0)
    return f"{count // unit} {name}"


def time(seconds):
    unit, name = next(
        (each for each in ((86_400, "days"), (3600, "hours"), (60, "minutes")) if seconds > each[0]), (1, "s")
    )
    return f"{seconds / unit:g} {name}"


def setting(path):
    return f"{KEYS[path]['default']:,}, or up to {KEYS[path]['maximum']:,} with `{path.rpartition('.')[2]}`"


def longest_name(path):
    pattern = KEYS[path]["propertyNames"]["pattern"]
    return f"{max(length for length in range(1000) if re.fullmatch(pattern, 'a' * length))} characters"


SANDBOX = f"{time(MAX_CPU_S)} of CPU and {size(MAX_MEMORY_BYTES)}"
QUEUE_FULL = "503 `queue_full`"
STORAGE_FULL = "400 `storage_limit_exceeded`, or 507 `storage_full`"
ERROR = "An error"
NO_LOAD = "It does not load"
EVICTED = "The oldest are dropped"

# fmt: off
LIMIT_TABLES = {
    "connections": [
        ("Open connections", f"{MAX_CONNECTIONS:,}, or half of `ulimit -Hn` if that is fewer", "503, and the connection is closed"),
        ("Request line and headers, or trailers", f"{size(MAX_HEAD_BYTES)} and {MAX_HEADERS} headers", "400, and the connection is closed"),
        ("Time for the headers to arrive", time(HEAD_TIMEOUT_S), "The connection is closed"),
        ("Pipelined requests not yet answered", f"{MAX_PIPELINED}", "400, and the connection is closed"),
        ("Time for which a peer reads nothing", time(UNREAD_TIMEOUT_S), "The connection is reset"),
    ],
    "requests": [
        ("Body, both as sent and with any gzip decoded", size(LIMITS.body_bytes), "413"),
        ("Time for the body to arrive", time(LIMITS.body_timeout_s), "400"),
        ("JSON, apart from token ids. The `arguments` of a chat's tool calls together get as much again.", f"{MAX_JSON_DEPTH} levels and {MAX_VALUES:,} values", "400"),
        ("Backslashes in a body", f"{MAX_ESCAPES:,}", "400"),
        ("Prompt, or all the prompts of a list", f"{size(MAX_PROMPT_BYTES)} of text with its tools, or {MAX_PROMPT_IDS:,} token ids", "400"),
        ("Chat", f"{MAX_MESSAGES:,} messages, each with {MAX_CONTENT_PARTS:,} parts and {MAX_TOOL_CALLS} tool calls", "400"),
        ("The history of a [response](responses.md), with what it cites", f"{MAX_ITEMS:,} items, within the limits of a body and of a chat", "400, or 413"),
        ("A request to the [Messages API](messages.md)", "Those of a chat, in which each `tool_result` is a message", "400"),
        ("A tool call's id, in the Responses and Messages APIs", f"{MAX_CALL_ID_CHARS:,} characters", "400"),
        ("Images and other media in a chat, which do not count as text", f"{MAX_MEDIA_PARTS:,}, and {size(LIMITS.held_media_bytes // 2)} for all the choices together", "400"),
        ("[Inputs to embed, or documents to rank](embeddings.md)", f"{MAX_INPUTS:,}, together within the limit of one prompt", "400"),
        ("Choices: `n` times the prompts", f"{MAX_CHOICES}", "400"),
        ("`max_tokens` and `prompt_tokens`", f"{MAX_COUNT:,}", "400"),
        ("A token id", f"{MAX_TOKEN_ID:,}", "400"),
        ("`stop` or `stop_sequences`", f"{MAX_STOP_STRINGS} strings of {MAX_STOP_CHARS} characters", "400"),
        ("`chat_template_kwargs` and `documents`, as JSON", size(MAX_TEMPLATE_VARIABLE_BYTES), "400"),
        ("A chat with template variables, as an engine's template writes it", f"{MAX_RENDERED_CHARS:,} characters", "400"),
        ("Names in `X-Kvgate-Ignored`", f"{MAX_IGNORED_FIELDS}", "`...` stands for the rest"),
        ("`logit_bias`", f"{MAX_BIASED_TOKENS:,} token ids", "400"),
        ("`stop_token_ids`", f"{MAX_STOP_TOKENS} token ids", "400"),
        ("Logprobs that a reply could have: its tokens, echoed ones too, times (1 + `top_logprobs`)", f"{MAX_LOGPROBS:,}", "400. An observed reply ends there instead."),
        ("Request id", f"{MAX_REQUEST_ID_CHARS} printable ASCII characters", "400"),
        ("Tenant id", f"{MAX_TENANT_ID_CHARS} characters", "400"),
        ("A [JWT](identity.md#json-web-tokens)", f"{MAX_TOKEN_CHARS:,} characters", "401"),
        ("Any other name", f"{MAX_NAME_CHARS} characters", "400"),
        ("`cache_salt`, or a session id", f"{MAX_SALT_CHARS:,} characters", "400"),
        ("Deadline", time(MAX_DEADLINE_MS / 1000), "400"),
        ("A stream that its client does not read", f"{size(LIMITS.unsent_bytes)} unsent, or one write blocked for {time(LIMITS.stall_timeout_s)}", "The request is cancelled, and its connection closed"),
    ],
    "grammars": [
        ("A schema, regex or grammar, or the enforced schemas of all tools", f"{MAX_CONSTRAINT_CHARS:,} characters", "400"),
        ("Strings in a `choice`", f"{MAX_CHOICE_STRINGS:,}", "400"),
        ("Tools", f"{MAX_TOOLS:,}, with names of {MAX_TOOL_NAME_CHARS} characters", "400"),
        ("Compiling a grammar", SANDBOX, "400"),
        ("Following a grammar", "llguidance's limits on the work for one token", "That reply ends with an error"),
    ],
    "queues": [
        (f"Bodies of up to {size(LIMITS.small_body_bytes)} waiting to be tokenized", f"{LIMITS.small_backlog:,}", QUEUE_FULL),
        ("Larger bodies waiting to be tokenized", size(LIMITS.large_backlog_bytes), QUEUE_FULL),
        ("Media in requests that wait or run. One tenant gets half of what the others leave.", size(LIMITS.held_media_bytes), QUEUE_FULL),
        ("Requests waiting for a grammar to compile. One tenant gets half of the free places.", f"{MAX_WAITING_TO_COMPILE}, for {time(MAX_WAIT_S)}", QUEUE_FULL),
        ("Requests waiting for one backend", f"{MAX_WAITING:,}", f"{QUEUE_FULL}, for the request that ranks last"),
        ("The wait of a request whose class has no TTFT budget", f"{time(DEFAULT_MAX_WAIT_S)} in a queue that stands still, or the class's `max_queue_ms`", "503 `queue_timeout`"),
    ],
    "batches": [
        ("A file", size(LIMITS.file_bytes), "413 `file_too_large`"),
        ("Time for an upload", time(LIMITS.upload_timeout_s), "400"),
        ("A file's name", f"{MAX_FILENAME_CHARS} characters", "400"),
        ("An upload's form, apart from the file", size(MAX_BYTES_BESIDE_FILE), "400"),
        ("Concurrent uploads", f"{MAX_TENANT_UPLOADS} for a tenant, {MAX_UPLOADS} in all", QUEUE_FULL),
        ("Lines in a job", f"{LIMITS.batch_lines:,}, and {MAX_BLANK_LINES:,} blank ones", "The job fails"),
        ("A line", f"{size(LIMITS.body_bytes)}, with a `custom_id` of {MAX_CUSTOM_ID_CHARS} characters", "That line gets an error"),
        ("A job's `metadata`", f"{MAX_METADATA_PAIRS} keys of {MAX_METADATA_KEY_CHARS} characters, with values of {MAX_METADATA_VALUE_CHARS}", "400"),
        ("Bytes of stored files and of unfinished jobs' results", f"{size(LIMITS.tenant_stored_bytes)} for a tenant, {size(LIMITS.stored_bytes)} in all", STORAGE_FULL),
        ("Stored files, and separately stored jobs", f"{LIMITS.tenant_stored_objects:,} for a tenant, {LIMITS.stored_objects:,} in all", STORAGE_FULL),
        ("Unfinished jobs", f"{LIMITS.tenant_unfinished_batches} for a tenant, {LIMITS.unfinished_batches:,} in all", STORAGE_FULL),
        ("Free disk space", f"At least {size(LIMITS.disk_spare_bytes)}", "507 `disk_full`"),
        ("A tenant's jobs that run at once", f"{JOBS_AT_ONCE}", "Later jobs wait"),
        ("Lines in flight", f"{MAX_LINES_IN_FLIGHT:,}, with {size(_TENANT_BYTES)} for a tenant and {size(_ALL_BYTES)} in all", "The rest stay on disk"),
        ("Bad lines in a job's `errors`", f"{MAX_LISTED_ERRORS}", "The rest are only in its error file"),
        ("A page of a listing", f"{_MAX_FILES_LISTED:,} files, or {_MAX_BATCHES_LISTED} jobs", "400"),
    ],
    "upstreams": [
        ("One vector of a reply, as JSON", size(MAX_VECTOR_BYTES), "The call [fails](upstreams.md#failures)"),
        ("An event of a stream, or a reply that is not streamed", f"{size(MAX_EVENT_BYTES)}, and {size(_MAX_LOGPROB_BYTES)} more for each echoed token", "A [broken stream](upstreams.md#failures)"),
        ("A reply's text", f"{_MAX_TOKEN_CHARS} characters for each token allowed", "A broken stream"),
        ("A reply's [extra fields](upstreams.md#what-comes-back)", f"{size(MAX_EXTRA_BYTES)}, and {size(MAX_EXTRA_BYTES_PER_TOKEN)} more for each token allowed; nested {MAX_JSON_DEPTH} deep", "A broken stream"),
        ("An [observed](observe.md) reply with no `max_tokens`", f"{MAX_OBSERVED_REPLY_TOKENS:,} tokens", "It ends with `length`"),
        ("A reply's tool calls", f"{MAX_CALLS:,}", "A broken stream"),
        ("The status line and headers of a reply", size(MAX_REPLY_HEAD_BYTES), "The call [fails](upstreams.md#failures)"),
        ("An error's body", size(_MAX_ERROR_BYTES), "The rest is not read"),
        ("A page such as `/metrics`", size(_MAX_PAGE_BYTES), "The rest is not read"),
        ("Validating a reply or a tool call. Each tenant has one validated at a time.", f"{SANDBOX}, and {time(MAX_CHECK_WAIT_S)} including the wait", "503, or an error event"),
        ("Addresses of one DNS name", f"{MAX_ADDRESSES:,}", "The lookup fails, and the last addresses stay"),
        ("A vocabulary that is read from llama.cpp", f"{MAX_VOCAB_TOKENS:,} tokens", "The gateway does not start"),
        ("The retry budget. It does not count retries after a busy reply to only one tenant.", f"{_RETRIES_PER_ARRIVAL:.0%} of arrivals, with up to {_MAX_RETRIES_SAVED:g} saved up", "503"),
        ("Time between [canaries](upstreams.md#outlier-detection) to one replica", f"At least {time(LIMITS.upstream_check_every_s)}", "The last canary's result stands"),
    ],
    "contracts": [
        ("The file", f"{size(MAX_FILE_BYTES)}, {MAX_DEPTH} levels, and {MAX_NODES:,} keys and values once aliases are expanded", "`limit-exceeded`"),
        ("A value", f"{MAX_VALUE_CHARS:,} characters", "`limit-exceeded`"),
        ("Errors reported", f"{MAX_ERRORS}", "Checking stops"),
        ("Classes", f"{KEYS['traffic_classes']['maxProperties']}", ERROR),
        ("Backends", f"{KEYS['backends']['maxProperties']}", ERROR),
        ("An engine's adapters", f"{KEYS[ENGINE + '.adapters']['maxProperties']:,}", ERROR),
        ("The name of a class, backend or plan", longest_name("traffic_classes"), ERROR),
        ("The name of a tenant", longest_name("tenants"), ERROR),
        ("The name of an adapter", longest_name(f"{ENGINE}.adapters"), ERROR),
        ("A secret", size(MAX_SECRET_BYTES), "The gateway does not start, or rejects the reload"),
        ("An issuer's key set", f"{size(MAX_JWKS_BYTES)} and {MAX_JWKS_KEYS} keys, within {time(LIMITS.jwks_timeout_s)}", "The fetch fails, and the last keys stay in use"),
        ("Processes of one engine, over all its ranks and replicas", f"{MAX_PROCESSES}", ERROR),
    ],
    "models": [
        ("A model's file of settings, or its chat template", size(MAX_SETTINGS_BYTES), NO_LOAD),
        ("A model's `head_dim`", f"{MAX_HEAD_DIM}", NO_LOAD),
        ("The header of an adapter's weights", size(_LONGEST_HEADER_BYTES), NO_LOAD),
        ("An adapter's rank", setting(f"{ENGINE}.max_adapter_rank"), NO_LOAD),
        ("Adapters in one batch", setting(f"{ENGINE}.max_resident_adapters"), "The request waits"),
        ("An engine's output that the gateway has yet to read", size(MAX_UNSENT_BYTES), "The engine waits, and loses nothing"),
    ],
    "caches": [
        ("Tokenized chat turns, for each engine's tokenizer", size(MAX_BYTES), EVICTED),
        ("Counts and keys of recent text, for each upstream", size(MAX_CACHE_BYTES), EVICTED),
        ("[Long histories](http.md#long-histories) and tools, as they were read", f"{size(MAX_HISTORY_BYTES)}, each for {MAX_HISTORY_S / 60:g} minutes after its last use. A tenant has half of what the others leave", "New ones are read whole on each turn"),
        ("A body whose history is kept", size(MAX_RECALLED_BODY_BYTES), "It is read whole"),
        ("Words whose counts are known, for each upstream", f"{MAX_WORDS:,}", "The cache scope that was used longest ago loses its words"),
        ("Prompts that wait to be counted for a charge, for each upstream", size(MAX_LATE_BYTES), "New prompts are counted as they arrive"),
        ("New text of an upstream's prompt that is always counted exactly", size(MAX_EXACT_BYTES), "It may be [estimated](upstreams.md#long-prompts)"),
        ("[Cached quantized weights](engine.md#the-cache-of-quantized-weights) that go unused", f"{MAX_UNUSED_DAYS} days for the {KEPT_ENTRIES} most recent, and a day for others", "Deleted when another entry is made"),
        ("Compiled grammars in the gateway", size(MAX_CACHED_BYTES), EVICTED),
        ("Compiled grammars in an engine", f"{CACHED_GRAMMARS}, with {CACHED_CHARACTERS:,} characters of source", EVICTED),
        ("Blocks of prompts that the gateway believes an upstream replica has cached", f"{MAX_KEYS:,}", EVICTED),
        ("Digests by which [sessions](http.md#sessions) are recognised: one for a name, and one or two for a reply", f"{MAX_MARKS:,}, each for {time(MAX_PAUSE_S)}", "The tenant that has most loses its oldest"),
        ("[Stored responses](responses.md#stored-responses)", f"{size(LIMITS.stored_response_bytes)}, each for {time(LIMITS.stored_response_s)} after its last use", "The tenant that has most loses its least recently used"),
        ("Paused [sessions](sessions.md) that admission remembers", f"{MAX_REMEMBERED:,} of one turn and as many of more, each for {time(MAX_PAUSE_S)}", "The longest paused begin anew if they return"),
        ("[Side calls](sessions.md) of one session at once", f"{MAX_SIDE_CALLS}", "The rest are first turns"),
        ("Chats with the same latest turns that are kept apart", f"{MAX_ALIKE}", "The rest share the latest one's session"),
        ("Blocks that the gateway believes a backend's shared KV tier holds", f"{MAX_SHARED_KEYS:,}", EVICTED),
        ("Begun sessions that [telemetry](telemetry.md#sessions) follows", f"{MAX_FOLLOWED:,}", "The longest paused count anew if they return"),
        ("Idle tenants whose past use a queue remembers for fairness", f"At least {_MIN_TENANTS_KEPT:,}", "The oldest start from zero"),
        ("Tenants with their own metric label", setting("observability.max_tenant_labels"), "The rest are `other`"),
        ("Unlisted tenants with daily usage", f"{LIMITS.unlisted_tenants_a_day:,} a day, and any whose requests are running by then", "429 `quota_exceeded` for a new one with a daily quota or a spend limit, until 00:00 UTC. Any other is only logged."),
        ("Unlisted tenants with quotas in `/kvgate/status`", f"{MAX_UNLISTED_IN_USAGE}", "The latest are shown"),
        ("Verified JWTs", f"{MAX_CACHED_TOKENS:,}", "The longest unused is verified again"),
        ("Series of one metric", f"{MAX_SERIES:,}", "New ones share `otel_metric_overflow`"),
        ("Budgets that are bucket bounds, for each of TTFT and TPOT", f"{MAX_BUDGET_BOUNDS}", "Later ones are not bounds, and the log says so"),
        ("Request log lines not yet written", f"{MAX_WAITING_LINES:,}", "They are lost, and counted"),
    ],
    "commands": [
        ("A line or a row of a trace or a log", f"{MAX_LINE_CHARS:,} characters", ERROR),
        ("A request in a trace or a mix", f"{MAX_TOKENS:,} tokens in its prompt or reply, {MAX_SEQUENCES:,} replies, and names of {MAX_TRACE_NAME_CHARS} characters", ERROR),
        ("What a replay remembers of a request log", f"{_MAX_PREFIXES:,} prefixes and {_MAX_SESSIONS:,} sessions", "A prompt whose like was forgotten still has its logged cached tokens"),
        ("The length of a mix", time(_MAX_SECONDS), ERROR),
        ("A source in a mix", f"{_MAX_PER_SECOND:,} requests a second, {_MAX_RETRIES} retries, {MAX_VARIANTS:,} prefixes, and {MAX_TURNS:,} turns in a session", ERROR),
        ("Earlier requests in a load", f"{MAX_EARLIER_REQUESTS:,}, over {time(MAX_EARLIER_S)}", ERROR),
        ("A profile", size(MAX_PROFILE_BYTES), ERROR),
        ("A table of step times", f"{MAX_FILE_CHARS:,} characters", ERROR),
        ("A simulated backend", f"{MAX_REPLICAS:,} replicas and {_MAX_KV_TOKENS:,} KV tokens", ERROR),
        ("Tenants named in results", f"{MAX_TENANTS}", "The rest are `(others)`"),
        ("Traffic for `bench`", f"{MAX_PER_SECOND:,} requests a second, and prompts of {MAX_PROMPT_TOKENS:,} tokens", ERROR),
        ("Requests and sessions that `bench` has open", f"{MAX_OPEN:,}", "The next waits, which shows as lag"),
        ("The status that `diagnose` reads", size(MAX_STATUS_BYTES), ERROR),
        ("Answered requests in a profile that is fitted to a log", f"{MIN_FITTED_REQUESTS} to {MAX_FITTED_REQUESTS:,}", "Fewer is an error. Of more, the run that overlaps most is used."),
        ("Requests that `suggest` simulates", f"{MAX_STRETCH_REQUESTS:,}", "The busiest stretch is used"),
        ("Unlisted tenants in `suggest`", f"{MAX_NEW_TENANTS} are added, and the peaks of {MAX_TRACKED_TENANTS:,} are followed", 'The rest share the terms of `"*"`'),
        ("Classes that `suggest` adds because a trace names them", f"{MAX_NAMED_CLASSES}", "A note tells of the rest"),
        ("Overlapping requests that `diagnose --request` weighs", f"{MAX_NEIGHBOURS:,}", "The longest overlaps are kept, with a note"),
        ("Groups that `usage` holds in memory", f"{GROUPS_IN_MEMORY:,}", "The rest are sorted in the temporary folder"),
        ("Rows of a table in a usage report", f"{MAX_TABLE_ROWS:,}", "The rest are summed in one row"),
        ("The answer to each question of `init --upstream`", time(DISCOVERY_TIMEOUT_S), ERROR),
    ],
}
# fmt: on
