"""The translation of constraints and vocabularies into llguidance's grammars and tokenizers."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvgate.engine.text import xml_parameters as xml
from kvgate.engine.text.constraint import Constraint, Gaps, GrammarError, enforceable, subschemas
from kvgate.engine.text.patterns import backtracking_pattern, respelt
from kvgate.engine.text.tools import CALL_ID_CHARS, CALL_ID_TAG, FORMATS, ToolCallFormat

_BYTES = LLTokenizer("byte")
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_COMPLAINT_CHARS = 400
# Else each mask first works out all the text that must follow, and a long one holds up the engine's step for seconds.
_NO_FORCING = '%llguidance {"no_forcing": true}'
# These hide or take back tokens, or change the sampling.
_UNSUPPORTED_OPTION = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\b(stop|max_tokens|temperature)\s*=", re.MULTILINE)
_SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches
_TERMINALS = {
    "SPACE": '" "',  # SentencePiece puts one after `[TOOL_CALLS]`
    "CALL_ID": f'"{CALL_ID_TAG}" /[A-Za-z0-9]{{{CALL_ID_CHARS}}}/',
    "KEY": r'/[^>\n]+/ ">\n"',
    "END": rf'"\n{xml.END}\n"',
    "BARE": rf'/(?s:.*)/ & ~(/(?s:.*)/ "\n{xml.END}" /(?s:.*)/)',
    "VALUE": "BARE END",
}


def compile_grammar(constraint: Constraint) -> str:
    """The grammar that a job carries. Raises GrammarError. It is unbounded, so a server calls it in a `Sandbox`."""
    return _compile(constraint, Gaps())


def compile_with_gaps(constraint: Constraint) -> str:
    """For a `Sandbox`, which returns one text: a line of JSON with the grammar's `Gaps`, and then the grammar."""
    grammar = _compile(constraint, gaps := Gaps())
    return f"{json.dumps([sorted(gaps.ignored), gaps.needs_check])}\n{grammar}"


def _compile(constraint: Constraint, gaps: Gaps) -> str:
    text = constraint.text
    match constraint.kind:
        case "json":
            return _checked_schema(_load(text), gaps)[1]
        case "regex":
            if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it
                raise GrammarError("It ends in a lone backslash.")
            return _checked(f"start: /{regex_to_lark(text, 'dw')}/" if text else 'start: ""')
        case "choice":
            # One terminal, since a rule may have only 2,000 alternatives.
            return _checked(f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, _load(text)))}")
        case "grammar":
            return _checked(_as_lark(text))
        case "calls":
            return _calls_grammar(gaps, **_load(text))


def text_matcher(constraint: Constraint) -> Callable[[str], bool]:
    """A test of whether a whole text matches a constraint. Raises GrammarError."""
    return _matcher(compile_grammar(constraint))


def string_matcher(keyword: str, rule: str) -> Callable[[str], bool]:
    """A test of whether a string matches a schema's `pattern` or `format`. Raises GrammarError."""
    rule = respelt(rule) if keyword == "pattern" else rule
    try:
        matches = _matcher(_checked(f"start: {_json_rule({'type': 'string', keyword: rule})}"))
    except GrammarError:
        if keyword != "pattern" or (pattern := backtracking_pattern(rule)) is None:
            raise
        return lambda text: pattern.search(text) is not None
    return lambda text: matches(_literal(text))


def _matcher(grammar: str) -> Callable[[str], bool]:
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS)

    def matches(text: str) -> bool:
        tokens = [*text.encode(), _BYTES.eos_token]
        return matcher.validate_tokens(tokens) == len(tokens)

    return matches


def _load(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise GrammarError(f"It is not valid JSON: {error}.") from None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _json_rule(schema: object) -> str:
    return f"%json {json.dumps(schema)}"


def _checked_schema(schema: object, gaps: Gaps) -> tuple[dict[str, Any], str]:
    """The schema as llguidance takes it, and its grammar."""
    adapted = enforceable(schema, gaps)
    try:
        return adapted, _checked(f"start: {_json_rule(adapted)}")
    except GrammarError as error:
        if "coerce_one_of" not in str(error):
            raise
    adapted = enforceable(schema, gaps, may_overlap=True)
    return adapted, _checked(f"start: {_json_rule(adapted)}")


def _as_lark(text: str) -> str:
    try:
        lark = any_to_lark(text)
    except Exception as error:  # the converter raises nothing narrower
        raise GrammarError(f"It has no Lark rule `start:`, and is not valid GBNF: {_brief(str(error))}") from None
    if option := _UNSUPPORTED_OPTION.search(lark):
        raise GrammarError(f"The rule option `{option[1]}` is not supported.")
    return lark


def _calls_grammar(
    gaps: Gaps, format_name: str, schemas: dict[str, Any], forced: bool, several: bool, answer: object
) -> str:
    """`answer` is the schema of a reply that calls nothing, if that may not be free text."""
    style, adapted = FORMATS[format_name], {}
    for name, schema in schemas.items():
        try:
            adapted[name] = _checked_schema(schema, gaps)[0]
        except GrammarError as error:
            raise GrammarError(f"In the parameters of `{name}`: {error}") from None
    if answer is not None and not forced:
        answer = _checked_schema(answer, Gaps())[0]  # its gaps are known from its own grammar
        if not style.tag:
            return _checked_schema(_call_or_answer(adapted, answer), Gaps())[1]
    calls, terminals = [], dict(_TERMINALS)
    for name, schema in adapted.items():
        is_xml = style.syntax == "xml"
        arguments = _xml_arguments(schemas[name], schema, terminals, gaps) if is_xml else _json_rule(schema)
        if style.syntax == "named":
            calls.append(f"{_literal(name)} CALL_ID? {_literal(style.after_name)} {arguments}")
        else:
            calls.append(f"{_literal(name + style.after_name)} {arguments}")
    lead = _literal((style.tag + style.before_name).removeprefix(style.opening))
    more = f"({_literal(style.between)} call)*" if several and style.writes_several else ""
    rules = [
        _start_rule(style, forced, answer),
        f"calls: {'SPACE? ' if style.syntax == 'list' else ''}{lead} call {more} {_literal(style.tail)}",
        f"call: {' | '.join(calls)}",
        *(f"{name}: {terminal}" for name, terminal in terminals.items()),
    ]
    return _checked("\n".join(rules))


def _xml_arguments(schema: dict[str, Any], adapted: dict[str, Any], terminals: dict[str, str], gaps: Gaps) -> str:
    if not xml.is_plain(schema):
        gaps.needs_check |= schema != {"type": "object"}
        return f"({_literal(xml.START)} KEY VALUE)*"
    rules = []
    for key, inner in xml.listed_parameters(schema).items():
        parameter, is_required = xml.Parameter(inner, schema), key in schema.get("required", ())
        if inner is False or (isinstance(inner, dict) and inner.get("not") in ({}, True)):
            continue
        if parameter.is_bare:
            value = f"({' | '.join(each for part in parameter.branches for each in _bare_values(part, terminals))})"
        else:
            value = f"{_json_rule(_one_property(adapted, key))} END"
        start = _literal(f"{xml.START}{key}>\n")
        rules.append(f"({start} {value}){'' if is_required else '?'}")
    return " ".join(rules)


def _bare_values(schema: xml.Schema, terminals: dict[str, str]) -> Iterator[str]:
    """Each is one terminal with its end tag, since the lexer never gives back what it has taken."""
    types, values = xml.Parameter(schema, {}).types, xml.choices(schema)
    if values is None and "string" in types:
        least, most = int(schema.get("minLength", 0)), int(schema["maxLength"]) if "maxLength" in schema else ""
        terminals[name := f"VALUE_{least}_{most}"] = f"(/(?s:.{{{least},{most}}})/ & BARE) END"
        yield name
    for value in [None] if values is None else values:
        if ("null" if value is None else "string") in types and isinstance(value, str | None):
            yield _literal(f"{'null' if value is None else value}\n{xml.END}\n")


def _one_property(schema: dict[str, Any], key: str) -> dict[str, Any]:
    """A property's schema alone. If it has references, they need the whole schema to come along."""
    inner, options = schema["properties"][key], {"x-guidance": schema["x-guidance"]}
    if '"$ref"' not in json.dumps(inner):
        return {"allOf": [inner], **options}
    whole = json.loads(json.dumps({name: value for name, value in schema.items() if name not in ("$id", *options)}))
    for _, part in subschemas(whole):
        if "$ref" in part:
            part["$ref"] = re.sub(r"^#(?=/|$)", "#/$defs/tool", str(part["$ref"]))
    return {"$defs": {"tool": whole}, "allOf": [whole["properties"][key]], **options}


def _call_or_answer(schemas: dict[str, Any], answer: Any) -> dict[str, Any]:
    """One schema for Llama, since both begin with a brace and the lexer cannot keep two grammars open."""

    def inner(schema: dict[str, Any], label: str) -> dict[str, Any]:
        """With an id of its own, so that its references still start from it."""
        return {"$id": f"json-schema:///{label}"} | schema

    calls = [
        {"name": {"const": name}, "parameters": inner(schema, f"tool{index}")}
        for index, (name, schema) in enumerate(schemas.items())
    ]
    closed = [{"type": "object", "properties": c, "required": [*c], "additionalProperties": False} for c in calls]
    return {"anyOf": [*closed, inner(answer, "answer")]}


def _start_rule(style: ToolCallFormat, forced: bool, answer: object) -> str:
    opening = _literal(style.opening)
    if forced:
        return f"start: {opening} calls"
    if answer is not None:
        return f"start: {opening} calls | answer\nanswer: {_json_rule(answer)}"
    if style.follows_text:
        return f"start: TEXT | opened calls\nopened[lazy]: TEXT {opening}\nTEXT: /(?s:.*)/"
    return f"start: TEXT | {opening} calls\nTEXT: /(?s:.*)/ & ~/\\s*\\{{(?s:.*)/"


def _grammar(lark: str) -> str:
    return LLMatcher.grammar_from_lark(f"{lark}\n{_NO_FORCING}")


def _checked(lark: str) -> str:
    grammar = _grammar(lark)
    _, complaints = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    if complaints:  # a warning is of something that would be ignored
        is_about_tokens = complaints[0].startswith("no tokenizer")
        raise GrammarError("A grammar may not name tokens." if is_about_tokens else _brief(complaints[0]))
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        error = matcher.get_error()
        raise GrammarError("No text matches it." if error.startswith("NoExtension") else _brief(error))
    return grammar


def _brief(complaint: str) -> str:
    """Without the lines of Lark that llguidance quotes, which for a schema or a regex are not the caller's."""
    lines = [line for line in complaint.splitlines() if not re.match(r"\s*(\d+ )?\||\s*\^+\s*$", line)]
    words = re.sub(r"^at \d+\(\d+\): (?=failed|invalid regex)", "", " ".join(" ".join(lines).split()))
    half = _MAX_COMPLAINT_CHARS // 2
    return words if len(words) <= _MAX_COMPLAINT_CHARS else f"{words[:half]} ... {words[-half:]}"


def llguidance_tokenizer(spellings: Sequence[bytes], stop_tokens: Collection[int]) -> LLTokenizer:
    """A vocabulary for llguidance. `spellings` are each token's bytes in a reply, so it judges what the caller gets."""
    ends = sorted(token for token in stop_tokens if token < len(spellings))
    if not ends:
        raise ValueError("The model names no end token, so a constrained reply could not end.")
    return LLTokenizer(TokenizerWrapper(_Vocabulary(spellings, ends[0])), eos_token=ends)


class _Vocabulary:
    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes], eos_token: int) -> None:
        self.eos_token_id = eos_token
        self.tokens = [
            spelling if spelling and not spelling.startswith(_SPECIAL) else b"%b<[%d]>" % (_SPECIAL, token)
            for token, spelling in enumerate(spellings)
        ]
        self._by_byte = {spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """llguidance asks only to force tokens, which our grammars turn off, so any spelling will do."""
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]
