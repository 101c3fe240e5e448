"""What a caller may tell a chat template, beside the messages and tools."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from kvgate.gateway.fields import invalid
from kvgate.policies.contract.guarded_fields import GUARDED_FIELDS

MAX_TEMPLATE_VARIABLE_BYTES = 256 << 10  # of them all, as JSON

# Models differ in their levels, so any word is passed on. A template may print it.
ReasoningEffort = Annotated[
    str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,32}\Z", description="a word such as `none`, `low`, `medium` or `high`")
]

# Servers merge `chat_template_kwargs` into the arguments of the call that renders the chat. These names would replace
# the template, the prompt that was counted or the helpers that the template calls, or would pad or cut the result.
_RESERVED = frozenset(
    (
        *("conversation", "add_generation_prompt", "continue_final_message"),
        *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length", "add_special_tokens"),
        *("return_tensors", "return_dict", "return_assistant_tokens_mask", "self"),
        *("raise_exception", "strftime_now", "namespace", "range"),
    )
)


def is_reserved(name: str) -> bool:
    """Names such as `bos_token` stand for the model's special tokens. As a variable, `documents` is counted."""
    return name in _RESERVED or (name in GUARDED_FIELDS and name != "documents") or name.endswith("_token")


def template_variables(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `chat_template_kwargs` that a caller may set. Raises RefusedError."""
    variables = {name: value for name, value in stated.items() if not is_reserved(name)}
    if variables and (size := len(json.dumps(variables, ensure_ascii=False).encode())) > MAX_TEMPLATE_VARIABLE_BYTES:
        raise invalid(
            "chat_template_kwargs", f"must be at most {MAX_TEMPLATE_VARIABLE_BYTES} bytes of JSON, not {size}"
        )
    return variables
