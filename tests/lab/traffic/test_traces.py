import gzip
import json
import tracemalloc
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate.lab.traffic import Arrival, Prefix, TrafficError, open_traffic
from kvgate.lab.traffic.trace import Trace
from kvgate.policies.contract.model import Priority
from support.damage import examples

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 23:59:58.2500000,1374,44\n2023-11-17 00:00:01.7500000,396,109\n"
MOONCAKE = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}
BAILIAN = {"chat_id": 1, "parent_chat_id": -1, "timestamp": 0.0, "input_length": 40, "output_length": 5, "turn": 1}
LOGGED = {
    "version": 1,
    "arrived_at": 1728043200.0,
    "tenant": "acme",
    "prompt_tokens": 300,
    "generated_tokens": 9,
    "finish_reason": "stop",
    "cached_tokens": 0,
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return open_traffic(tmp_path / "trace")

    return read


def test_reading_a_gzipped_trace_tells_the_share_of_the_file(tmp_path):
    rows = "".join(f"{index},{index + 1},1\n" for index in range(2500))
    (tmp_path / "trace").write_bytes(gzip.compress(f"at_s,prompt_tokens,output_tokens\n{rows}".encode()))
    shares = []
    open_traffic(tmp_path / "trace", shares.append)
    assert len(shares) == 2
    assert 0 < shares[0] <= shares[1] <= 1


def lines(base, *changes):
    return "".join(json.dumps(base | change) + "\n" for change in changes)


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        gzip.compress(AZURE.encode(), mtime=0),
        AZURE.replace(",1374", ',"1,374"').replace("\n2", "\n,,\n2"),
        "sep=;\nTime;Prompt tokens;Output tokens;\n16.11.2023 23:59:58,25;1.374;44;\n17.11.2023 00:00:01,75;396;109;\n",
        HEADER + "11/16/2023 11:59:58.25 PM,1374.0,44\n11/17/2023 12:00:01.75 AM,396.0,109\n",
        HEADER + "2023-11-17T00:59:58.25+01:00,1374,44\n2023-11-17T00:00:01.75Z,396,109\n",
        HEADER + "1700179201750,396,109\n" + HEADER + "1700179198250,1374,44\n",
        "at_s,prompt_tokens,output_tokens\n5E-01,1374,44\n4E+00,396,109\n",
        "output_tokens,at_ms,prompt_tokens\n44,100,1374\n109,3600,396\n",
    ],
    ids=lambda content: repr(content[:24]),
)
def test_a_csv_means_the_same_however_it_was_saved(read, content):
    traffic = read(content)
    assert list(traffic.arrivals()) == [Arrival(0, 1374, 44), Arrival(3.5, 396, 109)]
    assert (traffic.seconds(rate=2), traffic.notes) == (1.75, [])


def test_a_csv_may_state_what_each_request_asked(read):
    text = (
        "at_s,prompt_tokens,output_tokens,class,tenant,priority,max_tokens,deadline_ms\n0,5,6,chat,Zoë,Low,7,900\n1,5,6"
    )
    first, second = read(text.encode("cp1252")).arrivals()
    assert first == Arrival(0, 5, 6, 7, "chat", "Zoë", 900, priority=Priority.LOW)
    assert second == Arrival(1, 5, 6, tenant=None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("rows", [0, 3000])
@pytest.mark.parametrize("end", ["", "\r\n"])
def test_a_name_is_read_right_however_late_in_the_file_it_comes(read, encoding, rows, end):
    text = "at_s,prompt_tokens,output_tokens,tenant\r\n" + f"0,5,6,{'a' * 60}\r\n" * rows + f"1,5,6,José{end}"
    tenants = [arrival.tenant for arrival in read(text.encode(encoding)).arrivals()]
    assert tenants == ["a" * 60] * rows + ["José"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32-be"])
@pytest.mark.parametrize("name", ["日本😀é" * 10, "😀" * 60], ids=["mixed", "emoji"])
def test_no_character_of_a_long_file_is_split(read, encoding, name):
    text = "at_s,prompt_tokens,output_tokens,tenant\n" + f"0,5,6,{name}\n" * 4000
    assert {arrival.tenant for arrival in read(text.encode(encoding)).arrivals()} == {name}


def test_a_log_is_read_around_the_zeros_that_a_crash_left(read):
    whole = lines(LOGGED, {})
    assert len(list(read(whole + "\0" * 200_000 + "\n" + whole).arrivals())) == 2


@pytest.mark.parametrize("before", [1, 20, 480, 500, 520])
@pytest.mark.parametrize("zeros", [4096, 30_000])
def test_zeros_cost_only_their_own_line_wherever_they_lie(read, before, zeros):
    whole = lines(LOGGED, {})
    assert len(list(read(whole * before + "\0" * zeros + "\n" + whole * 1000).arrivals())) == before + 1000


@pytest.mark.parametrize("name", ["Martí", "CITTÀ"])
def test_files_in_two_encodings_may_be_joined(read, name):
    text = f"at_s,prompt_tokens,output_tokens,tenant\n0,5,6,{name}\n"
    assert [arrival.tenant for arrival in read(text.encode() + text.encode("cp1252")).arrivals()] == [name, name]


def test_whatever_is_assumed_or_unused_is_said(read):
    notes = read("March\ntime,prompt_tokens,output_tokens,tennant\n0,5,0,a\n1,5,0,b\n").notes
    assert [note.partition("trace:")[2] for note in notes] == [
        "1: text above the header is taken for a title",
        "2: these columns are not used: `tennant`",
        "3: the time is taken to be in seconds; name the column at_ms if it is in milliseconds (2 rows in all)",
        "3: a reply of no tokens is replayed as one token (2 rows in all)",
    ]


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("", 1, "the file is empty"),
        (HEADER, 1, "no request"),
        (b"\x7fELF\2\1\1\0" + bytes(range(256)), 1, "this is not text"),
        (HEADER.encode() + b"\xff\xfe1\n", 2, "this is not text"),
        (b"PK\x03\x04", 1, "save the sheet as CSV"),
        (gzip.compress(AZURE.encode(), mtime=0)[:-9], None, "gzip data is damaged"),
        (HEADER + "1" * (1 << 21), 2, "longer than"),
        ("TIMESTAMP,ContextTokens\n", 1, "lacks a column: output_tokens"),
        ("time,at_s,prompt_tokens,output_tokens\n", 1, "mean the same"),
        (AZURE + "\nTotal,1770,153\n", 5, "`Total`, which is not a time"),
        (AZURE + "12,1,1\n", 4, "in the first row it is a date"),
        (AZURE.replace("396", "-396"), 3, "ContextTokens must be a number, 0 or more, not `-396`"),
        (AZURE.replace("396", "39.6"), 3, "whole number"),
        (AZURE.replace("396", "396.000"), 3, "could group thousands"),
        (AZURE.replace(",109", ""), 3, "GeneratedTokens is empty"),
        (AZURE.replace("1374", "1,374"), 2, "the row has 4 cells"),
        (AZURE.replace(",44", ',"44'), 2, "a quote opens here"),
        ('at_s,prompt_tokens,output_tokens,note\n0,1,1,"open\n1,1,1,x\n', 2, "a quote opens here"),
        (HEADER + "59:58.3,1,1\n", 2, "cut off part of the time"),
        (HEADER + "11/16/2023 23:59,1,1\n", 2, "no seconds"),
        (HEADER + "45246.76,1,1\n", 2, "count of days"),
        (HEADER + "01/02/2024 23:59:59,1,1\n02/02/2024 00:00:01,1,1\n", 3, "day or its month first"),
        (lines(MOONCAKE, {}) + '{"timestamp": 1, "input\n', 2, "not one whole JSON object"),
        (lines(MOONCAKE, {}, {"input_length": None}), 2, "input_length is missing"),
        ('{"custom_id": "a", "body": {}}\n', 1, "neither a line of kvgate's request log nor one of a Mooncake trace"),
        (lines(MOONCAKE, {"hash_ids": [1, 2, 3]}), 1, "do not fit in 600"),
        (lines(MOONCAKE, {}, {"chat_id": 1}), 2, "either every line has chat_id"),
        (lines(BAILIAN, {"hash_ids": [1, 2, 3, 4]}), 1, "of 16 tokens each do not fit in 40"),
        ('{"timestamp": 1, "timestamp": 2}\n', 1, "set twice"),
        ('{"a":' + "[" * 100_000 + "\n", 1, "nested too deeply"),
        (lines(LOGGED, {}, {"version": 2}), 2, "request logs of version 1"),
        (lines(LOGGED, {"arrived_at": 1728043200000}), 1, "Unix seconds"),
        ('{"version": 1, "arrived_at": 1, "generated_tokens": 1}\n', 1, "emit_per_request"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_is_given_with_its_line_and_cause(read, content, line, cause):
    with pytest.raises(TrafficError) as caught:
        read(content)
    assert f"trace:{line or ''}" in str(caught.value)
    assert cause in str(caught.value)


def test_mooncake_requests_of_one_tick_are_spread_and_keep_their_prefixes(read):
    traffic = read(lines(MOONCAKE, {}, {"hash_ids": [0, 2]}, {"timestamp": 2000}))
    assert [(each.at_s, each.prefix) for each in traffic.arrivals()] == [
        (0, Prefix((0, 1), 512)),
        (1, Prefix((0, 2), 512)),
        (2, Prefix((0, 1), 512)),
    ]
    assert "spread evenly" in traffic.notes[0]


def test_a_bailian_trace_plays_in_seconds_with_blocks_of_16(read):
    assert read(lines(BAILIAN, {}, {"timestamp": 597})).seconds() == 597
    later = {"timestamp": 61.114, "hash_ids": [7, 8, 10]}
    traffic = read(lines(BAILIAN, {"hash_ids": [7, 8, 9]}, later, later))
    assert [(each.at_s, each.prefix) for each in traffic.arrivals()] == [
        (0, Prefix((7, 8, 9), 16)),
        *[(61.114, Prefix((7, 8, 10), 16))] * 2,
    ]


def test_a_vidur_trace_plays_in_seconds(read):
    traffic = read("arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,4000,10\n1.052,300,8\n")
    assert (list(traffic.arrivals()), traffic.notes) == ([Arrival(0, 4000, 10), Arrival(1.052, 300, 8)], [])


@pytest.mark.parametrize("start_s", [5, 45_000])
def test_any_part_of_a_burstgpt_trace_plays_less_its_requests_with_no_prompt(read, start_s):
    rows = (0, 400, 20), (1, 0, 0), (2, 0, 0), (40, 900, 0)
    text = "".join(f"{start_s + at},GPT-4,{prompt},{reply},{prompt + reply},API log\n" for at, prompt, reply in rows)
    traffic = read(f"Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n{text}")
    assert list(traffic.arrivals()) == [Arrival(0, 400, 20, model="GPT-4"), Arrival(40, 900, 1, model="GPT-4")]
    assert traffic.notes[1].endswith("trace:3: a request with no prompt tokens is left out (2 rows in all)")


@pytest.mark.parametrize("row", [MOONCAKE, BAILIAN])
def test_a_json_row_with_no_prompt_is_left_out_and_counted(read, row):
    traffic = read(lines(row, {}, {"input_length": 0}))
    assert len(list(traffic.arrivals())) == 1
    assert traffic.notes[0].endswith("trace:2: a request with no prompt tokens is left out")


def test_a_log_is_read_whichever_line_is_torn_and_wherever(read):
    whole = lines(LOGGED, {})
    for stump in (*(whole[:cut] for cut in range(1, len(whole) - 1)), whole[9:-1], "12:00 INFO ready"):
        traffic = read(f"{stump}\n{whole}{stump}\n{stump}\0\0\n{whole}")
        assert len(list(traffic.arrivals())) == 2
        assert traffic.notes[0].endswith("trace:1: a line is not a whole record, and is left out (3 rows in all)")


def test_a_request_log_is_replayed_as_asked_and_in_order_of_arrival(read):
    at_s = LOGGED["arrived_at"]
    refused = {"arrived_at": at_s + 1, "generated_tokens": 0, "finish_reason": None, "tenant": "anonymous"}
    asked = {"asked_class": "chat", "asked_model": "small", "max_tokens": 50, "priority": "low", "deadline_ms": 80.0}
    left = {"arrived_at": at_s + 2, "generated_tokens": 2, "finish_reason": "cancelled"}
    left |= {"time_to_first_token": 0.5, "time_per_output_token": 0.25}
    uncounted = {"prompt_tokens": None}
    traffic = read(lines(LOGGED, refused, uncounted, left, asked, {"arrived_at": at_s + 3}) + '{"version":1,"arr')
    assert list(traffic.arrivals()) == [
        Arrival(0, 300, 9, 50, "chat", "acme", 80, priority=Priority.LOW, model="small"),
        Arrival(1, 300, 9, tenant=None),
        Arrival(2, 300, 9, tenant="acme", leaves_after_s=1),
        Arrival(3, 300, 9, tenant="acme"),
    ]
    assert [note.partition("trace:")[2][:22] for note in traffic.notes] == [
        "1: a reply that was re",
        "2: a request that ende",
        "6: the last line is un",
    ]


def test_several_sequences_formats_and_batch_lines_are_replayed(read):
    logged = {"prompts": 3, "n": 2, "generated_tokens": 60, "structured": True, "batch": True}
    logged["max_tokens_is_ceiling"] = True
    expected = Arrival(
        0, 100, 10, tenant="acme", prompts=3, n=2, structured=True, batch=True, max_tokens_is_ceiling=True
    )
    assert list(read(lines(LOGGED, logged)).arrivals()) == [expected]
    table = read("at_s,prompt_tokens,output_tokens,n_choices,structured_output\n0,100,10,4,TRUE\n0,100,10,,\n")
    assert [(arrival.n, arrival.structured) for arrival in table.arrivals()] == [(4, True), (1, False)]
    source = "{per_second: 9, prompt_tokens: 5, output_tokens: 5, n: 2, prompts: 3, structured: yes, batch: no}"
    mix = read(f"seconds: 9\nsources:\n  one: {source}\n")
    assert {(arrival.sequences, arrival.structured, arrival.batch) for arrival in mix.arrivals()} == {(6, True, False)}
    with pytest.raises(TrafficError, match="come to 2,000 replies, and the limit is 1,024"):
        read(lines(LOGGED, {"prompts": 1000, "n": 2}))


def test_a_trace_in_any_order_plays_sorted_and_twice_at_once():
    times = Random(0).sample(range(5000), 5000)
    trace = Trace(Arrival(at_s, 1, 1) for at_s in times)
    assert [(a.at_s, b.at_s) for a, b in zip(trace.arrivals(), trace.arrivals(rate=2), strict=True)] == [
        (at_s, at_s / 2) for at_s in range(5000)
    ]


def test_a_long_trace_is_not_held_in_memory(monkeypatch):
    monkeypatch.setattr("kvgate.lab.traffic.trace._RUN_ARRIVALS", 200)

    def peak_bytes(requests):
        tracemalloc.start()
        try:
            assert sum(1 for _ in Trace(Arrival(at_s, 1, 1) for at_s in range(requests)).arrivals()) == requests
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(2000)  # fills the interpreter's list of spare tuples, which would count as growth
    assert peak_bytes(2000) < 1.5 * peak_bytes(400)


@examples(150)
@given(
    st.sampled_from([AZURE, lines(MOONCAKE, {}, {}), lines(LOGGED, {}, {})]),
    st.integers(0, 200),
    st.integers(0, 3),
    st.text('0123456789-:.,"e{}[] \n', max_size=4),
)
def test_a_damaged_trace_is_read_or_explained(tmp_path_factory, text, at, cut, inserted):
    path, at = tmp_path_factory.getbasetemp() / "damaged", at % len(text)
    path.write_text(text[:at] + inserted + text[at + cut :])
    try:
        arrivals = list(open_traffic(path).arrivals())
    except TrafficError as error:
        assert str(error).removeprefix(f"{path}:").partition(":")[0].isdecimal()  # noqa: PT017
    else:
        assert all(each.at_s >= 0 and each.prompt_tokens > 0 and each.output_tokens > 0 for each in arrivals)
