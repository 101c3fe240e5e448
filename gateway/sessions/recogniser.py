"""The recogniser, which tells a request's session and turn from the replies that its tenant has been given.

A reply is remembered under marks that the next turn will bring: the session's name if it has one, or else the marks of
the reply itself. If its API stores the reply, its id is one more mark, for a request that cites it.

Separate chats can be alike in all that is marked, as when each opens with "Hi" and is greeted in the same words. So a
mark holds several replies, and a request takes one that no other has taken. One that gets no reply gives it back, so
that its retry is the same turn of the same session. If all are taken, the request is a branch of the latest.
"""

from collections.abc import Sequence
from itertools import chain

from msgspec import Struct

from kvgate.gateway.generation import Chat, GenerateRequest, GivenReply
from kvgate.gateway.sessions.marks import context_of, marks_in, marks_of
from kvgate.gateway.sessions.table import TenantTable
from kvgate.policies.admission.sessions import MAX_PAUSE_S

MAX_MARKS = 50_000
MAX_ALIKE = 16  # replies under one mark


class _KnownReply(Struct, gc=False):
    session_id: bytes
    turn: int
    is_taken: bool = False


class RecognisedTurn(Struct, gc=False):
    """A request's place in its session."""

    tenant: str
    session_id: bytes  # counts only if the caller names no session
    number: int  # from 1; a retry has the number of the try before it
    taken: _KnownReply | None  # by this request; a branch takes none
    reply_id: bytes = b""


class SessionRecogniser:
    """The recent replies of every tenant, as digests. Use it only on the event loop."""

    def __init__(self) -> None:
        self._replies = TenantTable[tuple[_KnownReply, ...]](MAX_MARKS, MAX_PAUSE_S)  # the latest first

    def recognise(self, tenant: str, request: GenerateRequest, new_id: bytes, now_s: float) -> RecognisedTurn:
        """`new_id` is the id of the reply, and of the session if the request begins one."""
        name, chat = request.params.session, request.prompts[0]
        marks = (hash(name),) if name else marks_in(chat.messages, request.stop) if isinstance(chat, Chat) else ()
        cited = [hash(request.previous_reply_id.encode())] if request.previous_reply_id and not name else []
        for mark in chain(cited, marks):
            if alike := self._replies.get(tenant, mark, now_s):
                reply = next((each for each in alike if not each.is_taken), alike[0])
                taken, reply.is_taken = None if reply.is_taken else reply, True
                return RecognisedTurn(tenant, reply.session_id, reply.turn + 1, taken, new_id)
        return RecognisedTurn(tenant, new_id, 1, None, new_id)

    def finish(
        self, turn: RecognisedTurn, request: GenerateRequest, replies: Sequence[GivenReply], now_s: float
    ) -> None:
        """`replies` has one for each choice, or none if the request was not served."""
        table, tenant, chat = self._replies, turn.tenant, request.prompts[0]
        known = _KnownReply(turn.session_id, turn.number)
        if not replies:
            if turn.taken:
                turn.taken.is_taken = False
        elif name := request.params.session:
            table.put(tenant, hash(name), (known,), now_s)
        elif isinstance(chat, Chat):
            context = context_of(chat.messages, len(chat.messages))
            marks = {mark for reply in replies for mark in marks_of(reply, context, request.stop)}
            for mark in marks | {hash(turn.reply_id)} if request.is_stored else marks:
                alike = table.get(tenant, mark, now_s) or ()
                table.put(tenant, mark, (known, *alike[: MAX_ALIKE - 1]), now_s)
