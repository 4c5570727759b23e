"""What becomes of a run of auto mode, as a table."""

import pytest
import torch

from treevmap.auto.stops import Stop
from treevmap.auto.verdict import Findings, Verdict, verdict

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
