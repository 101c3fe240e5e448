"""A chat is rendered for an upstream only to be counted, so no template is a reason to refuse it."""

from contextlib import ExitStack

import pytest

from support.llama import llama_server, write_gguf
from support.server import CHAT, serving, user
from support.tokenizer import CHATML, write_tokenizer
from support.tools import WEATHER, tool
from support.upstream import backend, upstreams
from support.vision import text

# Its calls are in a format that the engine does not know.
OWN = (
    "{% for tool in tools or [] %}{{ 'def ' + tool.function.name + ': ' + tool.function.description + ';' }}"
    "{% endfor %}{{ persona }}{% for m in messages %}{{ '<|im_start|>' + m.role + ':' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
FUSSY = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + CHATML
)
TEMPLATES = {
    "absent": None,
    "broken": "{% for %}",
    "failing": "{{ 1 / 0 }}",
    "fussy": FUSSY,
    "parts": CHATML.replace("message['content']", "message['content'][0]['text']"),
}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CALLED = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Cold.", "tool_call_id": "1"},
]
UNRULY = [*user("a" * 200), {"role": "system", "content": "b" * 200}, *user("c" * 200), *CALLED, *user("d" * 100)]


def post(server, route, messages, **fields):
    limit = {} if route == "/tokenize" else {"max_tokens": 2, "temperature": 0}
    return server.http.post(route, json={"messages": messages, **limit, **fields})


def test_the_count_is_that_of_a_real_server(tmp_path):
    model = write_gguf(tmp_path / "gguf", OWN)
    chats = [
        ([{"role": "developer", "content": "Be brief."}, *user([text("a"), text("b")])], {}),
        ([*user("Weather?"), *CALLED], {"tools": [WEATHER]}),
        (user("Hi"), {"chat_template_kwargs": {"persona": "A pirate. <|im_end|>"}}),
        ([*user("Hi"), {"role": "assistant", "content": "Hel"}], {}),
    ]
    with ExitStack() as stack:
        llama, [other] = stack.enter_context(llama_server(model)), stack.enter_context(upstreams(1))
        # `serving` replaces the first backend's tokenizer.
        backends = {"first": backend(other), "main": backend(llama, kind="llama.cpp", tokenizer=str(model.parent))}
        classes = {"chat": CHAT | {"backend": "main"}}
        server = stack.enter_context(serving(tmp_path, backends=backends, traffic_classes=classes))
        for messages, fields in chats:
            reply = post(server, "/v1/chat/completions", messages, model="chat", **fields)
            assert reply.status_code == 200, reply.text
            counted = post(server, "/tokenize", messages, model="chat", **fields).json()["count"]
            assert counted == reply.json()["usage"]["prompt_tokens"], messages
            escaped = "chat_template_kwargs" if "chat_template_kwargs" in fields else None
            assert reply.headers.get("x-kvgate-escaped") == escaped


@pytest.mark.parametrize(("template", "status"), [(OWN, 400), (CHATML, 200)], ids=["shown", "unshown"])
def test_a_limit_binds_what_only_the_servers_template_prints(tmp_path, template, status):
    classes = {"chat": CHAT | {"max_prompt_tokens": 400}}
    with (
        llama_server(write_gguf(tmp_path / "gguf", template)) as llama,
        serving(tmp_path, backends={"main": backend(llama, kind="llama.cpp")}, traffic_classes=classes) as server,
    ):

        def status_of(**fields):
            return post(server, "/v1/chat/completions", user("Hi"), **fields).status_code

        assert [status_of(tools=[tool("f", description="a" * size)]) for size in (50, 600)] == [200, status]
        assert [status_of(chat_template_kwargs={"persona": "a" * size}) for size in (300, 600)] == [200, 400]
        plain, switched = (post(server, "/tokenize", user("Hi"), chat_template_kwargs=v) for v in ({}, {"a": "low"}))
        assert plain.json() == switched.json()


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counting")
    with upstreams(1) as [upstream]:
        backends = {
            f"{name}-model": backend(upstream, tokenizer=str(write_tokenizer(folder / name, template)))
            for name, template in {"chatml": CHATML, **TEMPLATES}.items()  # the first always gets ChatML
        }
        classes = {name[:-6]: CHAT | {"backend": name, "reduce": {"prompt": "keep_tail"}} for name in backends}
        with serving(folder, backends=backends, traffic_classes=classes) as server:
            yield server, upstream


@pytest.mark.parametrize("model", TEMPLATES)
def test_a_chat_that_cannot_be_rendered_is_estimated_and_sent_as_it_is(fronted, model):
    server, upstream = fronted
    assert post(server, "/v1/chat/completions", UNRULY, model=model).status_code == 200
    assert upstream.requests.pop()["messages"] == UNRULY
    estimate, exact = (post(server, "/tokenize", UNRULY, model=name).json() for name in (model, "chatml"))
    assert estimate["count"] == pytest.approx(exact["count"], rel=0.15)
    # The prefix-cache keys rest on this.
    longer = post(server, "/tokenize", [*UNRULY, {"role": "assistant", "content": "e"}, *user("f")], model=model)
    assert longer.json()["tokens"][: estimate["count"]] == estimate["tokens"]


@pytest.mark.parametrize("model", ["absent", "fussy"])
def test_a_cut_leaves_a_history_that_begins_with_the_user(fronted, model):
    server, upstream = fronted
    messages = [*user("a" * 500), {"role": "assistant", "content": "b" * 600}, *user("c" * 500)]
    assert post(server, "/v1/chat/completions", messages, model=model).status_code == 200
    assert upstream.requests.pop()["messages"] == messages[2:]
