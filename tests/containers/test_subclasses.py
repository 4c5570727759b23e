"""Tensor subclasses keep their class, attributes and overrides."""

import contextlib

import pytest
import torch
from oracle import loop
from support import counted, needs_torchscript
from tensordict import TensorDict, lazy_stack
from torch.testing import assert_close

from treevmap import stack, unstack, vmap


class Degrees(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.sin:
            return torch.deg2rad(args[0].as_subclass(torch.Tensor)).sin()
        return super().__torch_function__(func, types, args, kwargs or {})


class Masked(torch.Tensor):
    """Indexing also indexes the mask, but not the frame."""

    def __getitem__(self, index):
        return masked(super().__getitem__(index), self.mask[index], self.frame)


def masked(values, mask, frame):
    tensor = values.as_subclass(Masked)
    tensor.mask, tensor.frame = mask, frame
    return tensor


def test_overrides_apply_inside(chunk_size, mode):
    angles = torch.tensor([30.0, 90.0, 270.0, 0.0]).as_subclass(Degrees)
    angles.source = "compass"
    mapped = vmap(lambda a: (torch.sin(a), a * 2, a), chunk_size=chunk_size, mode=mode)
    sine, double, same = mapped(angles)
    assert_close(sine, loop(torch.sin, angles))
    assert (type(sine), type(double), same.source) == (torch.Tensor, Degrees, "compass")
    assert type(stack(unstack(angles))) is Degrees


def test_tensor_attributes_are_mapped_if_indexing_maps_them(chunk_size, mode):
    x, frame = torch.randn(3, 3), torch.randn(3, 3)

    def func(row):
        return row, (row.as_subclass(torch.Tensor) * row.mask) @ row.frame

    same, got = vmap(func, chunk_size=chunk_size, mode=mode)(masked(x, x > 0, frame))
    assert_close((got, same.mask, same.frame), (x.relu() @ frame, x > 0, frame))


def test_writes_and_out(chunk_size):
    angles, out = torch.zeros(4).as_subclass(Degrees), torch.empty(4)
    vmap(lambda a: a.add_(1), chunk_size=chunk_size, out=out)(angles)
    assert angles.tolist() == out.tolist() == [1] * 4


@needs_torchscript
@pytest.mark.parametrize("retains", [False, True])
@pytest.mark.parametrize("maker", ["randn_SO3", "randn_SE3"])
def test_pypose(maker, retains, chunk_size, mode):
    import pypose as pp

    make, context = getattr(pp, maker), pp.retain_ltype if retains else contextlib.nullcontext
    a, b, points = pp.Parameter(make(5)), make(5), torch.randn(5, 3)

    @counted
    def func(a, b, point):
        return a * b, (a * b).Inv().Act(point)

    with context():
        product, moved = vmap(func, chunk_size=chunk_size, mode=mode)(a, b, points)
    assert func.calls == (5 if mode == "loop" else -(-5 // (chunk_size or 5)))
    want_product, want = func(a, b, points)
    assert type(product) is pp.LieTensor and product.ltype is b.ltype
    assert_close((product.tensor(), moved), (want_product.tensor(), want))
    assert_close(*[torch.autograd.grad(y.square().sum(), a) for y in (moved, want)])


def test_the_class_is_the_one_that_indexing_gives(mode):
    class Image(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    images = torch.ones(2, 3).as_subclass(Image)
    assert vmap(lambda r: (r, type(r)), mode=mode)(images)[1] is type(images[0])


def test_subclasses_and_plain_tensors_stack_together():
    angles = torch.tensor([1.0, -1.0]).as_subclass(Degrees)
    assert vmap(lambda a: a if a > 0 else torch.zeros(()), mode="auto")(angles).tolist() == [1, 0]
    members = lazy_stack([TensorDict(a=angles[0]), TensorDict(a=torch.tensor(5.0))])
    assert vmap(lambda t: t["a"] * 2)(members).tolist() == [2, 10]
