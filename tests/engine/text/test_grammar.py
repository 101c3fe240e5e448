"""Whatever a grammar lets a model write keeps to the constraint. The model here picks any token that is allowed."""

import json
import random
import re
from contextlib import closing

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from kvgate.engine.text import sandbox
from kvgate.engine.text.constraint import MAX_INDENT, Constraint, GrammarError
from kvgate.engine.text.grammar import compile_grammar, compile_with_gaps, string_matcher, text_matcher
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.text.tool_parser import ToolParser
from kvgate.engine.text.tools import FORMATS, HERMES, LLAMA3, PROMPTED, QWEN3_CODER, Tools, whole_calls
from support.tokenizer import CHATML, write_trained_tokenizer
from support.tools import CLOCK, PLACE, WEATHER, closed, tool

INTEGER = {"type": "integer"}
SCHEMAS = [
    PLACE,
    {"type": "object"},
    {"type": "object", "additionalProperties": {"type": "null"}, "minProperties": 1},
    {
        "type": "array",
        "items": {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2},
        "minItems": 1,
        "maxItems": 3,
    },
    {"type": "array", "prefixItems": [{"const": "é\n"}, {"type": ["boolean", "null"]}], "items": False},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d+$", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 3, "x-note": 1, "title": "not"},
    {"oneOf": [closed(kind={"const": "a"}), closed(kind={"const": "b"}, size={"type": "integer", "multipleOf": 7})]},
    {"$defs": {"n": closed(next={"type": "array", "items": {"$ref": "#/$defs/n"}})}, "$ref": "#/$defs/n"},
    {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1},
    closed(a={"type": "object", "propertyNames": {"type": "string"}}, b={"maxItems": 1, "uniqueItems": False}),
    closed(**{"not": INTEGER, "x-guidance": INTEGER}),
    {"type": "array", "items": {"anyOf": [{"not": {}}, INTEGER]}},
    {"type": "object", "properties": {"never": {"not": {}}}, "additionalProperties": False},
    {"type": "object", "propertyNames": {"$ref": "#/$defs/k"}, "$defs": {"k": {"enum": ["a", "b"]}}}
    | {"additionalProperties": INTEGER},
    {"oneOf": [closed(k={"const": k}) | {"required": []} for k in "ab"], "discriminator": {"propertyName": "k"}},
    {"type": "string", "format": "nanoid", "pattern": "^[a-z]{3}$"},
    {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1},
    {"$ref": "#/$defs/n", "maximum": 3, "description": "A few", "$defs": {"n": {"type": "integer", "minimum": 1}}},
]
STYLES = [style for style in FORMATS.values() if style is not PROMPTED]


@pytest.fixture(scope="module", params=["byte_level", "metaspace"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    specials = ["<|im_start|>", "<|im_end|>", "<tool_call>", "[TOOL_CALLS]", "[ARGS]"]
    return Tokenizer(write_trained_tokenizer(folder, request.param, CHATML, specials, ["</tool_call>"]))


def replies(tokenizer, constraint, count=12):
    """Those that finish. It likes the tokens that close something, so that most do."""
    vocabulary, grammar = tokenizer.for_grammars(tokenizer.vocab_size + 7), compile_grammar(constraint)
    favourites = {b'"', b"}", b"]", b"", b"<tool_call>", b"[TOOL_CALLS]", b"{"}
    weights = [200 if tokenizer.token_bytes(t) in favourites else 1 for t in range(vocabulary.vocab_size)]
    finished = []
    for seed in range(count):
        rng, matcher, text = random.Random(seed), LLMatcher(vocabulary, grammar), b""
        for _ in range(300):
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            [token] = rng.choices(allowed, [weights[t] for t in allowed])
            assert matcher.consume_token(token), matcher.get_error()
            if token in tokenizer.stop_tokens:
                finished.append(text.decode())
                break
            assert tokenizer.token_bytes(token)
            text += tokenizer.token_bytes(token)
    assert len(finished) > count // 2
    return finished


def accepts(tokenizer, constraint, text):
    vocabulary = tokenizer.for_grammars(tokenizer.vocab_size + 7)
    matcher, tokens = LLMatcher(vocabulary, compile_grammar(constraint)), vocabulary.tokenize_str(text)
    assert vocabulary.decode_str(tokens) == text
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def read(style, tools, text):
    stream = ToolParser(style, tools)
    (start, deltas), (end, last) = stream.push(text), stream.flush()
    return start + end, [call["function"] for call in whole_calls(deltas + last)]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: json.dumps(schema)[:40])
def test_every_finished_reply_validates(tokenizer, schema):
    for text in replies(tokenizer, Constraint.of_schema(schema)):
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (Constraint("regex", r"\d{2}/\w (the|<\|im_end\|>)"), r"[0-9]{2}/[0-9A-Za-z_] (the|<\|im_end\|>)"),
        (Constraint.of_choices(["the", 'a "b"\n', "🙂\x7f"]), 'the|a "b"\n|🙂\x7f'),
        (Constraint("grammar", 'root ::= "(" root ")" | "x"'), r"\(*x\)*"),
        (Constraint("grammar", 'start: "a" /[b-c]/'), "a[bc]"),
    ],
)
def test_a_regex_a_choice_and_a_grammar_give_only_their_texts(tokenizer, constraint, pattern):
    texts = set(replies(tokenizer, constraint))
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_thousands_of_choices_can_be_told_apart(tokenizer):
    choices = Constraint.of_choices([f"w{number}" for number in range(4096)])
    assert [accepts(tokenizer, choices, text) for text in ("w4095", "w4", "w4096")] == [True, True, False]


def test_a_long_text_that_must_follow_is_not_worked_out_ahead(tokenizer):
    grammar = compile_grammar(Constraint("regex", "((a{1000}){1000}){1000}"))
    matcher = LLMatcher(tokenizer.for_grammars(tokenizer.vocab_size + 7), grammar)
    assert (matcher.compute_ff_tokens(), any(matcher.compute_bitmask()), matcher.get_error()) == ([], True, "")


@pytest.mark.parametrize(
    ("pattern", "right", "wrong"),
    [
        (r"^[^[\]]+$", "a", "a["),
        (r"^a[^]$", "a\n", "a"),
        (r"^{{\w{1,2}}}$", "{{ab}}", "{{abc}}"),
        (r"^[^\0]+$", "0", ""),
        (r"^\<\p{L}\>$", "<é>", "é"),
        (r"^[[:alpha:]][a-z&&[^b]]$", "ba", "ab"),
    ],
)
def test_a_pattern_means_what_it_does_to_zod_or_pydantic(pattern, right, wrong):
    matches = text_matcher(Constraint.of_schema({"type": "string", "pattern": pattern}))
    assert [matches(json.dumps(text, ensure_ascii=False)) for text in (right, wrong)] == [True, False]
    assert [*map(string_matcher("pattern", pattern), (right, wrong))] == [True, False]


def test_a_reference_may_name_a_definition_as_zod_does_with_no_escapes():
    matches = text_matcher(Constraint.of_schema({"$ref": "#/$defs/Größe [m]", "$defs": {"Größe [m]": INTEGER}}))
    assert [matches("1"), matches("null")] == [True, False]


@pytest.mark.parametrize(
    ("names", "right", "needs_check"),
    [
        ({"const": "a"}, "a", False),
        ({"type": "integer", "enum": [1, 2]}, "2", False),
        ({"type": "string", "pattern": "^x_"}, "x_a", False),
        ({"type": "string", "pattern": r"^\d+$", "maxLength": 2}, "12", True),
    ],
)
def test_a_record_is_held_to_its_keys_as_it_is_written(names, right, needs_check):
    constraint = Constraint.of_schema({"type": "object", "propertyNames": names, "additionalProperties": INTEGER})
    texts = map(json.dumps, ({}, {right: 1}, {right: None}, {"one": 1}))
    assert [*map(text_matcher(constraint), texts)] == [True, True, False, False]
    assert json.loads(compile_with_gaps(constraint).partition("\n")[0]) == [[], needs_check]


def test_whitespace_is_bounded(tokenizer):
    anything = Constraint.of_schema({"type": "object"})
    gaps = {" ": True, "\n" + " " * MAX_INDENT: True, "\n" + " " * (MAX_INDENT + 1): False, "\n\n": False, "\t": False}
    assert {gap: accepts(tokenizer, anything, f"{{{gap}}}") for gap in gaps} == gaps


def test_a_key_cannot_escape_its_schema_by_another_spelling(tokenizer):
    constraint = Constraint.of_schema({"type": "object", "properties": {"a": INTEGER}})
    assert accepts(tokenizer, constraint, '{"b":"x"}')
    assert not accepts(tokenizer, constraint, r'{"\u0061":"x"}')


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        (Constraint.of_schema({"anyOf": [{"properties": 3}]}), "`properties` at #/anyOf/0 must"),
        (Constraint.of_schema({"enum": [[2**53 + 1]]}), "cannot hold exactly"),
        (Constraint.of_schema({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (Constraint.of_schema({"$ref": "other.json"}), "other.json"),
        (Constraint.of_schema({"$ref": "#"}), "No text matches"),
        (Constraint("regex", "(?=a)"), "look-around"),
        (Constraint("regex", "(a"), "unclosed"),
        (Constraint("regex", "a\\"), "lone backslash"),
        (Constraint("grammar", "nonsense"), "not valid GBNF"),
        (Constraint("grammar", "start: <[3]>"), "may not name tokens"),
        (Constraint("grammar", 'start: a "x"\na[stop="y"]: /.*/'), "`stop`"),
        (Tools((tool("f", closed(a={"not": {}})),), "required").constraint(HERMES, None), "In the parameters of `f`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(constraint, words):
    with pytest.raises(GrammarError, match=re.escape(words)):
        compile_grammar(constraint)


@pytest.mark.parametrize(
    ("schema", "fitting", "ignored", "needs_check"),
    [
        *((schema, None, [], False) for schema in SCHEMAS),
        ({"type": "array", "uniqueItems": True}, [1, 2], [], True),
        ({"type": "object", "minProperties": 2, "propertyNames": {"maxLength": 1}}, {"a": 1, "b": 2}, [], True),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, [], True),
        ({"type": "integer", "minimum": 0, "maximum": 2**63 - 1}, 2**60 + 1, [], True),
        ({"type": "number", "maximum": 3.4e38}, 1.5, [], True),
        ({"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}, "a@b.no", [], True),
        ({"type": "string", "pattern": r"^(a|b)\b[(?=]\1$"}, "a=a", [], True),
        ({"type": "string", "pattern": r"^(?=\p{L})\p{L}+$"}, "é", ["pattern"], True),
        ({"type": "string", "format": "colour", "maxlength": 1}, "red", ["format.colour", "maxlength"], False),
        ({"x-guidance": {"lenient": True}}, 1, ["x-guidance"], False),
    ],
    ids=lambda value: json.dumps(value)[:40] if isinstance(value, dict) else "",
)
def test_what_a_grammar_leaves_out_is_named_or_to_be_checked(schema, fitting, ignored, needs_check):
    constraint = Constraint.of_schema(schema)
    assert json.loads(compile_with_gaps(constraint).partition("\n")[0]) == [ignored, needs_check]
    assert fitting is None or text_matcher(constraint)(json.dumps(fitting, ensure_ascii=False))


@pytest.mark.parametrize(
    ("schema", "values", "wrong"),
    [
        ({"type": "string"}, {"": "", '"a"\n<b>\n': '"a"\n<b>\n', "a</parameter>": "a</parameter>"}, "\n</parameter>"),
        ({"type": "string", "minLength": 1, "maxLength": 2}, {"é1": "é1"}, "abc"),
        ({"type": ["string", "null"], "enum": ["None", None]}, {"None": "None", "null": None}, "a"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, {"1": "1", "null": None}, "\n</parameter>"),
        ({"type": "string", "format": "date"}, {'"2024-01-02"': "2024-01-02"}, '"soon"'),
        ({"anyOf": [{"type": "string"}, INTEGER]}, {'"1"': "1", "1": 1}, "1.5"),
        ({"type": "array", "items": {"$ref": "#/$defs/a"}}, {'["</parameter>"]': ["</parameter>"]}, "[1]"),
    ],
)
def test_an_xml_parameter_is_held_to_its_schema_and_read_as_it_was_meant(schema, values, wrong):
    tools = Tools((tool("f", closed(**{"a/b": schema}) | {"$defs": {"a": {"type": "string"}}}),), "required")
    matches = text_matcher(tools.constraint(QWEN3_CODER, None))
    call = f"{QWEN3_CODER.head('f')}<parameter=a/b>\n{{}}\n</parameter>\n{QWEN3_CODER.tail}".format
    for text, value in values.items():
        assert matches(call(text))
        assert json.loads(read(QWEN3_CODER, tools, call(text))[1][0]["arguments"]) == {"a/b": value}
    assert not matches(call(wrong))
    assert not matches(QWEN3_CODER.head("f") + QWEN3_CODER.tail)


def test_xml_parameters_that_depend_on_each_other_are_free_and_then_checked():
    either = {"properties": {"a": INTEGER, "b": INTEGER}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    tools = Tools((tool("f", either),), "required")
    constraint = tools.constraint(QWEN3_CODER, None)
    call = f"{QWEN3_CODER.head('f')}<parameter=b>\n1\n</parameter>\n{QWEN3_CODER.tail}"
    assert text_matcher(constraint)(call)
    assert read(QWEN3_CODER, tools, call) == ("", [{"name": "f", "arguments": '{"b": 1}'}])
    assert compile_with_gaps(constraint).startswith("[[], true]")


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
@pytest.mark.parametrize(
    ("tools", "names", "most"),
    [
        (Tools((WEATHER, CLOCK), "required"), {"weather", "clock"}, 99),
        (Tools((WEATHER, CLOCK), "required", parallel=False), {"weather", "clock"}, 1),
        (Tools((WEATHER, CLOCK), "required", "weather"), {"weather"}, 1),
        (Tools((tool("weather", PLACE, strict=True),)), {"weather", None}, 99),
    ],
    ids=["required", "single", "named", "strict"],
)
def test_a_constrained_call_is_read_as_one_that_fits_its_tool(tokenizer, style, tools, names, most):
    seen = set()
    for text in replies(tokenizer, tools.constraint(style, None), count=20):
        content, calls = read(style, tools, text)
        assert len(calls) <= most
        assert not content or not tools.is_forced
        assert not style.tag or style.tag not in content
        seen |= {call["name"] for call in calls} or {None}
        for call in calls:
            jsonschema.validate(json.loads(call["arguments"]), PLACE if call["name"] == "weather" else {"const": {}})
    assert seen == names


@pytest.mark.parametrize("style", [HERMES, LLAMA3], ids=lambda style: style.name)
def test_with_a_response_format_the_model_either_calls_or_answers_in_it(tokenizer, style):
    answer = Constraint.of_schema(closed(name=INTEGER, note={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"const": None}}})
    strict = tool("weather", closed(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": INTEGER}}, strict=True)
    constraint = Tools((strict,)).constraint(style, answer)
    call = f'{style.head("weather")}{{"a": 1}}{style.tail}'
    assert accepts(tokenizer, constraint, call)
    assert not accepts(tokenizer, constraint, call.replace("1}", "null}"))
    assert read(style, Tools((strict,)), call) == ("", [{"name": "weather", "arguments": '{"a": 1}'}])
    assert accepts(tokenizer, constraint, '{"name": 1, "note": null}')
    assert not accepts(tokenizer, constraint, "Hello")


def test_only_a_model_that_was_taught_to_may_be_forced_into_several_calls(tokenizer):
    call, tools = f"{HERMES.head('clock')}{{}}{HERMES.tail}", Tools((CLOCK,), "required")
    assert accepts(tokenizer, tools.constraint(HERMES, None), f"{call}\n{call}")
    assert not accepts(tokenizer, tools.constraint(PROMPTED, None), f"{call}\n{call}")


def test_a_forced_call_has_only_the_arguments_that_its_tool_lists_unless_the_schema_allows_more(tokenizer):
    def takes_another(schema):
        constraint = Tools((tool("f", schema),), "required").constraint(HERMES, None)
        return accepts(tokenizer, constraint, f'{HERMES.head("f")}{{"b": 1}}{HERMES.tail}')

    schema = {"properties": {"a": INTEGER}}
    assert not takes_another(schema)
    assert takes_another(schema | {"additionalProperties": True})
    assert takes_another(schema | {"required": ["b"]})


def test_a_compilation_is_stopped_when_its_time_is_up(monkeypatch):
    hurried = f"import {sandbox.__name__} as child; child.MAX_CPU_S = 0.001; child.main()"
    monkeypatch.setattr(sandbox, "_COMMAND", (*sandbox._COMMAND[:-1], hurried))
    schema = {"properties": {f"p{number}": {} for number in range(15000)}}
    compiler = sandbox.Sandbox(f"{compile_grammar.__module__}:compile_grammar", "compile")
    with closing(compiler), pytest.raises(GrammarError, match="takes more than"):
        compiler.call(Constraint.of_schema(schema))
