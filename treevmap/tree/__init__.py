"""Takes containers apart into flat lists, and puts them together again."""
