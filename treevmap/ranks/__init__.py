"""Shares one call among ranks: by `group=`, or as the shards of a DTensor lie."""
