"""Batching rules of our own, where torch has none, a slow one or a wrong one."""
