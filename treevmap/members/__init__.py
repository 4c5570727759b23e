"""Batches that hold their examples one by one: ModuleLists, lazy stacks and lists of examples."""
