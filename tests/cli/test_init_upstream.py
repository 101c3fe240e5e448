"""`kvgate init --upstream`, in front of a real llama-server, a real kvgate, and mocks of the other kinds."""

import json
import shlex
import sys
from contextlib import closing
from pathlib import Path

import pytest

from kvgate.cli import main
from kvgate.lab.discovery import contract as writing
from kvgate.lab.discovery import server as discovery
from kvgate.policies import load_contract
from kvgate.policies.contract.model import Mode, Task
from support.command import running
from support.gate import until
from support.llama import SLOTS, WINDOW_TOKENS, llama_server, write_gguf
from support.pooling import write_bert
from support.server import serving, user
from support.tokenizer import write_tokenizer
from support.upstream import HANG, upstreams

WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "triton", "numba", "psutil", "safetensors", "transformers"]))
from kvgate.cli import main
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    """The folder to work in, and a tokenizer in place of the one on the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writing, "DEFAULT_MODEL", folder := str(write_tokenizer(tmp_path / "stand-in")))
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with llama_server(write_gguf(tmp_path_factory.mktemp("llama"))) as server:
        yield server


@pytest.fixture
def mock():
    with upstreams(1) as [upstream]:
        yield upstream
        assert not upstream.probes + upstream.requests, "it was sent more than GETs"


def lists(mock, *cards, **pages):
    pages |= {"v1/models": {"data": cards}, "health": {}}
    mock.pages = {f"/{path}": json.dumps(page) for path, page in pages.items()}


def init(url, *flags):
    assert main(["init", "--force", "--upstream", url, *flags]) == 0
    assert main(["validate", "--strict", "kvgate.yaml"]) == 0
    return load_contract("kvgate.yaml")


def upstream_of(url, *flags):
    return init(url, *flags).backends["main"].upstream


def refusal(capsys, url, *flags):
    assert main(["init", "--upstream", url, *flags]) == 2
    assert not Path("kvgate.yaml").exists()
    return capsys.readouterr().err


def gateway(folder, *arguments):
    return running(folder, sys.executable, "-c", WITHOUT_TORCH, *(arguments or ("serve", "kvgate.yaml")), "--port", "0")


def test_the_printed_command_serves_a_llama_server_without_torch_and_counts_as_it_does(llama, tmp_path, capsys):
    assert main(["init", "my gateway.yaml", "--upstream", llama.root]) == 0
    found, *_, command = capsys.readouterr().out.splitlines()
    assert (
        found == f"Found llama.cpp at {llama.url}: model tiny.gguf, a window of {WINDOW_TOKENS} tokens, {SLOTS} slots."
    )
    assert command == "kvgate serve 'my gateway.yaml' --request-log requests.jsonl"
    contract = load_contract("my gateway.yaml")
    assert f"# It has {SLOTS} slots." in Path("my gateway.yaml").read_text()
    assert [each.mode for each in contract.traffic_classes.values()] == [Mode.OBSERVE]
    assert contract.state_dir == tmp_path / "my gateway-state"

    body = {"messages": user("Größe, 你好"), "max_tokens": 8, "temperature": 0}
    with gateway(tmp_path, *shlex.split(command)[1:]) as served, closing(served.caller()) as caller:
        ours, theirs = (each.http.post("/v1/chat/completions", json=body).json() for each in (caller, llama))
        assert ours["choices"][0]["message"]["content"] == theirs["choices"][0]["message"]["content"]
        line = until(Path("requests.jsonl").read_text, "the log")
        assert json.loads(line)["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
        assert "WARNING" not in served.stderr.upper()


def test_a_gateway_that_starts_before_its_llama_server_waits_for_the_tokenizer(llama, tmp_path):
    init(llama.url)
    llama.kill()
    with gateway(tmp_path) as served:
        until(lambda: "waits for its server, which has its tokenizer" in served.stderr, "the gateway to say why")
        llama.start()
        with closing(served.caller()) as caller:
            assert caller.complete().status_code == 200


@pytest.mark.parametrize(
    "form", ["{}", " {}/ ", "{}/v1", "http://{}/v1/", "HTTP://{}", "http://{}/v1/chat/completions", "http://{}/#/chat"]
)
def test_an_address_is_taken_as_people_paste_it(llama, form):
    assert upstream_of(form.format(llama.root.removeprefix("http://"))).urls == (llama.url,)


@pytest.mark.parametrize(
    ("pasted", "base"),
    [
        ("api.example.com", "https://api.example.com/v1"),
        ("gpu-box:443/llm", "https://gpu-box/llm/v1"),
        ("gpu-box", "http://gpu-box/v1"),
        ("http://0.0.0.0:8080", "http://127.0.0.1:8080/v1"),
        ("[::1]:8080", "http://[::1]:8080/v1"),
    ],
)
def test_an_address_without_a_scheme_gets_the_likely_one(pasted, base):
    assert discovery.base_urls(pasted)[0] == base


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "127.0.0.1:x", "me:secret@127.0.0.1", "127.0.0.1/?key=secret"])
def test_what_is_no_plain_address_is_refused_and_not_repeated(capsys, url):
    error = refusal(capsys, url)
    assert "takes a server's address" in error or "no password or query" in error
    assert "secret" not in error


def test_a_key_is_read_from_the_environment_and_never_written(tmp_path, capsys, monkeypatch):
    with llama_server(write_gguf(tmp_path / "llama"), "--api-key", "sk-right") as server:
        assert "needs a key. Put it in an environment variable" in refusal(capsys, server.url)
        error = refusal(capsys, server.url, "--api-key-env", "sk-right")
        assert error == "kvgate init: the environment variable that --api-key-env names is not set\n"
        monkeypatch.setenv("LLAMA_KEY", "sk-wrong")
        assert "refused the key" in refusal(capsys, server.url, "--api-key-env", "LLAMA_KEY")
        monkeypatch.setenv("LLAMA_KEY", "sk-right")
        assert upstream_of(server.url, "--api-key-env", "LLAMA_KEY").api_key.value == "LLAMA_KEY"
        assert "sk-right" not in Path("kvgate.yaml").read_text() + capsys.readouterr().out
        with gateway(tmp_path) as served, closing(served.caller()) as caller:
            assert caller.complete().status_code == 200


def test_a_llama_server_that_embeds_gets_a_contract_that_embeds(tmp_path, capsys):
    with llama_server(write_bert(tmp_path / "bert", ranks=False), "--embeddings", "--alias", "tiny-embed") as server:
        assert upstream_of(server.url, "--task", "rerank").task is Task.RERANK
        assert upstream_of(server.url).task is Task.EMBED
        assert "The model seems to embed" in capsys.readouterr().out
        with gateway(tmp_path) as served, closing(served.caller()) as caller:
            reply = caller.http.post("/v1/embeddings", json={"model": "tiny-embed", "input": ["a", "b"]})
            assert len(reply.json()["data"]) == 2


def test_a_routers_model_is_asked_about_without_being_loaded(mock):
    props = {"role": "router", "default_generation_settings": {"n_ctx": 2048}, "total_slots": 2}
    lists(mock, *({"id": name, "owned_by": "llamacpp"} for name in "ab"), props=props)
    asked, handle = [], mock._handle

    async def noting(request):
        asked.append(dict(request.query))
        return await handle(request)

    mock.stop()
    mock._handle = noting
    mock.start()
    upstream = upstream_of(mock.url, "--model", "b")
    assert (upstream.max_concurrent_requests, upstream.kv_tokens) == (2, 4096)
    assert {tuple(query.items()) for query in asked} == {(), (("autoload", "false"), ("model", "b"))}


def test_vllm_is_known_by_its_metrics_and_its_tokenizer_by_its_checkpoint(mock, tmp_path):
    root = str(write_tokenizer(tmp_path / "checkpoint"))
    cards = [{"id": "chat", "root": root, "max_model_len": 4096}, {"id": "sql", "parent": "chat"}]
    mock.pages["/v1/models"] = json.dumps({"data": cards})
    contract = init(mock.url)
    backend, [only] = contract.backends["main"], contract.traffic_classes.values()
    assert (backend.upstream.kind, backend.model, backend.upstream.tokenizer) == ("vllm", "chat", root)
    assert list(backend.adapters) == ["sql"]
    assert only.max_prompt_tokens + only.max_output_tokens == 4096


def test_a_server_whose_proxy_passes_only_v1_is_a_plain_api_and_one_that_is_not_healthy_is_waited_for(mock, capsys):
    lists(mock, {"id": "m", "owned_by": "llamacpp"})
    mock.pages["/health"] = 503
    assert "may still be loading its model" in refusal(capsys, mock.url)
    del mock.pages["/health"]
    assert upstream_of(mock.url).kind == "openai"


def test_vllm_embeds_if_it_has_that_route_and_none_for_chat(mock):
    mock.pages |= {"/v1/embeddings": 405, "/v1/rerank": 405}
    assert upstream_of(mock.url).task is Task.EMBED
    mock.pages |= {"/v1/chat/completions": 405}
    assert upstream_of(mock.url).task is Task.GENERATE


@pytest.mark.parametrize(("generates", "task"), [(True, Task.GENERATE), (False, Task.EMBED)])
def test_sglang_tells_its_slots_and_its_task(mock, capsys, generates, task):
    info = {"max_total_num_tokens": 80_000, "max_running_requests": 48}
    card = {"id": "m", "owned_by": "sglang", "max_model_len": 32768}
    lists(mock, card, server_info=info, get_model_info={"is_generation": generates})
    assert upstream_of(mock.url).task is task
    assert "Found SGLang" in (out := capsys.readouterr().out)
    assert "a window of 32768 tokens, 48 slots" in out


def test_another_kvgate_is_fronted_by_its_model_and_not_by_its_classes(tmp_path):
    with serving(tmp_path / "inner") as inner:
        upstream = upstream_of(inner.url)
        assert (upstream.kind, upstream.model, upstream.tokenizer) == ("kvgate", inner.model, None)


def test_an_api_with_several_models_needs_one_named_and_its_others_are_refused(mock, capsys, stand_in):
    lists(mock, {"id": "small"}, {"id": "large:70b", "context_length": 200_000})
    assert "has 2 models. Choose one with --model: small, large:70b" in refusal(capsys, mock.url)
    assert "Did you mean" in refusal(capsys, mock.url, "--model", "smal")
    backend = init(mock.url, "--model", "large:70b").backends["main"]
    assert (backend.upstream.kind, backend.upstream.tokenizer) == ("openai", stand_in)
    assert backend.model_names == ("large:70b",)
    assert "prompts are estimated" in capsys.readouterr().out


def test_an_api_whose_base_has_no_v1_or_no_list_is_still_found(mock, capsys):
    root, mock.pages = mock.url.removesuffix("/v1"), {"/beta/models": '{"data": [{"id": "m"}]}'}
    assert "no list of models" in refusal(capsys, root)
    assert upstream_of(f"{root}/beta").urls == (f"{root}/beta",)
    assert upstream_of(root, "--model", "unlisted").model == "unlisted"


def test_without_any_tokenizer_it_asks_for_one(mock, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(writing, "DEFAULT_MODEL", "./absent")
    assert "Give --tokenizer a folder" in refusal(capsys, mock.url)
    assert "--tokenizer: Model './absent' is not a folder" in refusal(capsys, mock.url, "--tokenizer", "./absent")
    assert upstream_of(mock.url, "--tokenizer", "stand-in").tokenizer == str(tmp_path / "stand-in")


@pytest.mark.parametrize(
    "name", ["C:\\models\\a b.gguf", "../a: #b", 'it\'s "x"', "*a", "no", "1e3", "general", "模型🦙"]
)
def test_a_models_name_stays_text(mock, name):
    lists(mock, {"id": name})
    assert upstream_of(mock.url).model == name


def test_a_name_that_no_contract_can_hold_is_mended_only_for_a_server_that_ignores_it(mock, capsys):
    name = "a\nmode: enforce\x1b[2J${HOME}"
    lists(mock, {"id": name})
    assert "no contract can hold this server's model" in refusal(capsys, mock.url)
    lists(mock, {"id": name, "owned_by": "llamacpp"})
    assert upstream_of(mock.url).model == "a mode: enforce [2J$ HOME}"
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (503, "may still be loading its model"),
        (500, "did not say what it is: it answered 500"),
        (308, "redirects"),
        (HANG, "it did not answer in time"),
        ("<html>", "no list of models"),
        ('{"data": [{"id": 1}]}', "no list of models"),
        ('{"data": null}', "lists no model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_server_that_cannot_say_what_it_is_gets_a_clear_message(mock, capsys, monkeypatch, page, message):
    monkeypatch.setattr(discovery, "TIMEOUT_S", 0.05 if page is HANG else 60)
    mock.pages["/v1/models"] = page
    assert message in refusal(capsys, mock.url)


def test_a_server_that_is_not_there_gets_a_clear_message(capsys):
    with upstreams(1) as [stopped]:
        pass
    assert "cannot be reached: Connection refused. Check that the server is running" in refusal(capsys, stopped.url)


def test_the_next_command_avoids_the_servers_own_port(mock, capsys, monkeypatch):
    monkeypatch.setattr("kvgate.cli.commands.init.DEFAULT_PORT", mock.port)
    assert main(["init", "--upstream", mock.url]) == 0
    assert capsys.readouterr().out.endswith(f" --port {mock.port + 1} --request-log requests.jsonl\n")


def test_a_flag_about_a_server_needs_one(capsys):
    assert main(["init", "--model", "m"]) == 2
    assert capsys.readouterr().err == "kvgate init: --model needs --upstream\n"
