"""The three ways to shorten a prompt. Each gives its longest form within a limit, or else its shortest."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from kvgate.engine.text.template import ChatError
from kvgate.engine.text.template_inputs import Message
from kvgate.gateway.prompts.parts import bare, media_in
from kvgate.policies.contract.model import PromptStrategy

Tokens = Sequence[int]

_MEDIA_CHARS = 4000  # the text that weighs about as much as an image; it only steers the search
_FRAME_CHARS = 20  # about what a template adds to a message; it only steers the search
_INTERPOLATED_TRIES = 4


def truncate_tokens(tokens: Tokens, bos_token: int | None, strategy: PromptStrategy, max_tokens: int) -> Tokens:
    """A raw prompt keeps at least its leading BOS and its last token. It has no turns to drop."""
    lead = int(tokens[0] == bos_token)
    kept = max(max_tokens, lead + 1)
    if strategy is PromptStrategy.DROP_OLDEST_TURNS or kept >= len(tokens):
        return tokens
    head = max(kept // 2, lead) if strategy is PromptStrategy.TRUNCATE_MIDDLE else lead
    return [*tokens[:head], *tokens[head - kept :]]


def truncate_chat(
    messages: Sequence[Message],
    tokens: Tokens,
    encode: Callable[[Sequence[Message]], Tokens],
    strategy: PromptStrategy,
    max_tokens: int,
) -> Tokens:
    """`tokens` is the whole chat, which is over the limit. System messages, the last turn and tool pairs stay whole."""
    history = _History(messages, tokens, encode)
    if strategy is PromptStrategy.TRUNCATE_MIDDLE:
        return history.both_ends(max_tokens)
    if strategy is PromptStrategy.DROP_OLDEST_TURNS:
        return history.without(0, history.earliest_start(0, history.turns, max_tokens))
    try:
        return history.tail(history.boundaries, max_tokens)
    except ChatError:  # the template wants the user to speak first
        return history.tail(history.turns, max_tokens)


class _History:
    """A chat from which one run of messages can be removed. A position is the gap before the message of that index."""

    def __init__(self, messages: Sequence[Message], tokens: Tokens, encode: Callable[[Sequence[Message]], Tokens]):
        self._messages = messages
        self._encode = encode
        self._forms = {(0, 0): tokens}
        self._chars_before = list(accumulate(map(_removable_chars, messages), initial=0))

        users = [i for i, message in enumerate(messages) if message["role"] == "user"]
        boundaries = _boundaries(messages)
        # Where each turn starts. A greeting before the first user message is of that turn, unless it is the last.
        self.turns = [0, *(i for i in users[1:] or users if i > 0 and i in boundaries)]
        self.boundaries = [
            0,
            *sorted(i for i in boundaries if 0 < i <= self.turns[-1] and messages[i]["role"] != "system"),
        ]

    def without(self, start: int, end: int) -> Tokens:
        key = (start, end) if self._chars_before[start] < self._chars_before[end] else (0, 0)
        if key not in self._forms:
            kept = [*self._messages[:start], *self._system_between(start, end), *self._messages[end:]]
            self._forms[key] = self._encode(kept)
        return self._forms[key]

    def earliest_start(self, head_end: int, starts: Sequence[int], max_tokens: int) -> int:
        """Where the longest tail begins that fits behind the messages before `head_end`."""
        options = [start for start in reversed(starts) if start >= head_end]
        sizes = [-self._chars_before[start] for start in options]
        return options[_last_fitting(sizes, lambda i: len(self.without(head_end, options[i])), max_tokens)]

    def both_ends(self, max_tokens: int) -> Tokens:
        """The opening gets half of the room, or its first turn if that is more, and what the tail leaves over."""
        last = self.turns[-1]
        head_end = self._latest_end(last, (len(self.without(0, last)) + max_tokens) // 2)
        if head_end == 0 and last > 0 and len(self.without(self.turns[1], last)) <= max_tokens:
            head_end = self.turns[1]
        tail_start = self.earliest_start(head_end, self.turns, max_tokens)
        return self.without(self._latest_end(tail_start, max_tokens), tail_start)

    def tail(self, starts: Sequence[int], max_tokens: int) -> Tokens:
        """The whole messages that fit, behind as much of the end of an older one as does."""
        start = self.earliest_start(0, starts, max_tokens)
        whole_messages = self.without(0, start)
        if start == 0 or len(whole_messages) >= max_tokens:
            return whole_messages
        older = starts[starts.index(start) - 1]
        while self._messages[older]["role"] == "system" and older < start:
            older += 1
        message = self._messages[older]
        if older == start or message["role"] == "tool" or message.get("tool_calls") or media_in([message]):
            return whole_messages
        before, text, after = self._system_between(0, older), message["content"], self._messages[older + 1 :]
        forms = {len(text): self.without(0, older), 0: whole_messages}

        def ending(chars: int) -> Tokens:
            if chars not in forms:
                forms[chars] = self._encode([*before, {**bare(message), "content": text[-chars:]}, *after])
            return forms[chars]

        return ending(_last_fitting(range(len(text) + 1), lambda chars: len(ending(chars)), max_tokens))

    def _latest_end(self, tail_start: int, max_tokens: int) -> int:
        options = [end for end in self.turns if end <= tail_start]
        sizes = [self._chars_before[end] for end in options]
        return options[_last_fitting(sizes, lambda i: len(self.without(options[i], tail_start)), max_tokens)]

    def _system_between(self, start: int, end: int) -> list[Message]:
        return [message for message in self._messages[start:end] if message["role"] == "system"]


def _removable_chars(message: Message) -> int:
    if message["role"] == "system":
        return 0
    text_chars = len(message["content"]) + len(str(message.get("tool_calls", "")))
    return _FRAME_CHARS + text_chars + _MEDIA_CHARS * len(media_in([message]))


def _boundaries(messages: Sequence[Message]) -> set[int]:
    """The positions that part no tool call from its result."""
    caller: dict[str | None, int] = {}
    last_result: dict[int, int] = {}  # by the index of the message that called
    for index, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            caller[call["id"]] = index
        if message["role"] == "tool":
            last_result[caller.get(message.get("tool_call_id"), index - 1)] = index
    boundaries, bound_until = set(), -1
    for index, message in enumerate(messages):
        if index > bound_until and message["role"] != "tool":
            boundaries.add(index)
        bound_until = max(bound_until, last_result.get(index, -1))
    return boundaries


def _last_fitting(sizes: Sequence[int], count_tokens: Callable[[int], int], max_tokens: int) -> int:
    """The index of the largest form within the limit, or 0. `sizes` are the forms' rising lengths in characters.

    Each count tokenizes a form, so the search interpolates, which mostly takes a handful of counts. If that fails,
    every other step bisects, which bounds them by a logarithm.
    """
    low, high = 0, len(sizes) - 1
    low_tokens = count_tokens(low)
    if low_tokens > max_tokens:
        return low
    high_tokens = count_tokens(high)
    if high_tokens <= max_tokens:
        return high
    tries = 0
    while high - low > 1 and low_tokens < max_tokens:
        tries += 1
        if tries > _INTERPOLATED_TRIES and tries % 2:
            middle = (low + high) // 2
        else:
            share = (max_tokens + 0.5 - low_tokens) / (high_tokens - low_tokens)
            middle = bisect_right(sizes, sizes[low] + share * (sizes[high] - sizes[low])) - 1
            middle = min(max(middle, low + 1), high - 1)
        if (middle_tokens := count_tokens(middle)) <= max_tokens:
            low, low_tokens = middle, middle_tokens
        else:
            high, high_tokens = middle, middle_tokens
    return low
