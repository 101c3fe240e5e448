"""Get a typed reply and a tool call with the official client. Start `kvgate serve` first."""

import os
from typing import Literal

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel, Field

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)


class Person(BaseModel):
    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=130)


class Place(BaseModel):
    city: str = Field(max_length=30)
    unit: Literal["celsius", "fahrenheit"]


reply = client.chat.completions.parse(
    model="chat",
    messages=[{"role": "user", "content": "Ada is 36 years old. Give her name and age as JSON."}],
    response_format=Person,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))

messages = [{"role": "user", "content": "What is the weather in Paris?"}]
tools = [pydantic_function_tool(Place, name="get_weather", description="The weather in a city")]
reply = client.chat.completions.parse(
    model="chat",
    messages=messages,
    tools=tools,
    tool_choice={"type": "function", "function": {"name": "get_weather"}},  # a forced call works on any model
    temperature=0,
)
[call] = reply.choices[0].message.tool_calls
print(call.function.name, repr(call.function.parsed_arguments))

messages += [reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"}]
reply = client.chat.completions.create(model="chat", messages=messages, tools=tools, temperature=0, max_tokens=40)
print(reply.choices[0].message.content)  # SmolLM2 was never taught tools, so it only repeats the result
