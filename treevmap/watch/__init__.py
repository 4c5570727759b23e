"""Sees what a function does besides returning: its writes, its draws, the tensors that it keeps."""
