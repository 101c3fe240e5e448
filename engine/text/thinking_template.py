"""Thinking in a chat template: the model's tags, the variables that switch it, and where a prompt leaves off."""

from functools import cached_property

from kvgate.engine.text.template import ChatTemplate
from kvgate.engine.text.template_inputs import EFFORT, NO_THINKING, THINKING
from kvgate.engine.thinking import Part, ThinkingState, ThinkingTags

_KNOWN_TAGS = (
    ThinkingTags("<think>", "</think>"),  # Qwen, DeepSeek, GLM and most others
    ThinkingTags("[THINK]", "[/THINK]"),  # Mistral
    ThinkingTags("<seed:think>", "</seed:think>"),
)


class ThinkingTemplate:
    """A chat template, probed for thinking. Only a model whose template spells one of the tags is taken to think."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.tags = next((tags for tags in _KNOWN_TAGS if any(tag in template.source for tag in tags)), None)

    def heeds(self, effort: str) -> bool:
        """Whether the template takes the effort itself, or has a switch that this effort moves."""
        usual, on, off = self._probes
        return self._template.takes(EFFORT, effort) or on != (off if effort == "none" else usual)

    def state_after(self, prompt_end: str, prefill: str) -> ThinkingState:
        """Where a reply starts. Tags count only in its own turn, so one in an earlier message changes nothing."""
        tags = self.tags
        assert tags is not None
        if prefill.strip():
            state = ThinkingState(tags).read(prefill.lstrip())[0]
            if state.part is Part.GAP:
                return state
            return ThinkingState(tags, Part.THINKING if state.part is Part.THINKING else Part.ANSWER)
        words = prompt_end.rstrip()
        if words.endswith(tags.closing):
            return ThinkingState(tags, Part.GAP).read(prompt_end[len(words) :])[0]
        return ThinkingState(tags, Part.THINKING if words.endswith(tags.opening) else Part.START)

    @cached_property
    def _probes(self) -> list[str | None]:
        return [self._template.probe(variables) for variables in ({}, THINKING, NO_THINKING)]
