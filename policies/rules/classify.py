"""Request classification: chooses the class and backend, applies the guards, and lists the backend candidates."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace

from kvgate.policies.contract.model import BATCH_LANE, Contract, Mode, QueuePolicy, Task, TrafficClass
from kvgate.policies.decisions import Decision, Reason, RefusedError, Ruling, quoted, rule_of
from kvgate.policies.request import (
    AdmissionParams,
    BackendCandidate,
    BackendLimits,
    Caller,
    ClassifiedRequest,
    Prompt,
    TextOnlyError,
)
from kvgate.policies.rules.catalog import Catalog, may_use
from kvgate.policies.rules.fitting import Fitter, max_tokens_lowered
from kvgate.policies.rules.session_key import session_key

# Another backend may have a larger window or pool. The tenant's limits count, since one is a share of the pool.
_TOO_LARGE_HERE = (Reason.EXCEEDS_MODEL_CONTEXT, Reason.EXCEEDS_KV_CAPACITY, Reason.EXCEEDS_TENANT_LIMIT)
_TOO_LARGE = (*_TOO_LARGE_HERE, Reason.PROMPT_EXCEEDS_CLASS_BUDGET, Reason.OUTPUT_EXCEEDS_CLASS_BUDGET)
_ROUTING = (QueuePolicy.ROUTE, QueuePolicy.DELAY_OR_ROUTE)


class Rules:
    """A contract's rules that do not depend on load. Threads may share one."""

    def __init__(self, contract: Contract) -> None:
        self.catalog = Catalog(contract)
        self._guards = contract.guards
        self._backends = contract.backends
        self._usable: dict[Hashable, list[TrafficClass]] = {}  # by all that they depend on, which the contract bounds
        classes = contract.traffic_classes
        bare = {
            name: replace(each, backend=None, require_structured_output=False) if self._generates(each) else each
            for name, each in classes.items()
        }
        self._for_lane = None if bare == classes else Rules(replace(contract, traffic_classes=bare))

    def class_by_size(self, caller: Caller, params: AdmissionParams, prompt_tokens: int) -> TrafficClass:
        """The class of a request that names none. Raises RefusedError."""
        backend = self.catalog.stated_backend(caller, params)
        return self._choose_class(caller, params, backend, lambda _backend, _limit: prompt_tokens)

    def first_reading(self, caller: Caller, params: AdmissionParams) -> tuple[str, int]:
        """For which backend `classify` first reads a live request's prompt, and the limit. Raises RefusedError."""
        stated, backend = self.catalog.stated_class(caller, params), self.catalog.stated_backend(caller, params)
        first = stated or self._usable_classes(caller, params, backend)[0]
        return self.catalog.primary_backend(caller, params, first, backend), first.max_prompt_tokens

    def classify(
        self,
        caller: Caller,
        params: AdmissionParams,
        prompt: Prompt | tuple[Prompt, ...],
        limits: Mapping[str, BackendLimits],
    ) -> ClassifiedRequest:
        """Raises RefusedError."""
        stated = self.catalog.stated_class(caller, params)
        backend = self.catalog.stated_backend(caller, params)
        if params.batch and self._for_lane and self._could_send(caller, params, backend):
            return self._for_lane.classify(caller, params, prompt, limits)
        prompts = prompt if isinstance(prompt, tuple) else (prompt,)
        fitter = Fitter(caller.terms, prompts, params.n, self._backends, limits, params.max_tokens_is_ceiling)
        own = stated or self._choose_class(caller, params, backend, fitter.prompt_tokens)
        is_observed = own.mode is Mode.OBSERVE and not params.batch
        try:
            enforced = (self._classify_stated if stated else self._classify_as)(own, caller, params, backend, fitter)
        except RefusedError as error:
            if not (is_observed and error.ruling.reason in _TOO_LARGE):
                raise
            unchanged = self._unchanged(own, caller, params, backend, fitter)
            # Its quotas are asked for no more than its class would have given it.
            capped = replace(unchanged[0], max_tokens=min(unchanged[0].max_tokens, own.max_output_tokens))
            return replace(_classified(caller, params, own, capped), unchanged=unchanged, would=(error.ruling,))
        if not (is_observed or enforced.is_observed):
            return enforced
        own = own if is_observed else enforced.traffic_class
        unchanged = self._unchanged(own, caller, params, backend, fitter)
        return replace(enforced, traffic_class=own, unchanged=unchanged, class_if_enforced=enforced.traffic_class)

    def _unchanged(
        self, traffic_class: TrafficClass, caller: Caller, params: AdmissionParams, stated_backend: str, fitter: Fitter
    ) -> tuple[BackendCandidate, ...]:
        """Where an observed request may run. Only media or an outage takes it from its own backend."""
        backend = self.catalog.primary_backend(caller, params, traffic_class, stated_backend)
        candidates, errors = [], []
        for name in dict.fromkeys(self._backends_of(traffic_class, caller, params, backend)):
            try:
                candidate = fitter.unchanged(name, params.max_tokens)
            except RefusedError as error:
                if name == backend and not isinstance(error, TextOnlyError):
                    raise
                errors.append(error)
            else:
                candidates.append(replace(candidate, adapter=self.catalog.adapter(params.model)))
        if not candidates:
            raise errors[-1]
        if candidates[0].backend != backend:
            candidates[0] = _routed_for(errors[0], traffic_class, backend, candidates[0])
        return tuple(candidates)

    def _classify_stated(
        self, stated: TrafficClass, caller: Caller, params: AdmissionParams, backend: str, fitter: Fitter
    ) -> ClassifiedRequest:
        """A prompt that is too long for the class moves the request to another, if the guard allows."""
        try:
            return self._classify_as(stated, caller, params, backend, fitter)
        except RefusedError as error:
            too_long = error.ruling.reason is Reason.PROMPT_EXCEEDS_CLASS_BUDGET
            if not too_long or self._guards.reject_if_prompt_exceeds_class_budget:
                raise
        chosen = self._choose_class(caller, params, backend, fitter.prompt_tokens)
        message = (
            f"Class {stated.name} takes prompts of up to {stated.max_prompt_tokens} tokens, and this one has "
            f"{fitter.prompt_tokens(stated.backend or backend)}, so it was moved to class {chosen.name}."
        )
        rule = "guards.reject_if_prompt_exceeds_class_budget"
        move = Ruling(Decision.ACCEPT, Reason.PROMPT_EXCEEDS_CLASS_BUDGET, rule, message)
        return self._classify_as(chosen, caller, params, backend, fitter, (move,))

    def _could_send(self, caller: Caller, params: AdmissionParams, backend: str) -> bool:
        """A batch line takes only sizes from its class, but must not reach what none of its tenant's classes allows."""
        if params.task is not Task.GENERATE:
            return False  # it is classified as a live request is, so that its vectors are those of the same model
        reaching = (each for each in self.catalog.classes(caller) if each.backend in (None, backend))
        return may_use(caller, backend) and any(self._suits(each, params, backend) for each in reaching)

    def _choose_class(
        self, caller: Caller, params: AdmissionParams, backend: str, prompt_tokens: Callable[[str, int], int]
    ) -> TrafficClass:
        """The first that fits; else the largest that may cut the prompt; else the largest, which will refuse it."""
        usable = self._usable_classes(caller, params, backend)
        too_small = []
        for each in usable:
            for reader in self._backends_of(each, caller, params, backend):
                try:
                    if prompt_tokens(reader, each.max_prompt_tokens) <= each.max_prompt_tokens:
                        return each
                except TextOnlyError:
                    continue
                too_small.append(each)
                break
        usable, generates = too_small or usable, params.task is Task.GENERATE
        return max(usable, key=lambda each: (generates and each.prompt_strategy is not None, each.max_prompt_tokens))

    def _usable_classes(self, caller: Caller, params: AdmissionParams, backend: str) -> list[TrafficClass]:
        model = params.model if self.catalog.knows(params.model) else None
        key = caller.terms.classes, caller.terms.backends, backend, params.task, params.structured, model
        if usable := self._usable.get(key):
            return usable
        allowed = self.catalog.classes(caller)
        if not allowed:
            rule = rule_of(caller.terms, "classes")
            message = f"Tenant {quoted(caller.tenant)} may use no class ({rule}). Ask the operator for access."
            raise RefusedError(Reason.CLASS_NOT_ALLOWED, message, rule=rule)
        usable = [each for each in allowed if may_use(caller, each.backend or backend)]
        if not usable:
            raise self.catalog.barred(caller, allowed[0].backend or backend)
        generates = params.task is Task.GENERATE
        usable = [each for each in usable if not generates or self._generates(each)] or usable
        usable = [each for each in usable if self._suits(each, params, backend)] or usable
        if not generates:  # classes that were written for pooling shut out those that it could share with chats
            usable = [each for each in usable if not self._generates(each)] or usable
        self._usable[key] = usable
        return usable

    def _generates(self, traffic_class: TrafficClass) -> bool:
        return traffic_class.backend is None or self._backends[traffic_class.backend].task is Task.GENERATE

    def _backends_of(
        self, traffic_class: TrafficClass, caller: Caller, params: AdmissionParams, stated_backend: str
    ) -> Iterator[str]:
        """Its own, and then those that it may route this request to."""
        yield (backend := traffic_class.backend or stated_backend)
        for target in () if params.batch else _targets(traffic_class):
            if target != BATCH_LANE and may_use(caller, target) and self._can_stand_in(target, backend, params):
                yield target

    def _suits(self, traffic_class: TrafficClass, params: AdmissionParams, backend: str) -> bool:
        has_format = params.structured or not traffic_class.require_structured_output
        return has_format and self.catalog.can_serve(traffic_class.backend or backend, params)

    def _classify_as(
        self,
        traffic_class: TrafficClass,
        caller: Caller,
        params: AdmissionParams,
        stated_backend: str,
        fitter: Fitter,
        earlier: tuple[Ruling, ...] = (),
    ) -> ClassifiedRequest:
        backend = self.catalog.primary_backend(caller, params, traffic_class, stated_backend)
        if traffic_class.require_structured_output and not params.structured:
            raise _lacks_format(traffic_class)
        max_tokens = None if params.max_tokens is None else min(params.max_tokens, traffic_class.max_output_tokens)

        misfit: RefusedError | None = None
        passed_over: list[RefusedError] = []
        candidates: list[BackendCandidate | None] = []
        try:
            candidates.append(fitter.fit(traffic_class, backend, max_tokens))
        except RefusedError as error:
            if error.ruling.reason not in _TOO_LARGE_HERE and not isinstance(error, TextOnlyError):
                raise
            misfit = error
        # After the prompt guard, which may yet move the request to a class with another output limit.
        earlier += self._guard_output(traffic_class, params.max_tokens)
        for target in () if params.batch else _targets(traffic_class):
            if target == BATCH_LANE:
                candidates.append(None)
            elif target != backend and may_use(caller, target) and self._can_stand_in(target, backend, params):
                try:
                    candidates.append(fitter.fit(traffic_class, target, max_tokens))
                except RefusedError as error:
                    passed_over.append(error)
        if earlier:
            candidates = [each and replace(each, rulings=earlier + each.rulings) for each in candidates]
        if adapter := self.catalog.adapter(params.model):
            candidates = [each and replace(each, adapter=adapter) for each in candidates]

        primary = next(filter(None, candidates), None)
        if primary is None:
            assert misfit is not None
            # If a target could have read the media, its refusal is the one to act on.
            raise next((each for each in (misfit, *passed_over) if not isinstance(each, TextOnlyError)), misfit)
        routes = tuple([each for each in candidates if each is not primary])
        if misfit is not None:
            primary = _routed_for(misfit, traffic_class, backend, primary)
        return _classified(caller, params, traffic_class, primary, routes)

    def _can_stand_in(self, target: str, backend: str, params: AdmissionParams) -> bool:
        return self.catalog.can_serve(target, params) and self.catalog.are_interchangeable(target, backend, params.task)

    def _guard_output(self, traffic_class: TrafficClass, max_tokens: int | None) -> tuple[Ruling, ...]:
        limit = traffic_class.max_output_tokens
        if max_tokens is None or max_tokens <= limit:
            return ()
        reason, rule = Reason.OUTPUT_EXCEEDS_CLASS_BUDGET, f"traffic_classes.{traffic_class.name}.max_output_tokens"
        fact = f"Class {traffic_class.name} gives replies of up to {limit} tokens ({rule})"
        if self._guards.reject_if_output_exceeds_class_budget:
            message = f"{fact}, and max_tokens is {max_tokens}. Lower it, or use a class with a larger limit."
            raise RefusedError(reason, message, rule=rule, param="max_tokens")
        return (max_tokens_lowered(fact, reason, rule, max_tokens, limit),)


def _classified(
    caller: Caller,
    params: AdmissionParams,
    traffic_class: TrafficClass,
    primary: BackendCandidate,
    routes: tuple[BackendCandidate | None, ...] = (),
) -> ClassifiedRequest:
    priority = traffic_class.priority if params.priority is None else max(traffic_class.priority, params.priority)
    session = session_key(caller.tenant, params)
    is_named = bool(session and params.session)
    deadline_ms = None if params.batch else params.deadline_ms
    return ClassifiedRequest(
        caller, traffic_class, priority, deadline_ms, primary, routes, session, params.batch, is_named
    )


def _routed_for(
    misfit: RefusedError, traffic_class: TrafficClass, backend: str, target: BackendCandidate
) -> BackendCandidate:
    """The target, with the ruling that says why the request cannot run on its own backend."""
    rule, why = f"traffic_classes.{traffic_class.name}.route_to", misfit.ruling
    fact = f"The request can never fit backend {backend} ({why.rule})"
    if isinstance(misfit, TextOnlyError):
        fact = f"Backend {backend} reads only text"
    route = Ruling(Decision.ROUTE, why.reason, rule, f"{fact}, so it was routed to {target.backend}.")
    return replace(target, rulings=(*target.rulings, route))


def _lacks_format(traffic_class: TrafficClass) -> RefusedError:
    rule = f"traffic_classes.{traffic_class.name}.require_structured_output"
    message = (
        f"Class {traffic_class.name} requires structured output ({rule}). Send a `response_format` of type "
        "json_schema or json_object, or `structured_outputs`, or force a tool with `tool_choice`."
    )
    return RefusedError(Reason.INVALID_REQUEST, message, rule=rule, param="response_format")


def _targets(traffic_class: TrafficClass) -> tuple[str, ...]:
    return traffic_class.route_to if traffic_class.queue_policy in _ROUTING else ()
