"""One request's tokens, turned into the bytes of its reply as they come. The engine never waits for the caller."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.report import Finish
from kvgate.engine.text.stream import TextStream
from kvgate.gateway.backends.upstream.wire.answer import Answer
from kvgate.gateway.backends.upstream.wire.call import Call
from kvgate.gateway.ending import tokens_used
from kvgate.gateway.openai.errors import refusal_reply
from kvgate.gateway.openai.reply import Reply, Usage
from kvgate.gateway.openai.request import Generation
from kvgate.gateway.prompt import RequestPrompt
from kvgate.gateway.service import Gateway
from kvgate.gateway.telemetry import Record
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.decisions import Ruling

_MAX_TRACE_CHARS = 512


class Output:
    """The dispatcher's Client. It ends with a `finish` or a `refusal`."""

    def __init__(
        self,
        gateway: Gateway,
        record: Record,
        request: Generation,
        prompt: RequestPrompt,
        on_overflow: Callable[[], None],
    ) -> None:
        self.finish: Literal["stop", "length"] | None = None
        self.refusal: Ruling | None = None
        self.tokens = 0  # up to the stop
        self._gateway = gateway
        self._record = record
        self._request = request
        self._prompt = prompt
        self._on_overflow = on_overflow
        self._answer: Answer | None = None  # an upstream's text; an engine's comes through `_stream`
        self._stream: TextStream | None = None
        self._reply: Reply | None = None  # from the first token on, when the backend is certain
        self._last_token_s: float | None = None
        self._pieces: list[str] = []  # of a reply that is sent whole
        self._reasoning: list[str] = []
        self._unsent = bytearray()
        self._fault: Exception | None = None
        self._news: asyncio.Future[None] | None = None

    @property
    def ended(self) -> bool:
        return self.finish is not None or self.refusal is not None

    async def wait(self) -> None:
        """Until there are bytes to take, or it has ended."""
        if not (self._unsent or self.ended or self._fault):
            self._news = asyncio.get_running_loop().create_future()
            await self._news
        if self._fault:
            raise self._fault

    def take(self) -> bytes:
        taken = bytes(self._unsent)
        self._unsent.clear()
        return taken

    def job(self, ticket: Ticket) -> Job:
        form, request, fleet = ticket.form, self._request, self._gateway.fleet
        scope, self._answer = self._prompt.cache_scope(form.backend), None
        if form.backend in fleet.engines:
            stop_tokens = frozenset() if request.ignore_eos else fleet.readers[form.backend].tokenizer.stop_tokens
            tokens, keys = form.prompt.tokens, form.prompt.block_keys
            return Job(ticket.id, tokens, form.max_tokens, request.sampling, stop_tokens, scope, block_keys=keys)
        self._answer = Answer(form.max_tokens)
        traced = {name: value for name, value in self._record.trace_headers.items() if _fits_a_header(value)}
        return Call(
            ticket.id,
            form.prompt.tokens,
            form.max_tokens,
            request.sampling,
            cache_scope=scope,
            source=self._prompt.source_of(form.prompt),
            answer=self._answer,
            on_rejection=partial(self._on_rejection, ticket),
            block_keys=form.prompt.block_keys,
            stop=request.stop,
            ignore_eos=request.ignore_eos,
            seed=request.sampling.seed if request.is_seeded else None,
            headers={"x-request-id": self._record.id, **traced},  # ours, since vLLM needs it to be unique
        )

    def close(self, ticket: Ticket) -> None:
        """Settles what an upstream's reply came to, however it ended. Safe to repeat."""
        if self._answer is None:
            return
        if self.tokens:
            tokenizer = self._gateway.fleet.readers[ticket.form.backend].tokenizer
            self.tokens = max(1, self._answer.recount(tokenizer.count))
            ticket.generated_tokens, ticket.cached_tokens = self.tokens, self._answer.cached_tokens
        elif self.refusal is not None:
            ticket.computed_tokens = 0  # it was a guess

    def tokens_used(self, ticket: Ticket) -> int | None:
        if self.tokens:
            return self._usage(ticket).prompt_tokens + self.tokens
        return tokens_used(ticket, 0, self.refusal)

    def on_tokens(self, ticket: Ticket, tokens: Sequence[int], finish: Finish | None) -> None:
        try:
            self._add(ticket, tokens, finish)
        except Exception as error:  # raised here, it would cost every other request in this step its tokens
            self._fault = error
            self._gateway.dispatcher.release(ticket)
            self._put(b"")

    def on_refusal(self, ticket: Ticket, ruling: Ruling) -> None:
        self.refusal = ruling
        last = b""
        if (reply := self._reply) is not None and self._request.stream:
            held = self._stream.flush() if self._stream else ""
            last = (reply.chunk(held, self._usage(ticket)) if held else b"") + reply.error(refusal_reply(ruling))
        self._put(last)

    def _on_rejection(self, ticket: Ticket, ruling: Ruling) -> None:
        self._gateway.dispatcher.release(ticket)
        ticket.rulings.append(ruling)
        self.on_refusal(ticket, ruling)

    def _add(self, ticket: Ticket, tokens: Sequence[int], finish: Finish | None) -> None:
        first = self._reply is None
        reply = self._reply = self._reply or self._begin(ticket)
        if tokens and self._last_token_s is not None and ticket.last_token_s is not None and not ticket.in_batch_lane:
            self._gateway.telemetry.observe_gap(
                ticket.order.traffic_class.name, ticket.last_token_s - self._last_token_s
            )
        self._last_token_s = ticket.last_token_s
        if self._answer is None:
            text, reasoning = self._decode(ticket, tokens, finish), ""
            finish_reason: str | None = self.finish
        else:
            text, reasoning = self._answer.take()
            self.tokens += len(tokens)
            finish_reason = finish and self._answer.finish_reason
            if finish:
                self.finish = "length" if finish is Finish.LENGTH else "stop"
                self.close(ticket)

        if not self._request.stream:
            self._pieces.append(text)
            self._reasoning.append(reasoning)
            if finish_reason:
                text, reasoning = "".join(self._pieces), "".join(self._reasoning)
                self._put(reply.whole(text, self._usage(ticket), finish_reason, reasoning))
        elif finish_reason:
            usage = self._usage(ticket)
            self._put(reply.chunk(text, usage, finish_reason, reasoning) + reply.end(usage))
        elif text or reasoning or first:
            self._put(reply.chunk(text, self._usage(ticket), None, reasoning))
            if len(self._unsent) > self._gateway.limits.unsent_bytes:
                self._on_overflow()

    def _decode(self, ticket: Ticket, tokens: Sequence[int], finish: Finish | None) -> str:
        if self._stream is None:
            tokenizer = self._gateway.fleet.readers[ticket.form.backend].tokenizer
            self._stream = TextStream(tokenizer, ticket.form.prompt.tokens, self._request.stop)
        stream, text = self._stream, ""
        for token in tokens:
            self.tokens += 1
            text += stream.push(token)
            if stream.stopped:
                ticket.ended_by_itself = True
                self._gateway.dispatcher.release(ticket)
                ticket.generated_tokens = self.tokens  # a speculative step may have run on past the stop
                break
        if finish or stream.stopped:
            text += stream.flush()
            self.finish = "length" if finish is Finish.LENGTH and not stream.stopped else "stop"
        return text

    def _begin(self, ticket: Ticket) -> Reply:
        request, record = self._request, self._record
        options = {"include_usage": request.include_usage, "continuous_usage": request.continuous_usage}
        return Reply(record.operation, record.id, self._gateway.model_of(ticket.form.backend), **options)

    def _usage(self, ticket: Ticket) -> Usage:
        stated = self._answer and self._answer.prompt_tokens
        return Usage(stated or ticket.prompt_tokens, self.tokens, ticket.cached_tokens)

    def _put(self, data: bytes) -> None:
        self._unsent += data
        if self._news is not None and not self._news.done():
            self._news.set_result(None)


def _fits_a_header(value: str) -> bool:
    return len(value) <= _MAX_TRACE_CHARS and value.isascii() and value.isprintable()
