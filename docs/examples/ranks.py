"""Per-sample gradient norms, shared among ranks.

torchrun --nproc-per-node 2 docs/examples/ranks.py
"""

import os

import torch
import torch.distributed as dist

# torch.func imports this when first used. Imported after init_process_group, it keeps the group's
# threads alive, and they can abort the process as it exits.
import torch.distributed.nn
from torch.func import grad

import treevmap

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")

torch.manual_seed(0)  # every rank passes the same arguments
weight, inputs = torch.randn(32, 32, device=device), torch.randn(1001, 32, device=device)


def gradient_norm(weight, x):
    return grad(lambda w: (x @ w).tanh().sum())(weight).norm()


mapped = treevmap.vmap(gradient_norm, in_dims=(None, 0), chunk_size=128, group=dist.group.WORLD)
norms = mapped(weight, inputs)

torch.testing.assert_close(norms[-1], gradient_norm(weight, inputs[-1]))
print(f"rank {dist.get_rank()} has all {len(norms)} norms, with mean {norms.mean():.3f}")
dist.destroy_process_group()
