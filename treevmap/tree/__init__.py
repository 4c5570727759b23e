"""Takes trees of containers apart, and puts them together again."""
