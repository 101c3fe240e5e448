"""The sampler: temperature, min-p, top-k and top-p, on the logits' device and with no random state.

Sampling is an exponential race (the Gumbel-max trick): each token's weight is divided by its own exponential noise, and
the largest wins. The noise is a hash of the seed and the position. Groups of tokens race first, then the tokens of the
winning group, so a row needs hundreds of random numbers rather than one for every token. Rounding differs between
batches, but changes the winner only in a near tie, whereas in a cumulative sum it would shift every rare token.

This is the form in torch, for a GPU. `cpu_sampler.py` draws the same tokens on a CPU.
"""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from kvgate.engine.scheduling.job import Sampling

NOT_FINITE = -1
GROUP_TOKENS = 128

# SplitMix64's constants, as the signed integers that torch computes with.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


@torch.inference_mode()
def sample(logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """An int32 token for each row of float32 logits, or NOT_FINITE. `positions` are the new tokens'.

    It only queues work on the device, and waits for nothing.
    """
    tokens = logits.argmax(1)
    if rows := [row for row, sampling in enumerate(samplings) if not sampling.is_greedy]:
        stochastic, index = [samplings[row] for row in rows], to_device_of(logits, rows, np.int64)
        keys = to_device_of(logits, [noise_key(samplings[row].seed, positions[row]) for row in rows], np.int64)
        chosen = logits if len(rows) == len(samplings) else logits.index_select(0, index)
        weights = _weigh(chosen, [sampling.temperature for sampling in stochastic])
        _keep_min_p(weights, [sampling.min_p for sampling in stochastic])
        _keep_top_k(weights, [sampling.top_k for sampling in stochastic])
        tokens.index_copy_(0, index, _draw_top_p(weights, [sampling.top_p for sampling in stochastic], keys))
    return tokens.int().masked_fill_(~logits.sum(1).isfinite(), NOT_FINITE)


def warm_up(vocab_size: int, most_rows: int, device: torch.device) -> None:
    """Run the sampler's kernels once. A GPU loads each at its first use, which would stall every reply in that step."""
    for rows in (1, min(16, most_rows), most_rows):  # a sort's kernel depends on its rows
        logits = torch.zeros(rows, vocab_size, device=device)
        sample(logits, [Sampling(temperature=1, top_p=0.5, top_k=40, min_p=0.1)] * rows, range(rows))


def to_device_of(tensor: Tensor, values: ArrayLike, dtype: type[np.generic] = np.float32) -> Tensor:
    """Upload values to a tensor's device, through pinned memory so that the host does not wait."""
    on_host = torch.from_numpy(np.array(values, dtype))
    return (on_host.pin_memory() if tensor.is_cuda else on_host).to(tensor.device, non_blocking=True)


def weight_scale(temperature: float) -> float:
    """What turns a difference of logits into a power of 2."""
    return math.log2(math.e) / temperature


def noise_key(seed: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _weigh(logits: Tensor, temperatures: Sequence[float]) -> Tensor:
    """Probabilities, scaled so that a row's largest is 1."""
    scales = to_device_of(logits, [weight_scale(temperature) for temperature in temperatures])
    return (logits - logits.amax(1, keepdim=True)).mul_(scales[:, None]).exp2_()


def _keep_min_p(weights: Tensor, min_ps: Sequence[float]) -> None:
    if any(min_ps):
        weights.mul_(torch.ge(weights, to_device_of(weights, min_ps)[:, None], out=torch.empty_like(weights)))


def _keep_top_k(weights: Tensor, top_ks: Sequence[int]) -> None:
    counts = [top_k if 0 < top_k < weights.shape[1] else 0 for top_k in top_ks]
    if any(counts):
        kept = to_device_of(weights, counts, np.int64)[:, None]
        floors = pad(weights.topk(max(counts)).values, (1, 0)).gather(1, kept)  # a count of 0 reads the padding
        weights.mul_(torch.ge(weights, floors, out=torch.empty_like(weights)))  # a float result stays vectorized


def _draw_top_p(weights: Tensor, top_ps: Sequence[float], keys: Tensor) -> Tensor:
    """Draw among all tokens, and if that falls outside the nucleus, draw again inside it.

    Either way the token is a fair draw from the nucleus. A CPU saves time by that, as it seldom needs the second.
    """
    if short := -weights.shape[1] % GROUP_TOKENS:
        weights = pad(weights, (0, short))
    tokens = _race(weights, keys)
    if min(top_ps) >= 1:
        return tokens
    shares = to_device_of(weights, [top_p if top_p < 1 else math.inf for top_p in top_ps])
    limits = (shares * weights.sum(1)).clamp_(min=1)  # the likeliest token weighs 1, and is always inside
    likelier = torch.gt(weights, weights.gather(1, tokens[:, None]), out=torch.empty_like(weights))
    outside = likelier.mul_(weights).sum(1) >= limits
    rows = to_device_of(weights, [row for row, top_p in enumerate(top_ps) if top_p < 1], np.int64)
    weights, limits, keys, outside, first = (
        each.index_select(0, rows) for each in (weights, limits, keys, outside, tokens)
    )
    second = _race(_nucleus(weights, limits), _mix(keys))
    tokens.index_copy_(0, rows, torch.where(outside, second, first))
    return tokens


def _nucleus(weights: Tensor, limits: Tensor) -> Tensor:
    """The weights of the likeliest tokens that together reach each row's limit, and 0 for the rest."""
    falling = weights.sort(descending=True).values
    last = (falling.cumsum(1) < limits[:, None]).sum(1, keepdim=True).clamp_(max=weights.shape[1] - 1)
    return torch.ge(weights, falling.gather(1, last), out=torch.empty_like(weights)).mul_(weights)


def _race(weights: Tensor, keys: Tensor) -> Tensor:
    """A token for each row, with a chance in proportion to its weight."""
    groups = weights.view(len(keys), -1, GROUP_TOKENS)
    noise = _exponential_noise(keys, GROUP_TOKENS + groups.shape[1])
    group = (groups.sum(2) / noise[:, GROUP_TOKENS:]).argmax(1)
    members = groups.gather(1, group.view(-1, 1, 1).expand(-1, 1, GROUP_TOKENS)).squeeze(1)
    return (members / noise[:, :GROUP_TOKENS]).argmax(1).add_(group, alpha=GROUP_TOKENS)


def _exponential_noise(keys: Tensor, count: int) -> Tensor:
    """[rows, count], positive and finite: a function of the keys alone, on any device."""
    bits = _mix(keys[:, None] + torch.arange(1, count + 1, device=keys.device) * STRIDE)
    odd_53_bits = ((bits >> 11) & (2**53 - 1)) | 1
    return odd_53_bits.double().mul_(2.0**-53).log_().neg_()


def _mix(bits: Tensor) -> Tensor:
    for shift, multiplier in MIXERS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * multiplier  # the mask undoes the sign's spread
    return bits
