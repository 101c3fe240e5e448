"""Tool calling for SmolLM2-1.7B-Instruct, whose chat template knows nothing of it.

The model was trained to turn one question into a list of calls, and never saw a result. Shown one in a turn of its own,
it takes that for a new question, and calls again or copies the tags. So a result is written as a fact after the
question that led to it, and the call is left out. While it is offered a tool that fits the question it calls that,
whatever it knows, so a tool that has given its result is not offered again until the user's next message.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kvgate.engine.text.template import to_json
from kvgate.engine.text.template_inputs import Definitions, Message

MAX_ROUNDS = 2  # of calls for one question; offered tools after that, it starts again from the first
_WIDTH = 2048  # the smaller models of the family share its template, and were not taught to call
_INSTRUCTIONS = """You have access to the following tools:
<tools>{tools}</tools>

To call tools, use this format:
<tool_call>[
{{"name": "func_name1", "arguments": {{"argument1": "value1", "argument2": "value2"}}}},
... (more tool calls as required)
]</tool_call>
If no tool is needed, answer in plain words."""
_TRUST_RESULTS = "Answer from the results that your tools have returned."  # or it says that an AI has no live data


def was_taught(config: Mapping[str, Any], rendered_chat: str) -> bool:
    """Its template names it in the default system prompt, and its width tells it from its siblings."""
    return "assistant named SmolLM" in rendered_chat and config.get("hidden_size") == _WIDTH


def as_questions(messages: Sequence[Message], tools: Definitions | None, *, must_call: bool) -> list[Message]:
    """The chat with no calls or results among its turns, and with the tools in its system message."""
    turns: list[tuple[Message, list[str]]] = []  # each with the facts that follow it
    calls: dict[str, Mapping[str, Any]] = {}
    used: set[str] = set()
    rounds = 0
    for message in messages:
        if "tool_calls" in message:
            calls |= {call["id"]: call["function"] for call in message["tool_calls"]}
            rounds += 1
        elif message["role"] == "tool":
            if not turns or turns[-1][0]["role"] != "user":
                turns.append(({"role": "user", "content": ""}, []))
            call = calls.get(message.get("tool_call_id", ""), {"name": "a tool", "arguments": {}})
            turns[-1][1].append(_fact(call, message["content"]))
            used.add(call["name"])
        else:
            turns.append((message, []))
            if message["role"] == "user":
                used, rounds = set(), 0
    chat = [_with_facts(message, facts) for message, facts in turns]
    offered = [tool for tool in tools or () if tool["function"]["name"] not in used]
    if must_call:
        offered = offered or list(tools or ())
    if must_call or (offered and rounds < MAX_ROUNDS):
        instructions = _INSTRUCTIONS.format(tools=to_json(offered))
    elif used:
        instructions = _TRUST_RESULTS
    else:
        return chat
    system = chat.pop(0)["content"] if chat and chat[0]["role"] == "system" else "You are a helpful assistant."
    return [{"role": "system", "content": f"{system} {instructions}"}, *chat]


def _fact(call: Mapping[str, Any], result: str) -> str:
    arguments = call["arguments"]
    if isinstance(arguments, Mapping):
        arguments = ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items())
    return f"{call['name']}({arguments}) returned: {result}"


def _with_facts(message: Message, facts: list[str]) -> Message:
    paragraphs = [message["content"], "\n".join(facts), "Based on these results, complete the request."]
    return {**message, "content": "\n\n".join(filter(None, paragraphs))} if facts else message
