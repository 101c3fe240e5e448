"""Log-probabilities, echo, and the fields that only some backends have."""

import asyncio
import json

import pytest
from openai.types.chat import ChatCompletion

from kvgate.engine.scheduling.report import Logprob
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.api.chat import ChatFormat
from kvgate.gateway.backends.logprobs import Echo
from kvgate.gateway.generation import ChoiceDelta, LogprobEntry, SpelledToken, Usage
from support.runner import EOS, expected_logprob
from support.server import CHAT, serving, user
from support.tokenizer import CHATML, write_tokenizer, write_trained_tokenizer
from support.upstream import DONE, backend, event, upstreams


def logprob_of(token):
    return expected_logprob(token, 0).logprob


def joined(events, index=0):
    choices = [choice for event in events for choice in event["choices"] if choice["index"] == index]
    columns = {key: [v for choice in choices for v in choice["logprobs"][key]] for key in choices[0]["logprobs"]}
    return {"text": "".join(choice["text"] for choice in choices), **columns}


def test_a_chats_entries_spell_its_content_byte_for_byte(server):
    asked = {"model": "", "messages": user("[[é!]]"), "logprobs": True, "top_logprobs": 2}
    whole = ChatCompletion.model_validate_json(server.http.post("/v1/chat/completions", json=asked).text, strict=True)
    entries = whole.choices[0].logprobs.content
    assert [(e.token, e.bytes) for e in entries] == [("bytes:\\xc3", [0xC3]), ("bytes:\\xa9", [0xA9]), ("!", [33])]
    assert [e.logprob for e in entries] == list(map(logprob_of, "é!".encode()))
    assert [(t.token, t.logprob) for t in entries[0].top_logprobs] == [("a", logprob_of(97)), ("b", logprob_of(98))]
    with server.openai.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].logprobs.content == entries


def test_the_clients_stream_helper_gets_each_entry_of_each_choice_once(server):
    with server.openai.chat.completions.stream(model="", messages=user("[[Hi]]"), logprobs=True, n=2) as stream:
        choices = stream.get_final_completion().choices
    assert [[entry.token for entry in choice.logprobs.content] for choice in choices] == [["H", "i"]] * 2


@pytest.mark.parametrize(
    ("script", "text"), [("a EN ENDb", "a EN "), ("a EN", "a EN"), ("END", "")], ids=["stop", "held", "empty"]
)
def test_an_entry_goes_out_with_its_text_and_not_at_all_if_a_stop_string_takes_it(server, script, text):
    asked = {"prompt": f"[[{script}]]", "stop": "END", "logprobs": 0, "max_tokens": len(script)}
    events = server.begin_stream(**asked).events()
    for [choice] in (each["choices"] for each in events):
        assert "".join(choice["logprobs"]["tokens"]) == choice["text"]
    reply = joined(events)
    assert (reply["text"], reply["text_offset"]) == (text, list(range(len(text))))
    assert reply == joined([server.complete(**asked).json()])


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_scores_each_prompt_as_evaluation_tools_expect(server, stream):
    prompts = [list(b"long " * 30 + b"[[]]"), list(b"[[z]]")]
    for _ in range(2):  # the second time, the cache holds the prompts
        call = server.begin(prompts, n=2, echo=True, logprobs=1, max_tokens=1, stream=stream)
        events = call.events() if stream else [call.json()]
        for index, drawn in enumerate([EOS, EOS, ord("z"), ord("z")]):
            reply, tokens = joined(events, index), [*prompts[index // 2], drawn]
            assert reply["text"] == bytes(token for token in tokens if token != EOS).decode()
            assert reply["token_logprobs"] == [None, *map(logprob_of, tokens[1:])]
            assert reply["text_offset"] == list(range(len(tokens)))
            assert reply["tokens"][-1] == ("<|im_end|>" if drawn == EOS else "z")
            assert reply["top_logprobs"][0] is None
            assert reply["top_logprobs"][-1] == {"a": logprob_of(97), reply["tokens"][-1]: logprob_of(drawn)}


def test_an_echo_may_stand_alone(server):
    assert server.complete("é[[b]]", echo=True).json()["choices"][0]["text"] == "é[[b]]b"
    reply = server.complete("<|im_start|>é!", echo=True, logprobs=0, max_tokens=0).json()
    assert (joined([reply])["text"], joined([reply])["text_offset"]) == ("<|im_start|>é!", [0, 12, 12, 13])
    assert reply["usage"]["completion_tokens"] == 0


def test_offsets_allow_for_what_a_tokenizer_puts_in_front(tmp_path):
    tokenizer = Tokenizer(write_trained_tokenizer(tmp_path, "metaspace", CHATML, ["<s>", "</s>"]))
    text = "The weather is cold"
    echo = Echo(tokenizer, tokens := tokenizer.encode(text), text, has_logprobs=True)
    asyncio.run(echo.encode_logprobs([Logprob(-1.0)] * (len(tokens) - 1), list))
    assert [entry.token.name for entry in echo.logprobs] == ["<s>", " The", " weather", " is", " cold"]
    assert [entry.offset for entry in echo.logprobs] == [0, 0, 3, 11, 14]


def test_writing_a_long_prompts_scores_lets_other_work_run(tmp_path):
    echo = Echo(Tokenizer(write_tokenizer(tmp_path)), [97] * 1001, None, has_logprobs=True)

    async def turns_taken():
        scoring, turns = asyncio.create_task(echo.encode_logprobs([expected_logprob(97, 20)] * 1000, list)), 0
        while not scoring.done():
            turns += 1
            await asyncio.sleep(0)
        return turns

    assert asyncio.run(turns_taken()) > 20
    assert len(echo.logprobs) == 1001


def test_an_impossible_token_still_has_a_finite_number():
    entry = LogprobEntry(SpelledToken("a", b"a"), float("-inf"), [(SpelledToken("b", b"b"), float("nan"))], 0)
    encoder = ChatFormat().encoder(ChatFormat().parse(b'{"messages": [{"role": "user", "content": ""}]}', {}), "id")
    encoder.start("m", Usage(1, 0))
    body = encoder.whole([ChoiceDelta(0, "a", logprobs=encoder.logprobs([entry]))], Usage(1, 1))
    [written] = json.loads(body)["choices"][0]["logprobs"]["content"]
    assert (written["logprob"], written["top_logprobs"][0]["logprob"]) == (-9999, -9999)


def test_a_reply_that_could_hold_too_many_entries_is_refused(tmp_path):
    with serving(tmp_path, sizes={"total_blocks": 4096}, limits={"unsent_bytes": 20_000}) as server:
        error = server.complete(n=32, logprobs=20, max_tokens=900).json()["error"]
        assert (error["param"], "604800 entries" in error["message"]) == ("logprobs", True)
        # An echo comes all at once, which is not a reader falling behind.
        events = server.begin_stream("x" * 900, echo=True, logprobs=20, max_tokens=2).events()
        assert len(joined(events)["tokens"]) == 902


def test_a_route_target_that_cannot_honour_a_field_is_skipped(tmp_path):
    classes = {"chat": CHAT | {"queue_policy": "route", "route_to": ["hosted"]}}
    with upstreams(1) as [hosted]:
        backends = {"main": {"engine": {"model": "m"}}}
        backends["hosted"] = backend(hosted, kind="openai", model=str(tmp_path / "model"))
        with serving(tmp_path, backends=backends, traffic_classes=classes, sizes={"step_sequences": 1}) as server:
            server.occupy(max_tokens=3)
            assert server.complete().headers["x-kvgate-backend"] == "hosted"
            assert (server.complete(structured_outputs={"regex": "a+"}).status_code, len(hosted.requests)) == (503, 1)


def test_an_upstreams_logprobs_reach_the_caller_and_a_kind_that_lacks_a_field_refuses_it(tmp_path):
    def scored(text, finish_reason=None):
        logprobs = {"tokens": [text], "token_logprobs": [-0.5], "top_logprobs": [{text: -0.5, "no": -2.0}]}
        return event({"choices": [{"text": text, "logprobs": logprobs, "finish_reason": finish_reason}]})

    with upstreams(2) as (vllm, hosted):
        backends = {"main": backend(vllm), "hosted": backend(hosted, kind="openai", model=str(tmp_path / "model"))}
        with serving(tmp_path, backends=backends) as server:
            vllm.script.append([scored("éh"), scored("!", "stop"), DONE])
            reply = joined([server.complete(logprobs=2, min_p=0.5).json()])
            assert (reply["tokens"], reply["text_offset"]) == (["éh", "!"], [0, 2])
            assert reply["top_logprobs"][1] == {"!": -0.5, "no": -2.0}
            assert (vllm.requests[0]["logprobs"], vllm.requests[0]["min_p"]) == (2, 0.5)
            refused = server.complete(model="hosted", logprobs=2, echo=True, stream=True)
            assert (refused.status_code, refused.json()["error"]["param"], hosted.requests) == (400, "echo", [])
