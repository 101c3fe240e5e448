"""What holds for a server's answer to any input at all."""

import json
import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import pytest


def strict_json(content):
    """As the strictest client reads it: no NaN, and no half of a surrogate pair."""
    value = json.loads(content.decode(), parse_constant=pytest.fail)
    json.dumps(value, ensure_ascii=False).encode()
    return value


def objects_of(reply):
    """A whole reply's one, or a stream's."""
    if reply.headers["content-type"] != "text/event-stream":
        return [strict_json(reply.content)]
    if reply.content.startswith(b"event: "):
        *events, rest = reply.content.split(b"\n\n")
        assert not rest
        return [strict_json(event.partition(b"\ndata: ")[2]) for event in events]
    *events, done, rest = reply.content.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [strict_json(event.removeprefix(b"data: ")) for event in events]


def assert_names_its_cause(error):
    message = error["message"]
    assert 0 < len(message) < 2000
    if error.get("reason") == "invalid_request":
        assert error["param"] or error["rule"] or message.startswith("The request body"), message


def assert_answered(reply):
    """Served, or refused as the caller's own fault."""
    assert reply.status_code < 500 or "deadline" in reply.headers.get("x-kvgate-reason", ""), reply.text
    for each in objects_of(reply):
        if reply.status_code != 200:
            assert_names_its_cause(each["error"])


@contextmanager
def no_error_logged():
    handler = BufferingHandler(capacity=10**6)
    handler.setLevel(logging.ERROR)
    loggers = [logging.getLogger(name) for name in (None, "kvgate", "uvicorn")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        assert not handler.buffer, handler.format(handler.buffer[0])
