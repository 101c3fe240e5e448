"""Numbers that a person would have written. Each is rounded up."""

from math import ceil, floor, log10

_LEADING_DIGITS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100)


def round_number(value: float) -> int:
    """Such as 150, 2,500 or 80,000."""
    if value <= _LEADING_DIGITS[0]:
        return max(ceil(value), 1)
    unit: int = 10 ** (floor(log10(value)) - 1)
    return next(digits * unit for digits in _LEADING_DIGITS if digits * unit >= value)


def round_tokens(tokens: float) -> int:
    """A power of two, or one and a half times one."""
    power = 1 << (max(ceil(tokens), 16) - 1).bit_length()
    return 3 * power // 4 if 4 * tokens <= 3 * power and power > 16 else power
