"""Size limits, and the fitting of a request to those of one backend.

A request that is too large has its prompt cut or its max_tokens lowered, if its class allows that, and is refused
otherwise. One with several sequences has each prompt fitted as if it were alone, then all of them together, and all its
replies get the same max_tokens. The inputs of a pooling request are never cut.

Some APIs and servers take max_tokens for a ceiling, so their clients send a large one blindly. A ceiling is lowered
whatever the class allows, and a prompt is kept whole for as long as it leaves room for the class's shortest reply.

A long prompt takes time to count. So its length may stay an estimate, but only where no ruling can depend on it: the
prompt is known to be within every limit with all of its reply, and no quota will hold tokens for it.
"""

import sys
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Literal

from msgspec import field

from kvgate.policies.contract.model import BackendSpec, Task, Terms, TrafficClass, UpstreamKind
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Decision, PromptExcess, Reason, Reduction, RefusedError, Ruling, rule_of
from kvgate.policies.request import (
    BackendCandidate,
    BackendLimits,
    ClassifiedRequest,
    Prompt,
    TokenizedInputs,
    TokenizedPrompt,
)

MAX_OBSERVED_REPLY_TOKENS = 1 << 20  # for a caller who states no max_tokens
_LOADING_RETRY_S = 5.0
_TOKENS_OF = attrgetter("tokens")


class SizeLimit(DataStruct, frozen=True):
    """A limit on the tokens of a request, with its rule in the contract and the words that state it."""

    tokens: int
    reason: Reason
    rule: str
    statement: str  # opens a sentence, and the number of tokens completes it
    counts: Literal["longest", "blocks", "all"] = "longest"  # of a request with several sequences

    def need(self, candidate: BackendCandidate, max_tokens: int, limits: BackendLimits) -> int:
        """How much of it the candidate would take with replies that long."""
        if self.counts == "longest" or not candidate.prompts:
            return len(candidate.prompt.tokens) + max_tokens
        if self.counts == "blocks":
            return limits.blocks_of(candidate, max_tokens) * limits.block_tokens
        return candidate.prompt_tokens + candidate.sequences * max_tokens

    def refusal(self, fact: str, param: str | None = None, excess: PromptExcess | None = None) -> RefusedError:
        return RefusedError(self.reason, f"{self}, and {fact}.", rule=self.rule, param=param, excess=excess)

    def __str__(self) -> str:
        return f"{self.statement} {self.tokens} tokens ({self.rule})"


def prompt_limits(traffic_class: TrafficClass, terms: Terms) -> list[SizeLimit]:
    name = traffic_class.name
    rule = f"traffic_classes.{name}.max_prompt_tokens"
    statement = f"Class {name} takes prompts of up to"
    size_limits = [SizeLimit(traffic_class.max_prompt_tokens, Reason.PROMPT_EXCEEDS_CLASS_BUDGET, rule, statement)]
    if (tokens := terms.quotas.max_prompt_tokens) is not None:
        rule = rule_of(terms, "quotas.max_prompt_tokens")
        size_limits.append(SizeLimit(tokens, Reason.EXCEEDS_TENANT_LIMIT, rule, "The tenant may send prompts of up to"))
    return size_limits


def total_limits(traffic_class: TrafficClass, terms: Terms, server: str, limits: BackendLimits) -> list[SizeLimit]:
    """The limits on prompt plus output, the most basic first. `server` is the backend's contract path."""

    def share(percent: float | None) -> int:
        return limits.blocks_within(percent) * limits.block_tokens

    quotas = terms.quotas
    # Client libraries recognize an overflow by the wording of the first.
    window, pool = "This model's maximum context length is", "The whole KV pool holds"
    size_limits = [
        SizeLimit(limits.context_tokens, Reason.EXCEEDS_MODEL_CONTEXT, f"{server}.model", window),
        SizeLimit(share(None), Reason.EXCEEDS_KV_CAPACITY, f"{server}.kv_cache.tokens", pool, "blocks"),
    ]
    if (percent := traffic_class.max_kv_percent) is not None:
        rule = f"traffic_classes.{traffic_class.name}.max_kv_percent"
        statement = f"The class's {percent:g}% of the KV pool holds"
        size_limits.append(SizeLimit(share(percent), Reason.EXCEEDS_KV_CAPACITY, rule, statement, "blocks"))
    if (percent := quotas.max_kv_percent) is not None:
        rule = rule_of(terms, "quotas.max_kv_percent")
        statement = f"The tenant's {percent:g}% of the KV pool holds"
        size_limits.append(SizeLimit(share(percent), Reason.EXCEEDS_TENANT_LIMIT, rule, statement, "blocks"))
    for period, tokens in (("minute", quotas.tokens_per_minute), ("day", quotas.tokens_per_day)):
        if tokens is not None:
            rule = rule_of(terms, f"quotas.tokens_per_{period}")
            statement = f"The tenant's whole allowance for a {period} is"
            size_limits.append(SizeLimit(tokens, Reason.EXCEEDS_TENANT_LIMIT, rule, statement, "all"))
    return size_limits


def max_tokens_lowered(fact: str, reason: Reason, rule: str, before: int, after: int) -> Ruling:
    message = f"{fact}, so max_tokens was lowered from {before} to {after}."
    return Ruling(Decision.REDUCE, reason, rule, message, reduction=Reduction("max_tokens", before, after))


def fitted_to_day(classified: ClassifiedRequest, error: RefusedError) -> ClassifiedRequest:
    """The request with its ceiling lowered to what is left of the daily quota that refused it. Or raises the error.

    A minute's quota is waited for instead, since a reply that is cut short is worse than one that is a little late.
    """
    left, rule = error.ruling.tokens_left, error.ruling.rule

    def lowered(candidate: BackendCandidate) -> BackendCandidate | None:
        if left is None or rule is None:
            return None
        if candidate.most_tokens <= left:
            return candidate
        room = (left - candidate.prompt_tokens) // candidate.sequences
        if candidate.shortest_reply is None or room < candidate.shortest_reply:
            return None
        fact = f"The tenant has {left} tokens left today ({rule}), and the prompt has {candidate.prompt_tokens}"
        ruling = max_tokens_lowered(fact, Reason.QUOTA_EXCEEDED, rule, candidate.max_tokens, room)
        return replace(candidate, max_tokens=room, rulings=(*candidate.rulings, ruling))

    if (primary := lowered(classified.primary)) is None:
        raise error
    routes = [(route, route and lowered(route)) for route in classified.routes]
    return replace(classified, primary=primary, routes=tuple(new for old, new in routes if new or not old))


class Fitter(DataStruct):
    """The fitting of one request, whose prompts it counts at most once for each backend."""

    terms: Terms
    prompts: Sequence[Prompt]
    n: int
    specs: Mapping[str, BackendSpec]
    limits: Mapping[str, BackendLimits]
    max_tokens_is_ceiling: bool = False  # on every backend
    _encoded: dict[tuple[int, str], TokenizedPrompt] = field(default_factory=dict)  # by prompt index and backend

    def prompt_tokens(self, backend: str, limit: int | None = None) -> int:
        """The length of the longest prompt, before any cut. It may be an estimate on the same side of `limit`."""
        return max([len(self._encode(index, backend, limit).tokens) for index in range(len(self.prompts))])

    def fit(self, traffic_class: TrafficClass, backend: str, max_tokens: int | None) -> BackendCandidate:
        """`max_tokens` is already within the class's limit. Raises RefusedError."""
        if len(self.prompts) == self.n == 1:
            return self._fit_prompt(0, traffic_class, backend, max_tokens)
        alone = [self._fit_prompt(index, traffic_class, backend, max_tokens) for index in range(len(self.prompts))]
        prompts = tuple(candidate.prompt for candidate in alone)
        wanted, sequences = max_tokens or traffic_class.max_output_tokens, self.n * len(prompts)
        longest, rulings = max(prompts, key=lambda prompt: len(prompt.tokens)), _deepest_cut(alone)
        candidate = BackendCandidate(backend, longest, wanted, prompts=prompts, sequences=sequences)

        limits = self.limits[backend]
        size_limits = total_limits(traffic_class, self.terms, self.specs[backend].path, limits)
        if any(limit.need(candidate, wanted, limits) > limit.tokens for limit in size_limits):
            prompts = tuple(prompt.lowered_to(0) for prompt in prompts)
            candidate = replace(candidate, prompt=longest.lowered_to(0), prompts=prompts)
        rooms = {limit: _room_under(limit, candidate, limits) for limit in size_limits}
        tightest = min(rooms, key=rooms.__getitem__)
        if (room := rooms[tightest]) < _shortest_reply(traffic_class, max_tokens, self._is_ceiling(backend)):
            raise _sequences_refusal(tightest, candidate, max_tokens, room, limits)
        if max_tokens is not None and room < max_tokens:
            fact = f"{tightest}, and the request has {sequences} sequences"
            rulings += (max_tokens_lowered(fact, tightest.reason, _output_rule(traffic_class, tightest), wanted, room),)
        return replace(candidate, max_tokens=room, rulings=rulings, shortest_reply=alone[0].shortest_reply)

    def unchanged(self, backend: str, max_tokens: int | None) -> BackendCandidate:
        """The request under none of the contract's limits. Raises RefusedError.

        An engine's reply ends where its window or its pool does. An upstream is left to judge for itself, since our
        count may be off.
        """
        if not self.specs[backend].upstream:
            limitless = TrafficClass("", sys.maxsize, max_tokens or MAX_OBSERVED_REPLY_TOKENS)
            return replace(self, terms=Terms(), max_tokens_is_ceiling=True).fit(limitless, backend, max_tokens)
        prompts = tuple(self._encode(index, backend, sys.maxsize) for index in range(len(self.prompts)))
        longest, sequences = max(prompts, key=lambda prompt: len(prompt.tokens)), self.n * len(prompts)
        if isinstance(longest, TokenizedInputs):
            return BackendCandidate(backend, longest, 1, generates=False)
        room = max(self.limits[backend].context_tokens - len(longest.tokens), 1)
        tokens = min(room, max_tokens or MAX_OBSERVED_REPLY_TOKENS)
        return BackendCandidate(backend, longest, tokens, prompts=prompts if sequences > 1 else (), sequences=sequences)

    def _is_ceiling(self, backend: str) -> bool:
        """llama-server takes any max_tokens, and ends the reply where its window does."""
        upstream = self.specs[backend].upstream
        return self.max_tokens_is_ceiling or (upstream is not None and upstream.kind is UpstreamKind.LLAMA_CPP)

    def _limits_of(self, backend: str) -> BackendLimits:
        if backend not in self.limits:
            message = f"Backend {backend} has not started yet. Retry in {_LOADING_RETRY_S:g} s."
            rule = f"backends.{backend}"
            raise RefusedError(Reason.BACKEND_UNAVAILABLE, message, rule=rule, retry_after_s=_LOADING_RETRY_S)
        return self.limits[backend]

    def _encode(self, index: int, backend: str, limit: int | None = None) -> TokenizedPrompt:
        if (known := self._encoded.get((index, backend))) is None or known.is_estimate:
            self._limits_of(backend)
            quotas = self.terms.quotas
            holds_tokens = (quotas.tokens_per_minute, quotas.tokens_per_day, quotas.cost_per_month) != (None,) * 3
            must_count = holds_tokens or self.n * len(self.prompts) > 1
            known = self._encoded[index, backend] = self.prompts[index].encode(backend, None if must_count else limit)
        return known

    def _fit_inputs(self, inputs: TokenizedInputs, traffic_class: TrafficClass, backend: str) -> BackendCandidate:
        """A limit on prompts applies to each input, unless it is that of a class which was written for pooling."""
        total, longest, param = len(inputs.tokens), max(inputs.lengths), inputs.param
        window, *on_total = total_limits(traffic_class, self.terms, self.specs[backend].path, self.limits[backend])
        of_class, *on_each = prompt_limits(traffic_class, self.terms)
        is_for_pooling = traffic_class.backend and self.specs[backend].task is not Task.GENERATE
        (on_total if is_for_pooling else on_each).insert(0, of_class)
        for limit in on_each if inputs.may_be_cut else (window, *on_each):
            if longest > limit.tokens:
                name = f"{param}[{inputs.lengths.index(longest)}]"
                raise limit.refusal(f"`{name}` has {longest}. {_shorten(longest - limit.tokens)}", name)
        for limit in on_total:
            if total > limit.tokens:
                raise limit.refusal(f"`{param}` has {total} in all. Send less in each request", param)
        return BackendCandidate(backend, inputs, 1, generates=False)

    def _fit_prompt(
        self, index: int, traffic_class: TrafficClass, backend: str, max_tokens: int | None
    ) -> BackendCandidate:
        limits = self._limits_of(backend)
        on_prompt = prompt_limits(traffic_class, self.terms)
        on_total = total_limits(traffic_class, self.terms, self.specs[backend].path, limits)
        tightest = min(on_total, key=_TOKENS_OF)
        reply_tokens = max_tokens or traffic_class.max_output_tokens
        untouched = min(tightest.tokens - reply_tokens, *map(_TOKENS_OF, on_prompt))
        if isinstance(prompt := self._encode(index, backend, untouched), TokenizedInputs):
            return self._fit_inputs(prompt, traffic_class, backend)
        if len(prompt.tokens) > untouched:
            prompt = self._encode(index, backend)
        rulings: list[Ruling] = []

        strategy, before = traffic_class.prompt_strategy, len(prompt.tokens)
        is_ceiling = self._is_ceiling(backend)
        if strategy and (cut := _cut_needed(traffic_class, before, max_tokens, is_ceiling, on_prompt, tightest)):
            cause, target = cut
            shorter = self.prompts[index].shorten(backend, strategy, target)
            if (after := len(shorter.tokens)) < before:
                message = f"{cause}, so the prompt was cut from {before} to {after} tokens by {strategy}."
                rule, reduction = _reduce_rule(traffic_class, "prompt"), Reduction("prompt_tokens", before, after)
                rulings.append(Ruling(Decision.REDUCE, cause.reason, rule, message, reduction=reduction))
                prompt = shorter
        prompt_tokens = len(prompt.tokens) - prompt.guessed_tokens
        for limit in on_prompt:
            if prompt_tokens > limit.tokens:
                raise _prompt_refusal(limit, prompt_tokens, traffic_class)

        room = min(tightest.tokens - prompt_tokens, reply_tokens)
        if room < (shortest := _shortest_reply(traffic_class, max_tokens, is_ceiling)):
            raise _total_refusal(on_total, tightest, prompt_tokens, shortest if is_ceiling else max_tokens)
        if max_tokens is not None and room < max_tokens:
            fact, rule = f"{tightest}, and the prompt has {prompt_tokens}", _output_rule(traffic_class, tightest)
            rulings.append(max_tokens_lowered(fact, tightest.reason, rule, max_tokens, room))
        if prompt.guessed_tokens:
            # Admission needs the request to be within its limits. The server itself ends a reply at its window.
            window, *shares = on_total
            most = min(
                window.tokens - 1, *(each.tokens - room for each in shares), *(each.tokens for each in on_prompt)
            )
            prompt = prompt.lowered_to(most)
        return BackendCandidate(backend, prompt, room, tuple(rulings), shortest_reply=shortest if is_ceiling else None)


def _cut_needed(
    traffic_class: TrafficClass,
    tokens: int,
    max_tokens: int | None,
    is_ceiling: bool,
    on_prompt: list[SizeLimit],
    total: SizeLimit,
) -> tuple[SizeLimit, int] | None:
    """The limit that a prompt of this many tokens must be cut for, and the length to cut it to."""
    cause = min(on_prompt, key=_TOKENS_OF)
    shortest = _shortest_reply(traffic_class, max_tokens, is_ceiling)
    # A reply that may be shortened too takes no more than half of the room.
    reply_tokens = max(shortest, min(max_tokens or traffic_class.max_output_tokens, total.tokens // 2))
    target, needed = cause.tokens, shortest if is_ceiling or max_tokens is None else reply_tokens
    if tokens <= target and tokens + needed <= total.tokens:
        return None
    if 0 < total.tokens - reply_tokens < target:
        cause, target = total, total.tokens - reply_tokens
    return (cause, target) if tokens > target else None


def _reduce_rule(traffic_class: TrafficClass, key: str) -> str:
    return f"traffic_classes.{traffic_class.name}.reduce.{key}"


def _output_rule(traffic_class: TrafficClass, limit: SizeLimit) -> str:
    """The rule behind a max_tokens that was lowered for this limit. A ceiling needs no leave from its class."""
    return limit.rule if traffic_class.min_output_tokens is None else _reduce_rule(traffic_class, "output")


def _shortest_reply(traffic_class: TrafficClass, max_tokens: int | None, is_ceiling: bool) -> int:
    """The least room for a reply with which a request is still served."""
    if max_tokens is None:
        return 1
    return min(max_tokens, traffic_class.min_output_tokens or (1 if is_ceiling else max_tokens))


def _shorten(tokens: int) -> str:
    return f"Shorten it by {tokens} token{'s' * (tokens != 1)}"


def _prompt_refusal(limit: SizeLimit, prompt_tokens: int, traffic_class: TrafficClass) -> RefusedError:
    despite = f" even after {traffic_class.prompt_strategy}" if traffic_class.prompt_strategy else ""
    or_else = ", or use a class with a larger limit" if limit.reason is Reason.PROMPT_EXCEEDS_CLASS_BUDGET else ""
    advice = _shorten(prompt_tokens - limit.tokens) + or_else
    excess = PromptExcess(prompt_tokens, limit.tokens)
    return limit.refusal(f"this prompt has {prompt_tokens}{despite}. {advice}", excess=excess)


def _total_refusal(
    size_limits: list[SizeLimit], tightest: SizeLimit, prompt_tokens: int, max_tokens: int | None
) -> RefusedError:
    """Names the most basic limit that is broken, and advises by the tightest, so that one change is enough."""
    needed = prompt_tokens + (max_tokens or 1)
    broken = next(limit for limit in size_limits if needed > limit.tokens)
    room = tightest.tokens - prompt_tokens
    also = "" if tightest.tokens == broken.tokens else f" {tightest}."
    advice = f"Shorten the prompt by {needed - tightest.tokens} tokens"
    if room >= 1:
        advice += f", or lower max_tokens to {room}"
    need = f"{needed}: {prompt_tokens} for the prompt and {max_tokens or 'at least 1'} for the reply"
    excess = PromptExcess(prompt_tokens, max(tightest.tokens - (max_tokens or 1), 0))
    return broken.refusal(f"this request needs {need}.{also} {advice}", "max_tokens" if room >= 1 else None, excess)


def _deepest_cut(candidates: Sequence[BackendCandidate]) -> tuple[Ruling, ...]:
    """The ruling on the longest prompt that was cut speaks for all."""
    rulings = [ruling for candidate in candidates for ruling in candidate.rulings]
    cuts = {r.reduction.before: r for r in rulings if r.reduction and r.reduction.field == "prompt_tokens"}
    return (cuts[max(cuts)],) if cuts else ()


def _room_under(limit: SizeLimit, candidate: BackendCandidate, limits: BackendLimits) -> int:
    """The longest replies that fit, up to the candidate's own."""
    lengths = range(1, candidate.max_tokens + 1)
    return bisect(lengths, limit.tokens, key=lambda tokens: limit.need(candidate, tokens, limits))


def _sequences_refusal(
    limit: SizeLimit, candidate: BackendCandidate, max_tokens: int | None, room: int, limits: BackendLimits
) -> RefusedError:
    remedies = ["lower n"] * (candidate.n > 1) + ["send fewer prompts"] * (len(candidate.prompts) > 1)
    remedies += [f"lower max_tokens to {room}"] * (room >= 1)
    needed, advice = limit.need(candidate, max_tokens or 1, limits), ", or ".join(remedies).capitalize()
    parts = f"{candidate.prompt_tokens} prompt tokens and {candidate.sequences} replies of {max_tokens or 'at least 1'}"
    return limit.refusal(f"this request needs {needed}: {parts}. {advice}", "n" if candidate.n > 1 else "prompt")
