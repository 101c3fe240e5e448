"""The seam for a backend: it checks whether it can honour a request, and opens each choice as a job and a stream.

The job goes through the dispatcher to the replica that admission chose, and the replica reports its progress back the
same way. The dispatcher reads only the counts. The stream makes deltas of the rest: an engine's token ids, or the text
that an upstream has sent.
"""

import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import field

from kvgate.engine.scheduling.job import Job, Sampling, Urgency
from kvgate.engine.scheduling.report import Progress
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.text.tools import ToolCallDelta, ToolCallFormat
from kvgate.gateway.backends.logprobs import Echo
from kvgate.gateway.config.policy import Policy
from kvgate.gateway.extras import ExtraFields, Fields
from kvgate.gateway.generation import (
    ChoiceDelta,
    EncodedLogprob,
    FinishReason,
    GenerateRequest,
    GivenReply,
    LogprobEncoder,
)
from kvgate.gateway.prompts.grammar_cache import Grammar
from kvgate.gateway.prompts.prompt import BackendTokenizer, RequestPrompt, form_of
from kvgate.gateway.sessions.recogniser import RecognisedTurn
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.request import ClassifiedRequest


class PreparedRequest(DataStruct):
    """A request that is ready for admission: tokenized, classified, and with its grammar compiled."""

    request: GenerateRequest
    classified: ClassifiedRequest
    policy: Policy  # the one that it was classified under
    prompts: Sequence[RequestPrompt]
    grammars: Mapping[ToolCallFormat, Grammar]  # by how a model writes a call; empty if nothing constrains the reply
    record: RequestRecord
    turn: RecognisedTurn | None = None  # a line of a batch job has none
    longest_reply: int = sys.maxsize  # in tokens; a class bounds the logprobs of any request that is not observed
    encode_logprobs: LogprobEncoder = list  # its API's, once it has a reply to write
    ignored: list[str] = field(default_factory=list)  # the fields that a replica has turned out not to act on
    _echo: Echo | None = None

    def prompt_of(self, sequence: AdmissionRequest) -> RequestPrompt:
        return self.prompts[sequence.index // self.request.params.n]

    def echo_of(self, sequence: AdmissionRequest, tokenizer: Tokenizer) -> Echo | None:
        """The choices of one prompt share theirs, so they must be opened in order."""
        if self.request.echo and sequence.index % self.request.params.n == 0:
            prompt = sequence.candidate.prompt
            text = sent if isinstance(sent := form_of(prompt).input, str) else None
            self._echo = Echo(tokenizer, prompt.tokens, text, has_logprobs=self.request.wants_prompt_logprobs)
        return self._echo

    def sampling_of(self, sequence: AdmissionRequest) -> Sampling:
        """The first choice is the reply that the request would get alone. Neighbouring seeds share no choice."""
        sampling = self.request.sampling
        if not sequence.index:
            return sampling
        digest = hashlib.blake2b(f"{sampling.seed % 2**64} {sequence.index}".encode(), digest_size=8).digest()
        return replace(sampling, seed=int.from_bytes(digest) >> 1)


class ChoiceStream(ABC):
    """One choice of a reply: the job that generates it, and what has come of it since it was last taken."""

    __slots__ = (
        "_calls", "_extras", "_first_call", "_is_new", "_logprobs", "_pieces", "_reasoning", "_refusal", "_request",
        "_taken_text", "echo", "finish_reason", "job", "last_token_s", "prompt_tokens", "reasoning_tokens", "sequence",
        "stop_string", "tokens", "usage_extras",
    )  # fmt: skip

    def __init__(self, request: GenerateRequest, sequence: AdmissionRequest, job: Job, echo: Echo | None) -> None:
        self.sequence = sequence
        self.job = job
        self.echo = echo  # until it has been taken
        self.prompt_tokens = sequence.prompt_tokens
        self.tokens = 0  # up to the stop
        self.reasoning_tokens: int | None = None  # among them, if the backend has said
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.usage_extras: Fields | None = None
        self.last_token_s: float | None = None
        self._request = request
        self._is_new = True
        self._pieces: list[str] = []
        self._taken_text: list[str] = []
        self._first_call: tuple[str, str] | None = None
        self._reasoning = ""
        self._refusal = ""
        self._calls: list[ToolCallDelta] = []
        self._extras: ExtraFields | None = None
        self._logprobs: list[EncodedLogprob] | None = None if request.sampling.logprobs is None else []

    @property
    def has_delta(self) -> bool:
        """The first token makes one even if its text is held back, since it starts the caller's clock."""
        if self.echo is not None and self.echo.logprobs is None:
            return False  # its prompt's are still being encoded
        return bool(
            self._pieces
            or self.finish_reason
            or self._calls
            or self._reasoning
            or self._refusal
            or self._logprobs
            or self._extras
            or (self._is_new and self.tokens)
        )

    @property
    def shown_cached_tokens(self) -> int:
        return self.sequence.usage.cached_tokens

    @property
    def given(self) -> GivenReply:
        """What has been taken so far. A model's words of refusal count as its text, as they do in a history."""
        return "".join(self._taken_text), self._first_call

    def take(self) -> ChoiceDelta:
        text, logprobs = "".join(self._pieces), self._logprobs
        self._taken_text.append(text or self._refusal)
        if self._calls and not self._first_call:
            self._first_call = self._calls[0].id or "", self._calls[0].name or ""
        if (echo := self.echo) is not None:
            text, self.echo = echo.text + text, None
            logprobs = None if logprobs is None else [*(echo.logprobs or ()), *logprobs]
        calls, refusal = self._calls, self._refusal
        may_call = self._request.tools and (calls or self.finish_reason in (None, "tool_calls"))
        delta = ChoiceDelta(
            self.sequence.index,
            text or (None if may_call or refusal else ""),
            self.finish_reason,
            "" if self._request.hides_reasoning else self._reasoning,
            calls,
            logprobs,
            refusal,
            self.stop_string,
            self._extras,
        )
        self._is_new, self._pieces, self._calls = False, [], []
        self._reasoning = self._refusal = ""
        self._extras, self._logprobs = None, None if logprobs is None else []
        return delta

    @abstractmethod
    def add(self, progress: Progress) -> None:
        """If it sets `finish_reason` before the job has finished, the caller must stop the job.

        If it sets none when the job has finished, the caller must `validate` it.
        """

    @property
    def lacks_count(self) -> bool:
        """Whether a charge for it would rest on an estimate of its prompt, so that `settle` would have to count it."""
        return False

    async def count_prompt(self) -> None:
        """Does that away from the event loop."""
        raise NotImplementedError

    async def validate(self) -> str | None:
        """Returns what is wrong with the finished text, or else sets `finish_reason`."""
        raise NotImplementedError

    @abstractmethod
    def flush(self) -> None:
        """No more will come, so it lets go of what it has held back. Safe to repeat."""

    @abstractmethod
    def settle(self, *, was_refused: bool = False) -> None:
        """Tells admission what the choice came to, once its job is over. Safe to repeat."""


class Backend(ABC):
    """One backend of the contract, with all its replicas: an embedded engine or an upstream server."""

    tokenizer: BackendTokenizer  # once it has loaded
    needs_grammars = True  # compiled by the gateway; an upstream compiles its own

    @abstractmethod
    def check(self, request: GenerateRequest) -> None:
        """Raises RefusedError, naming the field, for a request that this backend cannot honour."""

    def ignored(self, request: GenerateRequest) -> list[str]:
        """The request's fields that this backend does not know, and so leaves out."""
        return list(request.extensions)

    @abstractmethod
    def open(self, prepared: PreparedRequest, sequence: AdmissionRequest, urgency: Urgency) -> ChoiceStream:
        """Builds the job for one sequence that admission has started. The caller submits it."""
