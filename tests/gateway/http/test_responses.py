"""The Responses API through OpenAI's own client, in front of a scripted upstream and on the engine."""

import json
import threading

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.batches import QUICK, ended, results, start
from support.server import CHAT, CONTRACT, user
from support.tools import PLACE
from support.upstream import DIE, DONE, HANG, event, fronting, usage

WEATHER = {"type": "function", "name": "weather", "parameters": PLACE}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /x/"}}
FILES = {"type": "namespace", "name": "files", "description": "Local files.", "tools": [WEATHER, PATCH]}
OSLO = '{"city": "Oslo", "days": 2}'
SIGNED = {"google": {"thought_signature": "c2ln"}}
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    classes = {"chat": CHAT | {"max_prompt_tokens": 3400}}
    tenants = CONTRACT["tenants"] | {"poor": {"quotas": {"tokens_per_day": 1200}}}
    limits = QUICK | {"keep_alive_s": 0.2, "unsent_bytes": 20_000}
    guards = CONTRACT["guards"] | {"reject_if_output_exceeds_class_budget": True}
    settings = {"traffic_classes": classes, "tenants": tenants, "guards": guards, "limits": limits}
    with fronting(tmp_path_factory.mktemp("responses"), **settings) as both:
        yield both


@pytest.fixture
def server(fronted):
    return fronted[0]


@pytest.fixture
def upstream(fronted):
    return fronted[1]


@pytest.fixture
def client(server):
    return server.openai.responses


def piece(finish_reason=None, **delta):
    return event({"choices": [{"delta": delta, "finish_reason": finish_reason}]})


def call(index, name=None, arguments="", **more):
    head = {"id": f"call_{index}", "type": "function"} if name else {}
    return piece(tool_calls=[{"index": index, **head, "function": {"name": name, "arguments": arguments}, **more}])


def reply(*pieces, finish="stop"):
    return [*pieces, piece(finish), usage(30, 7), DONE]


def says(text):
    return reply(piece(content=text))


def events_of(server, **body):
    """All of a stream, checked against the client's types and the rules of the format."""
    response = server.http.post("/v1/responses", json={"input": "Hi", "stream": True, **body})
    assert response.status_code == 200, response.text
    assert response.content.isascii()
    events = []
    for block in response.text.split("\n\n"):
        if block and not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
            EVENTS.validate_python(events[-1])
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    return events


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def turns(upstream):
    return [(message["role"], message["content"]) for message in upstream.requests[-1]["messages"]]


def thinks_and_calls():
    words = [piece(reasoning_content="Hm, "), piece(reasoning_content="Oslo."), piece(content="Så, ")]
    calls = [
        call(0, "weather", extra_content=SIGNED),
        call(1, "files__patch", '{"input": "a\\n'),
        call(0, arguments=OSLO),
    ]
    return reply(*words, piece(content="wait."), *calls, call(1, arguments='b"}'))


def test_a_stream_and_a_whole_reply_have_the_same_items(server, upstream):
    upstream.script += [thinks_and_calls(), thinks_and_calls()]
    events = events_of(server, tools=[WEATHER, FILES])
    whole = server.http.post("/v1/responses", json={"input": "Hi", "tools": [WEATHER, FILES]}).json()
    thought, message, function, custom = Response.model_validate(whole).output
    assert (thought.summary[0].text, thought.content[0].text) == ("Hm, Oslo.", "Hm, Oslo.")
    assert message.content[0].text == "Så, wait."
    assert (function.name, function.namespace, function.arguments) == ("weather", None, OSLO)
    assert (custom.type, custom.namespace, custom.name, custom.input) == ("custom_tool_call", "files", "patch", "a\nb")
    assert (whole["usage"]["input_tokens"], whole["usage"]["output_tokens"]) == (30, 7)
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    [raw] = [each for each in events if each["type"] == "response.reasoning_text.delta"]
    assert raw["delta"] == "Hm, Oslo."
    deltas = [each for each in events if each["type"].endswith(".delta") and each is not raw]
    texts = ["".join(each["delta"] for each in deltas if each["item_id"] == item["id"]) for item in done]
    assert texts == ["Hm, Oslo.", "Så, wait.", OSLO, "a\nb"]


@pytest.mark.parametrize("how", ["items", "references", "previous_response_id"])
def test_a_reply_returns_to_the_model_as_one_turn(client, upstream, how):
    upstream.script += [thinks_and_calls(), says("Rain.")]
    with client.stream(model="chat", input="Hi", instructions="Old.", tools=[WEATHER, FILES]) as stream:
        first = stream.get_final_response()
    outputs = [
        {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Wet"},
        {"type": "custom_tool_call_output", "call_id": "call_1", "output": [{"type": "input_text", "text": "Done"}]},
    ]
    past = first.output if how == "items" else [{"type": "item_reference", "id": item.id} for item in first.output]
    history = {"input": [{"role": "user", "content": "Hi"}, *past, *outputs]}
    second = client.with_raw_response.create(**{"input": outputs, how: first.id} if how.endswith("id") else history)
    assert (second.parse().output_text, second.headers.get("x-kvgate-ignored")) == ("Rain.", None)
    assert turns(upstream) == [("user", "Hi"), ("assistant", "Så, wait."), ("tool", "Wet"), ("tool", "Done")]
    _, answer, *results = upstream.requests[-1]["messages"]
    assert answer["reasoning"] == "Hm, Oslo."
    calls = [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in answer["tool_calls"]]
    assert calls == [("weather", json.loads(OSLO)), ("files__patch", {"input": "a\nb"})]
    assert answer["tool_calls"][0]["extra_content"] == SIGNED
    assert [each["tool_call_id"] for each in results] == [each["id"] for each in answer["tool_calls"]]


def test_a_client_that_keeps_only_a_calls_id_still_sends_back_its_signature(client, upstream):
    upstream.script += [thinks_and_calls(), thinks_and_calls()]
    calls = client.create(input="Hi", tools=[WEATHER, FILES], store=False).output[2:]
    history = [{"role": "user", "content": "Hi"}]
    history += [{"type": "function_call", "call_id": each.call_id, "name": each.name} for each in calls]
    history += [{"type": "function_call_output", "call_id": each.call_id, "output": "Done"} for each in calls]
    again = client.create(input=history, tools=[WEATHER, FILES], store=False).output[2:]
    _, answer, *results = upstream.requests[-1]["messages"]
    sent = [(each["id"], each.get("extra_content")) for each in answer["tool_calls"]]
    assert sent == [("call_0", SIGNED), ("call_1", None)]
    assert [each["tool_call_id"] for each in results] == ["call_0", "call_1"]
    assert len({each.call_id for each in (*calls, *again)}) == 4


def test_a_history_has_one_system_turn_at_its_start(client, upstream):
    roles = ["developer", "system", "user", "user", "assistant", "developer"]
    client.create(instructions="Be brief.", input=[{"role": role, "content": role} for role in roles])
    opening = [("system", "Be brief.\n\ndeveloper\n\nsystem"), ("user", "user\n\nuser")]
    assert turns(upstream) == [*opening, ("assistant", "assistant"), ("user", "developer")]


def test_images_and_files_reach_the_upstream_again_from_the_store(client, upstream):
    url, pdf = "data:image/png;base64,AAAA", {"file_data": "data:application/pdf;base64,AAAA", "filename": "a.pdf"}
    parts = [{"type": "input_image", "image_url": url, "detail": "low"}, {"type": "input_file", **pdf}]
    first = client.create(input=[{"role": "user", "content": "See:"}, {"role": "user", "content": parts}])
    client.create(input="And?", previous_response_id=first.id)
    assert upstream.requests[-1]["messages"][0]["content"] == [
        {"type": "text", "text": "See:"},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "file", "file": pdf},
    ]


def test_hosted_tools_and_unknown_fields_are_left_out_and_named(server, upstream):
    history = [{"role": "user", "content": "Hi", "mood": 1}, {"type": "web_search_call", "id": "ws_1"}]
    body = {"input": history, "tools": [{"type": "web_search"}, FILES], "novelty": 1}
    named = server.http.post("/v1/responses", json=body).headers["x-kvgate-ignored"]
    assert set(named.split(",")) == {"tools[].web_search", "input[].mood", "input[].web_search_call", "novelty"}
    weather, patch = [tool["function"] for tool in upstream.requests[-1]["tools"]]
    assert weather == {"name": "files__weather", "description": "Local files.", "parameters": PLACE}
    assert "start: /x/" in patch["description"]


def test_codex_may_put_tools_and_another_agents_message_in_the_input(client, upstream):
    note = {"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Go."}]}
    client.create(input=[{"type": "additional_tools", "role": "developer", "tools": [WEATHER]}, note])
    assert (turns(upstream), upstream.requests[-1]["tools"][0]["function"]["name"]) == ([("user", "Go.")], "weather")


def test_a_tool_choice_narrows_the_tools(client, upstream):
    upstream.script += [reply(call(0, "files__patch", '{"input": "x"}'))] * 2
    client.create(input="Hi", tools=[WEATHER, FILES], tool_choice={"type": "custom", "name": "patch"})
    assert upstream.requests[-1]["tool_choice"]["function"] == {"name": "files__patch"}
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    client.create(input="Hi", tools=[WEATHER, FILES], tool_choice=allowed)
    assert [tool["function"]["name"] for tool in upstream.requests[-1]["tools"]] == ["files__patch"]


def test_whitespace_around_calls_makes_no_message(client, upstream):
    upstream.script.append(reply(piece(content="\n\n"), call(0, "weather", OSLO), piece(content="\n")))
    assert [item.type for item in client.create(input="Hi", tools=[WEATHER]).output] == ["function_call"]


def test_parse_gives_the_structured_output(client, upstream):
    class Place(pydantic.BaseModel):
        city: str
        days: int

    upstream.script.append(says(OSLO))
    assert client.parse(input="Hi", text_format=Place).output_parsed == Place(city="Oslo", days=2)
    assert upstream.requests[-1]["response_format"]["json_schema"]["schema"]["required"] == ["city", "days"]


def test_a_refusal_an_empty_answer_and_a_cut_reply_say_what_they_are(server, upstream):
    upstream.script += [reply(piece(refusal="No.")), reply(), reply(call(0, "weather", '{"ci'), finish="length")]
    refused, empty, cut = [events_of(server, tools=[WEATHER])[-1] for _ in range(3)]
    assert refused["response"]["output"][0]["content"] == [{"type": "refusal", "refusal": "No."}]
    assert [part["text"] for part in empty["response"]["output"][0]["content"]] == [""]
    assert (cut["type"], cut["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert cut["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_stream_that_fails_finishes_no_call_and_raises_in_the_client(server, client, upstream):
    upstream.script.append([call(0, "weather", OSLO), call(1, "weather"), 0.05, DIE])
    events = events_of(server, tools=[WEATHER])
    assert "response.output_item.done" not in [each["type"] for each in events]
    assert (events[-1]["type"], events[-1]["response"]["error"]["code"]) == ("response.failed", "server_error")
    upstream.script += [says("Well."), [piece(content="Hal"), 0.05, DIE]]
    client.create(input="Hi")
    with pytest.raises(openai.APIError, match="Backend `main` failed"):
        list(client.create(input="Hi", stream=True))


def test_a_long_wait_is_filled_with_events(client, upstream):
    first, second = threading.Event(), threading.Event()
    upstream.script.append(reply(first, piece(content="A"), second, piece(content="B")))
    with client.stream(model="chat", input="Hi") as stream:
        for each in stream:
            if each.type == "response.in_progress":
                (second if each.response.output_text == "A" else first).set()
        assert stream.get_final_response().output_text == "AB"


def test_events_that_repeat_a_long_text_are_not_taken_for_a_slow_reader(server, upstream):
    upstream.script.append(reply(piece(reasoning_content="a" * 9000), 0.02, piece(content="b"), piece(content="c")))
    assert events_of(server, metadata={"note": "a" * 30_000})[-1]["type"] == "response.completed"


def test_a_response_is_its_tenants_until_it_is_deleted(server, client):
    made = client.create(input="Hi", tools=[WEATHER], extra_body={"tenant_id": "acme"})
    own, other = ({"extra_headers": {"x-tenant-id": tenant}} for tenant in ("acme", "rival"))
    assert client.retrieve(made.id, **own) == made
    assert client.create(input="On", previous_response_id=made.id, extra_body={"tenant_id": "acme"}).output
    assert_missing(client, made, **other)
    client.delete(made.id, **own)
    assert_missing(client, made, **own)


def test_a_reply_that_its_caller_has_stopped_can_be_cited(server, client, upstream):
    upstream.script.append([piece(content="Once upon"), HANG])
    with client.create(input="Hi", stream=True) as stream:
        item_id = next(each.item_id for each in stream if each.type == "response.output_text.delta")
    server.wait_for_requests(0)
    client.create(input=[{"id": item_id}, {"role": "user", "content": "Shorter."}])
    assert turns(upstream) == [("assistant", "Once upon"), ("user", "Shorter.")]


def test_a_response_is_not_kept_against_the_callers_wish_nor_for_ever(server, client):
    assert_missing(client, client.create(input="Hi", store=False))
    made = client.create(input="Hi")
    server.skip(server.gateway.limits.stored_response_s + 1)
    assert_missing(client, made)


def assert_missing(client, made, **caller):
    for ask in (client.retrieve, client.delete):
        with pytest.raises(openai.NotFoundError):
            ask(made.id, **caller)
    with pytest.raises(openai.NotFoundError, match=f"Item with id '{made.output[0].id}' not found"):
        client.create(input=[{"id": made.output[0].id}], **caller)
    with pytest.raises(openai.BadRequestError) as refused:
        client.create(input="On", previous_response_id=made.id, **caller)
    assert (refused.value.code, refused.value.param) == ("previous_response_not_found", "previous_response_id")


def test_a_cited_response_names_the_session_among_chats_that_are_alike(server, client):
    def ask(**fields):
        made = client.create(input="Alike", **fields)
        return made.id, server.record(made._request_id)

    (first, opening), (_, twin) = ask(), ask()
    _, later = ask(previous_response_id=first)
    assert (later["session"], later["turn"]) == (opening["session"], 2)
    assert twin["session"] != opening["session"]


def test_references_cannot_multiply_a_body_past_its_limit(server, client, upstream):
    upstream.script.append(says("a" * 9000))
    cited = [{"id": client.create(input="Hi").output[0].id}] * 8000
    assert server.http.post("/v1/responses", json={"input": cited}).status_code == 413


def test_refusals_have_the_codes_on_which_clients_compact_or_stop(client, upstream):
    with pytest.raises(openai.BadRequestError) as long:
        client.create(input="a" * 3500, stream=True)
    assert long.value.code == "context_length_exceeded"
    upstream.script.append([piece("stop", content="a"), usage(30, 1000), DONE])
    client.create(input="Hi", extra_body={"tenant_id": "poor"})
    with pytest.raises(openai.RateLimitError) as spent:
        client.create(input="Hi", extra_body={"tenant_id": "poor"})
    assert spent.value.code == "insufficient_quota"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input[0].content[0].type"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name"),
        ({"tools": [FILES | {"tools": [WEATHER | {"name": "a<b"}]}]}, "tools[0].tools[0].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "clock"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"title": "a" * 300_000}}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"max_output_tokens": 2000}, "max_output_tokens"),
        ({"background": True}, "background"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param):
    response = server.http.post("/v1/responses", json={"input": "Hi", **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_engine_answers_as_it_does_a_chat_with_logprobs(shared_server):
    fields = {"temperature": 0, "top_logprobs": 2}
    chat = shared_server.openai.chat.completions.create(
        model="chat", messages=user("Hi"), max_tokens=5, logprobs=True, **fields
    )
    response = events_of(shared_server, max_output_tokens=5, **fields)[-1]["response"]
    [part], [choice] = response["output"][0]["content"], chat.choices
    assert part["text"] == choice.message.content
    assert part["logprobs"] == choice.logprobs.to_dict()["content"]
    assert response["usage"]["total_tokens"] == chat.usage.total_tokens


def test_a_batch_job_gives_responses_and_stores_those_that_ask(server, client):
    bodies = {"kept": {"input": "Hi", "store": True}, "plain": {"input": "Hi"}}
    rows = [{"custom_id": name, "method": "POST", "url": "/v1/responses", "body": bodies[name]} for name in bodies]
    batch = ended(server.openai, start(server.openai, "\n".join(map(json.dumps, rows)).encode(), "/v1/responses"))
    found = {row["custom_id"]: row["response"]["body"] for row in results(server.openai, batch.output_file_id)}
    assert client.retrieve(found["kept"]["id"]).output_text == "a" * 16
    assert_missing(client, Response.model_validate(found["plain"]))
