"""An ensemble whose layer is a foreign kernel: NumPy here, as C or CUDA would be."""

import torch
from torch import nn

import treevmap


class NumpyMatmul(torch.autograd.Function):
    """An old-style Function that reads real memory. torch.vmap refuses it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.from_numpy(x.numpy(force=True) @ weight.numpy(force=True))

    @staticmethod
    def backward(ctx, grad):
        x, weight = (tensor.numpy(force=True) for tensor in ctx.saved_tensors)
        return torch.from_numpy(grad.numpy() @ weight.T), torch.from_numpy(x.T @ grad.numpy())


# Dim 0 of x is the kernel's own batch. The weight has none.
matmul = treevmap.kernel(NumpyMatmul.apply, fold=(0,))


class Member(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 2))

    def forward(self, x):
        return matmul(x, self.weight).tanh()


torch.manual_seed(0)
members, x = nn.ModuleList(Member() for _ in range(4)), torch.randn(5, 3)

# The weights are mapped, so the kernel launches once for each member.
mapped = treevmap.vmap(lambda member, x: member(x), in_dims=(0, None))(members, x)
looped = torch.stack([(x @ member.weight).tanh() for member in members])
gradients = [torch.autograd.grad(y.sum(), list(members.parameters())) for y in (mapped, looped)]
torch.testing.assert_close(mapped, looped)
torch.testing.assert_close(*gradients)
print(f"outputs {tuple(mapped.shape)} and the gradients of {len(members)} members match the loop")
