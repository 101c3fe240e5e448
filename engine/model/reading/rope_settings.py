"""What config.json says of rotary embeddings."""

import math

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.reading.settings import Settings, number, quote

# Others, such as dynamic and longrope, change with a sequence's length, and so would outdate its cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def rope_settings(settings: Settings) -> Settings:
    """Version 5 keeps these in `rope_parameters`; version 4 in `rope_scaling` and at the top level."""
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    stated = settings.get(name) or {}
    if not isinstance(stated, dict):
        raise ModelError(f"{quote(settings, name)} must be an object")
    return {
        "rope_type": stated.get("type", "default"),
        "rope_theta": settings["rope_theta"],
        "partial_rotary_factor": settings.get("partial_rotary_factor"),
        "original_max_position_embeddings": settings["max_position_embeddings"],
        "max_position_embeddings": settings["max_position_embeddings"],
        **stated,
        **{name: settings[name] for name in ["original_max_position_embeddings"] if settings.get(name)},
    }


def rope_frequencies(rope: Settings, head_dim: int) -> tuple[float, ...]:
    from kvgate.engine.model.rope import llama3_frequencies, plain_frequencies, yarn_frequencies

    frequencies = plain_frequencies(head_dim, number(rope, "rope_theta"))
    if rope["rope_type"] == "linear":
        frequencies /= number(rope, "factor")
    elif rope["rope_type"] == "llama3":
        names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        frequencies = llama3_frequencies(frequencies, *(number(rope, name) for name in names))
    elif rope["rope_type"] == "yarn":
        if (theta := number(rope, "rope_theta")) == 1:
            raise ModelError("yarn needs a rope_theta other than 1")
        turns = number(rope, "beta_slow", if_null=1), number(rope, "beta_fast", if_null=32)
        trained_tokens, whole_pairs = number(rope, "original_max_position_embeddings"), bool(rope.get("truncate", True))
        frequencies = yarn_frequencies(head_dim, theta, _yarn_factor(rope), *turns, trained_tokens, whole_pairs)
    return tuple(frequencies.tolist())


def rope_gain(rope: Settings) -> float:
    if rope["rope_type"] != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(1, _yarn_factor(rope)))
    gain = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = (1 + growth * number(rope, "mscale")) / (1 + growth * number(rope, "mscale_all_dim"))
    return number(rope, "attention_factor", if_null=gain)


def _yarn_factor(rope: Settings) -> float:
    stretch = number(rope, "max_position_embeddings") / number(rope, "original_max_position_embeddings")
    return number(rope, "factor", if_null=stretch)
