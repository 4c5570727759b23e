"""A sharded ensemble, DP-SGD on a sharded batch, and a whole batch that ranks share.

torchrun --nproc-per-node 2 docs/examples/ranks.py
"""

import os

import torch
import torch.distributed as dist

# torch.func imports this when first used. Imported after init_process_group, it keeps the group's
# threads alive, and they can abort the process as it exits.
import torch.distributed.nn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import treevmap

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")


def new_model():
    return nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)


def loss(model, x, y):
    return (model(x).squeeze(-1) - y).square().mean()


def train_an_ensemble(mesh, inputs, targets):
    """Each rank holds and trains some of the members."""
    ensemble = treevmap.stack([new_model() for _ in range(7)])
    for layer in ensemble.modules():
        for name, weight in layer.named_parameters(recurse=False):
            setattr(layer, name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)])))
    optimizer = torch.optim.Adam(ensemble.parameters(), 0.01)
    losses = treevmap.vmap(loss, in_dims=(0, None, None))
    before = losses(ensemble, inputs, targets).full_tensor()
    for _ in range(5):
        optimizer.zero_grad()
        losses(ensemble, inputs, targets).sum().backward()
        optimizer.step()
    assert (losses(ensemble, inputs, targets).full_tensor() < before).all()


def clipped_gradient(model, x, y):
    slopes = treevmap.grad(loss)(model, x, y)
    norm = sum(slope.square().sum() for slope in slopes.values()).sqrt()
    return {name: slope / norm.clamp(min=1) for name, slope in slopes.items()}


@torch.no_grad()
def take_a_private_step(mesh, inputs, targets):
    """Each rank holds the whole model, and some of the examples."""
    model = distribute_module(new_model(), mesh)  # replicates the parameters
    batch = [distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in (inputs, targets)]
    clipped_sum = treevmap.vmap(clipped_gradient, (None, 0, 0), chunk_size=128, reduce="sum")
    sums = clipped_sum(model, *batch)
    for name, weight in model.named_parameters():
        # All ranks get the noise of rank 0, so their weights stay equal.
        noise = distribute_tensor(torch.randn(weight.shape, device=device), mesh)
        weight -= 0.1 * (sums[name] + noise) / len(inputs)


@torch.no_grad()
def share_a_whole_batch(mesh, inputs, targets):
    """Each rank passes all examples, runs some, and gets all results."""
    model = new_model()

    def gradient_norm(x, y):
        return treevmap.grad(loss)(model, x, y)["0.weight"].norm()

    norms = treevmap.vmap(gradient_norm, chunk_size=128, group=mesh)(inputs, targets)
    torch.testing.assert_close(norms[-1], gradient_norm(inputs[-1], targets[-1]))
    print(f"rank {dist.get_rank()} has all {len(norms)} norms, with mean {norms.mean():.3f}")


torch.manual_seed(0)  # every rank makes the same data and models
inputs = torch.randn(1001, 32, device=device)
for example in (train_an_ensemble, take_a_private_step, share_a_whole_batch):
    example(init_device_mesh(device, (dist.get_world_size(),)), inputs, inputs[:, 0].sin())
dist.destroy_process_group()
