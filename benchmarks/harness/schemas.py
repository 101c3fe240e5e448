"""Fifty varied JSON schemas, model-written, each under the thing that its prompt asks for."""

from typing import Any

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
WORD: Schema = {"type": "string", "minLength": 1, "maxLength": 24}
WHOLE: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
FLAG: Schema = {"type": "boolean"}


def record(*optional: str, **fields: Schema) -> Schema:
    required = [name for name in fields if name not in optional]
    return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}


def array(items: Schema, least: int = 1, most: int = 4) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def one_of(*values: object) -> Schema:
    return {"enum": list(values)}


def between(least: float, most: float, kind: str = "integer") -> Schema:
    return {"type": kind, "minimum": least, "maximum": most}


def text(**keywords: object) -> Schema:
    return TEXT | keywords


def ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


ADDRESS = record(street=TEXT, city=TEXT, postcode=text(pattern="^[0-9]{5}$"))
POINT = record(x=WHOLE, y=WHOLE)

SCHEMAS: dict[str, Schema] = {
    "a person": record(name=TEXT, age=between(0, 120)),
    "a postal address": ADDRESS,
    "a customer and where she lives": record(name=TEXT, home=ADDRESS, subscribed=FLAG),
    "the mood of 'I loved this film'": record(mood=one_of("good", "bad", "mixed"), confidence=between(0, 1, "number")),
    "a recipe for pancakes": record(title=TEXT, ingredients=array(WORD, 2, 5), minutes=between(1, 240)),
    "an invoice": record(number=text(pattern="^INV-[0-9]{4}$"), lines=array(record(item=WORD, price=NUMBER), 1, 3)),
    "a meeting": record(subject=TEXT, day=text(format="date"), starts=text(format="time")),
    "a log entry": record(at=text(format="date-time"), level=one_of("debug", "info", "error"), message=TEXT),
    "a contact": record("phone", email=text(format="email"), phone=text(pattern=r"^\+[0-9]{8,12}$")),
    "a server": record(host=text(format="hostname"), address=text(format="ipv4"), port=between(1, 65535)),
    "a session": record(id=text(format="uuid"), lasts=text(format="duration")),
    "a network card": record(mac=text(pattern="^([0-9a-f]{2}:){5}[0-9a-f]{2}$"), address=text(format="ipv6")),
    "a colour": record(name=WORD, hex=text(pattern="^#[0-9A-F]{6}$")),
    "three primes": array(WHOLE, 3, 3),
    "some animals": array(WORD, 2, 6),
    "a small matrix": array(array(between(-9, 9), 2, 2), 2, 2),
    "a city and its population": {"type": "array", "prefixItems": [TEXT, WHOLE], "items": False, "minItems": 2},
    "nothing at all": {"type": "array", "maxItems": 0},
    "whether ice floats": FLAG,
    "the year of the first moon landing": between(1900, 2100),
    "the value of pi": {"type": "number", "exclusiveMinimum": 3, "exclusiveMaximum": 4},
    "a motto": text(minLength=10, maxLength=60),
    "a missing value": {"type": "null"},
    "a setting of any kind": record(value=one_of(1, 2.5, "auto", None, True, [1, 2])),
    "a versioned message": record(version={"const": 2}, kind={"const": "ping"}, note=TEXT),
    "an author, who may be alive": record(name=TEXT, died={"type": ["integer", "null"]}),
    "an identifier": record(id={"anyOf": [between(1, 999), text(pattern="^[a-z]{3}-[0-9]{2}$")]}),
    "a shape": {
        "oneOf": [record(kind={"const": "circle"}, radius=NUMBER), record(kind={"const": "square"}, side=NUMBER)]
    },
    "a percentage": record(percent={"allOf": [{"type": "integer", "minimum": 0}, {"maximum": 100}]}),
    "a line between two points": record(start=ref("point"), end=ref("point")) | {"$defs": {"point": POINT}},
    "a folder tree": ref("node") | {"$defs": {"node": record(name=WORD, children=array(ref("node"), 0, 2))}},
    "a linked list": record(value=between(0, 9), next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "the prices of fruit": {"type": "object", "additionalProperties": NUMBER, "minProperties": 1, "maxProperties": 3},
    "HTTP headers": {
        "type": "object",
        "patternProperties": {"^x-[a-z]{2,8}$": WORD},
        "additionalProperties": False,
    },
    "a cat": {"type": "object"},
    "a book, with anything else of note": {"type": "object", "properties": {"title": TEXT}, "required": ["title"]},
    "search options": record("page", "exact", "language", query=TEXT, page=WHOLE, exact=FLAG, language=WORD),
    "a box of eggs": record(eggs=between(6, 60) | {"multipleOf": 6}),
    "a winter's day": record(celsius=between(-40, -1), wind=between(0.5, 30.5, "number")),
    "a place on a map": record(latitude=between(-90, 90, "number"), longitude=between(-180, 180, "number")),
    "a greeting": record(língua=one_of("日本語", "русский", "ελληνικά"), 符号=one_of("👋", "🙂")),
    "awkward keys": record(**{'say "hi"': TEXT, "back\\slash": FLAG, "": WHOLE}),
    "a deep setting": record(a=record(b=record(c=record(d=record(e=record(on=FLAG)))))),
    "a week's opening hours": record(
        **dict.fromkeys(("mon", "tue", "wed", "thu", "fri", "sat", "sun"), between(0, 24))
    ),
    "an airport gate": record(gate=one_of(*(f"{hall}{number}" for hall in "ABCDEF" for number in range(1, 51)))),
    "the names in 'Ada met Alan in London'": record(found=array(record(text=WORD, kind=one_of("person", "place")))),
    "how to add 17 and 25": record(steps=array(record(thought=text(maxLength=80), result=WHOLE), 1, 3), answer=WHOLE),
    "a call to a weather tool": record(name={"const": "weather"}, arguments=record(city=TEXT, unit=one_of("C", "F"))),
    "a software release": record(
        version=text(pattern=r"^[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{1,2}$"), changes=array(TEXT, 1, 2)
    ),
    "a support ticket": record(
        title=text(description="One line"), summary=TEXT, priority=between(1, 5), tags=array(WORD, 0, 3), open=FLAG
    ),
}
