from support.guards import ROOT, listed_guards


def test_each_guard_is_still_in_the_source_once_and_its_test_exists():
    """If this fails, reword the entry in tests/guards, and run prove.py on it."""
    complaints = {guard.name: guard.complaint(ROOT) for guard in listed_guards()}
    assert complaints
    assert not {name: complaint for name, complaint in complaints.items() if complaint}
