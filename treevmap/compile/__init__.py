"""`compile=`: records the ops of one example, and runs that record for all.

`executor` runs the function once, and `recorder` turns its ops into blocks, which `ir` defines.
`runner` gives each part of a block to torch, or to `native`, which compiles it to a SIMD function.
"""
