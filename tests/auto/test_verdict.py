"""What becomes of a run of auto mode, as a table."""

import pytest
import torch
from oracle import loop
from support import auto, may_loop
from torch.testing import assert_close

from treevmap.auto.verdict import Findings, Stop, Verdict, verdict

STOPS = {
    "none": None,
    "plain": Stop("", ""),
    "split": Stop("", "", labels=torch.tensor([0, 1])),
    "redo": Stop("", "", redo=(1,)),
    "set-up": Stop("", "", may_pass=True),
}
TABLE = """
    ALL_ROWS   none    has_graph
    LOOP       plain   raised
    LOOP       split   raised wrote_shared
    FIRST_ROW  plain
    FIRST_ROW  split
    REGROUP    split   has_graph
    LOOP       plain   has_graph
    FIRST_ROW  set-up  has_graph
    FIRST_ROW  plain   has_graph drew_outside_torch
    FIRST_ROW  split   has_graph wrote_with_history
    REGROUP    redo    differs_from_loop
    LOOP       plain   differs_from_loop
    FIRST_ROW  plain   differs_from_loop wrote_with_history
    LOOP       plain   read_a_draw
    FIRST_ROW  plain   read_a_draw wrote_shared is_in_order
    FIRST_ROW  split   has_graph wrote_shared is_in_order
    TRY_AGAIN  split   wrote_shared
    TRY_AGAIN  plain   wrote_shared is_in_order differs_from_loop
    LOOP       split   wrote_shared is_second_try
    FIRST_ROW  plain   wrote_alias is_in_order
    LOOP       split   wrote_alias
"""


@pytest.mark.parametrize("row", TABLE.strip().splitlines(), ids=str.strip)
def test_verdict(row):
    want, stop, *seen = row.split()
    assert verdict(Findings(stop=STOPS[stop], **dict.fromkeys(seen, True))) is Verdict[want]


# Each of these programs gives a wrong answer if one finding goes unnoted.


@pytest.mark.filterwarnings("ignore::treevmap.LoopDifferenceWarning")
def test_python_keeps_the_tensor_of_the_last_example_that_kept_one():
    def func(v):
        if v[0] > 0 or v[1] > 0:
            kept["last"] = v[2] * 1
        return v

    first, second, neither, kept = [1, 0], [0, 1], [0, 0], {}
    paths = [first, first, neither, second, second, first, neither]
    auto(func)(torch.tensor([[*path, number] for number, path in enumerate(paths)]))
    assert kept["last"] == 5


@may_loop
def test_a_backward_pass_that_cannot_be_repeated_for_the_first_row():
    def func(r):
        y = (r * w).exp()
        y.sum().backward()
        y.detach().mul_(2)
        return count.add_(1) * 1

    x, w, count = torch.randn(4, 3), torch.ones(3, requires_grad=True), torch.zeros(())
    assert auto(func)(x).tolist() == [1, 2, 3, 4]
    assert_close(w.grad, (x * x.exp()).sum(0))


@may_loop
def test_a_group_that_writes_to_its_copy_and_reads_the_original():
    def func(r):
        return r.add_(1) * 0 + x.sum() if r > 0 else r

    x = torch.tensor([-1.0, 1, 1, -1, -1])
    assert auto(func)(x).tolist() == [-1, 0, 1, -1, -1]


@may_loop
def test_a_write_through_a_view_of_a_copy():
    def func(m, i):
        m = m * 1
        m[i][:1].add_(1)
        return m

    m, i = torch.zeros(4, 2, 3), torch.tensor([0, 1, 1, 0])
    assert_close(auto(func)(m, i), loop(func, m, i))
