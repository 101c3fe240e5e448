import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from kvgate.engine import Completion, Engine, ModelError
from kvgate.engine.runner import DecoderRunner
from support.adapters import peft_logits, write_adapter
from support.checkpoints import edit_config, write_checkpoint

PROMPTS = ["Once upon a time, in a land far away", "Hi"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(folder, device="cpu", kv_tokens=256)


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


def test_completions_come_in_the_order_of_their_prompts(engine):
    alone = [engine.generate([prompt], max_tokens=20)[0] for prompt in PROMPTS]
    assert alone[0] != alone[1]
    assert engine.generate(PROMPTS * 10, max_tokens=20) == alone * 10  # more than the pool holds at once
    for completion in alone:
        assert completion == Completion(text_of(completion.tokens), completion.tokens, "length")
        assert len(completion.tokens) == 20
    assert engine.generate([]) == []


def test_a_prompt_may_be_token_ids(engine):
    from_text, from_ids = engine.generate(["Hi", list(b"Hi")], max_tokens=8)
    assert from_ids == from_text


def test_a_stop_string_ends_its_own_reply_and_is_left_out(engine):
    whole, other = engine.generate(PROMPTS, max_tokens=60)
    pairs = (text_of(whole.tokens[start : start + 2]) for start in range(5, 58))
    stop = next(pair for pair in pairs if len(pair) == 2 and pair.isascii() and pair not in other.text)

    for given in (stop, ["never said", stop]):
        stopped, untouched = engine.generate(PROMPTS, max_tokens=60, stop=given)
        assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")
        assert text_of(stopped.tokens) == stopped.text + stop
        assert untouched == other


def test_an_end_token_stops_a_reply_unless_it_is_ignored(engine, tmp_path):
    tokens = engine.generate(["Hi"], max_tokens=8)[0].tokens
    end = tokens.index(tokens[4])
    edit_config(write_checkpoint(tmp_path), eos_token_id=tokens[end])
    stopping = Engine(tmp_path, device="cpu", kv_tokens=256)

    assert stopping.generate(["Hi"], max_tokens=8) == [Completion(text_of(tokens[:end]), tokens[: end + 1], "stop")]
    assert stopping.generate(["Hi"], max_tokens=8, ignore_eos=True)[0].tokens == tokens


def test_replies_repeat_with_a_seed_and_differ_without_one(engine):
    def replies(**seed):
        completions = engine.generate(["Hi", "Hi"], max_tokens=20, temperature=1, ignore_eos=True, **seed)
        return {tuple(completion.tokens) for completion in completions}

    assert len(replies(seed=7) | replies(seed=7)) == 1
    assert len(replies(seed=7) | replies(seed=8) | replies() | replies()) == 6


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}])
def test_top_k_and_top_p_reach_the_sampler(engine, narrow):
    assert engine.generate(["Hi"], max_tokens=8, temperature=2, **narrow) == engine.generate(["Hi"], max_tokens=8)


def test_penalties_biases_min_p_and_stop_token_ids_reach_the_engine(engine):
    def reply(**options):
        return engine.generate(["Hi"], max_tokens=12, **options)[0]

    assert reply(temperature=2, min_p=1) == reply()
    assert reply(logit_bias={97: 100}).text == "a" * 12
    stopped = reply(logit_bias={97: 100}, stop_token_ids=[97])
    assert (stopped.tokens, stopped.finish_reason) == ([97], "stop")
    bias = dict.fromkeys(b"abc", 5)
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert len(set(reply(logit_bias=bias, **{penalty: 2}).tokens)) > len(set(reply(logit_bias=bias).tokens))


def test_a_reply_s_logprobs_are_those_that_it_gets_as_a_prompt(engine):
    [reply] = engine.generate(["Hi"], max_tokens=20, temperature=1, logprobs=2, ignore_eos=True)
    [echo] = engine.generate([[*b"Hi", *reply.tokens]], max_tokens=1, logprobs=2, prompt_logprobs=True)
    assert (len(reply.logprobs), reply.prompt_logprobs) == (20, None)
    assert echo.prompt_logprobs[1:] == reply.logprobs


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"json": {"enum": [[1], "é"]}}, r'\[\s*1\s*\]|"é"'),
        ({"regex": "[0-9]{3}x"}, "[0-9]{3}x"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'start: "<" ("a" | "b") ">"'}, "<[ab]>"),
    ],
)
def test_structured_outputs_shape_every_reply(engine, asked, pattern):
    for reply in engine.generate(PROMPTS, max_tokens=60, temperature=1, seed=0, structured_outputs=asked):
        assert (bool(re.fullmatch(pattern, reply.text)), reply.finish_reason) == (True, "stop")


def test_each_prompt_may_have_its_own_adapter_with_more_of_them_than_slots(folder, tmp_path):
    engine, prompt = Engine(folder, device="cpu", dtype="float32", kv_tokens=512, max_resident_adapters=1), PROMPTS[0]
    adapters = [None, *(write_adapter(tmp_path / str(seed), folder, seed=seed) for seed in range(2))]
    replies = engine.generate([prompt] * 6, max_tokens=8, ignore_eos=True, adapter=adapters * 2)
    assert replies[:3] == replies[3:]
    assert len({tuple(reply.tokens) for reply in replies}) == 3
    for adapter, reply in zip(adapters, replies, strict=False):
        assert peft_logits(folder, adapter, [*prompt.encode(), *reply.tokens])[-9:-1].argmax(1).tolist() == reply.tokens
    write_adapter(adapters[1], folder, seed=1)
    assert engine.generate([prompt], max_tokens=8, ignore_eos=True, adapter=adapters[1]) == [replies[2]]
    with pytest.raises(ModelError):
        engine.generate([prompt], adapter=tmp_path)


def test_a_reply_whose_logits_are_not_finite_fails_alone(engine, tmp_path):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.embed_tokens.weight"][ord("!")] = math.nan
    save_file(tensors, path)
    broken = Engine(tmp_path, device="cpu", kv_tokens=32)
    [sound] = engine.generate(["Hi"], max_tokens=4)

    assert broken.generate(["Hi there!", "Hi"], max_tokens=4) == [Completion("", [], "error"), sound]
    assert broken.generate(["Hi", "Hi"], max_tokens=4) == [sound, sound]  # in blocks that hold its NaNs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "Hi"}, r"prompts must be a list.*\[prompt\]"),
        ({"prompts": [1, 2]}, r"prompts\[0\] must be a text or a list of token ids, not int"),
        ({"prompts": [b"Hi"]}, r"prompts\[0\] must be a text"),
        ({"prompts": ["Hi", ""]}, r"prompts\[1\] has no tokens"),
        ({"prompts": [[258]]}, r"prompts\[0\] must be an integer from 0 to 257, not 258"),
        ({"prompts": [[-1]]}, r"prompts\[0\] must be an integer"),
        ({"prompts": [[1.0]]}, r"prompts\[0\] must be an integer"),
        ({"prompts": ["a\ud800"]}, r"prompts\[0\] has a lone surrogate"),
        ({"max_tokens": 255}, "has 2 tokens and max_tokens is 255, but the KV pool holds 256"),
        ({"max_tokens": 511}, "the model's context holds 512"),
        ({"max_tokens": 0}, "max_tokens must be an integer of 1 or more"),
        ({"max_tokens": True}, "max_tokens"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": math.inf}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_p": 1.1}, "top_p must be a finite number from 0 to 1"),
        ({"top_p": math.nan}, "top_p"),
        ({"top_k": -1}, "top_k"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"stop": [7]}, "stop"),
        ({"ignore_eos": "no"}, "ignore_eos"),
        ({"min_p": 1.5}, "min_p"),
        ({"presence_penalty": -3}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {258: 1}}, "a token of logit_bias must be an integer from 0 to 257"),
        ({"logit_bias": {1: math.nan}}, "a value of logit_bias"),
        ({"stop_token_ids": 5}, "stop_token_ids must be a list"),
        ({"logprobs": True}, "logprobs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs .* one key"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs cannot be used"),
        ({"structured_outputs": {"json": {"enum": {1}}}}, "structured_outputs cannot be used"),
        ({"structured_outputs": {"regex": "a"}, "stop": "a"}, "leave out stop"),
        ({"adapter": [None, None]}, "for each prompt"),
    ],
)
def test_a_bad_argument_is_named(engine, arguments, message):
    with pytest.raises(ValueError, match=message):
        engine.generate(**{"prompts": ["Hi"], "max_tokens": 4} | arguments)


def test_a_missing_model_is_a_model_error(tmp_path):
    with pytest.raises(ModelError, match="not a folder"):
        Engine(tmp_path / "absent")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_call_leaves_the_engine_clean(engine, monkeypatch, failure):
    expected = engine.generate(PROMPTS, max_tokens=20)
    run = DecoderRunner.run

    def fail_in_mid_reply(runner, plan):
        if plan[0].start > 40:
            raise failure
        return run(runner, plan)

    with monkeypatch.context() as patch:
        patch.setattr(DecoderRunner, "run", fail_in_mid_reply)
        with pytest.raises(failure):
            engine.generate(PROMPTS, max_tokens=20)
    assert engine.generate(PROMPTS, max_tokens=20) == expected
    assert len(engine.generate(["Hi"], max_tokens=254, ignore_eos=True)[0].tokens) == 254  # every block is free


def test_threads_may_share_an_engine(engine):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda prompt: engine.generate([prompt], max_tokens=20)[0], PROMPTS * 4))
    assert replies == engine.generate(PROMPTS, max_tokens=20) * 4


def run_without(modules, code):
    program = f"import sys; sys.modules.update(dict.fromkeys({modules!r})); {code}"
    return subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_engine_generates_without_the_web_stack_or_transformers_or_triton(engine, folder):
    absent = ["starlette", "uvicorn", "jsonschema", "yaml", "transformers", "triton"]
    generate = f"Engine({str(folder)!r}, device='cpu').generate(['Hi'], max_tokens=4)"
    printed = run_without(absent, f"from kvgate.engine import Engine; print({generate}[0].tokens)")
    assert printed.strip() == str(engine.generate(["Hi"], max_tokens=4)[0].tokens)


def test_the_scheduler_and_the_error_import_without_torch():
    code = "import kvgate.engine.scheduling.scheduler; from kvgate.engine import ModelError; print(ModelError.__name__)"
    assert run_without(["torch", "numpy"], code) == "ModelError\n"
