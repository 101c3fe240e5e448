from kvgate.lab.suggest.clusters import clusters_of
from kvgate.lab.suggest.rounding import round_number, round_tokens


def test_groups_that_lie_far_apart_are_clusters():
    requests = {48: 30, 64: 50, 96: 20, 768: 10, 1024: 15, 12288: 5, 16384: 5}
    assert clusters_of(requests) == [[48, 64, 96], [768, 1024], [12288, 16384]]


def test_lengths_that_could_share_a_budget_are_one_cluster():
    assert clusters_of({256: 100, 384: 100, 512: 100}) == [[256, 384, 512]]


def test_a_few_outliers_make_no_cluster():
    assert clusters_of({64: 500, 8192: 6}) == [[64, 8192]]


def test_rounding_never_goes_down():
    assert [round_number(value) for value in (0, 7.2, 101, 1000, 2600, 81_000)] == [1, 8, 120, 1000, 3000, 100_000]
    assert [round_tokens(tokens) for tokens in (1, 17, 512, 513, 769)] == [16, 24, 512, 768, 1024]
