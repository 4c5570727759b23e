"""Counts the Python calls into treevmap, so that overhead cannot creep up unnoticed."""

import os
import subprocess
import sys

import pytest
import torch
from support import host_only
from tensordict import TensorDict

import treevmap
from treevmap import vmap

pytestmark = host_only
PACKAGE = os.path.dirname(treevmap.__file__)


def calls_in(function, *args):
    """Of the third run, as the first ones learn about the function."""
    function(*args), function(*args)
    files, before = [], sys.getprofile()
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        function(*args)
    finally:
        sys.setprofile(before)
    return sum(name.startswith(PACKAGE) for name in files)


def test_a_plain_call():
    x = torch.ones(8, 3)
    assert calls_in(vmap(lambda r: r + 1), x) <= 16
    assert calls_in(vmap(lambda d: d["x"] + 1), TensorDict(x=x, batch_size=[8])) <= 70


def test_each_chunk():
    mapped = vmap(lambda d: d["x"] + 1, chunk_size=1)
    few, many = (calls_in(mapped, {"x": torch.ones(size)}) for size in (50, 100))
    assert (many - few) / 50 <= 17


@pytest.mark.parametrize(("mode", "most"), [("strict", 0), ("auto", 2.5)])
def test_each_op(mode, most):
    def chain(x, steps):
        for _ in range(steps):
            x = torch.where(x > 0, x * 2, x).sin()
        return x

    few, many = (calls_in(vmap(chain, (0, None), mode=mode), torch.ones(4, 2), n) for n in (10, 30))
    assert (many - few) / 80 <= most


def test_plain_torch_vmap_meets_no_python_kernel_on_common_ops():
    program = """if True:
        import torch, treevmap
        from test_overhead import calls_in
        treevmap.vmap(lambda r: r @ r)(x := torch.ones(4, 2, 2))
        f = lambda r: torch.where(r > 0, r @ r, r * r)[0] @ r
        assert calls_in(torch.vmap(f), x) == 0
    """
    path = os.pathsep.join(sys.path)
    assert (
        subprocess.run(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}
        ).returncode
        == 0
    )


def test_a_compiled_step():
    mapped = vmap(lambda x: treevmap.cond(x[0] > 0, lambda: x * 2, lambda: x), compile=True)
    assert calls_in(mapped, torch.ones(4, 2)) <= 360
