"""The clusters of prompt lengths in traffic: exact k-means on their logarithms, since time to prefill is a multiple."""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from math import log

_MOST_CLUSTERS = 3
_REQUESTS_FOR_A_THIRD = 60
_LEAST_SHARE, _LEAST_REQUESTS = 0.03, 5
_LEAST_RATIO = 3.0  # between the mean lengths of neighbours, or they could share a budget


def clusters_of(requests: Mapping[int, int]) -> list[list[int]]:
    """Given the requests of each length, the lengths in each cluster. It has as many as are large and far apart."""
    lengths = sorted(requests)
    least = max(_LEAST_SHARE * sum(requests.values()), _LEAST_REQUESTS)

    def size(cluster: Sequence[int]) -> int:
        return sum(requests[length] for length in cluster)

    def centre(cluster: Sequence[int]) -> float:
        return sum(requests[length] * log(length) for length in cluster) / size(cluster)

    def spread(clusters: Sequence[Sequence[int]]) -> float:
        centres = [(cluster, centre(cluster)) for cluster in clusters]
        return sum(requests[length] * (log(length) - at) ** 2 for cluster, at in centres for length in cluster)

    for count in range(_MOST_CLUSTERS if size(lengths) >= _REQUESTS_FOR_A_THIRD else 2, 1, -1):
        cuts = combinations(range(1, len(lengths)), count - 1)
        splits = ([lengths[start:end] for start, end in pairwise([0, *each, len(lengths)])] for each in cuts)
        best = min((split for split in splits if min(map(size, split)) >= least), key=spread, default=None)
        if best and all(centre(upper) - centre(lower) >= log(_LEAST_RATIO) for lower, upper in pairwise(best)):
            return best
    return [lengths] if lengths else []
