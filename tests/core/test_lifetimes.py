"""Nothing that treevmap keeps may hold the user's tensors or classes."""

import dataclasses
import gc
import sys
import weakref

import pytest
import torch
from support import identity
from tensordict import TensorDict, lazy_stack
from torch import nn

from treevmap import vmap

OPTIONS = [{}, {"chunk_size": 2}, {"chunk_size": "auto"}, {"mode": "auto"}, {"mode": "loop"}]
OPTIONS += [{"checkpoint": True}, {"reduce": "sum"}, {"randomness": "same", "chunk_size": 2}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_tensors_and_classes_are_released(options):
    mapped = vmap(lambda p, t, m, w: (p, t["a"] * w, m(p.x)), (0, 0, 0, None), **options)

    def use():
        cls = dataclasses.make_dataclass("Local", ["x"])
        x, w = torch.randn(4, 3), torch.randn(3, requires_grad=True)
        members = nn.ModuleList(nn.Linear(3, 1) for _ in range(4))
        mapped(cls(x), lazy_stack([TensorDict(a=row) for row in x]).lock_(), members, w)
        return [weakref.ref(value) for value in (cls, x, w, members[0].weight)]

    references = use()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_tensors_need_no_garbage_collection(options):
    mapped = vmap(lambda d: d["x"] * 2, **options)
    mapped({"x": torch.ones(9)})
    gc.disable()
    try:
        x = torch.ones(9)
        references = weakref.ref(x), weakref.ref(mapped({"x": x}))
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_soak_of_100_000_calls():
    td, x = TensorDict(a=torch.ones(4), batch_size=[4]), torch.ones(4)
    whole, chunked, sized = (
        vmap(identity),
        vmap(identity, chunk_size=2),
        vmap(identity, chunk_size="auto"),
    )

    def soak(rounds):
        for _ in range(rounds):
            whole(td), chunked({"x": x}), sized(x), vmap(identity)(x)
        gc.collect()
        return sys.getallocatedblocks()

    before = soak(100)
    assert soak(25_000) - before < 1000
