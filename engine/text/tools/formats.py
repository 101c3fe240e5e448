"""The ways in which models write a call."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class CallFormat:
    name: str
    tag: str  # before the JSON object
    end_tag: str
    arguments_key: str
    follows_text: bool  # else a reply is a call from its start, or not at all
    writes_several: bool

    @property
    def opening(self) -> str:
        return self.tag or "{"

    def head(self, tool: str) -> str:
        """A call up to its arguments, as the model's template writes it."""
        return f'{self.tag}\n{{"name": "{tool}", "{self.arguments_key}": '.lstrip()

    @property
    def tail(self) -> str:
        return f"}}\n{self.end_tag}".rstrip()


HERMES = CallFormat("hermes", "<tool_call>", "</tool_call>", "arguments", follows_text=True, writes_several=True)
# Its <|python_tag|> is a special token, so it never reaches the text.
LLAMA3 = CallFormat("llama3", "", "", "parameters", follows_text=False, writes_several=False)
# For a model that was taught neither. Allowed several calls, it repeats its first until max_tokens.
PROMPTED = replace(HERMES, name="prompted", writes_several=False)
FORMATS = {style.name: style for style in (HERMES, LLAMA3, PROMPTED)}
