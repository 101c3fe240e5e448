"""Fields that are easy to accept and forget."""

import json

from support.llama import llama_server, write_gguf
from support.server import serving, user
from support.upstream import backend

NO_THOUGHT = "<think>\n\n</think>\n\n"
# After Qwen 3's. llama.cpp lets a model think only if its template shows past thoughts.
MAY_THINK = r"""
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- m.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""


def write_template(folder, template):
    (folder / "model").mkdir()
    (folder / "model" / "chat_template.jinja").write_text(template)


def chat(server, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 1, **fields})


def tokens_added_by_no_effort(server):
    usual, hasty = (chat(server, temperature=0, reasoning_effort=effort).json()["usage"] for effort in (None, "none"))
    return hasty["prompt_tokens"] - usual["prompt_tokens"]


def test_no_reasoning_effort_has_the_engines_template_close_the_thought(tmp_path):
    write_template(tmp_path, MAY_THINK)
    with serving(tmp_path) as server:
        assert tokens_added_by_no_effort(server) == len(NO_THOUGHT)


def test_no_reasoning_effort_has_llama_servers_template_close_the_thought(tmp_path):
    with (
        llama_server(write_gguf(tmp_path / "gguf", MAY_THINK)) as llama,
        serving(tmp_path, backends={"main": backend(llama, kind="llama.cpp")}) as server,
    ):
        assert tokens_added_by_no_effort(server) == len(NO_THOUGHT)


def test_obfuscation_hides_the_lengths_of_a_streams_pieces(tmp_path):
    with serving(tmp_path) as server:
        events = server.begin_stream("[[a日b\n]]", stream_options={"include_obfuscation": True}).events()
    assert len({len(json.dumps(each["choices"][0]["text"])) for each in events}) > 1
    assert len({len(json.dumps(each)) % 32 for each in events}) == 1
