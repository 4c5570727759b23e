"""Two single-threaded gloo ranks against one, on compute-bound work."""

import json
import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.timing import ROUNDS, Timing, seconds
from treevmap import stack, vmap


def shared_batch():
    w, x = torch.randn(512, 512) / 22, torch.randn(8192, 512)

    def func(r):
        for _ in range(16):
            r = (r @ w).tanh()
        return r.sum()

    alone, shared = vmap(func, chunk_size=256), vmap(func, chunk_size=256, group=dist.group.WORLD)
    return lambda: alone(x), lambda: shared(x)


def sharded_ensemble():
    """One step of Adam. It gives the loss before the step."""
    # Importing DTensor takes a second, which the other sections need not wait for.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    def member():
        hidden = [layer for size in (64, 256) for layer in (nn.Linear(size, 256), nn.ReLU())]
        return nn.Sequential(*hidden, nn.Linear(256, 10))

    members, mesh = [member() for _ in range(64)], init_device_mesh("cpu", (2,))
    x, labels = torch.randn(256, 64), torch.randint(10, (256,))
    whole, sharded = stack(members), stack(members)
    for layer in sharded.children():
        for name, weight in layer.named_parameters():
            setattr(layer, name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)])))
    total_loss = vmap(lambda net: nn.functional.cross_entropy(net(x), labels), reduce="sum")

    def training(ensemble):
        optimizer = torch.optim.Adam(ensemble.parameters())

        def step():
            optimizer.zero_grad()
            (loss := total_loss(ensemble)).backward()
            optimizer.step()
            return torch.tensor(loss.item())

        return step

    return training(whole), training(sharded)


WORKLOADS = {
    "`group=`: 16 layers of 512x512, 8,192 examples": shared_batch,
    "Sharded ensemble: an Adam step for 64 MLPs (64, 256, 256, 10) on 256 rows": sharded_ensemble,
}


def race(rank, alone, together):
    for _ in range(3):
        torch.testing.assert_close(together(), alone(), rtol=1e-4, atol=1e-4)
    one, two = [], []
    for _ in range(ROUNDS):
        if rank == 0:
            one.append(seconds(alone, 1, "cpu"))
        dist.barrier()
        # The barrier makes this the time of the slower rank.
        two.append(seconds(lambda: (together(), dist.barrier()), 1, "cpu"))
    return one, two


def worker(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    samples = {name: race(rank, *make()) for name, make in WORKLOADS.items()}
    if rank == 0:
        print(json.dumps(samples))
    dist.destroy_process_group()


def one_and_two() -> dict[str, tuple[Timing, Timing]]:
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.ranks", str(rank), f"{folder}/store"],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.PIPE,
            )
            for rank in range(2)
        ]
        samples = json.loads([process.communicate()[0] for process in workers][0])  # noqa: RUF015
    return {name: (Timing(one), Timing(two)) for name, (one, two) in samples.items()}


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])
