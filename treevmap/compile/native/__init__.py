"""Makes one SIMD function of a block, through LLVM. Each lane of a vector is one example.

`kernels` compiles and launches, `lowering` walks the block, and `ops` lowers the primitive ops.
`arrays` holds tensors in registers or memory, `scalars` has the arithmetic, and `code` writes IR.
`decompositions` writes other ops as primitive ones, and `support` says what has a lowering.
"""
