"""`cond` and `while_loop`: control flow in which each example goes its own way."""
