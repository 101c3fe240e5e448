"""The marks by which a reply is known again when a client sends it back in a chat's history.

A client seldom returns a reply as it was given. It drops the reasoning, trims whitespace, splits the text into parts,
puts a stop string back, and serializes a tool call's arguments anew. So a message is reduced to a gist that all of this
leaves alone: the id and name of its first tool call, or else the two ends of its text without any whitespace.

Nor does the history before a reply stay as it was: system prompts change, and old turns are trimmed or summarized. So a
reply's first mark covers only its own gist and its context, which is as many of the messages just before it as it takes
to tell one chat from another. A reply that is distinctive by itself has a second mark without the context. "OK" has
not, since any number of chats are told that.

Only a few messages are read, and only at their ends, so the cost does not grow with the history. A mark is Python's own
hash, which is keyed anew in each process.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvgate.gateway.generation import GivenReply

_Message = Mapping[str, Any]
_Gist = tuple[object, int]  # and how far it goes to tell chats apart, in bytes of text

_END_BYTES = 256  # of each end of a text
_END_CHARS = 4 * _END_BYTES  # read to find them, since much may be whitespace
_DISTINCTIVE_BYTES = 128  # of text; stock phrases are shorter
_DISTINCTIVE_ID_CHARS = 16  # some servers number their calls, as in `call_0`
_CONTEXT_MESSAGES = 8
_REPLIES_TRIED = 3  # the last may be the client's own, or cut short, or from another gateway
_MESSAGES_SEARCHED = 256  # for those; the results of a reply's tool calls come after it
_END_OF_REASONING = "</think>"  # where a backend leaves the reasoning in the text
_WHITESPACE = b" \t\r\n"


def context_of(messages: Sequence[_Message], end: int) -> int:
    """The digest of what leads up to a reply at index `end`."""
    gists, size = [], 0
    for message in reversed(messages[max(0, end - _CONTEXT_MESSAGES) : end]):
        if (role := message["role"]) != "system":
            gist, weight = _reply_gist(_as_reply(message)) if role == "assistant" else _text_gist(message["content"])
            gists.append(gist)
            if (size := size + weight) >= _DISTINCTIVE_BYTES:
                break
    return hash(tuple(gists))


def marks_of(reply: GivenReply, context: int, stop: Sequence[str]) -> tuple[int, ...]:
    """The more exact comes first."""
    gist, weight = _reply_gist(reply, stop)
    exact = hash((gist, context))
    return (exact, hash(gist)) if weight >= _DISTINCTIVE_BYTES else (exact,)


def marks_in(messages: Sequence[_Message], stop: Sequence[str]) -> Iterator[int]:
    """The marks of a history's last replies, latest first."""
    tried = 0
    for index in reversed(range(len(messages))[-_MESSAGES_SEARCHED:]):
        if messages[index]["role"] == "assistant":
            yield from marks_of(_as_reply(messages[index]), context_of(messages, index), stop)
            if (tried := tried + 1) == _REPLIES_TRIED:
                return


def _as_reply(message: _Message) -> GivenReply:
    calls = message.get("tool_calls")
    return message["content"], (calls[0]["id"], calls[0]["function"]["name"]) if calls else None


def _reply_gist(reply: GivenReply, stop: Sequence[str] = ()) -> _Gist:
    text, call = reply
    if call:
        return call, _DISTINCTIVE_BYTES if len(call[0]) >= _DISTINCTIVE_ID_CHARS else 0
    text = text.rpartition(_END_OF_REASONING)[2].strip()
    for string in stop:
        text = text.removesuffix(string.strip()).rstrip()
    return _text_gist(text)


def _text_gist(text: str) -> _Gist:
    head = _squeezed(text[:_END_CHARS])
    tail = _squeezed(text[-_END_CHARS:]) if len(text) > _END_CHARS else head
    return (head[:_END_BYTES], tail[-_END_BYTES:]), len(head)


def _squeezed(text: str) -> bytes:
    return text.encode(errors="surrogatepass").translate(None, _WHITESPACE)
