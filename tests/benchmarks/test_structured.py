import pytest
from harness.schemas import SCHEMAS
from structured import Bench, fits

from kvgate.engine.arguments import grammar_of


def test_there_are_fifty_different_schemas_and_all_compile():
    assert len({grammar_of({"json": schema}) for schema in SCHEMAS.values()}) == 50


def test_the_judge_refuses_what_does_not_fit():
    replies = [b'{"name": "A", "age": 3}', b'{"name": "A", "age": 300}', b'{"name": "A"']
    assert [fits("a person", reply) for reply in replies] == [True, False, False]


@pytest.mark.real_model
def test_the_real_model_s_finished_replies_fit_their_schemas():
    bench, names = Bench(device="cpu"), list(SCHEMAS)[::5]
    verdicts = bench.verdicts(names, bench.run(bench.jobs(names, max_tokens=60, temperature=0.7)))
    assert verdicts["valid"] >= 6
    assert verdicts.keys() <= {"valid", "length"}
