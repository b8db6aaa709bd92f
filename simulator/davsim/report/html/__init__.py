"""The HTML views of results: one page, with no outside resource."""
