"""Request validation: from a parsed JSON body to typed fields, or to a refusal that names the field at fault.

`read` checks an object against a `Schema`: a msgspec Struct whose annotations state each field's type and range.
msgspec checks one object at a time, innermost first. So other threads get the GIL between objects, and an error
gathers its path, such as `messages[3].content`, on the way out. msgspec's own message is never shown, since it may
quote the caller's text and gives only the bound that was crossed. The refusal is worded from the field's annotation.
A history has hundreds of items, and nearly all are plain. So msgspec first tries to read several in one call.

`read` refuses a field that the schema does not know. Clients of the model APIs add fields all the time, so those
bodies go through `read_leniently`, which sets such fields aside for the reply to name.
"""

import difflib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache, reduce
from operator import or_
from types import GenericAlias
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from kvgate.engine.text.constraint import Constraint
from kvgate.policies.decisions import Reason, RefusedError

MAX_NAME_CHARS = 256  # of a model, class, tenant, author, function or tool call
MAX_CONSTRAINT_CHARS = 256 << 10
MAX_REQUEST_ID_CHARS = 128
MAX_IGNORED_FIELDS = 16  # that a reply names; proxies refuse one whose headers pass 4 KiB
_REQUEST_ID = re.compile(r"[!-~]([ -~]*[!-~])?")
_MAX_QUOTED_CHARS = 64
_PLAIN = frozenset({str, int, bool})  # values that need no preparing
_ITEMS_AT_ONCE = 32
_FIELD_AT_FAULT = re.compile(r"(?:required field `|`\$\.)(\w[\w-]*)[^`]*`$")  # how msgspec's messages end

Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)]
NeutralValues = Mapping[str, tuple[object, ...]]


class Schema(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The declaration of one JSON object in a request. A null field is absent, and 5.0 is a whole number.

    A rule that joins several fields goes in `__post_init__`, which raises `invalid` with the field's own name.
    """

    unsupported: ClassVar[NeutralValues] = {}  # features that kvgate lacks, each with the values that ask for nothing
    unchecked: ClassVar[Collection[str]] = ()  # fields that may hold anything
    allows_unknown: ClassVar[bool] = False  # any other field is passed over: it is neither refused nor named
    other_types: ClassVar[str] = "other types"  # for the refusal of a `type` that no member of its union has


S = TypeVar("S", bound=Schema)


class _FieldError(RefusedError):
    """A refusal that names the field at fault, or else the whole body."""

    def __init__(self, param: str | None, complaint: str) -> None:
        subject = f"`{param}`" if param else "The request body"
        super().__init__(Reason.INVALID_REQUEST, f"{subject} {complaint}.", param=param)
        self.complaint = complaint


def invalid(param: str | None, complaint: str) -> RefusedError:
    """`complaint` goes on from the field's name, as in "must be a string"."""
    return _FieldError(param, complaint)


def printable_name(name: str) -> str:
    """A name of the caller's choosing, made short and printable."""
    return name[:_MAX_QUOTED_CHARS].encode("unicode_escape").decode() + "..." * (len(name) > _MAX_QUOTED_CHARS)


class LenientRead(NamedTuple, Generic[S]):
    """A body, and the fields in it that its schema does not know."""

    body: S
    extensions: dict[str, Any]  # those at the top level, which an upstream may know
    ignored: tuple[str, ...]  # the places of those further in, each once, such as `messages[].mood`


def read(schema: type[S], values: Mapping[str, Any], path: str = "") -> S:
    """`values` as an instance of `schema`. `path` is where they are in the body. Raises RefusedError."""
    return _read(schema, values, path, "", None)


def read_leniently(schema: type[S], values: Mapping[str, Any]) -> LenientRead[S]:
    """A whole body, whose unknown fields are set aside at any depth. Raises RefusedError."""
    known = known_fields(schema)
    ignored: dict[str, None] = {}
    extensions = {}
    if not known.issuperset(values):
        extensions = {name: value for name, value in values.items() if name not in known and value is not None}
        values = {name: value for name, value in values.items() if name in known}
    return LenientRead(_read(schema, values, "", "", ignored), extensions, tuple(ignored))


def _read(schema: type[S], values: Mapping[str, Any], path: str, place: str, ignored: dict[str, None] | None) -> S:
    """`place` is the whole path with no indexes. Unknown fields are noted in `ignored`, or refused if it is None."""
    fields, known = _declared(schema), known_fields(schema)
    try:
        if not (schema.allows_unknown or known.issuperset(values)):
            if ignored is None:
                check_known(values, known)
            elif len(ignored) <= MAX_IGNORED_FIELDS:
                ignored |= {place + name: None for name in values if name not in known and values[name] is not None}
        if not schema.unsupported.keys().isdisjoint(values):
            check_neutral(values, schema.unsupported)
        stated = {}
        for name, value in values.items():
            if value is not None and (field := fields.get(name)):
                stated[name] = value if type(value) in _PLAIN else _prepared(field, name, value, place, ignored)
        try:
            return msgspec.convert(stated, schema)
        except msgspec.ValidationError as error:
            [name] = _FIELD_AT_FAULT.findall(str(error))
        except UnicodeEncodeError as error:  # a header's stray bytes, in a field that takes no free text
            name = next(name for name, value in stated.items() if value == error.object)
        raise _refusal(name, fields[name], is_stated=name in stated)
    except _FieldError as error:
        raise invalid(".".join(filter(None, (path, error.ruling.param))), error.complaint) from None


@cache
def known_fields(schema: type[Schema]) -> frozenset[str]:
    tag = schema.__struct_config__.tag_field
    return frozenset((*_declared(schema), *schema.unsupported, *schema.unchecked, *([tag] if tag else [])))


def check_known(values: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in values.items():
        if value is not None and name not in known:
            close = difflib.get_close_matches(name[:_MAX_QUOTED_CHARS], known, n=1, cutoff=0.7)
            advice = f"did you mean `{close[0]}`? Correct or remove it" if close else "remove it"
            raise invalid(printable_name(name), f"is not a known field: {advice}")


def check_neutral(values: Mapping[str, Any], unsupported: NeutralValues) -> None:
    """Refuses a feature that kvgate lacks, unless its value asks for nothing."""
    for name in filter(unsupported.__contains__, values):
        if not is_neutral(values[name], neutral := unsupported[name]):
            otherwise = f", or send {json.dumps(neutral[0])}" if neutral else ""
            raise invalid(name, f"is not supported. Remove it{otherwise}")


def is_neutral(value: object, neutral: Sequence[object]) -> bool:
    # In Python True == 1, but `best_of: true` is not `best_of: 1`.
    return any(value == v and isinstance(value, bool) == isinstance(v, bool) for v in (None, *neutral))


class _DeclaredField(NamedTuple):
    annotation: inspect.Type
    is_whole_number: bool
    schemas: Sequence[type[Schema]]  # of the object that it may be; several are told apart by their `type`
    item_schemas: tuple[type[Schema], ...]  # of the objects in the list that it may be


@cache
def _declared(schema: type[Schema]) -> dict[str, _DeclaredField]:
    def schemas(annotation: inspect.Type) -> list[Any]:
        return [option.cls for option in _options(annotation) if isinstance(option, inspect.StructType)]

    struct, fields = inspect.type_info(schema), {}
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        options = _options(field.type)
        items = [
            each for option in options if isinstance(option, inspect.ListType) for each in schemas(option.item_type)
        ]
        is_whole_number = any(isinstance(option, inspect.IntType) for option in options)
        fields[field.encode_name] = _DeclaredField(field.type, is_whole_number, schemas(field.type), tuple(items))
    return fields


def _options(annotation: inspect.Type) -> list[inspect.Type]:
    """The members of a union."""
    if isinstance(annotation, inspect.Metadata):
        return _options(annotation.type)
    if isinstance(annotation, inspect.UnionType):
        return [option for member in annotation.types for option in _options(member)]
    return [annotation]


def _prepared(field: _DeclaredField, name: str, value: object, place: str, ignored: dict[str, None] | None) -> object:
    """The value as msgspec should see it, with the objects inside it read already."""
    if field.schemas and isinstance(value, dict):
        return _read_one_of(field.schemas, value, name, f"{place}{name}.", ignored)
    if field.item_schemas and isinstance(value, list):
        schemas, place, items = field.item_schemas, f"{place}{name}[].", list[Schema]()
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            some = value[start : start + _ITEMS_AT_ONCE]
            items += _plain_items(schemas, some) or [
                _plain_one_of(schemas, item) or _read_one_of(schemas, item, f"{name}[{index}]", place, ignored)
                for index, item in enumerate(some, start)
            ]
        return items
    if field.is_whole_number and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def read_plain(schema: type[S], values: object) -> S | None:
    """What `read` would give, or None if there may be anything to refuse, to set aside or to put right."""
    try:
        return msgspec.convert(values, schema)
    except (msgspec.ValidationError, RefusedError):
        return None


def _plain_items(schemas: tuple[type[Schema], ...], values: list[Any]) -> list[Schema] | None:
    if (holder := read_plain(_holder_of(schemas), [values])) is None:
        return None
    has_tags = not schemas[0].__struct_config__.tag or all("type" in each for each in values)
    return holder.items if has_tags else None  # msgspec does without a tag where it has no choice


def _plain_one_of(schemas: tuple[type[Schema], ...], value: object) -> Schema | None:
    return items[0] if (items := _plain_items(schemas, [value])) else None


@cache
def _holder_of(schemas: tuple[type[Schema], ...]) -> type[Any]:
    """msgspec keeps what it has worked out about a Struct, but not about a list."""
    return msgspec.defstruct("Holder", [("items", GenericAlias(list, reduce(or_, schemas)))], array_like=True)


def _read_one_of(
    schemas: Sequence[type[Schema]], value: object, path: str, place: str, ignored: dict[str, None] | None
) -> Schema:
    if not isinstance(value, dict):
        raise invalid(path, "must be an object")
    for schema in schemas:
        if schema.__struct_config__.tag in (None, value.get("type")):
            return _read(schema, value, path, place, ignored)
    tags = [f"`{schema.__struct_config__.tag}`" for schema in schemas]
    if value.get("type") is None:
        raise invalid(f"{path}.type", f"is required, and must be {_either(tags)}")
    raise invalid(f"{path}.type", f"must be {_either(tags)}: {schemas[0].other_types} are not supported")


def _refusal(name: str, field: _DeclaredField, *, is_stated: bool) -> RefusedError:
    if is_stated:
        return invalid(name, f"must be {_describe(field.annotation)}")
    if len(field.schemas) == 1:
        read(field.schemas[0], {}, name)  # a missing object is better named by the field that it needs
    return invalid(name, "is required")


def _describe(annotation: inspect.Type) -> str:
    """A type and its whole range in plain words. A `description` in its Meta takes their place."""
    match annotation:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.UnionType(types=types):
            members = [_describe(each) for each in types if not isinstance(each, inspect.NoneType)]
            return ", or ".join(dict.fromkeys(members))
        case inspect.LiteralType(values=values):
            return _either([f"`{value}`" for value in values])
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType(ge=least, le=most):
            return f"a whole number from {least} to {most}"
        case inspect.FloatType(ge=low, le=high):
            return f"a number from {low} to {high}"
        case inspect.StrType(min_length=least, max_length=most):
            return f"a string{_length(least, most, 'characters')}"
        case inspect.CollectionType(item_type=item, min_length=least, max_length=most):
            return f"a list{_length(least, most, 'items')}, each {_describe(item)}"
        case _:
            return "an object"


def _length(least: int | None, most: int | None, unit: str) -> str:
    if most is None:
        return f" of {least} or more {unit}" if least else ""
    return f" of {least} to {most} {unit}" if least else f" of at most {most} {unit}"


def _either(choices: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))


def check_constraint_size(param: str, constraint: Constraint) -> None:
    if (size := len(constraint.text)) > MAX_CONSTRAINT_CHARS:
        raise invalid(param, f"must have at most {MAX_CONSTRAINT_CHARS} characters to enforce, not {size}")


def check_request_id(label: str, param: str = "X-Request-Id") -> str:
    """`label`, if it is safe to send back in a header and to log. Raises RefusedError."""
    if len(label) > MAX_REQUEST_ID_CHARS or not _REQUEST_ID.fullmatch(label):
        raise invalid(
            param, f"must be 1 to {MAX_REQUEST_ID_CHARS} printable ASCII characters, with no space at either end"
        )
    return label
