"""Logits to tokens, on the logits' device, with no sort and no random state.

A draw is a race: each candidate's weight is divided by its own exponential noise, and the largest wins. Groups of
tokens race first, then the tokens of the winning group, so a row needs hundreds of random numbers, not a vocabulary
of them. The rounding that differs between batches changes the winner only in a near tie, whereas in a cumulative sum
it would shift every rare token.
"""

import hashlib
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgate.engine.scheduling.job import GREEDY_BELOW, Sampling

GROUP_TOKENS = 128

# SplitMix64's constants, as the signed integers that torch computes with.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


@torch.inference_mode()
def sample(logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> list[int | None]:
    """A token for each row of float32 logits, or None where they are not finite. `positions` are the new tokens'."""
    # On a CPU, numpy's argmax is vectorized and torch's is not.
    tokens: list[int] = (logits.numpy().argmax(1) if logits.is_cpu else logits.argmax(1)).tolist()
    if rows := [row for row, sampling in enumerate(samplings) if not _is_greedy(sampling)]:
        asked = [samplings[row] for row in rows]
        keys = [_noise_key(samplings[row].seed, positions[row]) for row in rows]
        weights = _weigh(
            logits if len(rows) == len(tokens) else logits[rows], [sampling.temperature for sampling in asked]
        )
        _keep_top_k(weights, [sampling.top_k for sampling in asked])
        drawn = _draw_top_p(weights, [sampling.top_p for sampling in asked], torch.tensor(keys, device=logits.device))
        for row, token in zip(rows, drawn.tolist(), strict=True):
            tokens[row] = token
    return [
        token if math.isfinite(total) else None for token, total in zip(tokens, logits.sum(1).tolist(), strict=True)
    ]


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < GREEDY_BELOW or sampling.top_k == 1


def _weigh(logits: Tensor, temperatures: Sequence[float]) -> Tensor:
    """Probabilities, scaled so that a row's largest is 1."""
    # Base 2, because a CPU's `exp` is many times slower on results that underflow.
    scales = logits.new_tensor([[math.log2(math.e) / temperature] for temperature in temperatures])
    return (logits - logits.amax(1, keepdim=True)).mul_(scales).exp2_()


def _keep_top_k(weights: Tensor, top_ks: Sequence[int]) -> None:
    counts = [top_k if 0 < top_k < weights.shape[1] else 0 for top_k in top_ks]
    if any(counts):
        kept = torch.tensor(counts, device=weights.device)[:, None]
        floors = pad(weights.topk(max(counts)).values, (1, 0)).gather(1, kept)  # a count of 0 reads the padding
        weights.mul_(torch.ge(weights, floors, out=torch.empty_like(weights)))


def _draw_top_p(weights: Tensor, top_ps: Sequence[float], keys: Tensor) -> Tensor:
    """Draw, and accept unless the likelier tokens alone reach `top_p`; in that case draw again among them.

    This is exact, because the tokens that a rejection removes are all outside the nucleus. It takes at most
    1 / top_p rounds on average, and about log(vocab) however small top_p is.
    """
    if short := -weights.shape[1] % GROUP_TOKENS:
        weights = pad(weights, (0, short))
    weights = weights.view(len(top_ps), -1, GROUP_TOKENS)
    masses = weights.sum(2)
    tokens, drawn_weights = _race(weights, masses, keys)
    if min(top_ps) >= 1:
        return tokens
    shares = weights.new_tensor([top_p if top_p < 1 else math.inf for top_p in top_ps])
    limits = (shares * masses.sum(1)).clamp_(min=1)  # the likeliest token weighs 1, and is always accepted
    rows = torch.arange(len(tokens), device=tokens.device)
    while True:
        # A float result keeps the comparison vectorized.
        weights.mul_(torch.gt(weights, drawn_weights, out=torch.empty_like(weights)))
        masses = weights.sum(2)
        rejected = (masses.sum(1) >= limits).nonzero().squeeze(1)
        if len(rejected) == 0:
            return tokens
        rows, weights, masses, limits, keys = (
            tensor.index_select(0, rejected) for tensor in (rows, weights, masses, limits, keys)
        )
        keys = _mix(keys)
        tokens[rows], drawn_weights = _race(weights, masses, keys)


def _race(weights: Tensor, masses: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, with a chance in proportion to its weight; and that weight, as [rows, 1, 1]."""
    noise = _exponential_noise(keys, GROUP_TOKENS + masses.shape[1])
    group = (masses / noise[:, GROUP_TOKENS:]).argmax(1)
    members = weights.gather(1, group.view(-1, 1, 1).expand(-1, 1, GROUP_TOKENS))
    member = (members / noise[:, None, :GROUP_TOKENS]).argmax(2, keepdim=True)
    return member.view(-1).add(group, alpha=GROUP_TOKENS), members.gather(2, member)


def _noise_key(seed: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _exponential_noise(keys: Tensor, count: int) -> Tensor:
    """[rows, count], positive and finite: a function of the keys alone, on any device."""
    bits = _mix(keys[:, None] + torch.arange(1, count + 1, device=keys.device) * _STRIDE)
    odd_53_bits = ((bits >> 11) & (2**53 - 1)) | 1
    return odd_53_bits.double().mul_(2.0**-53).log_().neg_()


def _mix(bits: Tensor) -> Tensor:
    for shift, multiplier in _MIXERS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * multiplier  # the mask undoes the sign's spread
    return bits
