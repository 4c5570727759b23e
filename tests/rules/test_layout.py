"""In-place changes of shape, and ops that address memory."""

import pytest
import torch
from oracle import loop
from support import auto, counted, may_loop
from torch import nn
from torch.testing import assert_close

from treevmap import vmap

X = torch.arange(12.0).view(3, 2, 2)


@pytest.mark.parametrize(
    "func",
    [
        lambda m: m.t_(),
        lambda m: m.transpose_(0, 1).mul_(2),
        lambda m: m.swapaxes_(0, 1),
        lambda m: m.unsqueeze_(1).squeeze_(),
        lambda m: (m.unsqueeze_(0), m + 0)[1],
        lambda m: m.as_strided_((2,), (3,)),
        lambda m: m.resize_(3),
        lambda m: m.clone().resize_(2),
        lambda m: m.clone().resize_as_(m[:1]),
        lambda m: m.new_empty(0).resize_(2, 2).copy_(m),
        lambda m: m.as_strided((2,), (3,)),
        lambda m: m.as_strided((2,), (1,), m.storage_offset() + 1),
        lambda m: (m * 1).as_strided((2,), (1,), 1),
    ],
)
def test_the_callers_tensor_keeps_its_shape(func, mode, chunk_size):
    ours, theirs, func = X.clone(), X.clone(), counted(func)
    want = loop(func, theirs)
    func.calls = 0
    assert_close(vmap(func, mode=mode, chunk_size=chunk_size)(ours), want)
    assert_close(ours, theirs, check_stride=True)
    assert mode == "loop" or chunk_size or func.calls == 1


@may_loop
@pytest.mark.parametrize(
    "func",
    [
        lambda m: m.clone().resize_(6)[:4],
        lambda m: m.clone().T.resize_(3),
        lambda m: m.as_strided((2,), (1,), 1),
        lambda m: m.clone().set_(m[0] * 2),
    ],
)
def test_what_would_mix_examples_is_refused(func):
    with pytest.raises(RuntimeError, match=r'mode="auto"'):
        vmap(func)(X)
    assert_close(auto(func)(X), loop(func, X))


@may_loop
def test_a_members_own_tensor():
    layers = nn.ModuleList(nn.Linear(2, 3).requires_grad_(False) for _ in "ab")
    with pytest.raises(RuntimeError, match="member's own tensor"):
        vmap(lambda layer: layer.weight.t_().sum())(layers)
    assert layers[0].weight.shape == (3, 2)


@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_a_row_stays_a_row_when_its_base_is_transposed_in_place(mode):
    def row_after_write(x, i):
        x = x.clone()
        row = x[i]
        x.t_().add_(1)
        return row

    xs, indices = torch.arange(18.0).view(2, 3, 3), torch.tensor([0, 2])
    expected = torch.stack([*map(row_after_write, xs, indices)])
    assert_close(vmap(row_after_write, mode=mode)(xs, indices), expected)
