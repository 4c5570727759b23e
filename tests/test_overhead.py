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

pytestmark = [
    host_only,
    pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the counts are for 2.13"),
]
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


def in_a_new_process(function):
    """Kernels that other tests have installed, as for traces, would add their own calls."""
    program = f"import test_overhead; test_overhead.{function.__name__}()"
    path = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, check=True
    )


def count_for_each_op():
    def chain(x, steps):
        for _ in range(steps):
            x = torch.where(x > 0, x * 2, x).sin()
        return x

    for mode, most in (("strict", 0), ("auto", 2.5)):
        mapped = vmap(chain, (0, None), mode=mode)
        few, many = (calls_in(mapped, torch.ones(4, 2), steps) for steps in (10, 30))
        assert (many - few) / 80 <= most, mode


def count_under_plain_torch_vmap():
    vmap(lambda r: r @ r)(x := torch.ones(4, 2, 2))
    assert calls_in(torch.vmap(lambda r: torch.where(r > 0, r @ r, r * r)[0] @ r), x) == 0


@pytest.mark.parametrize("count", [count_for_each_op, count_under_plain_torch_vmap])
def test_common_ops_meet_no_python_kernel(count):
    in_a_new_process(count)


def test_a_compiled_step():
    mapped = vmap(lambda x: treevmap.cond(x[0] > 0, lambda: x * 2, lambda: x), compile=True)
    assert calls_in(mapped, torch.ones(4, 2)) <= 360


def test_an_import_in_the_first_run_does_not_keep_later_ones_traced(tmp_path, monkeypatch):
    (tmp_path / "careful.py").write_text("try:\n    int('x')\nexcept Exception:\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        __import__("careful")
        tracers.append(sys.gettrace())
        return x

    tracers, mapped = [], vmap(function)
    mapped(torch.ones(2)), mapped(torch.ones(2))
    assert [tracer is sys.gettrace() for tracer in tracers] == [False, True]


def test_a_mapped_linear_layer_does_not_scale_its_bias():
    weights, biases, x = torch.randn(4, 3, 2), torch.randn(4, 3), torch.randn(5, 2)
    with torch.profiler.profile() as profile:
        got = vmap(lambda w, b: torch.nn.functional.linear(x, w, b))(weights, biases)
    assert "aten::mul" not in {event.name for event in profile.events()}
    torch.testing.assert_close(got, x @ weights.mT + biases[:, None])
