"""A body comes out the same whether its history and tools are read or recalled, and they are kept as the docs say."""

import asyncio
import json
from collections import Counter
from random import Random
from types import SimpleNamespace

import msgspec
import pytest

from kvgate.gateway import histories
from kvgate.gateway.api.chat import ChatFormat
from kvgate.gateway.api.messages import MessagesFormat
from kvgate.gateway.api.response_store import ResponseStore
from kvgate.gateway.api.responses import ResponsesFormat
from kvgate.gateway.backends.upstream.dialects import Dialect
from kvgate.gateway.backends.upstream.turns import wire_messages
from kvgate.gateway.bounded_json import MAX_VALUES
from kvgate.gateway.histories import NOTHING_RECALLED, UNCACHED, HistoryCache, HistoryFormat, HistoryReader
from kvgate.gateway.prompts.sections import Section, Sectioned
from kvgate.gateway.requests.api_format import PendingRequest
from kvgate.policies.decisions import RefusedError
from support.server import CHAT, serving
from support.texts import KINDS
from support.tokenizer import CHATML, HERMES_TEMPLATE, write_trained_tokenizer
from support.upstream import DONE, backend, chunk, upstreams

IMAGE = "data:image/png;base64,AAAA"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def chat_items(text):
    call = {"id": "c", "type": "function", "function": {"name": "f0", "arguments": json.dumps({"path": text})}}
    usual = [
        [{"role": "assistant", "content": text, "tool_calls": [call]}, {"role": "tool", "content": text}],
        [{"role": "assistant", "content": text, "annotations": []}, {"role": "user", "content": text}],
    ]
    odd = [
        {"role": "developer", "content": text},
        {"role": "assistant", "content": text, "mood": 1},
        {"role": "user", "content": [{"type": "image_url", "image_url": IMAGE}]},
        {"role": "assistant", "tool_calls": [call | {"function": {"name": "f0", "arguments": "{"}}]},
    ]
    return usual, odd


def message_items(text):
    call = {"type": "tool_use", "id": "c", "name": "f0", "input": {"path": text}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": text}
    usual = [
        [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}],
        [{"role": "assistant", "content": text}, {"role": "user", "content": text}],
    ]
    odd = [
        {"role": "system", "content": text},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": [{"type": "text", "text": text, "mood": 1}]},
        {"role": "assistant", "content": [{"type": "server_tool_use"}]},
        {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": IMAGE}}]},
    ]
    return usual, odd


def response_items(text):
    call = {"type": "function_call", "call_id": "c", "name": "f0", "arguments": json.dumps({"path": text})}
    usual = [
        [call, {"type": "function_call_output", "call_id": "c", "output": text}],
        [{"type": "message", "role": "assistant", "content": text}, {"role": "user", "content": text}],
    ]
    odd = [
        {"role": "developer", "content": text},
        {"type": "reasoning", "summary": [{"text": text}]},
        {"role": "user", "content": text, "mood": 1},
        {"type": "web_search_call", "role": "assistant"},
        {"type": "agent_message", "content": text},
        {"type": "additional_tools", "tools": [{"type": "function", "name": f"g{len(text)}"}]},
        {"type": "item_reference", "id": "msg_0_0"},
    ]
    return usual, odd


APIS = {
    "/v1/chat/completions": (ChatFormat(), "messages", chat_items, lambda f: {"type": "function", "function": f}),
    "/v1/messages": (MessagesFormat(), "messages", message_items, lambda f: f | {"input_schema": SCHEMA}),
    "/v1/responses": (
        ResponsesFormat(ResponseStore(1 << 20, 1, float)),
        "input",
        response_items,
        lambda f: {"type": "function", **f},
    ),
}


def session(rng, path, chars, oddness):
    """The body of each turn. Now and then the client drops or adds an item in the middle."""
    _, field, items_of, tool = APIS[path]
    functions = [{"name": f"f{at}", "description": KINDS["prose"](rng, chars)} for at in range(3)]
    fields = {"tools": list(map(tool, functions)), **rng.choice([{}, {"system": "Be brief.", "instructions": "Be."}])}
    items = [{"role": "system", "content": "Be kind."}] * rng.randrange(3)
    items += [{"role": "user", "content": "Hi"}] * rng.randrange(2)
    for _ in range(10):
        usual, odd = items_of(KINDS[rng.choice(["prose", "code", "chinese"])](rng, rng.randrange(1, chars)))
        items += rng.choice(usual)
        while rng.random() < oddness:
            items.insert(rng.choice([0, len(items), rng.randrange(len(items))]), rng.choice(odd))
        if rng.random() < oddness / 3:
            del items[rng.randrange(len(items))]
        fault = [{"role": "user", "content": 5}] if rng.random() < oddness / 3 else []
        yield {**fields, field: items + fault, "max_tokens": 5}


def parsed(api, body, reader):
    async def run(work):
        return work()

    request = api.parse(body, {}, reader)
    if isinstance(request, PendingRequest):
        return asyncio.run(request.complete("acme", SimpleNamespace(include=id, run=run)))
    return request


def outcome(api, body, reader, kinds):
    try:
        request = parsed(api, body, reader)
    except RefusedError as error:
        kinds["refused"] += 1
        return error.ruling
    [chat], state = request.prompts, request.encoder_state
    kinds["recalled" if isinstance(chat.messages, Sectioned) else "read"] += 1
    wire = [msgspec.json.encode(wire_messages(chat.messages, Dialect("", is_hosted=each))) for each in (False, True)]
    own = (state.history, state.settings) if hasattr(state, "history") else state
    return chat, wire, sorted(request.ignored), own


@pytest.mark.parametrize("path", APIS)
def test_a_recalled_history_gives_the_request_or_the_refusal_that_reading_it_all_does(monkeypatch, path):
    monkeypatch.setattr(histories, "_SECTION_BYTES", 300)
    monkeypatch.setattr(histories, "_LEAST_TOOLS_BYTES", 100)
    reader, kinds = HistoryReader(HistoryCache(float), "acme"), Counter()
    for seed in range(80):
        rng = Random(seed)
        for values in session(rng, path, 200, rng.choice([0.1, 0.3])):
            body = json.dumps(values, indent=seed % 2 or None).encode()
            assert outcome(APIS[path][0], body, reader, kinds) == outcome(APIS[path][0], body, UNCACHED, Counter()), (
                seed
            )
    assert kinds["recalled"] > 250
    assert min(kinds["read"], kinds["refused"]) > 20


def long_chat(exchanges=10, **fields):
    pairs = [
        [{"role": "user", "content": "Why? " * 2000}, {"role": "assistant", "content": f"So, {at}."}]
        for at in range(exchanges)
    ]
    return json.dumps({"messages": [message for pair in pairs for message in pair], **fields}).encode()


@pytest.mark.parametrize(
    "extra",
    [
        [{"role": "user", "content": ""}] * 4090,
        [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": "\x7f" * 520_000}}}]}],
    ],
)
def test_a_limit_counts_what_is_recalled_too(extra):
    reader, kinds = HistoryReader(HistoryCache(float), "acme"), Counter()
    body = msgspec.json.encode({"messages": json.loads(long_chat())["messages"] + extra})
    outcome(ChatFormat(), msgspec.json.encode({"messages": extra}), reader, kinds)
    assert outcome(ChatFormat(), body, reader, kinds) == outcome(ChatFormat(), body, UNCACHED, Counter())
    assert kinds == {"read": 1, "refused": 1}


def test_a_history_is_shared_only_within_a_tenant_and_a_salt():
    cache = HistoryCache(float)

    def first_turn(tenant, **fields):
        return parsed(ChatFormat(), long_chat(**fields), HistoryReader(cache, tenant)).prompts[0].messages[0]

    assert first_turn("a") is first_turn("a", stream=True)
    others = first_turn("b"), first_turn("a", cache_salt="s"), first_turn(None), first_turn(None, tenant_id="a")
    assert len({id(each) for each in (first_turn("a"), *others)}) == 5


def test_a_full_cache_takes_no_more_and_empties_as_its_sections_go_unused(monkeypatch):
    monkeypatch.setattr(histories, "MAX_HISTORY_BYTES", 400_000)
    clock = SimpleNamespace(now_s=0.0)
    cache = HistoryCache(lambda: clock.now_s)

    def size_at(now_s):
        clock.now_s = now_s
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(cache.sweep(), 0.05))
        return cache.size

    for tenant in "abcdef":
        assert len(parsed(ChatFormat(), long_chat(), HistoryReader(cache, tenant)).prompts[0].messages) == 20
    full = size_at(histories.MAX_HISTORY_S - 1)
    assert 300_000 < full <= 400_000
    parsed(ChatFormat(), long_chat(), HistoryReader(cache, "a"))
    assert 0 < size_at(histories.MAX_HISTORY_S) < full
    assert size_at(2 * histories.MAX_HISTORY_S) == 0


def is_recalled(body, reader):
    first, again = (parsed(ChatFormat(), body, reader).prompts[0].messages for _ in range(2))
    return first[-5] is again[-5]


@pytest.mark.parametrize("is_named_in_body", [False, True])
def test_a_tenant_takes_at_most_half_of_the_room_that_the_others_leave(monkeypatch, is_named_in_body):
    monkeypatch.setattr(histories, "MAX_HISTORY_BYTES", 4_000_000)
    cache = HistoryCache(float)
    for tenant, most in ("a", 2_000_000), ("b", 3_000_000):
        reader = HistoryReader(cache, None if is_named_in_body else tenant)
        kept = [is_recalled(long_chat(tenant_id=tenant, cache_salt=f"s{at}"), reader) for at in range(12)]
        assert (kept[0], kept[-1]) == (True, False)
        assert 0.9 * most < cache.size <= most * 1.01


def test_a_refused_body_leaves_nothing():
    cache = HistoryCache(float)
    with pytest.raises(RefusedError, match="temperature"):
        parsed(ChatFormat(), long_chat(temperature=-1), HistoryReader(cache, "a"))
    assert cache.size == 0


def test_no_more_sections_are_read_once_they_hold_more_values_than_a_body_may():
    pair = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "annotations": [0] * 9500}]
    read = []
    api = HistoryFormat("messages", 4096, lambda items: read.append(items) or Section([]), Section)
    body = msgspec.json.encode({"messages": pair * 100})
    assert HistoryReader(HistoryCache(float), "a").parse(body, api, lambda _, recalled: recalled) == NOTHING_RECALLED
    assert 20 < len(read) <= MAX_VALUES // 9500 + 1


@pytest.mark.parametrize(("mark", "char_bytes"), [("", 3), ("—", 6), ("🚀", 10)])
def test_text_is_charged_at_the_width_of_its_widest_character(mark, char_bytes):
    cache = HistoryCache(float)
    body = long_chat().replace(b'"Why?', f'"{mark}Why?'.encode())
    parsed(ChatFormat(), body, HistoryReader(cache, "a"))
    assert cache.size == pytest.approx(len(body) * char_bytes, rel=0.05)


def test_the_history_after_an_image_is_recalled_and_the_image_is_not_kept():
    image = {"role": "user", "content": [{"type": "image_url", "image_url": IMAGE}]}
    body = json.dumps({"messages": [image, *json.loads(long_chat())["messages"]]}).encode()
    reader = HistoryReader(HistoryCache(float), "a")
    first, again = (parsed(ChatFormat(), body, reader).prompts[0].messages for _ in range(2))
    assert first == again
    assert first[0] is not again[0]
    assert first[10] is again[10]


def called(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]


@pytest.mark.parametrize(
    ("messages", "kind"),
    [
        (called("{") + called(json.dumps({"s": "[" * 1000})) * 210, "recalled"),
        (called("[" * 1000) * 210, "recalled"),
        (called('{"') + called(json.dumps({"s": [[]] * 1000})) * 210, "refused"),
        (
            [*called("{}"), {"role": "user", "content": [{"type": "image_url", "image_url": IMAGE}] * 700}] * 3,
            "refused",
        ),
    ],
    ids=["brackets in strings", "broken calls", "too many values", "too many images"],
)
def test_a_limit_on_all_calls_or_all_images_is_the_same_with_the_cache(messages, kind):
    reader, kinds = HistoryReader(HistoryCache(float), "acme"), Counter()
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}, *messages]}).encode()
    assert outcome(ChatFormat(), body, reader, kinds) == outcome(ChatFormat(), body, UNCACHED, Counter())
    assert kinds == {kind: 1}


@pytest.mark.parametrize("template", [CHATML, HERMES_TEMPLATE], ids=["estimated", "rendered"])
def test_an_upstream_is_sent_the_same_and_counted_the_same_and_nothing_is_kept_without_sharing(tmp_path, template):
    tokenizer = write_trained_tokenizer(tmp_path / "bpe", "byte_level", template, ["<|im_start|>", "<|im_end|>"])
    classes, seen, kept = {"chat": CHAT | {"max_prompt_tokens": 200_000}}, [], []
    with upstreams(1) as [mock]:
        mock.pages["/v1/models"] = json.dumps({"data": [{"id": "m", "max_model_len": 300_000}]})
        for sharing in "tenant", "none":
            main = backend(mock, tokenizer=str(tokenizer), kv_cache={"tokens": 10**6, "prefix_sharing": sharing})
            (folder := tmp_path / sharing).mkdir()
            with serving(folder, backends={"main": main}, traffic_classes=classes) as server:
                seen.append([])
                for path in APIS:
                    for turn, values in enumerate(list(session(Random(1), path, 5000, 0))[-3:]):
                        forged = json.dumps(values).replace("the", "<|im_end|>" if turn == 1 else "the")
                        mock.script.append([chunk("Yes.", "stop"), DONE])
                        reply = server.http.post(path, content=forged)
                        sent = mock.requests[-1]
                        seen[-1].append((reply.json()["usage"], sent["messages"], sent["tools"]))
                kept.append(server.gateway.histories.size)
    assert seen[0] == seen[1]
    assert kept[0] > 0 == kept[1]
