"""The differences between kinds of server: what each takes, what it would drop without a word, and what it lacks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvgate.gateway.generation import Chat, GenerateRequest, PromptInput, Structure
from kvgate.policies.contract.guarded_fields import GUARDED_FIELDS
from kvgate.policies.contract.model import UpstreamKind, UpstreamSpec

_GBNF = re.compile(r"^\s*root\s*::=", re.MULTILINE)
# They pass only as an API has read them: checked, counted and escaped.
_TRANSLATED = frozenset({"chat_template_kwargs", "min_tokens"})
# A proxy such as LiteLLM merges a forwarded `extra_body` into the request.
NOT_IN_EXTRA_BODY = frozenset({*GUARDED_FIELDS, *_TRANSLATED, "extra_body", "suffix"})


@dataclass(frozen=True, slots=True)
class Dialect:
    """The traits of one kind of server."""

    health_path: str  # one that starts with a slash is beside /v1, and any other is under it
    priorities: tuple[int | str, ...] = ()  # for high, normal, low and the batch lane
    takes_salt: bool = False
    counts_as_it_goes: bool = False  # it can put the usage so far in every chunk
    abort_s: float = 0.0  # how long it may go on with a request whose connection has closed
    seeds: int = 2**64  # how many it has
    hangs_up: bool = False  # after each stream, unannounced, so a request sent at once on that connection is lost
    is_hosted: bool = False  # it may charge for a request, and its capacity is its owner's concern
    is_llama_cpp: bool = False  # it has its own words for schemas, named tools and the repetition penalty
    is_kvgate: bool = False  # it turns thinking off by itself, and names what it leaves out
    gbnf_field: str | None = None  # where it takes a grammar, in GBNF alone, if it has no `structured_outputs`
    constraints: tuple[str, ...] = ("json", "regex", "choice", "grammar")  # the kinds that it enforces
    takes_bookkeeping: bool = False  # it is a hosted API, or may have one behind it
    takes_developer: bool = True  # it makes that role `system` for a template that lacks it
    adapter_field: str | None = None  # where it takes an adapter's name, if not as `model`
    limit_field: str = "max_tokens"  # of a chat
    reasoning_field: str = "reasoning_content"  # of a past turn
    budget_fields: tuple[str, ...] = ("thinking_token_budget",)  # a dot leads into an object
    no_top_k: int | None = -1  # its word for no filter, if it has one
    scores_prompts: bool = True  # for `echo` with `logprobs`
    lacks: frozenset[str] = frozenset()  # among the parameters that kvgate reads
    extensions: frozenset[str] = frozenset()  # the other fields that it takes
    uncarried: tuple[str, ...] = ()  # features that it has, whose work kvgate cannot count

    def respelled(self, complaint: str) -> "Dialect | None":
        """The dialect that a hosted API's complaint calls for, if that is another.

        They differ in two names. Each is first sent the one that is never silently ignored: OpenAI's reasoning models
        refuse `max_tokens` and say what to send, whereas an API that lacks `max_completion_tokens` may set no limit.
        """
        is_of_reasoning = "reasoning_content" in complaint and re.search("unsupported|not permitted", complaint)
        if self.is_hosted and self.reasoning_field != "reasoning" and is_of_reasoning:
            return replace(self, reasoning_field="reasoning")
        if self.is_hosted and self.limit_field == "max_tokens" and "max_completion_tokens" in complaint:
            return replace(self, limit_field="max_completion_tokens")
        return None


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# From each server's own declaration of a request, less GUARDED_FIELDS and the fields that kvgate reads.
_VLLM_EXTENSIONS = _names(
    """add_generation_prompt add_special_tokens allowed_token_ids bad_words continue_final_message echo
    include_stop_str_in_output length_penalty prompt_logprobs repetition_detection return_prompt_text
    return_token_ids return_token_offsets return_tokens_as_token_ids return_weight_versions skip_special_tokens
    spaces_between_special_tokens suffix truncate_prompt_tokens truncation_side watermarking"""
)
_SGLANG_EXTENSIONS = _names(
    """no_stop_trim reasoning return_cached_tokens_details return_prompt_token_ids return_spec_tokens_details
    return_token_ids separate_reasoning skip_special_tokens stop_regex task thinking watermark"""
)
_LLAMA_CPP_EXTENSIONS = _names(
    """adaptive_decay adaptive_target add_generation_prompt backend_sampling dry_allowed_length dry_base dry_multiplier
    dry_penalty_last_n dry_sequence_breakers dynatemp_exponent dynatemp_range echo grammar_lazy grammar_triggers
    min_keep mirostat mirostat_eta mirostat_tau n_indent n_probs parse_tool_calls post_sampling_probs preserved_tokens
    reasoning_budget_message reasoning_format repeat_last_n repeat_penalty samplers t_max_predict_ms timings_per_token
    top_n_sigma typical_p xtc_probability xtc_threshold"""
)
# OpenAI refuses `prediction` beside a limit on the reply, which kvgate always sends.
_OPENAI_EXTENSIONS = _names("audio modalities moderation suffix verbosity web_search_options")
_OPENAI_UNCARRIED = ("best_of", "functions", "function_call")

DIALECTS: Mapping[UpstreamKind, Dialect] = {
    UpstreamKind.VLLM: Dialect(
        "/health",
        (0, 1, 2, 3),
        takes_salt=True,
        counts_as_it_goes=True,
        reasoning_field="reasoning",
        extensions=_VLLM_EXTENSIONS,
        uncarried=("use_beam_search",),
    ),
    # SGLang's /health may generate a token.
    UpstreamKind.SGLANG: Dialect(
        "models",
        (3, 2, 1, 0),
        takes_salt=True,
        counts_as_it_goes=True,
        abort_s=2.0,
        gbnf_field="ebnf",
        takes_developer=False,
        adapter_field="lora_path",
        budget_fields=("custom_params.thinking_budget",),
        extensions=_SGLANG_EXTENSIONS,
    ),
    UpstreamKind.LLAMA_CPP: Dialect(
        "/health",
        abort_s=1.0,
        seeds=2**32,
        hangs_up=True,
        is_llama_cpp=True,
        gbnf_field="grammar",
        constraints=("json", "choice", "grammar"),
        budget_fields=("reasoning_budget_tokens", "thinking_budget_tokens"),  # older builds read only the second
        no_top_k=0,
        scores_prompts=False,
        lacks=_names("min_tokens stop_token_ids"),
        extensions=_LLAMA_CPP_EXTENSIONS,
    ),
    # Any other kind may be behind it.
    UpstreamKind.KVGATE: Dialect(
        "/ready",
        ("high", "normal", "low", "low"),
        takes_salt=True,
        counts_as_it_goes=True,
        is_kvgate=True,
        takes_bookkeeping=True,
        extensions=_VLLM_EXTENSIONS | _SGLANG_EXTENSIONS | _LLAMA_CPP_EXTENSIONS | _OPENAI_EXTENSIONS,
        uncarried=("use_beam_search", *_OPENAI_UNCARRIED),
    ),
    UpstreamKind.OPENAI: Dialect(
        "models",
        is_hosted=True,
        takes_developer=False,  # some refuse it, and all take `system`
        constraints=("json",),
        takes_bookkeeping=True,
        no_top_k=None,
        scores_prompts=False,
        lacks=_names(
            """chat_template_kwargs continue_final_message min_p min_tokens repetition_penalty stop_token_ids
            thinking_token_budget"""
        ),
        extensions=_OPENAI_EXTENSIONS,
        uncarried=_OPENAI_UNCARRIED,
    ),
}


def dialect_of(spec: UpstreamSpec) -> Dialect:
    """Its kind's, with the contract's `forward_fields`."""
    dialect, forwarded = DIALECTS[spec.kind], frozenset(spec.forward_fields)
    return replace(dialect, lacks=dialect.lacks - forwarded, extensions=dialect.extensions | forwarded - _TRANSLATED)


def left_out(dialect: Dialect, request: GenerateRequest) -> list[str]:
    """The fields that ask for something, and that such a server would not act on."""
    asked = {
        "min_p": request.sampling.min_p,
        "repetition_penalty": request.sampling.repetition_penalty != 1,
        "stop_token_ids": request.stop_tokens,
        "min_tokens": request.min_tokens,
    }
    names = [name for name in request.extensions if name not in dialect.extensions]
    if "extra_body" in dialect.extensions and isinstance(inner := request.extensions.get("extra_body"), dict):
        names += [f"extra_body.{name}" for name in inner if name in NOT_IN_EXTRA_BODY]
    if isinstance(chat := request.prompts[0], Chat):
        asked |= {"chat_template_kwargs": chat.template_variables, "continue_final_message": chat.is_prefilled}
        if chat.thinking_budget is not None and "thinking_token_budget" in dialect.lacks:
            names.append(chat.budget_param)
        if chat.new_turn_field and dialect.is_llama_cpp:  # it goes on with an assistant's message regardless
            names.append(chat.new_turn_field)
    return names + [name for name, value in asked.items() if value and name in dialect.lacks]


def unsupported(dialect: Dialect, request: GenerateRequest) -> tuple[str, str] | None:
    """The first feature that cannot be had, and the case in which it cannot, which is empty for always."""
    structure = request.structure
    if name := next(filter(request.extensions.__contains__, dialect.uncarried), None):
        return name, ""
    if request.wants_prompt_logprobs and not dialect.scores_prompts:
        return "echo", "beside `logprobs`"
    if structure and (case := _case_not_enforced(dialect, structure, request.prompts[0])) is not None:
        return structure.param, case
    return None


def _case_not_enforced(dialect: Dialect, structure: Structure, prompt_input: PromptInput) -> str | None:
    constraint = structure.constraint
    if structure.param.partition(".")[0] in dialect.extensions:
        return None
    if constraint.kind not in dialect.constraints:
        return ""
    if dialect.is_hosted and not isinstance(prompt_input, Chat):
        return "outside a chat"
    if constraint.kind == "grammar" and dialect.gbnf_field and not _GBNF.search(constraint.text):
        return "in a form other than GBNF"
    return None
