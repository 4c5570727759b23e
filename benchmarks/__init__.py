"""Speed and memory, as ratios to peers in the same run. `make bench` runs all of it."""
