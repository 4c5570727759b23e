"""Times torch.vmap in a second process, in which treevmap installs nothing."""

import contextlib
import multiprocessing
import warnings

import torch

from benchmarks.timing import seconds
from treevmap.core.installs import TABLE


def _serve(connection, workloads, device):
    warnings.simplefilter("ignore")
    if device != "cpu":
        torch.set_default_device(device)
    torch.manual_seed(0)
    remaining, workload = iter(workloads()), None
    connection.send("ready")
    while (request := connection.recv()) is not None:
        title, name, repeats = request
        while workload is None or workload.title != title:
            workload = next(remaining)
        took = seconds(workload.contenders[name], repeats, device)
        assert not any(row.is_installed for row in TABLE)
        connection.send(took)


@contextlib.contextmanager
def untouched(workloads, device):
    """Gives `timer(title, name, repeats)` for the contenders of `workloads()`, in their order."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, workloads, device), daemon=True)
    process.start()
    theirs.close()
    ours.recv()  # its imports would take a core from the first workload

    def timer(*request):
        ours.send(request)
        return ours.recv()

    yield timer
    ours.send(None)
    process.join()
