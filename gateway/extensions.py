"""Request fields that kvgate does not act on itself, and that only an upstream may know.

Most are settings that a backend can do without, so one that it does not know is left out and named. A feature changes
what the reply is. It is refused wherever the caller would expect it to work and kvgate cannot deliver it.
"""

from collections.abc import Mapping
from typing import Any

from kvgate.gateway.fields import NeutralValues, check_neutral, invalid, is_neutral
from kvgate.gateway.generation import GenerateRequest

# Each with the values that ask for nothing.
FEATURES: NeutralValues = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "stop_regex": ("", []),
    "suffix": ("",),
    "use_beam_search": (False,),
    "web_search_options": (),
}

# Servers' own names for a constraint, each with its kind in `structured_outputs`. The `guided_` ones were vLLM's.
CONSTRAINT_FIELDS = {
    "json_schema": "json",
    "regex": "regex",
    "grammar": "grammar",
    "ebnf": "grammar",
    **{f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")},
}


def asking(extensions: Mapping[str, Any]) -> dict[str, Any]:
    """Without the features whose values ask for nothing."""
    return {name: v for name, v in extensions.items() if not (name in FEATURES and is_neutral(v, FEATURES[name]))}


def check_for_engine(request: GenerateRequest) -> None:
    """Raises RefusedError for a feature that an embedded engine lacks."""
    check_neutral(request.extensions, FEATURES)
    if request.stop and request.structure and not (request.tools and request.tools.is_forced):
        raise invalid("stop", f"cannot be combined with `{request.structure.param}`, whose reply it could cut short")
    if request.structure or (request.tools and request.tools.needs_grammar):
        cause = f"`{request.structure.param}`" if request.structure else "forced, strict or single tool calls"
        for name, value in (("stop_token_ids", request.stop_tokens), ("ignore_eos", request.ignore_eos)):
            if value:
                raise invalid(name, f"cannot be combined with {cause}, whose grammar says where the reply ends")
