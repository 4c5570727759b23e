"""Examples that come one by one: lists, datasets, streams, and the rows of ragged batches."""
