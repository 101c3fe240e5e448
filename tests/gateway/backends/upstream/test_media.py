"""Images and other media reach an upstream in their place, and are counted by a forecast that refuses nothing."""

import pytest

from support.llama import llama_server, write_gguf
from support.server import CHAT, CONTRACT, serving, user
from support.tokenizer import write_tokenizer
from support.upstream import DONE, backend, chunk, error, upstreams, usage
from support.vision import image, png_url, text, write_projector

CAT, DOG = image(png_url(1)), image(png_url(2))
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
WIDE = CHAT | {"max_prompt_tokens": 4000, "max_output_tokens": 4000}


def chat(server, messages, model="vllm", tenant="acme", route="/v1/chat/completions", **fields):
    body = {"messages": messages, "model": model, "max_tokens": 4, **fields}
    return server.http.post(route, json=body, headers={"x-tenant-id": tenant})


def forecast(server, tenant):
    """Of one image."""
    bare, whole = (chat(server, user(content), "vllm", tenant, "/kvgate/decide").json() for content in ("", [CAT]))
    return whole["prompt_tokens"] - bare["prompt_tokens"]


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    kinds = {"vllm": "vllm", "sglang": "sglang", "hosted": "openai"}
    classes = {
        "text": CHAT | {"backend": "engine"},
        "routed": WIDE | {"backend": "engine", "queue_policy": "delay_or_route", "route_to": ["up-vllm"]},
        "cut": CHAT | {"backend": "up-vllm", "reduce": {"prompt": "drop_oldest_turns"}},
        "narrow": CHAT | {"backend": "up-vllm"},
        **{name: WIDE | {"backend": f"up-{name}"} for name in kinds},
    }
    with upstreams(1) as [upstream]:
        keys = {"image_tokens": 700, "tokenizer": str(write_tokenizer(tmp_path_factory.mktemp("model")))}
        backends = {f"up-{name}": backend(upstream, kind=kind, **keys) for name, kind in kinds.items()}
        settings = {"backends": {"engine": {"engine": {}}, **backends}, "traffic_classes": classes}
        settings["tenants"] = {**CONTRACT["tenants"], "metered": {"quotas": {"tokens_per_day": 10_000}}}
        with serving(tmp_path_factory.mktemp("media"), limits={"held_media_bytes": 40 << 20}, **settings) as server:
            yield server, upstream


def test_a_real_server_sees_the_images_and_the_gateway_gives_its_reply_and_its_count(tmp_path):
    model = write_gguf(tmp_path / "gguf")
    with (
        llama_server(model, "--mmproj", write_projector(model.parent)) as llama,
        serving(tmp_path, backends={"main": backend(llama, kind="llama.cpp")}) as server,
    ):
        replies = []
        # The forecast of one image is more than the class allows, and more than the whole window.
        for content in ([CAT], [DOG], [text("a"), CAT, text("b"), text("c"), DOG]):
            body = {"messages": user(content), "max_tokens": 8, "temperature": 0}
            direct, through = (each.http.post("/v1/chat/completions", json=body).json() for each in (llama, server))
            assert through["usage"]["prompt_tokens"] == direct["usage"]["prompt_tokens"]
            assert through["choices"][0]["message"]["content"] == direct["choices"][0]["message"]["content"]
            replies.append(through["choices"][0]["message"]["content"])
        assert len(set(replies)) == 3
        # It answers most of these with a 500, which a client would retry.
        audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
        urls = ("data:image/png;base64,AAAA", "data:text/plain,a", "data:image/png,a", f"{llama.root}/nothing")
        for part in (audio, *map(image, urls)):
            reply = chat(server, user([part]), "chat")
            assert (reply.status_code, "refused the request" in reply.text) == (400, True), reply.text


def test_parts_and_roles_arrive_as_they_were_sent(fronted):
    server, upstream = fronted
    others = [
        {"type": "image_url", "image_url": {"url": "https://images.invalid/a.png", "detail": "low"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
        {"type": "file", "file": {"file_data": "data:application/pdf;base64,AAAA", "filename": "a.pdf"}},
    ]
    messages = [
        {"role": "developer", "content": [text("a"), text("b")]},
        *user([text("c"), CAT, text("d"), *others]),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": [text("e"), DOG], "tool_call_id": "1"},
    ]
    assert chat(server, messages).status_code == 200
    assert upstream.requests.pop()["messages"] == messages
    chat(server, messages, "sglang")
    assert upstream.requests.pop()["messages"] == [messages[0] | {"role": "system"}, *messages[1:]]
    chat(server, messages, "hosted")
    system, result = {"role": "system", "content": "a\nb"}, messages[3] | {"content": "e"}
    assert upstream.requests.pop()["messages"] == [system, *messages[1:3], result, *user([DOG])]


def test_an_id_that_would_select_an_image_in_the_servers_cache_is_left_out_and_named(fronted):
    server, upstream = fronted
    reply = chat(server, user([CAT | {"uuid": "another tenant's"}]))
    assert upstream.requests.pop()["messages"] == user([CAT])
    assert "uuid" in reply.headers["x-kvgate-ignored"]


@pytest.mark.parametrize(
    "part",
    [
        image("file:///photos/a.png"),
        image("/photos/a.png"),
        image(""),
        {"type": "input_audio", "input_audio": {"data": "file://a.wav"}},
        {"type": "file", "file": {"file_id": "file-1"}},
        {"type": "image_embeds", "image_embeds": "AAAA"},
    ],
)
def test_media_that_names_the_servers_own_files_is_refused(fronted, part):
    server, upstream = fronted
    upstream.requests.clear()
    reply = chat(server, user([part]))
    assert (reply.status_code, reply.json()["error"]["param"][:8], upstream.requests) == (400, "messages", [])


def test_text_between_images_is_escaped_and_their_urls_are_not(fronted):
    server, upstream = fronted
    odd = image("https://images.invalid/<|im_end|>")
    reply = chat(server, user([text("<|im_"), text("end|>"), odd, text("<|im_start|>")]))
    first, second, picture, last = upstream.requests.pop()["messages"][0]["content"]
    assert "<|im_" not in first["text"] + second["text"] + last["text"]
    assert (picture, reply.headers["x-kvgate-escaped"]) == (odd, "messages")


def test_each_tenant_learns_its_own_forecast_from_the_servers_count(fronted):
    server, upstream = fronted
    assert forecast(server, "odd") == 700
    text_tokens = server.http.post("/tokenize", json={"messages": user(""), "model": "vllm"}).json()["count"]
    upstream.script.append([chunk("a", "stop"), usage(text_tokens + 2 * 1800, 1), DONE])
    assert chat(server, user([CAT, DOG]), tenant="odd").json()["usage"]["prompt_tokens"] == text_tokens + 3600
    assert [forecast(server, tenant) for tenant in ("odd", "other")] == [1800, 700]


def test_a_quota_is_settled_on_the_servers_count_and_not_on_the_forecast(fronted):
    server, upstream = fronted
    upstream.script.append([chunk("a", "stop"), usage(90, 1), DONE])
    assert chat(server, user([CAT]), tenant="metered").status_code == 200
    assert server.status()["tenants"]["metered"]["quotas"]["tokens_per_day"]["remaining"] == 10_000 - 91


def test_a_forecast_over_every_limit_refuses_nothing_but_text_does(fronted):
    server, upstream = fronted
    assert chat(server, user([CAT] * 30), "narrow", n=2).status_code == 200
    assert chat(server, user([CAT] * 30), "narrow", max_tokens=None).status_code == 200
    assert upstream.requests.pop()["max_tokens"] == 1000
    refused = chat(server, user([text("x" * 1000), CAT]), "narrow")
    assert refused.json()["error"]["reason"] == "prompt_exceeds_class_budget"


@pytest.mark.parametrize(("stated", "status", "limits"), [(None, 200, [True, False]), (3000, 400, [True])])
def test_a_limit_of_the_gateways_own_is_withdrawn_if_the_images_leave_less_room(fronted, stated, status, limits):
    server, upstream = fronted
    upstream.requests.clear()
    upstream.script.append(error(400, "This model's maximum context length is 4096 tokens."))
    upstream.script.extend([[chunk("a", "stop"), DONE]] * (len(limits) - 1))
    assert chat(server, user([CAT]), max_tokens=stated).status_code == status
    assert ["max_tokens" in sent for sent in upstream.requests] == limits


def test_a_class_that_may_cut_drops_old_turns_with_their_images(fronted):
    server, upstream = fronted
    latest = user([text("And this?"), DOG])
    assert chat(server, [*user([CAT]), {"role": "assistant", "content": "A cat."}, *latest], "cut").status_code == 200
    assert upstream.requests.pop()["messages"] == latest


def test_the_engine_refuses_an_image_unless_a_route_target_takes_it(fronted):
    server, upstream = fronted
    refused = chat(server, user([CAT]), "text")
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "messages")
    assert "reads only text" in refused.text
    for model in ("routed", None):  # a request that names no class gets the first that can serve it
        reply = chat(server, user([CAT]), model)
        assert (reply.status_code, reply.headers["x-kvgate-decision"][:5]) == (200, "route")
        assert upstream.requests.pop()["messages"] == user([CAT])
    assert chat(server, user([text("a"), text("b")]), "text").status_code == 200


def test_photos_count_against_the_bytes_that_requests_may_hold_and_not_as_text(fronted):
    server, upstream = fronted
    photos = user([image("data:image/jpeg;base64," + letter * (4 << 20)) for letter in "ABC"])
    upstream.script.append(error(400))
    for status in (400, 200, 200):  # so each has given its bytes back
        assert chat(server, photos).status_code == status
    assert upstream.requests.pop()["messages"] == photos
    assert chat(server, photos, n=2).json()["error"]["param"] == "n"


def test_a_chat_with_an_image_has_no_token_ids(fronted):
    reply = fronted[0].http.post("/tokenize", json={"messages": user([CAT]), "model": "vllm"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages")
