"""Whether draws follow a distribution."""

import torch


def fit_chance(draws, chances):
    """The p-value of Pearson's chi-squared test, with the rare outcomes pooled."""
    seen, expected = torch.tensor(draws).bincount(minlength=len(chances)), chances * len(draws)
    if seen[expected == 0].any():
        return 0.0
    bins = torch.where(expected >= 10, torch.arange(len(chances)), len(chances))
    seen, expected = bins.bincount(seen.double()), bins.bincount(expected)
    terms = ((seen - expected) ** 2 / expected)[expected > 0]
    return float(torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2))
