"""The data model of a contract. Fields carry the names and units of the file's keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Literal

DEFAULT_IMAGE_TOKENS = 1500
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DNS_PREFIX = "dns+"
BATCH_LANE = "batch"
ANONYMOUS = "anonymous"
OTHER_TENANTS = "*"
REQUEST_FIELDS = (
    "time_to_first_token",
    "time_per_output_token",
    "queue_time",
    "prompt_tokens",
    "generated_tokens",
    "kv_blocks_allocated",
    "finish_reason",
    "rejection_reason",
)


class Priority(IntEnum):
    """A request's priority. The most urgent sorts first."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


class Mode(StrEnum):
    """Whether a class's terms are carried out, or only recorded."""

    ENFORCE = "enforce"
    OBSERVE = "observe"


class QueuePolicy(StrEnum):
    """A class's way of handling a request that cannot start at once."""

    DELAY = "delay"
    DELAY_OR_ROUTE = "delay_or_route"
    ROUTE = "route"
    REFUSE = "refuse"


class PromptStrategy(StrEnum):
    """A way to truncate a prompt that is too long."""

    DROP_OLDEST_TURNS = "drop_oldest_turns"
    TRUNCATE_MIDDLE = "truncate_middle"
    KEEP_TAIL = "keep_tail"


class UpstreamKind(StrEnum):
    """The server software behind an upstream backend."""

    VLLM = "vllm"
    SGLANG = "sglang"
    LLAMA_CPP = "llama.cpp"
    KVGATE = "kvgate"
    OPENAI = "openai"


class Task(StrEnum):
    """What a model does with its input. The two that generate nothing are called pooling."""

    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"


@dataclass(frozen=True, slots=True)
class KeySource:
    """The location of an API key, or its digest; never the key itself."""

    kind: Literal["env", "file", "sha256"]
    value: str
    name: str | None = None  # only a tenant's key has these two
    expires: datetime | None = None  # the first moment at which it no longer works


@dataclass(frozen=True, slots=True)
class JwtSpec:
    """The issuer whose tokens identify callers, and the claims that are read."""

    issuer: str
    audience: str
    jwks: str
    tenant_claim: str = "sub"
    plan_claim: str | None = None


@dataclass(frozen=True, slots=True)
class EngineSpec:
    """The settings of an embedded engine."""

    model: str = DEFAULT_MODEL
    device: str = "auto"
    kv_tokens: int | None = None
    prefix_sharing: Literal["tenant", "all", "none"] = "tenant"
    weights: Literal["checkpoint", "random"] = "checkpoint"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantization: Literal["none", "int8", "int4", "fp8"] = "none"
    kv_dtype: Literal["auto", "float32", "float16", "bfloat16", "int8"] = "auto"
    ngram_speculation: bool | None = None  # None: the engine decides, once it knows its device
    draft_model: str | None = None
    max_resident_adapters: int = 8
    max_adapter_rank: int = 64
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: int = 1
    replicas: int = 1
    host_tokens: int | None = None
    shared_url: KeySource | str | None = None
    shared_lifetime_minutes: int = 60

    @property
    def ranks(self) -> int:
        """The processes of one replica. On GPUs, each has one."""
        return self.tensor_parallel * self.pipeline_parallel * self.expert_parallel

    @property
    def replica_names(self) -> list[str]:
        """The name of a lone engine is empty."""
        return [str(index) for index in range(self.replicas)] if self.replicas > 1 else [""]


@dataclass(frozen=True, slots=True)
class UpstreamSpec:
    """The settings of an OpenAI-compatible server and its replicas."""

    kind: UpstreamKind
    urls: tuple[str, ...]
    model: str
    api_key: KeySource | None = None
    tokenizer: str | None = None
    max_concurrent_requests: int | None = None
    kv_tokens: int | None = None
    prefix_sharing: Literal["tenant", "all", "none"] = "tenant"
    forward_fields: tuple[str, ...] = ()
    image_tokens: int = DEFAULT_IMAGE_TOKENS
    task: Task = Task.GENERATE
    caller_tokenizer: str | None = None


@dataclass(frozen=True, slots=True)
class Price:
    """What a backend's tokens cost."""

    input_per_million: Decimal
    cached_input_per_million: Decimal
    output_per_million: Decimal


@dataclass(frozen=True, slots=True)
class BackendSpec:
    """A named backend: an embedded engine or an upstream."""

    name: str
    engine: EngineSpec = EngineSpec()  # means nothing beside an `upstream`
    model_names: tuple[str, ...] = ()
    upstream: UpstreamSpec | None = None
    # By name: an engine's folder, or the name again for an upstream. Kept apart from both, as a reload may change them.
    adapters: Mapping[str, str] = field(default_factory=dict, metadata={"default": {}})
    price: Price | None = None

    @property
    def path(self) -> str:
        """The contract path of the backend's settings."""
        return f"backends.{self.name}.{'upstream' if self.upstream else 'engine'}"

    @property
    def model(self) -> str:
        return (self.upstream or self.engine).model

    @property
    def task(self) -> Task:
        return self.upstream.task if self.upstream else Task.GENERATE

    @property
    def kv_tokens(self) -> int | None:
        """The KV pool size of one replica."""
        return (self.upstream or self.engine).kv_tokens

    @property
    def prefix_sharing(self) -> Literal["tenant", "all", "none"]:
        return (self.upstream or self.engine).prefix_sharing

    @property
    def replicas(self) -> int:
        """The number of replicas as written: a DNS name counts as one."""
        return len(self.upstream.urls) if self.upstream else self.engine.replicas

    @property
    def is_discovered(self) -> bool:
        """Whether a DNS name hides how many replicas it has."""
        return self.upstream is not None and any(url.startswith(DNS_PREFIX) for url in self.upstream.urls)

    def with_model(self, model: str) -> "BackendSpec":
        if self.upstream:
            return replace(self, upstream=replace(self.upstream, model=model))
        return replace(self, engine=replace(self.engine, model=model))


@dataclass(frozen=True, slots=True)
class Expected:
    """The mean traffic that a class expects, for capacity checks."""

    requests_per_minute: float
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True, slots=True)
class TrafficClass:
    """A kind of request, with its size limits, latency SLO and queue policy."""

    name: str
    max_prompt_tokens: int
    max_output_tokens: int
    priority: Priority = Priority.NORMAL
    p95_ttft_ms: float | None = None
    p95_tpot_ms: float | None = None
    min_output_tokens: int | None = None  # reduce.output.min_tokens
    prompt_strategy: PromptStrategy | None = None  # reduce.prompt
    backend: str | None = None
    queue_policy: QueuePolicy = QueuePolicy.DELAY
    route_to: tuple[str, ...] = ()
    max_queue_ms: float | None = None
    max_kv_percent: float | None = None
    expected: Expected | None = None
    require_structured_output: bool = False
    mode: Mode = Mode.ENFORCE  # its own, or else the contract's


@dataclass(frozen=True, slots=True)
class Quotas:
    """A tenant's rate and size limits. None means no limit."""

    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    tokens_per_day: int | None = None
    max_concurrent_requests: int | None = None
    max_prompt_tokens: int | None = None
    max_kv_percent: float | None = None
    cost_per_month: Decimal | None = None

    @property
    def need_storage(self) -> bool:
        """Whether one of them counts usage that must outlast a restart."""
        return self.tokens_per_day is not None or self.cost_per_month is not None

    @property
    def limit_use(self) -> bool:
        """Whether one of them depends on the tenant's other requests."""
        return self.need_storage or not (
            self.requests_per_minute is self.tokens_per_minute is self.max_concurrent_requests is None
        )


@dataclass(frozen=True, slots=True)
class Terms:
    """The permissions and quotas of a plan or a tenant. A tenant's terms have its plan folded in, key by key."""

    weight: float = 1.0
    classes: tuple[str, ...] | None = None  # None: all
    backends: tuple[str, ...] | None = None  # None: all
    quotas: Quotas = Quotas()
    # The contract path that set each key: {"quotas.tokens_per_day": "plans.free.quotas.tokens_per_day"}.
    rules: Mapping[str, str] = field(default_factory=dict, compare=False)
    adapters: tuple[str, ...] | None = None  # None: all
    plan: str | None = field(default=None, compare=False)  # the one that they are, or have folded in


@dataclass(frozen=True, slots=True)
class Tenant:
    """A caller that the contract lists."""

    name: str
    terms: Terms = Terms()
    api_keys: tuple[KeySource, ...] = ()


@dataclass(frozen=True, slots=True)
class Guards:
    """The switches that reject requests before admission."""

    reject_without_tenant_id: bool = False
    reject_if_prompt_exceeds_class_budget: bool = True
    reject_if_output_exceeds_class_budget: bool = False
    reject_if_kv_pressure_above_percent: float | None = None
    cancel_releases_kv_blocks: bool = False  # True for `required`


@dataclass(frozen=True, slots=True)
class Observability:
    """The settings of the metrics and the request log."""

    max_tenant_labels: int = 50
    emit_per_request: tuple[str, ...] = REQUEST_FIELDS


@dataclass(frozen=True, slots=True)
class Contract:
    """A validated contract. Its mappings keep the file's order."""

    service: str
    traffic_classes: Mapping[str, TrafficClass]
    backends: Mapping[str, BackendSpec] = field(default_factory=lambda: {"default": BackendSpec("default")})
    model_class: str | None = None
    identity: Literal["keys", "jwt", "header"] = "header"
    identity_is_stated: bool = False  # a public bind without keys needs `identity: header` spelled out
    plans: Mapping[str, Terms] = field(default_factory=dict)
    tenants: Mapping[str, Tenant] = field(default_factory=dict)  # empty: any tenant id, without quotas
    state_dir: Path | None = None
    redis_url: KeySource | str | None = None
    on_outage: Literal["local", "refuse"] = "local"
    guards: Guards = Guards()
    observability: Observability = Observability()
    digest: str = ""  # of the meaning, so comments and spelling do not change it
    path: Path | None = field(default=None, compare=False)
    allowed_hosts: tuple[str, ...] = ()  # in lower case, as the origins are
    cors_origins: tuple[str, ...] = ()
    jwt: JwtSpec | None = None  # only under `identity: jwt`

    def with_mode(self, mode: Mode) -> "Contract":
        classes = {name: replace(each, mode=mode) for name, each in self.traffic_classes.items()}
        return replace(self, traffic_classes=classes)

    def classes_on(self, backend: str) -> list[TrafficClass]:
        """Those that a request may get there without naming one. A pooling backend's own shut out the shared ones."""
        classes = self.traffic_classes.values()
        own = [each for each in classes if each.backend == backend]
        if own and self.backends[backend].task is not Task.GENERATE:
            return own
        return [each for each in classes if each.backend in (None, backend)]
