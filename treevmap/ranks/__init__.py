"""Splits one call among ranks: by `group=`, or by the shards of a DTensor.

`driver.py` has the steps of such a call. What differs between the two ways is a `BatchPlacement`:
`shares.py` has the one for `group=`, and `shards.py` the one for DTensors. `sharded.py` picks
between `shards.py` and `fallback.py`, which leaves a call to DTensor's own ops.
"""
