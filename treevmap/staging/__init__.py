"""Compiles control flow, from a record of one example.

`executor` runs the function for one example while `recorder` takes its ops down as `blocks`.
`runner` then runs the blocks for all examples: loops in Python, and each stretch without a loop as
one kernel. To make a kernel, `tracing` turns a block into a graph of one example, `lanes` batches
that graph, and `launches` compiles it.
"""
