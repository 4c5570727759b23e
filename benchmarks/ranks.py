"""Two single-threaded gloo ranks against one, on compute-bound work."""

import json
import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist

from benchmarks.timing import ROUNDS, Timing, seconds
from treevmap import vmap


def worker(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    w, x = torch.randn(512, 512) / 22, torch.randn(8192, 512)

    def func(r):
        for _ in range(16):
            r = (r @ w).tanh()
        return r.sum()

    alone, shared = vmap(func, chunk_size=256), vmap(func, chunk_size=256, group=dist.group.WORLD)
    torch.testing.assert_close(shared(x), alone(x))
    samples = {"one": [], "two": []}
    for _ in range(ROUNDS):
        if rank == 0:
            samples["one"].append(seconds(lambda: alone(x), 1, "cpu"))
        dist.barrier()
        samples["two"].append(seconds(lambda: shared(x), 1, "cpu"))
    if rank == 0:
        print(json.dumps(samples))
    dist.destroy_process_group()


def one_and_two() -> tuple[Timing, Timing]:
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
    return Timing(samples["one"]), Timing(samples["two"])


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])
