from collections import Counter
from pathlib import Path
from statistics import median, quantiles

import pytest

from kvgate.lab.traffic import TrafficError, open_traffic
from kvgate.lab.traffic.csv_trace import COLUMNS
from kvgate.lab.traffic.mix import SOURCE_SCHEMA

ROOT = Path(__file__).parents[3]
PLAIN = {"per_second": 20, "prompt_tokens": 100, "output_tokens": 10}
SESSIONS = "{turns: {min: 1, max: 4}, added_tokens: {min: 0, max: 50}, pause_ms: 1500 ms}"


@pytest.fixture
def mix(tmp_path):
    def mix(more="", **keys):
        source = "".join(f"    {key}: {value}\n" for key, value in (PLAIN | keys).items() if value is not None)
        (tmp_path / "mix").write_text(f"seconds: 100\nsources:\n  chat:\n{source}{more}")
        return open_traffic(tmp_path / "mix")

    return mix


def test_a_seed_gives_the_same_requests_whatever_other_sources_there_are(mix):
    alone = list(mix().arrivals(seed=1))
    both = list(mix("  other: {per_second: 1, prompt_tokens: 7, output_tokens: 7}\n").arrivals(seed=1))
    assert [each for each in both if each.prompt_tokens == 100] == alone != list(mix().arrivals(seed=2))
    assert sorted(both, key=lambda each: each.at_s) == both != alone


def test_the_rate_multiplies_the_requests_in_the_same_time(mix):
    arrivals = list(mix().arrivals(rate=2))
    assert len(arrivals) == pytest.approx(4000, rel=0.05)
    assert 99 < arrivals[-1].at_s < mix().seconds(rate=2) == 100


def test_each_period_ends_with_a_burst(mix):
    in_burst = Counter(a.at_s % 10 >= 8 for a in mix(bursts="{every_s: 10, for_s: 2, times: 5}").arrivals())
    assert (in_burst[False], in_burst[True]) == pytest.approx((20 * 80, 100 * 20), rel=0.08)


def test_sizes_tenants_cancels_and_prefixes_come_as_described(mix):
    traffic = mix(
        prompt_tokens="{median: 200, p95: 800, max: 1_000}",
        output_tokens="{min: 3, max: 5}",
        tenants="{acme: 3, globex: 1}",
        cancel="{percent: 10%, within_ms: 500}",
        shared_prefix="{tokens: 64, variants: 3}",
        timeout_ms=1500,
        retries=2,
    )
    arrivals = list(traffic.arrivals())
    prompts, stays_s = [a.prompt_tokens for a in arrivals], [a.leaves_after_s for a in arrivals if a.leaves_after_s]
    assert (median(prompts), quantiles(prompts, n=20)[-1], max(prompts)) == pytest.approx((200, 800, 1000), rel=0.1)
    assert {(a.output_tokens, a.max_tokens, a.timeout_s, a.retries) for a in arrivals} == {
        (tokens, tokens, 1.5, 2) for tokens in (3, 4, 5)
    }
    assert sum(a.tenant == "acme" for a in arrivals) / len(arrivals) == pytest.approx(0.75, abs=0.03)
    assert (len(stays_s) / len(arrivals), max(stays_s)) == pytest.approx((0.1, 0.5), abs=0.02)
    assert len({a.prefix for a in arrivals}) == 3


def test_a_turn_extends_the_reply_that_came_and_its_draws_do_not_depend_on_that(mix):
    firsts = list(mix(per_second=1, sessions=SESSIONS, retries=1).arrivals())
    assert [each.at_s for each in firsts] == [each.at_s for each in mix(per_second=1).arrivals()]
    assert len({each.params.session for each in firsts}) == len(firsts)
    assert {len(each.script.turns) for each in firsts} == {0, 1, 2, 3}
    first = next(each for each in firsts if len(each.script.turns) == 1)
    whole, cut = first.next_turn(200, 10), first.retry(200).next_turn(300, 4)
    added = first.script.turns[0].added_tokens
    assert (whole.at_s, whole.prompt_tokens, whole.session) == (201.5, 110 + added, first.session)
    assert (cut.at_s, cut.prompt_tokens, cut.attempt) == (301.5, 104 + added, 0)
    assert whole.next_turn(400, 10) is None


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"burts": 1}, "mix:7:5: unknown key `burts` in `sources.chat`; did you mean `bursts`?"),
        ({"per_second": None}, "mix:3:3: `sources.chat` needs `per_second`"),
        ({"per_second": 0}, "mix:4:17: `sources.chat.per_second` must be at least 1e-06"),
        ({"prompt_tokens": "2,000"}, "mix:5:20: `2,000` has a comma"),
        ({"prompt_tokens": "[1, 2]"}, "mix:5:5: `sources.chat.prompt_tokens` takes a number, but has a list"),
        ({"prompt_tokens": "{min: 9, max: 1}"}, "out of order"),
        ({"prompt_tokens": "{median: 9}"}, "mix:5:5: `sources.chat.prompt_tokens` needs `p95`"),
        ({"n": 100, "prompts": 100}, "mix:7:8: `n` and `prompts` come to 10,000 replies"),
        ({"class": "c" * 257}, "mix:7:12: `sources.chat.class` is too long"),
        ({"cancel": "{percent: 0.2, within_ms: 1}"}, "could be a fraction"),
        ({"bursts": "{every_s: 1, for_s: 2, times: 2}"}, "`for_s` is out of range"),
        ({"shared_prefix": "{tokens: 101}"}, "longer than any prompt"),
        ({"sessions": "{turns: 2, pause_ms: 0}"}, "`sources.chat.sessions` needs `added_tokens`"),
        ({"sessions": "{turns: 0, added_tokens: 0, pause_ms: 0}"}, "must be at least 1"),
        ({"sessions": SESSIONS, "n": 2}, "mix:8:8: a source with `sessions` cannot have `n`"),
        ({"priority": "urgent"}, "high, normal, low"),
        ({"more": "version: 2\n"}, "mix files of version 1"),
        ({"more": "seconds: 5\n"}, "already set on line 1"),
    ],
    ids=str,
)
def test_a_fault_is_given_with_its_place_and_fix(mix, keys, said):
    with pytest.raises(TrafficError) as caught:
        mix(**keys)
    assert said in str(caught.value)


def test_the_manual_lists_every_key_and_column():
    manual = (ROOT / "docs/reference/files.md").read_text()
    names = [*SOURCE_SCHEMA["properties"], *(name for names in COLUMNS.values() for name in names)]
    assert [name for name in names if f"`{name}`" not in manual] == []
