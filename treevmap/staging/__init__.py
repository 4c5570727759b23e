"""`compile=` for control flow: records a run on one example, and compiles its loop bodies."""
