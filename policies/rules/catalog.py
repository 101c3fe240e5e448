"""Name resolution: the class, backend and adapter that a request's names select, and which a tenant may use."""

from collections.abc import Sequence
from dataclasses import replace

from kvgate.policies.contract.model import Contract, Task, TrafficClass, UpstreamKind
from kvgate.policies.decisions import Reason, RefusedError, listed, quoted, rule_of
from kvgate.policies.request import AdmissionParams, Caller

_WORK = {Task.GENERATE: "text generation", Task.EMBED: "embeddings", Task.RERANK: "reranking"}
_TAKE_ANY_MODEL = (UpstreamKind.LLAMA_CPP, UpstreamKind.SGLANG)  # they run their own, whichever a request names


class Catalog:
    """An index of the names of a contract's classes, backends, models and adapters."""

    def __init__(self, contract: Contract) -> None:
        self._classes = contract.traffic_classes
        self._backends = tuple(contract.backends)
        self._specs = specs = contract.backends
        self._backends_for = {task: _backends_for(task, contract) for task in Task}
        embedders = [upstream for name in self._backends_for[Task.EMBED] if (upstream := specs[name].upstream)]
        self._has_several_embedders = len({each.model for each in embedders}) > 1
        self._embeds_for_any_model = all(each.kind in _TAKE_ANY_MODEL for each in embedders)
        self._refuses_unknown_models = any(spec.model_names or spec.adapters for spec in contract.backends.values())
        # A name can have several backends, since two may run the same model.
        self._backends_named: dict[str, list[str]] = {}
        self._backends_with: dict[str, list[str]] = {}  # by adapter
        # Those that generate come first, since a client with no model set takes the first that is listed.
        for spec in sorted(specs.values(), key=lambda spec: spec.task is not Task.GENERATE):
            for name in (spec.model, *spec.model_names, spec.name):
                self._backends_named.setdefault(name, []).append(spec.name)
            for name in spec.adapters:
                self._backends_with.setdefault(name, []).append(spec.name)
        if contract.model_class is not None:
            self._backends_named.setdefault(contract.model_class, [self._backends[0]])
        self._backends_named |= self._backends_with

    def models(self, caller: Caller) -> list[str]:
        """The names that this caller may send as `model`, the model's own id first."""
        names = [name for name, backends in self._backends_named.items() if any(may_use(caller, b) for b in backends)]
        names = [name for name in names if name not in self._backends_with or _may_use_adapter(caller, name)]
        names += [c.name for c in self.classes(caller) if c.backend is None or may_use(caller, c.backend)]
        return list(dict.fromkeys(names))

    def knows(self, model: str | None) -> bool:
        """Whether the contract has this name for `model`, whoever may use it."""
        return model in self._backends_named or model in self._classes

    def adapter(self, model: str | None) -> str | None:
        return model if model in self._backends_with else None

    def can_serve(self, backend: str, params: AdmissionParams) -> bool:
        """Whether it can stand in for the backend that `model` names. It cannot for an adapter that it lacks."""
        model = params.model
        if backend not in self._backends_for[params.task]:
            return False
        if model in self._backends_with:
            return backend in self._backends_with[model]
        if params.task is not Task.EMBED or model not in self._backends_named:
            return True
        return any(self.are_interchangeable(backend, named, Task.EMBED) for named in self._backends_named[model])

    def are_interchangeable(self, backend: str, other: str, task: Task) -> bool:
        """Any model that is there to write or rank can do so for another, but the vectors of two do not compare."""
        first, second = self._specs[backend], self._specs[other]
        return first.model == second.model or (first.task is task and task is not Task.EMBED)

    def classes(self, caller: Caller) -> Sequence[TrafficClass]:
        """The classes that the caller may use, in its own order, else the file's."""
        if caller.terms.classes is None:
            return list(self._classes.values())
        return [self._classes[name] for name in caller.terms.classes]

    def stated_class(self, caller: Caller, params: AdmissionParams) -> TrafficClass | None:
        if params.traffic_class is not None:
            name, param = params.traffic_class, "task_type"
        elif params.model is not None and params.model in self._classes:
            name, param = params.model, "model"
        else:
            return None
        if name not in self._classes:
            message = f"No class under `traffic_classes` is named {quoted(name)}. {self._class_advice(caller)}"
            raise RefusedError(Reason.UNKNOWN_CLASS, message, rule="traffic_classes", param=param)
        if caller.terms.classes is not None and name not in caller.terms.classes:
            rule = rule_of(caller.terms, "classes")
            message = f"Tenant {quoted(caller.tenant)} may not use class {name} ({rule}). {self._class_advice(caller)}"
            raise RefusedError(Reason.CLASS_NOT_ALLOWED, message, rule=rule, param=param)
        return self._classes[name]

    def stated_backend(self, caller: Caller, params: AdmissionParams) -> str:
        """The backend for a class that has none of its own. The tenant may still be barred from it."""
        model, task = params.model, params.task
        if not (backends := self._backends_for[task]):
            raise _nothing_for(task)
        if model in self._backends_named:
            if not (backends := [name for name in self._backends_named[model] if name in backends]):
                raise self._for_other_work(caller, model, task)
            if model in self._backends_with and not _may_use_adapter(caller, model):
                rule = rule_of(caller.terms, "adapters")
                fact = f"Tenant {quoted(caller.tenant)} may not use adapter {model} ({rule})"
                raise self._model_refusal(caller, Reason.MODEL_NOT_ALLOWED, rule, fact)
        elif model not in self._classes:
            is_in_doubt = task is Task.EMBED and self._has_several_embedders
            # Another model's vectors would pass for those asked for, and spoil the caller's index.
            minds_the_model = is_in_doubt or (task is Task.EMBED and not self._embeds_for_any_model)
            if model and (self._refuses_unknown_models or minds_the_model):
                fact = f"The model {quoted(model)} does not exist under `backends`"
                if task is not Task.GENERATE:
                    fact += f", where it needs an `upstream` with `task: {task}`"
                raise self._model_refusal(caller, Reason.UNKNOWN_MODEL, "backends", fact)
            if is_in_doubt:
                raise self._model_refusal(caller, Reason.INVALID_REQUEST, "backends", "Several models embed here")
        for backend in backends:
            if may_use(caller, backend):
                return backend
        return backends[0]

    def primary_backend(
        self, caller: Caller, params: AdmissionParams, traffic_class: TrafficClass | None, stated_backend: str
    ) -> str:
        """The class's own backend, else the stated one. Raises RefusedError."""
        backend = (traffic_class and traffic_class.backend) or stated_backend
        if not may_use(caller, backend):
            raise self.barred(caller, backend)
        if traffic_class and not self.can_serve(backend, params):
            if backend not in self._backends_for[params.task]:
                lack = f"is not for {_WORK[params.task]}"
            else:
                lack = f"does not have {'adapter' if self.adapter(params.model) else 'model'} {params.model}"
            rule = f"traffic_classes.{traffic_class.name}.backend"
            fact = f"Class {traffic_class.name} runs on backend {backend} ({rule}), which {lack}"
            message = f"{fact}. Use another class or another `model`."
            raise RefusedError(Reason.INVALID_REQUEST, message, rule=rule, param="model")
        return backend

    def named_backend(self, caller: Caller, params: AdmissionParams) -> str:
        """The backend that a request names, whatever its size and its task. Raises RefusedError."""
        stated = self.stated_class(caller, params)
        named = self._backends_named.get(params.model or "") or self._backends_for[Task.GENERATE] or self._backends
        params = replace(params, task=self._specs[(stated and stated.backend) or named[0]].task)
        return self.primary_backend(caller, params, stated, self.stated_backend(caller, params))

    def barred(self, caller: Caller, backend: str) -> RefusedError:
        rule = rule_of(caller.terms, "backends")
        fact = f"The request would run on backend {backend}, which tenant {quoted(caller.tenant)} may not use ({rule})"
        return self._model_refusal(caller, Reason.MODEL_NOT_ALLOWED, rule, fact)

    def _for_other_work(self, caller: Caller, model: str, task: Task) -> RefusedError:
        names = [self._specs[name].model for name in self._backends_for[task] if may_use(caller, name)]
        advice = (
            f"Send as `model` one of: {listed(list(dict.fromkeys(names)))}" if names else "Ask the operator for one"
        )
        message = f"The model {quoted(model)} is not for {_WORK[task]}. {advice}."
        return RefusedError(Reason.INVALID_REQUEST, message, rule="backends", param="model")

    def _class_advice(self, caller: Caller) -> str:
        return f"Use one of: {listed([c.name for c in self.classes(caller)])}."

    def _model_refusal(self, caller: Caller, reason: Reason, rule: str, fact: str) -> RefusedError:
        message = f"{fact}. Send as `model` one of: {listed(self.models(caller))}."
        return RefusedError(reason, message, rule=rule, param="model")


def _backends_for(task: Task, contract: Contract) -> list[str]:
    """With none of that task, the upstreams that generate, since one server may well do both."""
    specs = contract.backends.values()
    own = [spec.name for spec in specs if spec.task is task]
    return own or [spec.name for spec in specs if spec.upstream and spec.task is Task.GENERATE]


def _nothing_for(task: Task) -> RefusedError:
    engine = "" if task is Task.GENERATE else ", since the embedded engine only generates text"
    message = f"No backend here is for {_WORK[task]}. The contract needs an `upstream` with `task: {task}`{engine}."
    return RefusedError(Reason.INVALID_REQUEST, message, rule="backends", param="model")


def may_use(caller: Caller, backend: str) -> bool:
    return caller.terms.backends is None or backend in caller.terms.backends


def _may_use_adapter(caller: Caller, adapter: str) -> bool:
    return caller.terms.adapters is None or adapter in caller.terms.adapters
