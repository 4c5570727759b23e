"""Batching rules: what an op does with mapped tensors."""
