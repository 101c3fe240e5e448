"""One request's tokens, turned into the bytes of its reply as they come. The engine never waits for the caller."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Literal

from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.report import Finish
from kvgate.engine.text.stream import TextStream
from kvgate.gateway.openai.errors import refusal_reply
from kvgate.gateway.openai.reply import Reply, Usage
from kvgate.gateway.openai.request import Generation, Route
from kvgate.gateway.prompt import RequestPrompt
from kvgate.gateway.service import Gateway
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.decisions import Ruling


class Output:
    """The dispatcher's Client. It ends with a `finish` or a `refusal`."""

    def __init__(
        self,
        gateway: Gateway,
        route: Route,
        reply_id: str,
        request: Generation,
        prompt: RequestPrompt,
        on_overflow: Callable[[], None],
    ) -> None:
        self.finish: Literal["stop", "length"] | None = None
        self.refusal: Ruling | None = None
        self.tokens = 0  # up to the stop
        self._gateway = gateway
        self._route = route
        self._reply_id = reply_id
        self._request = request
        self._prompt = prompt
        self._on_overflow = on_overflow
        self._writer: tuple[TextStream, Reply] | None = None  # from the first token on, when the backend is certain
        self._last_token_s: float | None = None
        self._pieces: list[str] = []  # of a reply that is sent whole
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
        form, request = ticket.form, self._request
        tokenizer = self._gateway.fleet.readers[form.backend].tokenizer
        stop_tokens = frozenset() if request.ignore_eos else tokenizer.stop_tokens
        scope = self._prompt.cache_scope(form.backend)
        return Job(ticket.id, form.prompt.tokens, form.max_tokens, request.sampling, stop_tokens, scope)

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
        if self._writer is not None and self._request.stream:
            stream, reply = self._writer
            held = stream.flush()
            last = (reply.chunk(held, self._usage(ticket)) if held else b"") + reply.error(refusal_reply(ruling))
        self._put(last)

    def _add(self, ticket: Ticket, tokens: Sequence[int], finish: Finish | None) -> None:
        first = self._writer is None
        stream, reply = self._writer = self._writer or self._begin(ticket)
        if self._last_token_s is not None and ticket.last_token_s is not None and not ticket.in_batch_lane:
            self._gateway.telemetry.observe_gap(
                ticket.order.traffic_class.name, ticket.last_token_s - self._last_token_s
            )
        self._last_token_s = ticket.last_token_s
        text = ""
        for token in tokens:
            self.tokens += 1
            text += stream.push(token)
            if stream.stopped:
                ticket.ended_by_itself = True
                self._gateway.dispatcher.release(ticket)
                break
        if finish or stream.stopped:
            text += stream.flush()
            self.finish = "length" if finish is Finish.LENGTH and not stream.stopped else "stop"

        if not self._request.stream:
            self._pieces.append(text)
            if self.finish:
                self._put(reply.whole("".join(self._pieces), self._usage(ticket), self.finish))
        elif self.finish:
            usage = self._usage(ticket)
            self._put(reply.chunk(text, usage, self.finish) + reply.end(usage))
        elif text or first:
            self._put(reply.chunk(text, self._usage(ticket)))
            if len(self._unsent) > self._gateway.limits.unsent_bytes:
                self._on_overflow()

    def _begin(self, ticket: Ticket) -> tuple[TextStream, Reply]:
        form, request = ticket.form, self._request
        stream = TextStream(self._gateway.fleet.readers[form.backend].tokenizer, form.prompt.tokens, request.stop)
        model = self._gateway.model_of(form.backend)
        options = {"include_usage": request.include_usage, "continuous_usage": request.continuous_usage}
        return stream, Reply(self._route, self._reply_id, model, **options)

    def _usage(self, ticket: Ticket) -> Usage:
        return Usage(len(ticket.form.prompt.tokens), self.tokens, ticket.cached_tokens)

    def _put(self, data: bytes) -> None:
        self._unsent += data
        if self._news is not None and not self._news.done():
            self._news.set_result(None)
