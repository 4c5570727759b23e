"""`seed=`: a stream of random numbers for each example."""
