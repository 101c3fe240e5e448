import subprocess
import sys

from kvgate.engine.scheduling.prefix import block_keys
from kvgate.gateway.telemetry.replay import HASH_CHARS, RUNGS, prefix_hashes


def hashes_of(tokens, scope=b"scope"):
    return prefix_hashes(block_keys(scope, tokens))


def test_two_prompts_have_the_same_hashes_for_as_far_as_they_are_alike():
    one = list(range(4000))
    for shared in (0, 15, 16, 100, 1000, 3583):
        pairs = zip(hashes_of(one), hashes_of([*one[:shared], -1, *one[shared + 1 :]]), strict=True)
        alike = [ours == theirs for ours, theirs in pairs].index(False) // HASH_CHARS
        assert 16 * RUNGS[alike - 1] <= shared < 16 * RUNGS[alike]


def test_a_prompt_of_100_000_tokens_takes_under_200_characters():
    assert len(hashes_of(range(100_000))) < 200


def test_the_same_prompt_cannot_be_recognised_in_another_scope_or_by_another_process():
    code = "from kvgate.gateway.telemetry.replay import *; from kvgate.engine.scheduling.prefix import *; "
    code += "print(prefix_hashes(block_keys(b'scope', range(64))))"
    guessed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()
    ours = hashes_of(range(64))
    for other in (guessed, hashes_of(range(64), b"other")):
        assert len(other) == len(ours)
        assert all(ours[at:][:HASH_CHARS] != other[at:][:HASH_CHARS] for at in range(HASH_CHARS, len(ours), HASH_CHARS))
