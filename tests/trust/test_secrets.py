"""No key and no prompt reaches an operator's logs, spans, metrics or status, whatever fails.

Everything that must stay hidden has `marker` in it. A reply may quote its own request, but never a key.
"""

import asyncio
import json

import pytest

from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.batches.worker import JobWorker
from kvgate.gateway.dispatcher import Dispatcher
from kvgate.gateway.errors import StartError
from kvgate.gateway.prompts.prompt import RequestPrompt
from kvgate.gateway.service import Gateway, GatewayOptions
from kvgate.gateway.telemetry.recorder import Telemetry
from kvgate.policies.rules.classify import Rules
from support import server as support_server
from support.batches import QUICK, ended, line, results, start
from support.collector import collector
from support.gate import until
from support.server import CHAT, serving, user, write_contract
from support.telemetry import CONTRACT, served
from support.tokenizer import CHATML, write_tokenizer
from support.tools import named, schema_format, tool
from support.upstream import DIE, DONE, backend, chunk, error, event, fronting, upstreams

PROMPT = "marker-prompt"
KEYS = {name: f"marker-key-{name}" for name in ("ACME_KEY", "KVGATE_ADMIN_KEY", "KVGATE_METRICS_KEY", "FAR_KEY")}
ECHO = f"{PROMPT} with {KEYS['FAR_KEY']}"
QUOTING_TEMPLATE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No: ' + messages[0].content) }}{% endif %}"
    "{% if messages[0].role == 'assistant' %}{{ messages[0][messages[0].content].length }}{% endif %}" + CHATML
)
CHAT_BODY = {"messages": user(PROMPT), "max_tokens": 4}
FAULTY_CHATS = [
    {"messages": [{"role": "system", "content": PROMPT}]},
    {"messages": [{"role": "assistant", "content": PROMPT}]},
    {"messages": [{"role": PROMPT, "content": PROMPT}]},
    {"messages": user([{"type": PROMPT}])},
    {"messages": user(PROMPT * 100)},
    {"messages": user(f"{PROMPT}\ud800")},
    {"messages": PROMPT},
    *({name: PROMPT} for name in ("task_type", "priority", "max_tokens", "stream", "tool_choice")),
    {"logit_bias": {PROMPT: 1}},
    {"response_format": schema_format({"$ref": f"#/{PROMPT}"})},
    {"structured_outputs": {"regex": f"({PROMPT}"}},
    {"structured_outputs": {"grammar": f"root ::= {PROMPT}"}},
    {"tools": [tool(PROMPT, {"type": PROMPT})], "tool_choice": named(PROMPT)},
]
SOUND_CHATS = [
    {PROMPT: 1},
    {"stream": True, "model": PROMPT, "stop": PROMPT, "user": PROMPT, "cache_salt": PROMPT},
    {"structured_outputs": {"choice": [PROMPT]}, "max_tokens": 20},
    {"messages": user(f"[[{PROMPT}]]"), "max_tokens": 20},
]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def seen_by_operators(server):
    """Once they have stopped the gateway, so that it has written everything."""
    shown = [server.status(), server.metrics()]
    server.close()
    return json.dumps([*shown, server.records()])


def quoting_the_prompt(*_):
    try:
        int(PROMPT)
    except ValueError as cause:
        raise ExceptionGroup(PROMPT, [KeyError(PROMPT)]) from cause


def test_nothing_shows_whatever_a_caller_an_upstream_or_an_engine_does(tmp_path, monkeypatch, redis, logged):
    monkeypatch.setattr(support_server, "write_tokenizer", lambda folder: write_tokenizer(folder, QUOTING_TEMPLATE))
    redis.client.acl_setuser("kv", enabled=True, passwords=["+marker-key"], keys=["*"], categories=["+@all"])
    with collector() as receiver, upstreams(1) as [upstream]:
        environment = {
            "REDIS_URL": redis.url.replace("//", "//kv:marker-key@"),
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url.replace("//", "//otel:marker-key@"),
            "OTEL_EXPORTER_OTLP_HEADERS": "X-Token=marker-key",
        }
        for name, value in (KEYS | environment).items():
            monkeypatch.setenv(name, value)
        far = backend(upstream, tokenizer=str(tmp_path / "model"), api_key={"env": "FAR_KEY"})
        with serving(
            tmp_path,
            limits=QUICK,
            tenants={"acme": {"api_keys": [{"env": "ACME_KEY"}], "quotas": {"tokens_per_day": 10**6}}},
            traffic_classes={"chat": CHAT},
            backends={"own": {"engine": {"model": "x"}}, "far": far},
            state={"dir": str(tmp_path / "state"), "redis": {"url": {"env": "REDIS_URL"}}},
        ) as server:
            server.operator_headers, replies = bearer(KEYS["KVGATE_ADMIN_KEY"]), []

            def post(path, body, headers=None):
                content = body if isinstance(body, str) else json.dumps(CHAT_BODY | body)
                headers = bearer(KEYS["ACME_KEY"]) | (headers or {})
                replies.append(server.http.post(path, content=content, headers=headers))
                return replies[-1].status_code

            chat = "/v1/chat/completions"
            assert [post(chat, body) for body in SOUND_CHATS] == [200] * len(SOUND_CHATS)
            assert [post(chat, body) for body in FAULTY_CHATS] == [400] * len(FAULTY_CHATS)
            for path in (chat, "/kvgate/decide", "/tokenize", "/v1/batches", "/v1/files", f"/{PROMPT}?{PROMPT}"):
                for body in (FAULTY_CHATS[0], f'{{"{PROMPT}": '):
                    assert post(path, body) in (400, 404), (path, body)
            assert {post(chat, {}, bearer(key)) for key in ("marker-key-mistyped", KEYS["KVGATE_ADMIN_KEY"])} == {401}
            for path in ("/v1/messages", "/v1/messages/count_tokens"):
                for header in ("x-api-key", "api-key"):
                    for key, status in ((KEYS["ACME_KEY"], 200), ("marker-key-mistyped", 401)):
                        assert (
                            post(path, {"system": [], "metadata": PROMPT}, {"Authorization": "", header: key}) == status
                        )
                assert post(path, {"messages": user([{"type": PROMPT}])}) == 400
            trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": PROMPT}
            for headers in (trace, *({name: PROMPT} for name in ("traceparent", "x-priority", "x-traffic-class"))):
                post(chat, {}, headers)
            form = {"content-type": "multipart/form-data; boundary=b"}
            assert {post("/v1/files", body, form) for body in (PROMPT, f"--b\r\n{PROMPT}\r\n\r\n")} == {400}

            for answers in (
                [error(400, ECHO)],
                [error(500, ECHO), error(401, ECHO)],
                [[chunk("a"), event({"error": {"message": ECHO}})]],
                [[f"data: {ECHO}\n\n".encode()]] * 2,
                [[chunk(PROMPT), DIE]],
            ):
                assert post(chat, {"model": "far"}) == 200  # so that the failures are too few to eject it
                upstream.script.extend(answers)
                assert post(chat, {"model": "far"}) >= 400
                assert not upstream.script

            upstream.script.append([chunk("a", ECHO), DONE])
            assert post(chat, {"model": "far"}) == 200

            client = server.openai.with_options(api_key=KEYS["ACME_KEY"])
            upstream.script.append(error(400, ECHO))
            batch_lines = [line(PROMPT, PROMPT), line("a", PROMPT, n=PROMPT), line("b", PROMPT, model="far")]
            batch = ended(client, start(client, b"\n".join([*batch_lines, PROMPT.encode()]), metadata={PROMPT: PROMPT}))
            assert (batch.request_counts.completed, batch.request_counts.failed) == (1, 3)

            server.gate.set("raise")
            post(chat, {})
            upstream.pages["/health"] = 401
            redis.client.acl_setuser("kv", enabled=False)
            redis.client.client_kill_filter(user="kv")
            until(lambda: server.status()["store"]["last_failure"] and server.backend("far")["state"] == "down")
            receiver.status = 401
            told = [results(client, batch.error_file_id), *((reply.text, reply.headers) for reply in replies)]
            shown = seen_by_operators(server)

    assert receiver.tokens == {"marker-key"}
    assert receiver.spans
    for failure in ("fell off the bus", "Redis cannot be used", "Failed to export", "it answered 401"):
        assert failure in logged()
    for text in (logged(), shown, str([receiver.spans, receiver.metrics, receiver.resources])):
        assert [row for row in text.splitlines() if "marker" in row] == []
    assert "marker-key" not in str(told)


def test_a_fault_of_our_own_is_logged_by_place_and_kind_but_not_in_its_words(tmp_path, monkeypatch, logged):
    with fronting(tmp_path, limits=QUICK) as (server, _):

        def logs_a_trace(owner, name, action):
            before = logged().count("in quoting_the_prompt")
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, quoting_the_prompt)
                outcome = action()
                until(lambda: logged().count("in quoting_the_prompt") > before, f"a trace of {name}")
            return outcome

        def post(path):
            return lambda: server.http.post(path, json={"prompt": PROMPT})

        replies = [logs_a_trace(Rules, "classify", post(path)) for path in ("/v1/completions", "/kvgate/decide")]
        replies.append(logs_a_trace(RequestPrompt, "encode", post("/tokenize")))
        for reply in replies:
            assert reply.status_code == 500
            assert reply.json()["error"]["message"].split()[-1].rstrip(".") in logged()
        logs_a_trace(StreamParser, "feed", post("/v1/completions"))
        logs_a_trace(JobWorker, "run", lambda: start(server.openai, line("a")))
        logs_a_trace(Dispatcher, "backend_reported", server.begin)  # in a callback of the event loop
        logs_a_trace(Dispatcher, "tick", lambda: None)  # in one of the gateway's background tasks
        server.signal_stop()
        server.close()
    assert all(kind in logged() for kind in ("ValueError", "ExceptionGroup", "KeyError"))
    assert "marker" not in logged() + str([reply.text for reply in replies])


def start_with(tmp_path, **sections):
    async def run():
        async with gateway.running():
            return gateway.cluster and gateway.cluster.status()

    gateway = Gateway(write_contract(tmp_path / "c.yaml", **sections), GatewayOptions(model=str(tmp_path)))
    return asyncio.run(run())


@pytest.mark.parametrize("mark", "/#?")
def test_a_redis_password_that_would_pass_for_an_address_stops_the_start(tmp_path, monkeypatch, redis, mark):
    # Read either way, this is the test's own Redis.
    monkeypatch.setenv("REDIS_URL", f"{redis.url}{mark}marker@{redis.url.removeprefix('redis://')}")
    with pytest.raises(StartError, match=r"state\.redis\.url: .*%2F") as caught:
        start_with(tmp_path, state={"dir": str(tmp_path), "redis": {"url": {"env": "REDIS_URL"}}})
    assert "marker" not in str(caught.value)


def test_a_redis_that_repeats_the_password_is_not_quoted(tmp_path, monkeypatch, redis, caplog):
    redis.kill()
    redis.start("--rename-command", "AUTH", "")
    monkeypatch.setenv("REDIS_URL", f"{redis.url}?protocol=2&password=marker@")
    status = start_with(tmp_path, state={"dir": str(tmp_path), "redis": {"url": {"env": "REDIS_URL"}}})
    assert "unknown command" in status["last_failure"]
    assert "marker" not in f"{status}{caplog.text}"


@pytest.mark.parametrize("variable", ["OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_METRICS_HEADERS"])
@pytest.mark.parametrize("headers", ["Authorization: Bearer marker", "a=b,marker", 'a="marker"', "a=x%0Amarker"])
def test_an_otlp_header_that_cannot_be_sent_stops_the_start(tmp_path, monkeypatch, caplog, variable, headers):
    with collector() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        monkeypatch.setenv(variable, headers)
        with pytest.raises(StartError, match=f"{variable}.* name=value") as caught:
            Telemetry(CONTRACT, dict, tmp_path / "log").close()
    assert "marker" not in f"{caught.value}{caplog.text}"


def test_sound_otlp_headers_and_trace_state_still_arrive(tmp_path, monkeypatch):
    with collector() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "a=b, X-Token = Basic%20a%2Cb==,c=d e,")
        telemetry = Telemetry(CONTRACT, dict, tmp_path / "log")
        trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "rojo=00f0 67, 1t@congo=t61"}
        telemetry.record(served(trace_headers=trace))
        telemetry.close()
    assert (receiver.tokens, receiver.spans[-1].trace_state) == ({"Basic a,b=="}, "rojo=00f0 67,1t@congo=t61")
