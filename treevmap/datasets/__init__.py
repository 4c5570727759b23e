"""`map_over`: reads lists, datasets and streams, and runs the examples that agree as one batch."""
