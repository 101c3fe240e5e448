import json
from dataclasses import replace
from pathlib import Path

import pytest

from kvgate.costs.profile import Origin, ProfileCapacity, ProfileError
from kvgate.costs.step import StepCosts
from kvgate.lab.profiling.profile_file import read_profile, write_profile

SAMPLE = Path(__file__).with_name("profile-v1.json")
BENT = SAMPLE.with_name("profile-v2.json")
TEXT = SAMPLE.read_text()


def test_a_profile_of_version_1_opens():
    profile = read_profile(SAMPLE)
    assert profile.label == "HuggingFaceTB/SmolLM2-135M-Instruct on cpu, measured"
    assert profile.costs == StepCosts(0.01397, 0.002362, 1.1e-06, 0.001918, 3.223e-06, 0.05452)
    assert profile.capacity == ProfileCapacity(65536, 8192, 512, 128, 46080)


def test_a_profile_of_version_2_opens_with_its_bends_and_is_written_whole(tmp_path):
    profile = read_profile(BENT)
    line = 0.0065, 2.1e-5, 1.5e-9, 2.4e-5, 4.4e-8
    assert profile.costs == StepCosts(*line, 0.03, 4.4e-7, 0.016, bends=((16, 1e-4), (256, -0.0038)))
    write_profile(profile, tmp_path / "p.json")
    assert read_profile(tmp_path / "p.json") == profile


@pytest.mark.parametrize(
    ("bends", "said"),
    [
        ({"16": 1}, "bends must be a list"),
        ([[16]], "must be a pair of rows and seconds"),
        ([[64, 0], [16, 0]], "from 65 to"),
        ([[16, -1]], "not -1"),
    ],
)
def test_bends_that_make_no_curve_are_refused(bends, said, tmp_path):
    whole = json.loads(BENT.read_text())
    whole["costs"]["bends"] = bends
    (tmp_path / "p.json").write_text(json.dumps(whole))
    with pytest.raises(ProfileError, match=said):
        read_profile(tmp_path / "p.json")


def test_what_is_written_reads_back_the_same(tmp_path):
    profile = replace(read_profile(SAMPLE), origin=Origin.ESTIMATE)
    write_profile(profile, tmp_path / "p.json")
    assert read_profile(tmp_path / "p.json") == profile
    assert "ESTIMATE" in profile.label


def test_a_profile_that_could_not_be_read_back_leaves_the_old_file(tmp_path):
    (tmp_path / "p.json").write_text(TEXT)
    with pytest.raises(ProfileError, match="one line of text"):
        write_profile(replace(read_profile(SAMPLE), model="a\nb"), tmp_path / "p.json")
    assert (tmp_path / "p.json").read_text() == TEXT


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(json.loads(TEXT)),
    ],
    ids=["bom", "utf-16", "crlf", "one line"],
)
def test_it_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "p.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert read_profile(tmp_path / "p.json") == read_profile(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"version": 1', '"version": 4', ":2: this release reads profiles up to version 3, not 4"),
        ('"measured"', '"guessed"', ":5: origin must be one of measured, table, estimate"),
        ("0.01397", "0", ":7: step_s must be a number from"),
        ("0.01397", "NaN", ":7: step_s must be a number from"),
        ("0.01397", '"fast"', ':7: step_s must be a number from 1e-18 to 1000, not "fast"'),
        ("0.01397,", "0.01397", ":8: not valid JSON"),
        ('"decode_s"', '"decode_ms"', ':10: unknown key "decode_ms"'),
        ('"decode_s"', '"step_s"', ':10: "step_s" is set twice'),
        ('"step_tokens": 512,', "", ":14: capacity needs step_tokens"),
        ("65536", "65536.5", ":15: kv_tokens must be a whole number"),
        ("65536", "9" * 5000, ":15: kv_tokens must be a number from 16"),
        (TEXT, "", ":1: the file is empty"),
        (TEXT, "[]", ":1: a profile must be an object"),
        (TEXT, "[" * 60000, ":1: the file is nested too deeply"),
        (TEXT, " " * 70000, ":1: the file is larger than"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_profile_gets_its_line_and_the_cause(old, new, said, tmp_path):
    (tmp_path / "p.json").write_text(TEXT.replace(old, new))
    with pytest.raises(ProfileError) as caught:
        read_profile(tmp_path / "p.json")
    assert f"p.json{said}" in str(caught.value)
