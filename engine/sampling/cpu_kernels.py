"""Compiled sampling and logprobs for a CPU, where a row of logits is a task for one thread.

It draws what `sampler.py` draws, by the same race with the same noise, in two passes over a row. Nothing is sorted.
Top-k and top-p each keep the weights above some floor, which is found by bisection, and a probe skips every group of
tokens whose largest weight is below it.

Logits are reached by address, so that one compiled function serves rows of any stride.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from kvgate.engine.kernels.cpu import emit
from kvgate.engine.kernels.cpu.emit import FLOAT, I32, LOG2_E
from kvgate.engine.kernels.cpu.jit import compiled, entry_point, instruction
from kvgate.engine.kernels.cpu.memory import zeros
from kvgate.engine.kernels.cpu.target import LANES
from kvgate.engine.kernels.cpu.threads import ThreadContext, claim, claimed
from kvgate.engine.kernels.cpu.vectors import VECTOR, at, exp2, lane_maximum, lane_sum, load, maximum, splat, store
from kvgate.engine.sampling.sampler import GROUP_TOKENS, MIXERS, NOT_FINITE, STRIDE

Floats = NDArray[np.float32]
Layout = tuple[int, int, int]  # of the logits: their address, the floats from one row to the next, and a row's width

# A row whose `scale` is negative is greedy. A `top_k` of 0 and a `top_p` of infinity keep every token.
DRAW = np.dtype([("scale", "f4"), ("min_p", "f4"), ("top_k", "f4"), ("top_p", "f4"), ("key", "i8")])

_GROUP_BYTES, _VECTOR_BYTES = 4 * GROUP_TOKENS, 4 * LANES
_LEAST_WEIGHT = 2.0**-70  # no noise could make a lighter token win, and `exp2` never gives 0
_BITS_OF_ONE = 0x3F800000  # floats that are not negative are in the order of their bits


class _LogitRow(NamedTuple):
    """One row of logits, and the scratch of the thread that works on it."""

    address: int
    width: int
    weights: Floats  # [groups, GROUP_TOKENS]
    peaks: Floats  # of each group: its largest logit, and later its largest weight
    sums: Floats  # of each group's weights


def new_scratch(threads: int, width: int) -> tuple[Floats, Floats, Floats]:
    """Each thread's weights, peaks and sums."""
    groups = -(-width // GROUP_TOKENS)
    return zeros(threads, groups, GROUP_TOKENS), zeros(threads, groups), zeros(threads, groups)


@entry_point
def sample_rows(thread: ThreadContext, layout: Layout, scratch: Any, draws: Any, tokens: Any) -> bool:
    """Fill `tokens`. With no `draws`, every row is greedy."""
    (address, stride, width), (weights, peaks, sums), rank = layout, scratch, thread.rank
    while claim(thread, len(tokens)):
        index = claimed(thread)
        row = _LogitRow(address + 4 * index * stride, width, weights[rank], peaks[rank], sums[rank])
        if not _find_peaks(row):
            tokens[index] = NOT_FINITE
        elif len(draws) == 0 or draws[index]["scale"] < 0:
            tokens[index] = _likeliest(row)
        else:
            tokens[index] = _draw(row, draws[index])
    return True


@entry_point
def score_rows(thread: ThreadContext, layout: Layout, scratch: Any, ids: Any, logprobs: Floats) -> bool:
    """Each line of `ids` is a row, a token, and room for the likeliest tokens. `logprobs` has the same places."""
    (address, stride, width), (weights, peaks, sums), rank = layout, scratch, thread.rank
    while claim(thread, len(ids)):
        index = claimed(thread)
        row = _LogitRow(address + 4 * ids[index, 0] * stride, width, weights[rank], peaks[rank], sums[rank])
        _find_peaks(row)
        logprobs[index, 1] = _logit(row, ids[index, 1])
        _find_top(row, ids[index, 2:], logprobs[index, 2:])
        peak = row.peaks[_first_largest(row.peaks)]
        _weigh(row, peak, np.float32(LOG2_E))
        log_total = np.float32(math.log(_keep(row, np.float32(0))))
        for column in range(1, ids.shape[1]):
            logprobs[index, column] = logprobs[index, column] - peak - log_total
    return True


@compiled
def _logit(row: _LogitRow, token: int) -> Any:
    return _floats_at(row.address)[token]


@compiled
def _group_address(row: _LogitRow, group: int) -> int:
    """A last group that is not whole is read from the copy that `_find_peaks` made."""
    is_whole = (group + 1) * GROUP_TOKENS <= row.width
    return row.address + group * _GROUP_BYTES if is_whole else int(at(row.weights, (group,)))


@compiled
def _find_peaks(row: _LogitRow) -> bool:
    """Returns whether the row is finite."""
    for member in range(GROUP_TOKENS):  # a repeat of the last logit changes no maximum
        row.weights[-1, member] = _logit(row, min((len(row.peaks) - 1) * GROUP_TOKENS + member, row.width - 1))
    total = splat(0.0)
    for group in range(len(row.peaks)):
        address = _group_address(row, group)
        peak = subtotal = load(address)
        for offset in range(_VECTOR_BYTES, _GROUP_BYTES, _VECTOR_BYTES):
            logits = load(address + offset)
            peak, subtotal = maximum(peak, logits), subtotal + logits
        row.peaks[group], total = lane_maximum(peak), total + subtotal
    return math.isfinite(lane_sum(total))


@compiled
def _first_largest(values: Floats) -> int:
    best, largest = 0, values[0]
    for index in range(len(values)):
        if values[index] > largest:
            best, largest = index, values[index]
    return best


@compiled
def _likeliest(row: _LogitRow) -> int:
    group = _first_largest(row.peaks)
    token = group * GROUP_TOKENS
    while _logit(row, token) != row.peaks[group]:
        token += 1
    return token


@compiled
def _find_top(row: _LogitRow, tokens: Any, logits: Floats) -> None:
    """An insertion sort of the few that beat the last so far. Of equal logits, the first token comes first."""
    for place in range(len(logits)):
        logits[place] = -math.inf
    for group in range(len(row.peaks) if len(logits) else 0):
        if row.peaks[group] <= logits[-1]:
            continue
        for token in range(group * GROUP_TOKENS, min((group + 1) * GROUP_TOKENS, row.width)):
            logit, place = _logit(row, token), len(logits) - 1
            if logit > logits[place]:
                while place and logit > logits[place - 1]:
                    tokens[place], logits[place] = tokens[place - 1], logits[place - 1]
                    place -= 1
                tokens[place], logits[place] = token, logit


@compiled
def _weigh(row: _LogitRow, peak: Any, scale: Any) -> None:
    """Probabilities, scaled so that the largest is 1."""
    peaks, scales = splat(peak), splat(scale)
    for group in range(len(row.peaks)):
        source, place = _group_address(row, group), at(row.weights, (group,))
        for offset in range(0, _GROUP_BYTES, _VECTOR_BYTES):
            store(place + offset, exp2((load(source + offset) - peaks) * scales))
    for member in range(row.width - (len(row.peaks) - 1) * GROUP_TOKENS, GROUP_TOKENS):
        row.weights[-1, member] = 0


@compiled
def _keep(row: _LogitRow, floor: Any) -> float:
    """Zero the weights below `floor`, and note each group's peak and sum. Returns the sum of all."""
    floors, nothing, total = splat(floor), splat(0.0), 0.0
    for group in range(len(row.peaks)):
        place, peak, subtotal = at(row.weights, (group,)), nothing, nothing
        for offset in range(0, _GROUP_BYTES, _VECTOR_BYTES):
            weights = load(place + offset)
            weights = _if_above(floors, weights, nothing, weights)
            store(place + offset, weights)
            peak, subtotal = maximum(peak, weights), subtotal + weights
        row.peaks[group], row.sums[group] = lane_maximum(peak), lane_sum(subtotal)
        total += row.sums[group]
    return total


@compiled
def _is_outside(row: _LogitRow, weight: Any, limit: float, by_count: bool) -> bool:
    """Whether the tokens that are heavier than `weight` reach the limit, by their number or by their sum."""
    floors, nothing, ones, total = splat(weight), splat(0.0), splat(1.0), 0.0
    for group in range(len(row.peaks)):
        if row.peaks[group] > weight:
            place, subtotal = at(row.weights, (group,)), nothing
            for offset in range(0, _GROUP_BYTES, _VECTOR_BYTES):
                weights = load(place + offset)
                subtotal = subtotal + _if_above(weights, floors, ones if by_count else weights, nothing)
            total += lane_sum(subtotal)
            if total >= limit:
                return True
    return False


@compiled
def _lightest_inside(row: _LogitRow, limit: float, by_count: bool) -> Any:
    outside, inside = -1, _BITS_OF_ONE
    while inside - outside > 1:
        middle = (outside + inside) // 2
        if _is_outside(row, _float_of_bits(middle), limit, by_count):
            outside = middle
        else:
            inside = middle
    return _float_of_bits(inside)


@compiled
def _draw(row: _LogitRow, draw: Any) -> int:
    _weigh(row, row.peaks[_first_largest(row.peaks)], draw["scale"])
    total = _keep(row, max(draw["min_p"], np.float32(_LEAST_WEIGHT)))
    if draw["top_k"]:
        total = _keep(row, _lightest_inside(row, np.float64(draw["top_k"]), True))
    token, limit = _race(row, draw["key"]), max(draw["top_p"] * total, 1.0)
    if limit == math.inf or not _is_outside(row, row.weights[divmod(token, GROUP_TOKENS)], limit, False):
        return token
    _keep(row, _lightest_inside(row, limit, False))
    return _race(row, _mix(draw["key"]))


@compiled
def _race(row: _LogitRow, key: int) -> int:
    group = _winner(row.sums, key, GROUP_TOKENS)
    return group * GROUP_TOKENS + _winner(row.weights[group], key, 0)


@compiled
def _winner(weights: Floats, key: int, skip: int) -> int:
    """The entrants take the key's noise in order, after the first `skip` numbers."""
    best, fastest = 0, 0.0
    for index in range(len(weights)):
        uniform = (_high_bits(_mix(key + (skip + index + 1) * STRIDE), 11) | 1) * 2.0**-53
        # The noise is at least 1 - uniform, so most entrants lose without a logarithm.
        if weights[index] > fastest * (1 - uniform):
            speed = weights[index] / -math.log(uniform)
            if speed > fastest:
                best, fastest = index, speed
    return best


@compiled
def _mix(bits: int) -> int:
    for shift, multiplier in MIXERS:
        bits = (bits ^ _high_bits(bits, shift)) * multiplier
    return bits


@instruction(numba.int64)
def _high_bits(builder: ir.IRBuilder, bits: ir.Value, shift: ir.Value) -> ir.Value:
    return builder.lshr(bits, shift)


@instruction(VECTOR)
def _if_above(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


@instruction(numba.types.CPointer(numba.float32))
def _floats_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return emit.pointer(builder, address, FLOAT)


@instruction(numba.float32)
def _float_of_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(builder.trunc(bits, I32), FLOAT)
