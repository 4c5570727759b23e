"""Values that pass through the map, though they seem to belong to the batch, get a warning."""

import pytest
import torch
from support import needs_torchscript
from torch.utils.data import default_collate

from treevmap import LoopDifferenceWarning, vmap


class Field:
    def __init__(self, values, shape):
        self.values, self.memo = values, {"shape": shape}


def first(row):
    return row["x"]


def test_collated_strings(mode):
    batch = default_collate([{"x": 1.0, "source": source} for source in ("web", "book", "web")])
    with pytest.warns(
        LoopDifferenceWarning, match=r"row\['source'\].*NonTensorStack.*None"
    ) as seen:
        assert vmap(lambda row: row["x"] * len(row["source"]), mode=mode)(batch).tolist() == [3] * 3
    assert len(seen) == 1 and seen[0].filename == __file__
    vmap(first, ({"source": None, ...: 0},), mode=mode)(batch)


def test_other_columns():
    x = torch.ones(2)
    for column in ([1, 2], ("a", "b"), [None, "b"]):
        with pytest.warns(LoopDifferenceWarning, match=r"row\['y'\]"):
            vmap(first)({"x": x, "y": column})
    for setting in ((3, 3), ["a", "b", "c"], "ab", [x, 1]):
        vmap(first)({"x": x, "y": setting})


def test_a_cached_shape():
    x = torch.ones(5, 3)
    with pytest.warns(LoopDifferenceWarning, match=r"f\.memo\['shape'\].*whole batch.*register"):
        vmap(lambda f: f.values)(Field(x, x.shape))
    vmap(lambda f: f.values)(Field(x, x.shape[1:]))


@needs_torchscript
def test_linear_operator():
    from linear_operator.operators import KroneckerProductLinearOperator

    operator = KroneckerProductLinearOperator(*torch.ones(2, 5, 3, 3))
    assert operator.shape == (5, 9, 9)
    with pytest.warns(LoopDifferenceWarning, match="register"):
        vmap(lambda op: op.representation())(operator)
