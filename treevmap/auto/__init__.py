"""The executor of `mode="auto"`, and what it watches a function with."""
