"""Tools and schemas that several tests offer."""


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **more},
    }


def named(name):
    return {"type": "function", "function": {"name": name}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


PLACE = closed(city={"enum": ["Oslo", "東京"]}, days={"type": "integer", "minimum": 1, "maximum": 9})
WEATHER = tool("weather", PLACE)
CLOCK = tool("clock")
