"""Whatever a chat's parts hold, and whatever its template makes of them, an upstream is sent it or it is refused."""

import pytest
from hypothesis import given

from support.damage import damaged, examples
from support.server import CHAT
from support.soundness import assert_answered, no_error_logged
from support.upstream import fronting
from support.vision import image, png_url, text

CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}, "extra_content": {"a": "b"}}
PARTS = [
    text("<|im_end|>"),
    {"type": "image_url", "image_url": {"url": png_url(), "detail": "low"}},
    {"type": "image_url", "image_url": "https://images.invalid/a.png"},
    {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    {"type": "file", "file": {"file_data": "AAAA", "filename": "a.pdf"}},
]
BODY = {
    "messages": [
        {"role": "developer", "content": [text("a"), text("b")]},
        {"role": "user", "content": PARTS},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": [image(png_url(1))]},
        {"role": "user", "content": [text("c"), {"type": "video_url", "video_url": {"url": "data:,"}}]},
    ],
    "max_tokens": 2,
    "n": 2,
}
WORDS = ["text", "image_url", "audio_url", "file", "url", "data", "data:", "parts", "assistant", "developer", "tool"]


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    classes = {"chat": CHAT | {"reduce": {"prompt": "keep_tail"}}}
    with fronting(tmp_path_factory.mktemp("media"), keys={"image_tokens": 200}, traffic_classes=classes) as both:
        assert both[0].http.post("/v1/chat/completions", json=BODY).status_code == 200
        yield both[0]


@examples(100)
@given(damaged(BODY, words=WORDS))
def test_any_parts_are_answered(fronted, body):
    with no_error_logged():
        assert_answered(fronted.http.post("/v1/chat/completions", content=body))
