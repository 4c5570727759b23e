"""`group=`: a wrapper that shares one call among the ranks of a process group."""
