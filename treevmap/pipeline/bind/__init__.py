"""The two edges of a call: arguments to a Program, and return values to a ChunkOutput."""
