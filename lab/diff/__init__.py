"""The diff of two contracts: the keys that change, and who is worse off for it."""

from kvgate.lab.diff.effect import Effect, Shift, effect_of
from kvgate.lab.diff.meaning import Change
from kvgate.lab.diff.regression import Regression
from kvgate.lab.diff.verdict import Diff, diff_of

__all__ = ["Change", "Diff", "Effect", "Regression", "Shift", "diff_of", "effect_of"]
