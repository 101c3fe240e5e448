"""Sampling parameters as a request or a model's generation_config.json states them."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.scheduling.job import Sampling, SamplingRange
from kvgate.gateway.fields import Schema, invalid, read
from kvgate.gateway.generation import MAX_TOKEN_ID
from kvgate.policies.decisions import RefusedError

MAX_TEMPERATURE = 100  # OpenAI stops at 2, but llama.cpp's and SGLang's users go higher beside `min_p`
MIN_SEED, MAX_SEED = SamplingRange.seed
MAX_PENALTY = SamplingRange.penalty[1]
MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY = SamplingRange.repetition_penalty
MAX_BIAS = SamplingRange.logit_bias[1]
MAX_BIASED_TOKENS = 1024
MAX_TOP_LOGPROBS = SamplingRange.logprobs[1]
MAX_STOP_STRINGS = 16
MAX_STOP_CHARS = 256
MAX_STOP_TOKENS = 256

_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")  # those that vLLM takes
_SERVER_DEFAULTS = (*_MODEL_DEFAULTS, "presence_penalty", "frequency_penalty")
_SEEDS = f"a whole number from {MIN_SEED} to {MAX_SEED}"
_BIASES = (
    f'an object that gives each of at most {MAX_BIASED_TOKENS} token ids, such as "198", '
    f"a number from {-MAX_BIAS} to {MAX_BIAS}"
)

TokenId = Annotated[int, Meta(ge=0, le=MAX_TOKEN_ID)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_Probability = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-MAX_PENALTY, le=MAX_PENALTY)]
_Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
_TokenKey = Annotated[str, Meta(pattern=r"\A(0|[1-9][0-9]{0,9})\Z")]  # one spelling for each, so none comes twice
_Bias = Annotated[float, Meta(ge=-MAX_BIAS, le=MAX_BIAS)]


class SamplingFields(Schema):
    """The fields that say how tokens are drawn, and where a reply ends."""

    temperature: Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, le=MAX_TOKEN_ID)] | None = None  # vLLM's clients send -1 for no filter
    min_p: _Probability | None = None
    seed: Annotated[int, Meta(description=_SEEDS)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=MIN_REPETITION_PENALTY, le=MAX_REPETITION_PENALTY)] | None = None
    logit_bias: Annotated[dict[_TokenKey, _Bias], Meta(max_length=MAX_BIASED_TOKENS, description=_BIASES)] | None = None
    stop: _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOP_STRINGS)] = ()
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=MAX_STOP_TOKENS)] = ()
    ignore_eos: bool = False

    def sampling(self, logprobs: int | None = None) -> Sampling:
        """Raises RefusedError."""
        if self.seed is not None and not MIN_SEED <= self.seed <= MAX_SEED:  # msgspec's bounds stop at 63 bits
            raise invalid("seed", f"must be {_SEEDS}")
        return Sampling(
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=self.top_p or 1.0,
            top_k=1 if self.top_p == 0 else max(self.top_k or 0, 0),  # the smallest nucleus is the likeliest token
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            min_p=self.min_p or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            repetition_penalty=self.repetition_penalty or 1.0,
            logit_bias=tuple((int(token), bias) for token, bias in self.logit_bias.items()) if self.logit_bias else (),
            logprobs=logprobs,
        )

    def stop_strings(self) -> tuple[str, ...]:
        """Without empty ones, which a form's blank field sends, and which would end every reply at once."""
        return tuple(filter(None, (self.stop,) if isinstance(self.stop, str) else self.stop))

    def stated_sampling(self) -> tuple[str, ...]:
        """The fields of its Sampling that are set here. The backend's defaults stand for the others."""
        stated = [name for name in _SERVER_DEFAULTS if getattr(self, name) is not None]
        return (*stated, "top_k") if self.top_p == 0 else tuple(stated)


def model_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own values for fields of Sampling. Raises ModelError."""
    try:
        config = read(SamplingFields, {name: generation_config.get(name) for name in _MODEL_DEFAULTS})
    except RefusedError as error:
        raise ModelError(f"In the model's generation_config.json, {error.ruling.message} Correct it.") from None
    sampling = config.sampling()
    return {name: getattr(sampling, name) for name in config.stated_sampling()}
