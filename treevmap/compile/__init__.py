"""`compile=`: records the ops of one example, and runs that record for all.

`executor` runs the function once while `recorder` takes it down as the blocks of `ir`. `runner`
then gives each part of a block to `native`, which makes one SIMD function of it, or to torch.
"""
