import json
import os
import subprocess
import sys

import pytest
import ranks_worker

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Three real gloo processes, on loopback."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, ranks_worker.__file__, folder]
    workers = [subprocess.Popen([*command, str(r)], env=os.environ | loopback) for r in range(3)]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("name", ranks_worker.SCENARIOS)
def test_on_three_ranks(outcomes, name):
    for rank, outcome in enumerate(outcomes):
        assert outcome[name] == "passed", f"rank {rank}: {outcome[name]}"


def test_a_call_without_dtensors_does_not_import_them():
    program = (
        "import sys, torch, treevmap; treevmap.vmap(torch.sin, chunk_size=2)(torch.ones(3));"
        "print('torch.distributed.tensor' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
