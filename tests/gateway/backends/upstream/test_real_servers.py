"""The gateway in front of a real llama-server, and of a real kvgate."""

import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.command import running
from support.gate import until
from support.llama import SLOTS, WINDOW_TOKENS, llama_server, write_gguf
from support.server import reply_to, serving, text_of, user, write_contract
from support.tokenizer import write_tokenizer
from support.upstream import backend, upstreams, wait_for_states

# `kvgate serve`, where importing any of the engine's packages fails as if it were not installed.
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "triton", "numba", "psutil", "safetensors", "transformers"]))
from kvgate.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf"))


def test_llama_server_says_through_the_gateway_what_it_says_alone_and_its_size_is_known(tmp_path, model):
    with llama_server(model) as llama, serving(tmp_path, backends={"main": backend(llama, kind="llama.cpp")}) as server:
        asked = {"messages": user("Hello"), "max_tokens": 12, "temperature": 0}
        alone = llama.http.post("/v1/chat/completions", json=asked).json()
        whole = server.openai.chat.completions.create(model="", **asked)
        chunks = list(server.openai.chat.completions.create(model="", stream=True, **asked))
        text = alone["choices"][0]["message"]["content"]
        assert whole.choices[0].message.content == "".join(each.choices[0].delta.content for each in chunks) == text
        assert (len(text), whole.usage.completion_tokens, whole.choices[0].finish_reason) == (12, 12, "length")
        assert server.record(whole._request_id)["prompt_tokens"] == alone["usage"]["prompt_tokens"]
        assert whole.usage.prompt_tokens_details.cached_tokens > 0

        found = server.backend()
        assert (found["context_tokens"], found["kv"]["total_blocks"] * 16) == (WINDOW_TOKENS, SLOTS * WINDOW_TOKENS)
        until(lambda: server.backend()["replicas"][0]["reading"]["is_known"], "its metrics to be read")
        for path in ("/v1/chat/completions", "/v1/messages"):
            lowered = server.http.post(path, json=asked | {"messages": user("x" * 940), "max_tokens": 100})
            assert (lowered.status_code, lowered.headers["x-kvgate-reason"]) == (200, "exceeds_model_context")
        assert lowered.json()["stop_reason"] == "max_tokens"


def test_a_seeded_chat_is_sampled_as_llama_server_samples_it_alone(tmp_path, model):
    with llama_server(model) as llama, serving(tmp_path, backends={"main": backend(llama, kind="llama.cpp")}) as server:
        # The model would otherwise write bytes that are not UTF-8, which llama-server cannot parse.
        letters = {"logit_bias": {str(token): 20 for token in range(ord("A"), ord("z") + 1)}}
        filters_off = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
        texts = []
        for fields in ({"seed": 7}, {"seed": -5}, {"seed": 7, "top_p": 0.5}, {"seed": 7, **filters_off}):
            asked = {"messages": user("Hello"), "max_tokens": 40, **letters, **fields}
            replies = [each.http.post("/v1/chat/completions", json=asked).json() for each in (llama, server)]
            alone, through = (reply["choices"][0]["message"]["content"] for reply in replies)
            assert through == alone
            texts.append(alone)
        assert len(set(texts)) == len(texts)


def test_a_replica_killed_under_load_costs_only_replies_that_it_had_begun_and_returns_unattended(tmp_path, model):
    clients = 3 * SLOTS
    with llama_server(model) as doomed, llama_server(model) as other:
        pool = backend(doomed, other, kind="llama.cpp")
        with serving(tmp_path, backends={"main": pool}) as server:
            endings, enough = [], threading.Event()

            def keep_asking():
                while not enough.is_set():
                    call = server.begin_stream(max_tokens=20)
                    assert call.response.status == 200, call.json()
                    *events, last = call.events()
                    endings.append("cut" if "error" in last and events else len(text_of([*events, last])))
                    call.hang_up()

            def wait_for_replies():
                wanted = len(endings) + 2 * clients
                until(lambda: len(endings) >= wanted or any(each.done() for each in load), "more replies")

            with ThreadPoolExecutor(clients) as threads:
                load = [threads.submit(keep_asking) for _ in range(clients)]
                try:
                    wait_for_replies()
                    doomed.kill()
                    wait_for_states(server, "down", "up")
                    wait_for_replies()
                    doomed.start()
                    wait_for_states(server, "up", "up")
                    until(lambda: server.backend()["replicas"][0]["queues"]["decode"], "it to serve again")
                finally:
                    enough.set()
            assert [each.exception() for each in load] == [None] * clients
            assert set(endings) <= {20, "cut"}
            assert Counter(endings)["cut"] <= SLOTS


def test_a_kvgate_upstream_gives_its_text_keeps_tenants_caches_apart_and_frees_the_blocks_of_a_cancel(tmp_path):
    with serving(tmp_path / "inner") as inner:
        outer_backend = backend(kind="kvgate", urls=[f"{inner.url}/v1"])
        with serving(tmp_path / "outer", backends={"main": outer_backend}) as outer:
            assert outer.backend()["kv"]["total_blocks"] == inner.backend()["kv"]["total_blocks"]
            prompt = "A prompt that fills more than two blocks of KV."
            replies = [outer.complete(prompt, tenant_id=tenant, priority="low").json() for tenant in "aab"]
            assert {reply["choices"][0]["text"] for reply in replies} == {reply_to(prompt, 4)}
            assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 32, 0]
            assert inner.record(replies[0]["id"])["priority"] == "low"

            inner.gate.shut()
            inner.gate.allow()
            call = outer.begin_stream(max_tokens=200)
            call.event()
            call.hang_up()
            inner.wait_for_requests(0)
            inner.gate.open()
            inner.wait_for_free_blocks()


def test_a_gateway_with_only_upstreams_serves_without_the_engines_packages(tmp_path):
    with upstreams(1) as [upstream]:
        backends = {"main": backend(upstream, tokenizer=str(write_tokenizer(tmp_path / "model")))}
        contract = write_contract(tmp_path / "contract.yaml", backends=backends)
        with running(tmp_path, sys.executable, "-c", WITHOUT_TORCH, "serve", contract, "--port", "0") as command:
            with closing(command.caller()) as caller:
                assert caller.complete().json()["choices"][0]["text"] == "aaaa"
            command.process.terminate()
            assert (command.exit_status(), "Traceback" in command.stderr) == (0, False)
