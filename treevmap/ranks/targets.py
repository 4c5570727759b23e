"""`out=` for a sharded batch. The usual way copies into slices, which DTensor would gather."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treevmap.core.errors import Problem
from treevmap.pipeline.out import Buffers
from treevmap.ranks.collectives import Ranks
from treevmap.tree.search import tensors_in


def filled(ranks: Ranks, out: object, result: object) -> object:
    """`out`, after `result` was copied into it."""
    with ranks.round():  # out= may be wrong on one rank only
        buffers = Buffers(out)
        pairs = buffers.paired(buffers.spec, result, "out")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(result)):
            text = "out= would lose gradients. Call under torch.no_grad(), or leave it out."
            raise Problem(text, RuntimeError)
    # Cloned first, as a result may view an input that another is about to overwrite.
    pairs = [(t, value.clone() if isinstance(value, Tensor) else value) for t, value in pairs]
    for target, value in pairs:
        is_gathered = type(value) is DTensor and type(target) is not DTensor
        target.copy_(value.full_tensor() if is_gathered else value)
    return out
