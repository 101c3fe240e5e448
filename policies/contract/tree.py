"""YAML text to a tree that remembers where everything was written.

Scalars stay text: the schema decides what they mean, so YAML's guesses (`no`, `010`, `22:00`) never apply.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from kvgate.policies.contract.diagnostics import Code, quote
from kvgate.policies.contract.source import SourceFile, Span

MAX_DEPTH = 32
MAX_NODES = 200_000  # with aliases written out
MAX_VALUE_CHARS = 4096

_PLAIN_TAGS = {None, "!"} | {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "map", "seq")}
_SYNTAX_FIXES = (
    (r"^(<{7}|={7}|>{7})", "resolve the merge conflict"),
    (r"^\s*```", "remove the Markdown fence"),
    (r"^\s*\*\s*:", 'put the star in quotes: "*"'),
    (r"^\s*(//|;)", "start a comment with #"),
    (r"^\s*[\w.-]+\s*=", "write `key: value`"),
    (r"^\s*[\w.-]+:[^\s]", "put a space after the colon"),
)


@dataclass(slots=True)
class YamlNode:
    """A YAML value and its position. At most one of `text`, `items` and `entries` is set."""

    span: Span
    last_line: int
    text: str | None = None
    items: list["YamlNode"] | None = None
    entries: dict[str, tuple[Span, "YamlNode"]] | None = None
    anchored: bool = False

    @property
    def kind(self) -> str:
        if self.entries is not None:
            return "a mapping"
        if self.items is not None:
            return "a list"
        return "nothing" if self.text is None else "a single value"


class _TooDeepError(yaml.MarkedYAMLError):
    pass


class _Parser(yaml.BaseLoader):
    """The pure-Python parser, so that every install accepts the same files."""

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        # The scanner looks ahead through open brackets in quadratic time, before any event comes out.
        if self.flow_level > MAX_DEPTH:
            raise _TooDeepError(problem_mark=self.get_mark())
        super().fetch_flow_collection_start(token_class)


def read_tree(text: str, source: SourceFile) -> YamlNode:
    return _Composer(_Parser(text), source).document()


@dataclass(slots=True)
class _Composer:
    parser: Any
    source: SourceFile
    anchors: dict[str, tuple[YamlNode, int]] = field(default_factory=dict)  # each with its size in nodes
    nodes: int = 0

    def document(self) -> YamlNode:
        documents = []
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                root = self._node(self._next(), depth=0)
                if root.kind != "nothing":
                    documents.append(root)
                if len(documents) > 1:
                    message = "a second YAML document starts here"
                    self.source.stop(Code.SYNTAX, self._span(event), message, "keep one contract in each file")
        if not documents:
            self.source.stop(Code.SYNTAX, Span(), "the file is empty", "`kvgate init` writes a starter contract")
        return documents[0]

    def _next(self) -> Any:
        try:
            return self.parser.get_event()
        except _TooDeepError as error:
            self._too_deep(_point(error.problem_mark))
        except yaml.MarkedYAMLError as error:
            self._bad_syntax(error)
        except (ValueError, OverflowError):
            message = "not valid YAML: a number in an escape or directive is out of range"
            self.source.stop(Code.SYNTAX, _point(self.parser.get_mark()), message, "put the text in single quotes")

    def _bad_syntax(self, error: yaml.MarkedYAMLError) -> NoReturn:
        at = _point(error.problem_mark)
        context = error.context or ""
        began = _point(error.context_mark) if error.context_mark else at
        problem, fix = error.problem, "check the indentation and the colons here and on the line above"
        if "simple key" in context:
            at, problem, fix = began, "this line has no `: `", "write `key: value`"
        elif "quoted scalar" in context and "escape" not in str(problem):
            at, problem, fix = began, "this quote is never closed", "add the closing quote"
        elif "quoted scalar" in context:
            fix = "put text with backslashes in single quotes"
        elif "flow" in context and began != at:
            fix = f"check the commas, and close the bracket opened on line {began.line}"
        elif self.source.is_private(at):
            problem = "unexpected text"
        # A stray first line reads as text that runs on, so the parser may fail well after it.
        lines = [self.source.line(number) for number in (at.line, max(1, at.line - 1), 1)]
        fix = next((known for line in lines for pattern, known in _SYNTAX_FIXES if re.match(pattern, line)), fix)
        self.source.stop(Code.SYNTAX, at, f"not valid YAML: {problem}", fix)

    def _too_deep(self, span: Span) -> NoReturn:
        message = f"nested more than {MAX_DEPTH} levels deep"
        self.source.stop(Code.LIMIT_EXCEEDED, span, message, "no contract key is that deep; check the brackets")

    def _span(self, event: Any) -> Span:
        start, end = event.start_mark, event.end_mark
        end_column = end.column if end.line == start.line else len(self.source.line(start.line + 1))
        return Span(start.line + 1, start.column + 1, max(end_column, start.column + 1) + 1)

    def _count(self, nodes: int, span: Span) -> None:
        self.nodes += nodes
        if self.nodes > MAX_NODES:
            message = f"more than {MAX_NODES} keys and values, with aliases written out"
            self.source.stop(Code.LIMIT_EXCEEDED, span, message, "share terms through plans, and nest fewer aliases")

    def _node(self, event: Any, depth: int) -> YamlNode:
        span = self._span(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                fix = "define the anchor with `&` above, and outside the value that uses it"
                self.source.stop(Code.SYNTAX, span, "this alias has no finished anchor before it", fix)
            node, size = self.anchors[event.anchor]
            self._count(size, span)
            return node
        if depth > MAX_DEPTH:
            self._too_deep(span)
        if event.tag not in _PLAIN_TAGS:
            self.source.report(Code.SYNTAX, span, "contracts do not use YAML tags", "remove the tag that starts with !")
        nodes_before = self.nodes
        self._count(1, span)
        node = YamlNode(span, event.end_mark.line + 1, anchored=event.anchor is not None)
        if isinstance(event, yaml.ScalarEvent):
            node.text = self._text(event, span)
        elif isinstance(event, yaml.SequenceStartEvent):
            node.items = []
            while not isinstance(child := self._next(), yaml.SequenceEndEvent):
                node.items.append(self._node(child, depth + 1))
                node.last_line = max(node.last_line, node.items[-1].last_line)
        else:
            self._fill_mapping(node, depth)
        if event.anchor is not None:
            self.anchors[event.anchor] = node, self.nodes - nodes_before
        return node

    def _text(self, event: Any, span: Span) -> str | None:
        text: str = event.value
        if len(text) > MAX_VALUE_CHARS:
            message = f"a value is longer than {MAX_VALUE_CHARS} characters"
            self.source.stop(Code.LIMIT_EXCEEDED, span, message, "is this the right file? Check for an open quote")
        if "\N{REPLACEMENT CHARACTER}" in text:
            self.source.stop(Code.ENCODING, span, "this text is not valid UTF-8", "save the file as UTF-8")
        return None if event.style is None and text in ("", "~", "null", "Null", "NULL") else text.strip()

    def _fill_mapping(self, node: YamlNode, depth: int) -> None:
        entries: dict[str, tuple[Span, YamlNode]] = {}
        written: dict[str, Span] = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            at = self._span(event)
            key, value = self._node(event, depth + 1), self._node(self._next(), depth + 1)
            node.last_line = max(node.last_line, value.last_line)
            if key.text is None:
                fix = "write a name before the colon; fill in any {{ template }} before validating"
                self.source.report(Code.SYNTAX, at, f"a key must be a name, but this is {key.kind}", fix)
            elif key.text in written:
                name = "this key" if self.source.is_private(at) else quote(key.text)
                fix = "merge several with `<<: [*a, *b]`" if key.text == "<<" else "remove or rename one of them"
                message = f"{name} is already set on line {written[key.text].line}"
                self.source.report(Code.DUPLICATE_KEY, at, message, fix)
            else:
                written[key.text] = at
                if key.text == "<<":
                    self._merge(entries, value, at)
                else:
                    entries[key.text] = at, value
        node.entries = entries

    def _merge(self, entries: dict[str, tuple[Span, YamlNode]], value: YamlNode, at: Span) -> None:
        """Keys written in the mapping win over merged ones, and earlier merges over later."""
        for merged in [value] if value.items is None else value.items:
            if merged.entries is None:
                message = f"`<<` merges mappings, but this is {merged.kind}"
                self.source.report(Code.SYNTAX, at, message, "write `<<: *name`, where `&name` marks a mapping")
            for name, entry in (merged.entries or {}).items():
                entries.setdefault(name, entry)


def _point(mark: Any) -> Span:
    return Span(mark.line + 1, mark.column + 1, mark.column + 2)
