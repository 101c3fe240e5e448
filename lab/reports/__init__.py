"""Results as self-contained HTML pages, with no script and nothing to fetch."""
