"""Converts a call's arguments to a `Program`, and the function's results to a `ChunkOutput`."""
