"""`explain`: what the calls in a block did, and which lines made them slow."""
