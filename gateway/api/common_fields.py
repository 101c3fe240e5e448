"""The fields that the body of every generating API has, and the part of a `GenerateRequest` that they make."""

from collections.abc import Mapping
from typing import Any

from kvgate.gateway.api.overrides import Deadline, PriorityName, Salt
from kvgate.gateway.extensions import CONSTRAINT_FIELDS, asking
from kvgate.gateway.fields import Name, check_request_id
from kvgate.gateway.generation import GenerateRequest, PromptInput, Structure, offered_tools
from kvgate.gateway.sampling import SamplingFields
from kvgate.policies.contract.model import Priority
from kvgate.policies.request import AdmissionParams


class CommonFields(SamplingFields):
    """The model, the sampling, and kvgate's own fields."""

    model: Name = ""
    stream: bool = False
    prompt_cache_key: Salt = ""
    cache_salt: Salt = ""
    tenant_id: Name = ""
    task_type: Name = ""
    priority: PriorityName = ""
    deadline_ms: Deadline | None = None
    request_id: str = ""

    def request(
        self,
        prompts: tuple[PromptInput, ...],
        structure: Structure | None,
        extensions: Mapping[str, Any],
        *,
        max_tokens: int | None,
        max_tokens_is_ceiling: bool = False,
        n: int = 1,
        logprobs: int | None = None,
        **fields: Any,
    ) -> GenerateRequest:
        """`fields` are those of the request that only some APIs set. Raises RefusedError."""
        tools = offered_tools(prompts[0])
        if extensions:
            extensions = {name: value for name, value in asking(extensions).items() if name not in CONSTRAINT_FIELDS}
        return GenerateRequest(
            params=AdmissionParams(
                model=self.model or None,
                traffic_class=self.task_type or None,
                priority=Priority[self.priority.upper()] if self.priority else None,
                max_tokens=max_tokens,
                max_tokens_is_ceiling=max_tokens_is_ceiling,
                deadline_ms=self.deadline_ms,
                session=self.prompt_cache_key or None,
                n=n,
                structured=structure is not None or (tools is not None and tools.is_forced),
            ),
            tenant_id=self.tenant_id or None,
            request_id=check_request_id(self.request_id, "request_id") if self.request_id else None,
            prompts=prompts,
            sampling=self.sampling(logprobs),
            stated_sampling=self.stated_sampling(),
            is_seeded=self.seed is not None,
            stop=self.stop_strings(),
            stop_tokens=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt or None,
            stream=self.stream,
            extensions=extensions,
            structure=structure,
            tools=tools,
            **fields,
        )
