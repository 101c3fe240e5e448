"""What the recogniser makes of histories, as clients rewrite them."""

import json
from itertools import count

import pytest

from kvgate.gateway.api.openai_body import parse_generation
from kvgate.gateway.sessions.recogniser import MAX_ALIKE, SessionRecogniser
from support.server import user

LONG = " ".join(f"Step {step} is to look again." for step in range(200))
CALL = ("call_0123456789abcdef", "look")


def said(content, **fields):
    return [{"role": "assistant", "content": content, **fields}]


def system(text):
    return [{"role": "system", "content": text}]


def called(call_id, name, content=None):
    calls = [{"id": call_id, "function": {"name": name, "arguments": "{ }"}}]
    return [*said(content, tool_calls=calls), {"role": "tool", "tool_call_id": call_id, "content": "Done"}]


class Chats:
    def __init__(self):
        self._recogniser, self._ids = SessionRecogniser(), count()

    def ask(self, messages, text=None, call=None, **fields):
        """The session and the turn. Without a reply, the request is still running."""
        request = parse_generation(json.dumps({"messages": messages, **fields}).encode(), {}, "messages")
        turn = self._recogniser.recognise("acme", request, b"%d" % next(self._ids), 0.0)
        if text is not None:
            self._recogniser.finish(turn, request, [(text, call)], 0.0)
        return int(turn.session_id), turn.number


@pytest.fixture
def chats():
    return Chats()


@pytest.mark.parametrize("text", ["It is\nblue.", LONG], ids=["short", "long"])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda given: said(given),
        lambda given: said(given.partition("</think>")[2].strip()),
        lambda given: said([{"type": "text", "text": part} for part in given.partition("is")]),
        lambda given: said(f"{given}Seen:"),
        lambda given: [*said(given), *user("And?"), *said("A reply from another gateway")],
    ],
    ids=["as given", "trimmed, without its reasoning", "in parts", "with its stop string", "before another"],
)
def test_a_reply_is_known_however_a_client_writes_it_back(chats, text, rewrite):
    given = f"<think>Hm.</think>\n\n{text} \n"
    chats.ask([*system("It is noon."), *user("Why?")], given, stop="Seen:")
    assert chats.ask([*system("It is one."), *user("Why?"), *rewrite(given), *user("And?")], stop="Seen:") == (0, 2)


@pytest.mark.parametrize("content", [None, "", [], "Let me look."])
def test_a_call_is_known_whatever_becomes_of_its_text(chats, content):
    chats.ask(user("Why?"), "Let me look.", CALL)
    assert chats.ask([*user("Why?"), *called(*CALL, content)]) == (0, 2)


@pytest.mark.parametrize(
    ("reply", "written"), [((LONG,), said(LONG)), (("", CALL), called(*CALL))], ids=["text", "call"]
)
def test_a_distinctive_reply_outlives_a_summary_of_all_before_it(chats, reply, written):
    chats.ask(user("Why?"), *reply)
    assert chats.ask([*user("So far, I asked why."), *written, *user("And?")]) == (0, 2)


def test_a_short_reply_outlives_the_trimming_of_old_turns(chats):
    recent = [*said(LONG), *user("Agreed?")]
    chats.ask([*user("Long ago"), *recent], "OK")
    assert chats.ask([*recent, *said("OK"), *user("And?")]) == (0, 2)


@pytest.mark.parametrize(
    ("reply", "written"),
    [(("OK",), said("OK")), (("", ("call_0", "look")), called("call_0", "look"))],
    ids=["text", "call"],
)
def test_chats_that_got_the_same_stock_reply_stay_apart(chats, reply, written):
    histories = [[*user(f"Topic {topic}"), *said("Yes"), *user("Go on")] for topic in range(2 * MAX_ALIKE)]
    for history in histories[:-1]:
        chats.ask(history, *reply)
    places = [chats.ask([*history, *written, *user("And?")]) for history in histories]
    assert places[:-1] == [(session, 2) for session in range(len(histories) - 1)]
    assert places[-1][1] == 1


def test_so_do_chats_that_got_the_same_long_reply(chats):
    for topic in "ab":
        chats.ask(user(topic), LONG)
    assert [chats.ask([*user(topic), *said(LONG), *user("And?")]) for topic in "ab"] == [(0, 2), (1, 2)]


def test_chats_that_are_alike_each_keep_a_session_and_a_branch_joins_one(chats):
    for _ in range(3):
        chats.ask(user("Hi"), "Hello")
    assert [chats.ask([*user("Hi"), *said("Hello"), *user("And?")])[0] for _ in range(4)] == [2, 1, 0, 2]


def test_asking_for_a_reply_again_is_the_same_turn(chats):
    chats.ask(user("Hi"), "Hello")
    history = [*user("Hi"), *said("Hello"), *user("Why?")]
    assert [chats.ask(history, text) for text in ("Because", "Well")] == [(0, 2), (0, 2)]
    assert chats.ask([*history, *said("Because"), *user("And?")]) == (0, 3)


def test_a_branch_that_gets_no_reply_does_not_give_back_what_another_took(chats):
    history = [*user("Hi"), *said("Hello"), *user("And?")]
    for _ in range(2):
        chats.ask(user("Hi"), "Hello")
    request = parse_generation(json.dumps({"messages": history}).encode(), {}, "messages")
    recogniser = chats._recogniser
    _, refused, branch = (recogniser.recognise("acme", request, b"9", 0.0) for _ in range(3))
    for turn in (refused, branch):
        recogniser.finish(turn, request, (), 0.0)
    assert chats.ask(history) == (int(refused.session_id), 2)
