"""What a chat template is given. This needs no Jinja, which the light install lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = Mapping[str, Any]  # `role`, `content` as one string, and any of `name`, `tool_calls`, `tool_call_id`
Definitions = Sequence[Mapping[str, Any]]  # of tools

EFFORT = "reasoning_effort"
THINKING = {"enable_thinking": True, "thinking": True}  # the template variables of Qwen and of DeepSeek
NO_THINKING = dict.fromkeys(THINKING, False)


@dataclass(frozen=True, slots=True)
class TemplateOptions:
    """What the template is told beside the messages and tools."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    is_prefilled: bool = False  # the last message is the start of the assistant's reply


PLAIN = TemplateOptions()
