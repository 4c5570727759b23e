"""Makes one SIMD function of a block, through LLVM. Each lane of a vector is one example.

`kernels` compiles and launches, `lowering` walks the block, `arrays` holds tensors in registers or
memory, `scalars` has the arithmetic, and `code` writes the IR. `decompositions` reaches all other
ops through those few, and `support` says what has a lowering.
"""
