"""The suggested classes: their names, order, size limits and priorities.

A request that names no class gets the first that its prompt fits. So the clusters come first, from the shortest to a
class that reaches the window, and a class that callers name follows them, where it takes no other request.

If the operator's classes decide who may use what, or where a request runs, new boundaries would change those rules.
They then all stay, in their order, and their limits only grow.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from kvgate.lab.suggest.clusters import clusters_of
from kvgate.lab.suggest.rewrite import Commented, plain
from kvgate.lab.suggest.rounding import round_tokens
from kvgate.lab.suggest.survey import ClassChoice, RequestSizes, Survey
from kvgate.policies.contract.diagnostics import quote
from kvgate.policies.contract.model import Contract, Task
from kvgate.policies.contract.schema import contract_schema
from kvgate.policies.rules.catalog import Catalog

Spec = dict[str, Any]  # a class as it is written

MAX_NAMED_CLASSES = 64  # that the traffic names and the contract lacks

_NAMES = {1: ["standard"], 2: ["short", "long"], 3: ["short", "medium", "long"]}
_LAST_NAME = "longest"
_CLUSTER_HEADROOM = 1.25  # a longer prompt only moves to the next class
_HEADROOM = 2  # where a longer prompt would be rejected, or a longer reply cut
_FEW_REQUESTS = 100  # these show too little of the tail, so the headroom is doubled
_LEAST_PROMPT_LIMIT, _LEAST_OUTPUT_LIMIT = 128, 1024
_TAIL_SHARE = 0.01  # of the last cluster, which is left to the class after it
_NOT_INHERITED = ("max_prompt_tokens", "max_output_tokens", "priority", "p95_ttft_ms", "p95_tpot_ms", "expected")


@dataclass(slots=True)
class ClassPlan:
    """Classes with no new budgets yet."""

    specs: dict[str, Commented] = field(default_factory=dict)
    needing_budgets: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def plan_classes(
    contract: Contract,
    written: Mapping[str, Spec],
    survey: Survey,
    rooms: Mapping[str, int],
    longest_pooled: Mapping[tuple[str, str], int],
) -> ClassPlan:
    """`rooms` is the most tokens of a request, by backend. `longest_pooled` is by class and backend."""
    return _Planner(contract, written, survey, rooms).plan(longest_pooled)


class _Planner:
    def __init__(self, contract: Contract, written: Mapping[str, Spec], survey: Survey, rooms: Mapping[str, int]):
        self._contract, self._survey, self._rooms, self._total = contract, survey, rooms, survey.total
        self._written = {name: {k: v for k, v in spec.items() if k != "mode"} for name, spec in written.items()}
        self._generating = [name for name, spec in written.items() if spec.get("backend") in (None, *rooms)]
        self._catalog, self._plan = Catalog(contract), ClassPlan()

    def plan(self, longest_pooled: Mapping[tuple[str, str], int]) -> ClassPlan:
        named = [choice.name for choice in self._survey.sizes if choice.is_named]
        if self._classes_carry_rules():
            self._plan.notes.append("the contract's classes carry its access or routing rules, so they are all kept")
            for name in self._generating:
                self._keep(name, is_by_size=True)
            self._reach_the_window(self._written[max(self._generating, key=self._prompt_limit)], RequestSizes())
        elif self._generating:
            self._cluster(taken=named)
        for name in self._written:
            if name not in self._generating:
                self._keep_pooling(name, max([0, *(n for (of, _), n in longest_pooled.items() if of == name)]))
            elif name in named and name not in self._plan.specs:
                self._keep(name, is_by_size=False)
        self._add_pooling(longest_pooled)
        self._add_unknown([name for name in named if name not in self._written])
        if len(self._generating) > 1 and (gone := [name for name in self._generating if name not in self._plan.specs]):
            self._plan.notes.append(f"no request names these classes, so they are left out: {', '.join(gone)}")
        return self._plan

    def _classes_carry_rules(self) -> bool:
        contract = self._contract
        classes = [contract.traffic_classes[name] for name in self._generating]
        terms = [*contract.plans.values(), *(tenant.terms for tenant in contract.tenants.values())]
        return bool(classes) and (
            any(set(each.classes or ()) & set(self._generating) for each in terms)
            or any(each.require_structured_output for each in classes)
            or len({(each.backend, each.route_to) for each in classes}) > 1
        )

    def _cluster(self, taken: list[str]) -> None:
        by_length = defaultdict[int, RequestSizes](RequestSizes)
        for choice, of_choice in self._survey.sizes.items():
            for length, sizes in () if choice.is_named else of_choice.items():
                by_length[length].add(sizes)
        clusters = clusters_of({length: sizes.requests for length, sizes in by_length.items()})
        below, parent = 0, self._written[self._generating[0]]
        for index, lengths in enumerate(clusters):
            parent, is_last = self._parent(lengths[len(lengths) // 2]), index == len(clusters) - 1
            if is_last:
                lengths = _without_tail(lengths, by_length)
            limit = round_tokens(_CLUSTER_HEADROOM * by_length[lengths[-1]].longest_prompt)
            if is_last or clusters[index + 1][0] > 2 * _LEAST_PROMPT_LIMIT:
                limit = max(limit, _LEAST_PROMPT_LIMIT)
            if not is_last and limit >= clusters[index + 1][0]:
                limit = lengths[-1]
            room = self._room(parent)
            is_widest = 2 * limit > room
            sizes = RequestSizes.of(by_length[at] for at in by_length if below < at and (at <= limit or is_widest))
            comment = f"its longest prompt had {sizes.longest_prompt:,}; longer ones go to the next class"
            limits = self._widest(room, sizes) if is_widest else self._limits(Commented(limit, comment), room, sizes)
            priority = Commented("normal", "the default")
            if index == 0 and not is_last:
                priority = Commented("high", "the shortest prompts go first, and cost the others little")
            name = self._free_name(_NAMES[len(clusters)][index], taken)
            self._add(name, _share(sizes, self._total), limits | {"priority": priority}, parent)
            if is_widest:
                return
            below = limit
        rest = RequestSizes.of(sizes for length, sizes in by_length.items() if length > below)
        self._reach_the_window(self._parent(self._room(parent)), rest, taken, is_alone=not clusters)

    def _parent(self, prompt_tokens: int) -> Spec:
        """The operator's class for prompts of this length, whose other settings go on applying to them."""
        specs = [self._written[name] for name in self._generating]
        fitting = (spec for spec in specs if prompt_tokens <= spec["max_prompt_tokens"])
        return next(fitting, max(specs, key=lambda spec: spec["max_prompt_tokens"]))

    def _reach_the_window(
        self, parent: Spec, sizes: RequestSizes, taken: list[str] | None = None, *, is_alone: bool = False
    ) -> None:
        limits = self._widest(self._room(parent), sizes)
        if any(self._prompt_limit(name) >= plain(limits["max_prompt_tokens"]) for name in self._plan.specs):
            return
        priority = Commented("low", "a rare, very long prompt must not hold up the others")
        if is_alone:
            priority = Commented("normal", "the default")
        about = _share(sizes, self._total) if sizes.requests else "for requests that no class above takes"
        name = self._free_name(_NAMES[1][0] if is_alone else _LAST_NAME, taken or [])
        self._add(name, about, limits | {"priority": priority}, parent)

    def _keep(self, name: str, *, is_by_size: bool) -> None:
        spec = self._written.get(name, {})
        choices = [ClassChoice(name, is_named=True), *[ClassChoice(name, is_named=False)] * is_by_size]
        sizes = RequestSizes.of(each for choice in choices for each in self._survey.sizes.get(choice, {}).values())
        if not sizes.requests:
            self._plan.specs[name] = Commented(spec, "unchanged, since the traffic has no request of it")
            return
        room, headroom = self._room(spec), _headroom(sizes)
        limit = max(round_tokens(headroom * sizes.longest_prompt), _LEAST_PROMPT_LIMIT)
        prompt = Commented(limit, f"at least {headroom} times its longest prompt, of {sizes.longest_prompt:,}")
        if is_by_size and sizes.longest_prompt <= spec["max_prompt_tokens"]:
            prompt = Commented(spec["max_prompt_tokens"], f"unchanged; its longest prompt had {sizes.longest_prompt:,}")
        limits = self._limits(prompt, room, sizes)
        if plain(limits["max_prompt_tokens"]) > plain((widest := self._widest(room, sizes))["max_prompt_tokens"]):
            limits = widest
        priority = Commented(spec.get("priority", "normal"), "unchanged" if "priority" in spec else "the default")
        about = _share(sizes, self._total) + ("" if is_by_size else ", which name it")
        self._add(name, about, limits | {"priority": priority}, spec)

    def _keep_pooling(self, name: str, longest: int) -> None:
        spec = dict(self._written[name])
        if longest > spec["max_prompt_tokens"]:
            comment = f"at least {_HEADROOM} times its largest request, of {longest:,}"
            spec["max_prompt_tokens"] = Commented(round_tokens(_HEADROOM * longest), comment)
        self._plan.specs[name] = Commented(spec, "kept, since embeddings and rerank are not simulated")

    def _add_pooling(self, longest_pooled: Mapping[tuple[str, str], int]) -> None:
        """Requests to embed or rank that shared the chats' classes must not be held to budgets made for chats."""
        contract = self._contract
        for backend, spec in contract.backends.items():
            longest = max([0, *(tokens for (_, on), tokens in longest_pooled.items() if on == backend)])
            if not longest or any(
                contract.traffic_classes[n].backend == backend for n in self._written.keys() - self._generating
            ):
                continue
            if spec.task is Task.GENERATE or self._classes_carry_rules():
                self._plan.notes.append(f"embeddings and rerank on backend {backend} get budgets made for generation")
                continue
            limit = Commented(round_tokens(_HEADROOM**3 * longest), f"its largest request had {longest:,} in all")
            own = {"max_prompt_tokens": limit, "max_output_tokens": Commented(1, "it generates nothing")}
            about = "no budgets, since embeddings and rerank are not simulated"
            self._plan.specs[self._free_name(f"{spec.task}-inputs", [])] = Commented(own | {"backend": backend}, about)

    def _add_unknown(self, names: list[str]) -> None:
        pattern = contract_schema()["properties"]["traffic_classes"]["propertyNames"]["pattern"]
        usable = [name for name in names if re.fullmatch(pattern, name) and not self._catalog.knows(name)]
        for name in usable[:MAX_NAMED_CLASSES]:
            self._keep(name, is_by_size=False)
        if left := [name for name in names if name not in self._plan.specs]:
            self._plan.notes.append(
                f"{len(left):,} classes that the traffic names, such as {quote(left[0])}, are left out: a new class "
                f"needs a valid name that no model has, and at most {MAX_NAMED_CLASSES} are added"
            )

    def _add(self, name: str, about: str, own: Spec, parent: Spec) -> None:
        inherited = {key: value for key, value in parent.items() if key not in _NOT_INHERITED}
        if parent is not self._written.get(name):  # a share of the pool may be too small for the new limits
            inherited.pop("max_kv_percent", None)
        least = inherited.get("reduce", {}).get("output", {}).get("min_tokens", 0)
        if least > plain(own["max_output_tokens"]):
            own["max_output_tokens"] = Commented(least, "its `reduce.output.min_tokens`")
        expected = parent.get("expected") if parent is self._written.get(name) else None
        if expected and all(expected[key] <= plain(own[f"max_{key}"]) for key in ("prompt_tokens", "output_tokens")):
            inherited["expected"] = expected
        self._plan.specs[name] = Commented(own | inherited, about)
        self._plan.needing_budgets.append(name)

    def _limits(self, prompt: Commented, room: int, sizes: RequestSizes) -> Spec:
        return {"max_prompt_tokens": prompt, "max_output_tokens": self._output_limit(room - prompt.value, room, sizes)}

    def _widest(self, room: int, sizes: RequestSizes) -> Spec:
        """Prompt and reply share the window, and the reply gets the lesser part unless replies were long."""
        longest, stated = self._total.longest_reply, self._total.most_max_tokens
        wanted = min(max(round_tokens(_HEADROOM * longest), stated), room // 4)
        replies = max(room // 8, wanted, min(round_tokens(_CLUSTER_HEADROOM * longest), room // 2))
        output = self._output_limit(min(replies, room - sizes.longest_prompt), room, sizes)
        if (prompt := room - output.value) >= max(sizes.longest_prompt, 1):
            limit = Commented(prompt, f"with the reply, the window of {room:,}")
        else:
            limit = Commented(max(sizes.longest_prompt, 1), "its longest prompt, which left less room for a reply")
        return {"max_prompt_tokens": limit, "max_output_tokens": output}

    def _output_limit(self, left: int, room: int, sizes: RequestSizes) -> Commented:
        """Replies of any class show how long those of this one may be."""
        longest, headroom = self._total.longest_reply, _headroom(self._total)
        stated = min(sizes.most_max_tokens, room - 1)
        wanted = Commented(
            round_tokens(headroom * longest), f"at least {headroom} times the longest reply, of {longest:,}"
        )
        if wanted.value < _LEAST_OUTPUT_LIMIT:
            wanted = Commented(_LEAST_OUTPUT_LIMIT, f"a floor, for safety; the longest reply had {longest:,}")
        by_callers = Commented(stated, "the largest max_tokens that its callers sent")
        if stated > wanted.value:
            wanted = by_callers
        if wanted.value <= left:
            return wanted
        if stated > left and self._contract.guards.reject_if_output_exceeds_class_budget:
            return by_callers
        if sizes.longest_reply > left:
            return Commented(sizes.longest_reply, "its longest reply, which followed a shorter prompt")
        return Commented(max(left, 1), f"what the window of {room:,} leaves; the longest reply had {longest:,}")

    def _room(self, spec: Spec) -> int:
        return self._rooms[spec["backend"]] if "backend" in spec else max(self._rooms.values())

    def _prompt_limit(self, name: str) -> int:
        limit: int = plain(self._plan.specs[name])["max_prompt_tokens"]
        return limit

    def _free_name(self, name: str, taken: list[str]) -> str:
        """A request's `model` may name a class, so no class can have the name of a model."""
        kept = [*taken, *self._plan.specs, *(each for each in self._written if each not in self._generating)]
        for each in _spellings(name):
            if each not in kept and (each in self._written or not self._catalog.knows(each)):
                return each
        raise AssertionError


def _spellings(name: str) -> Iterator[str]:
    yield from (name, f"{name}-prompts")
    yield from (f"{name}-prompts-{number}" for number in range(2, 1 << 16))


def _without_tail(lengths: list[int], by_length: Mapping[int, RequestSizes]) -> list[int]:
    """A budget must allow for the longest prompt of its class, so a few outliers would loosen it for all."""
    counted = list(accumulate(by_length[length].requests for length in lengths))
    return lengths[: 1 + next(at for at, count in enumerate(counted) if count >= (1 - _TAIL_SHARE) * counted[-1])]


def _headroom(sizes: RequestSizes) -> int:
    return _HEADROOM * (1 if sizes.requests >= _FEW_REQUESTS else 2)


def _share(sizes: RequestSizes, total: RequestSizes) -> str:
    return f"{sizes.requests:,} of the {total.requests:,} requests"
