"""Which class, backend and routes a request gets in a contract whose backends generate, embed and rank."""

import pytest

from kvgate.policies.contract.load import check_text, parse_contract
from kvgate.policies.contract.model import Task
from kvgate.policies.decisions import RefusedError
from kvgate.policies.request import AdmissionParams, BackendLimits, Caller, StatedPrompt, TokenizedInputs
from kvgate.policies.rules.classify import Rules

CONTRACT = """
service: s
backends:
  small: {upstream: {kind: vllm, urls: ["http://127.0.0.1:1/v1"], model: org/small, task: embed}}
  spare: {upstream: {kind: vllm, urls: ["http://127.0.0.1:2/v1"], model: org/small, task: embed}}
  large: {upstream: {kind: vllm, urls: ["http://127.0.0.1:3/v1"], model: org/large, task: embed}}
  ranker: {upstream: {kind: vllm, urls: ["http://127.0.0.1:4/v1"], model: org/ranker, task: rerank}}
  main: {engine: {model: org/chat}}
traffic_classes:
  query:
    {backend: small, max_prompt_tokens: 50, max_output_tokens: 1, queue_policy: route, route_to: [large, main, spare]}
  bulk: {backend: small, max_prompt_tokens: 1000, max_output_tokens: 1}
  pinned: {backend: main, max_prompt_tokens: 20, max_output_tokens: 9}
  short: {max_prompt_tokens: 100, max_output_tokens: 9, queue_policy: route, route_to: [small, ranker]}
  long: {max_prompt_tokens: 200, max_output_tokens: 9}
tenants:
  any: {}
  confined: {classes: [pinned]}
"""
SERVED = parse_contract(CONTRACT)


class Inputs(tuple):
    def encode(self, backend, limit=None):
        return TokenizedInputs(range(sum(self)), lengths=self, param="input")


def classify(task, *lengths, tenant="any", **params):
    prompt = StatedPrompt(*lengths) if task is Task.GENERATE else (Inputs(lengths),)
    caller, limits = Caller(tenant, SERVED.tenants[tenant].terms), BackendLimits(500, 1000, 16)
    params = AdmissionParams(task=task, **params)
    return Rules(SERVED).classify(caller, params, prompt, dict.fromkeys(SERVED.backends, limits))


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(
    ("task", "model", "lengths", "expected"),
    [
        (Task.GENERATE, None, [10], ("pinned", "main")),
        (Task.GENERATE, "unknown", [30], ("short", "main")),
        (Task.EMBED, "org/small", [25, 25], ("query", "small")),
        (Task.EMBED, "org/small", [25, 26], ("bulk", "small")),
        (Task.EMBED, "org/large", [10], ("short", "large")),
        (Task.EMBED, "org/large", [200] * 9, ("long", "large")),
        (Task.RERANK, "unknown", [60, 60], ("long", "ranker")),
    ],
)
def test_a_request_gets_a_class_by_its_size_on_a_backend_of_its_task(task, model, lengths, expected, batch):
    classified = classify(task, *lengths, model=model, batch=batch)
    assert (classified.traffic_class.name, classified.primary.backend) == expected


def test_embeddings_are_routed_only_to_the_same_model_and_chats_never_to_an_embedder():
    assert [route.backend for route in classify(Task.EMBED, 10, model="query").routes] == ["spare"]
    assert not classify(Task.EMBED, 10, model="large").routes
    assert not classify(Task.GENERATE, 30).routes


@pytest.mark.parametrize(
    ("task", "lengths", "params", "words"),
    [
        (Task.EMBED, [400] * 3, {"model": "small"}, "`input` has 1200 in all"),
        (Task.EMBED, [9, 201], {"model": "large"}, "`input[1]` has 201"),
        (Task.EMBED, [9], {"model": "org/smal"}, "does not exist"),
        (Task.EMBED, [9], {}, "Several models embed here"),
        (Task.EMBED, [9], {"model": "large", "traffic_class": "query"}, "does not have model large"),
        (Task.EMBED, [9], {"model": "small", "tenant": "confined"}, "is not for embeddings"),
        (Task.EMBED, [9], {"model": "small", "tenant": "confined", "batch": True}, "is not for embeddings"),
        (Task.GENERATE, [9], {"model": "query"}, "is not for text generation"),
    ],
)
def test_a_request_that_no_class_can_take_as_it_is_is_refused(task, lengths, params, words):
    with pytest.raises(RefusedError) as refused:
        classify(task, *lengths, **params)
    assert words in refused.value.ruling.message


def test_a_contract_with_only_an_engine_says_what_embeddings_need():
    rules = Rules(parse_contract("{service: s, traffic_classes: {c: {max_prompt_tokens: 9, max_output_tokens: 9}}}"))
    with pytest.raises(RefusedError) as refused:
        rules.classify(Caller("any", SERVED.tenants["any"].terms), AdmissionParams(task=Task.EMBED), (), {})
    assert "needs an `upstream` with `task: embed`" in refused.value.ruling.message


def test_a_route_that_can_never_be_taken_and_a_backend_that_no_class_reaches_are_warned_of():
    pinned = CONTRACT.replace("{max_prompt", "{backend: main, max_prompt").replace("[small, ranker]", "[batch]")
    assert [each.message for each in check_text(pinned).diagnostics] == [
        "every class runs on another backend",
        "nothing is routed to `large`: its `model` is not that of `small`, so their vectors would not compare",
        "nothing is routed to `main`: its task is `generate`, and that of `small` is `embed`",
    ]
