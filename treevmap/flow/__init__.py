"""`cond`, `switch`, `while_loop` and `scan`: each example goes its own way."""
