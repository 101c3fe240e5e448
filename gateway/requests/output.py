"""The way back: the choices of one request, encoded into the bytes of its reply as they come."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from kvgate.engine.scheduling.job import Job, Urgency
from kvgate.engine.scheduling.report import Logprob, Progress
from kvgate.gateway.backends.base import ChoiceStream, PreparedRequest
from kvgate.gateway.extras import Fields, summed
from kvgate.gateway.generation import GivenReply, Usage
from kvgate.gateway.requests.api_format import ReplyEncoder
from kvgate.gateway.service import Gateway
from kvgate.policies.admission.messages import backend_failed
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.decisions import Ruling


class OutputProcessor:
    """The dispatcher's client for one request. It buffers the reply, so a backend never waits for a slow caller.

    It ends with a `finish`, once every choice has one, or with a `refusal`.
    """

    __slots__ = (
        "_choices", "_echo_bytes", "_encoder", "_fault", "_gap_series", "_gateway", "_longest_write", "_most_unsent",
        "_observe_gap", "_on_overflow", "_prepared", "_request", "_tasks", "_unfinished", "_unsent", "_waiter",
        "_write_now", "begun", "finish", "refusal", "whole",
    )  # fmt: skip

    def __init__(
        self, gateway: Gateway, prepared: PreparedRequest, encoder: ReplyEncoder, on_overflow: Callable[[], None]
    ) -> None:
        self.begun = False  # it has had a token, so it can no longer be routed or reduced
        self.finish: Literal["stop", "length"] | None = None
        self.refusal: Ruling | None = None
        self.whole: bytes | list[bytes] = b""  # the reply, if it is not streamed
        self._gateway = gateway
        self._prepared = prepared
        self._request = prepared.request
        self._encoder = encoder
        prepared.encode_logprobs = encoder.logprobs
        self._on_overflow = on_overflow
        self._choices: dict[int, ChoiceStream] = {}  # by index, in order
        self._unfinished = self._request.params.n * len(prepared.prompts)  # choices, and echoes being encoded
        self._tasks: list[asyncio.Task[None]] = []
        self._unsent = bytearray()
        self._most_unsent = gateway.limits.unsent_bytes
        self._echo_bytes = 0  # among the unsent, of the request's own text; they come at once
        self._longest_write = 0  # nor is the caller to blame for one event that repeats a long text
        self._fault: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._write_now: Callable[[bytes], bool] | None = None  # only while its owner waits, so bytes keep their order
        self._observe_gap = gateway.telemetry.metrics.token_gap
        self._gap_series = (prepared.classified.traffic_class.name,)

    @property
    def ended(self) -> bool:
        return self.finish is not None or self.refusal is not None

    @property
    def replies(self) -> list[GivenReply]:
        """What the caller has been given, even if it then left a stream. None of a request that failed counts."""
        has_replied = self.finish or (self.begun and self._request.stream and not (self.refusal or self._fault))
        return [choice.given for choice in self._choices.values()] if has_replied else []

    async def wait(self, write_now: Callable[[bytes], bool] | None = None) -> None:
        """Until there are bytes to take, it has ended, or `wake` is called. What `write_now` takes wakes nobody."""
        if not (self._unsent or self.ended or self._fault):
            self._waiter, self._write_now = asyncio.get_running_loop().create_future(), write_now
            try:
                await self._waiter
            finally:
                self._write_now = None
        if self._fault:
            raise self._fault

    def wake(self) -> None:
        self._write_now = None
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def take(self) -> bytes:
        taken = bytes(self._unsent)
        self._unsent.clear()
        self._echo_bytes = self._longest_write = 0
        return taken

    def keep_alive(self) -> bytes:
        """Call it only when there is nothing to take."""
        return self._encoder.keep_alive()

    @property
    def uncounted(self) -> list[ChoiceStream]:
        """The choices whose prompts `close` would have to count."""
        return [each for each in self._choices.values() if each.lacks_count and (each.tokens or not self.refusal)]

    def close(self) -> None:
        """Settles the usage of each choice, however it ended."""
        self._on_overflow = lambda: None  # or its owner and it would keep each other alive
        if self.begun and self._request.stream and not (self.ended or self._fault):
            self._encoder.abandon()
        while self._tasks:
            self._tasks.pop().cancel()
        for choice in self._choices.values():
            choice.settle(was_refused=self.refusal is not None)

    def open(self, sequence: AdmissionRequest, urgency: Urgency) -> Job:
        backend = self._gateway.fleet.backends[sequence.candidate.backend]
        choice = self._choices[sequence.index] = backend.open(self._prepared, sequence, urgency)
        return choice.job

    def on_progress(self, sequence: AdmissionRequest, progress: Progress) -> None:
        try:
            self._add(self._choices[sequence.index], progress)
        except Exception as error:
            self._fail(sequence, error)

    def on_refusal(self, request: AdmissionRequest, ruling: Ruling) -> None:
        self.refusal = ruling
        if self._request.stream:
            for choice in self._choices.values():
                if choice.tokens and not choice.finish_reason:
                    choice.flush()
                    self._send(choice)
            self._unsent += self._encoder.error(ruling)
        self.wake()

    def _add(self, choice: ChoiceStream, progress: Progress) -> None:
        sequence, gateway = choice.sequence, self._gateway
        if not self.begun:
            opening = self._encoder.start(gateway.model_of(sequence.candidate), self.usage())
            if self._request.stream:
                self._unsent += opening
                self._echo_bytes += len(opening)
            self.begun = True
        if not choice.tokens and choice.job.wants_prompt_logprobs:
            self._unfinished += 1
            self._tasks.append(asyncio.create_task(self._encode_echo(choice, progress.prompt_logprobs)))
        before_s, now_s = choice.last_token_s, sequence.usage.last_token_s
        choice.last_token_s, has_tokens = now_s, progress.text_tokens or progress.tokens
        if has_tokens and before_s is not None and now_s is not None and not sequence.in_batch_lane:
            self._observe_gap(now_s - before_s, self._gap_series)
        echoes = self._request.echo and (choice.echo is not None or not choice.tokens)
        choice.add(progress)
        if choice.finish_reason:
            self._unfinished -= 1
            if choice.finish_reason != "length":
                gateway.dispatcher.release(sequence, stopped=True)
        elif progress.finish:
            self._tasks.append(asyncio.create_task(self._validate(choice)))
        self._pass_on(choice, echoes=echoes)

    async def _encode_echo(self, choice: ChoiceStream, logprobs: Sequence[Logprob]) -> None:
        try:
            assert choice.echo is not None
            await choice.echo.encode_logprobs(logprobs, self._encoder.logprobs)
            self._unfinished -= 1
            if not self.ended:
                self._pass_on(choice, echoes=True)
        except Exception as error:
            self._fail(choice.sequence, error)

    async def _validate(self, choice: ChoiceStream) -> None:
        sequence = choice.sequence
        try:
            fault = await choice.validate()
            if self.ended:
                return
            if fault:
                self._gateway.dispatcher.reject(sequence.root, backend_failed(sequence.candidate.backend, fault), self)
            else:
                self._unfinished -= 1
                self._pass_on(choice, echoes=False)
        except Exception as error:
            self._fail(sequence, error)

    def _fail(self, sequence: AdmissionRequest, error: Exception) -> None:
        """Raised in the dispatcher, the error would cost every other request in this step its tokens."""
        self._fault = self._fault or error
        self._gateway.dispatcher.release(sequence.root)
        self.wake()

    def _pass_on(self, choice: ChoiceStream, *, echoes: bool) -> None:
        if self._request.stream:
            if echoes:
                self._send_echoes(choice)
            else:
                self._send(choice)
        if not self._unfinished:
            self._end()
        elif self._unsent and len(self._unsent) - self._echo_bytes - self._longest_write > self._most_unsent:
            self._on_overflow()

    def _send(self, choice: ChoiceStream) -> None:
        if choice.has_delta:
            usage = self.usage() if self._request.continuous_usage else None
            written = self._encoder.delta(choice.take(), usage)
            is_alone = self._unfinished == 1 and not self._unsent  # or more may follow at once, for the same write
            if is_alone and self._write_now is not None and self._write_now(written):
                return
            self._unsent += written
            if len(written) > self._longest_write and not self._request.echo:
                self._longest_write = len(written)
            self.wake()

    def _send_echoes(self, latest: ChoiceStream) -> None:
        """With those of any choices that have waited for their prompt's log-probabilities."""
        before = len(self._unsent)
        for choice in self._choices.values():
            if choice is latest or choice.echo is not None:
                self._send(choice)
        self._echo_bytes += len(self._unsent) - before

    def _end(self) -> None:
        choices = self._choices.values()
        self.finish = "stop"
        for choice in choices:
            if choice.finish_reason == "length":
                self.finish = "length"
        if self._request.stream:
            self._unsent += self._encoder.end(self.usage())
        else:
            self.whole = self._encoder.whole([choice.take() for choice in choices], self.usage())
        self.wake()

    def usage(self) -> Usage:
        """Each prompt counts once, and what its choices share with each other does not count as cached."""
        prompt = cached = generated = 0
        for choice in self._first_of_each_prompt():
            prompt += choice.prompt_tokens
            cached += choice.shown_cached_tokens
        reasoning, has_extras = None, False
        for choice in self._choices.values():
            generated += choice.tokens
            if choice.reasoning_tokens is not None:
                reasoning = (reasoning or 0) + choice.reasoning_tokens
            if choice.usage_extras:
                has_extras = True
        extras = self._usage_extras() if has_extras else None
        return Usage(prompt, 0 if self._request.only_echoes else generated, cached, reasoning, extras)

    def _usage_extras(self) -> Fields:
        """An upstream bills each choice as a request, so a cost adds up over them all, but a prompt counts once."""
        firsts = self._first_of_each_prompt()
        return summed(
            {k: v for k, v in (choice.usage_extras or {}).items() if choice in firsts or not k.startswith("prompt_")}
            for choice in self._choices.values()
        )

    def _first_of_each_prompt(self) -> Collection[ChoiceStream]:
        """For each prompt, the choice that computed it."""
        n, choices = self._request.params.n, self._choices
        if n == 1:
            return choices.values()
        groups = ([choices[first + i] for i in range(n)] for first in range(0, len(choices), n))
        return [
            min(group, key=lambda choice: (not choice.tokens, choice.sequence.usage.cached_tokens)) for group in groups
        ]
