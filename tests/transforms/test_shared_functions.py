"""A Function of tensors that all examples share, against `backward()` through a loop."""

import itertools

import pytest
import torch
from oracle import loop
from support import may_loop
from torch.autograd import Function
from torch.testing import assert_close

import treevmap


def masked_in_place(g, w):
    g = g.clone()
    g[w.abs() > 1] = 0
    return g


LINEAR = {
    "straight through": lambda g, w: g,
    "reversal": lambda g, w: -0.5 * g,
    "mask": lambda g, w: g * (w.abs() <= 1),
    "where": lambda g, w: torch.where(w > 0, g, 0),
    "mask in place": masked_in_place,
    "projection": lambda g, w: g - w * (g @ w) / w.norm() ** 2,
}
OTHERS = {
    "clip": lambda g, w: g.clamp(-1, 1),
    "normalize": lambda g, w: g / g.norm(),
    "square": lambda g, w: g * g,
    "decay": lambda g, w: g + 0.1 * w,
    "fill": lambda g, w: g.masked_fill(w > 0, 1),
    "own mask": lambda g, w: g * (g > 0),
    "round": lambda g, w: g.long().to(g.dtype),
    "floor": lambda g, w: g.div(2, rounding_mode="floor"),
    "constant": lambda g, w: torch.ones_like(w),
}
BACKWARDS = LINEAR | OTHERS


def function_with(change, style):
    class Classic(Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return w * 2

        @staticmethod
        def backward(ctx, g):
            return change(g, *ctx.saved_tensors)

    class Generated(Classic):
        generate_vmap_rule = True
        forward = staticmethod(lambda w: w * 2)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

    if style == "kernel":
        return treevmap.kernel(Classic.apply)
    return (Classic if style == "classic" else Generated).apply


@may_loop
@pytest.mark.parametrize("style", ["classic", "generated", "kernel"])
@pytest.mark.parametrize("name", BACKWARDS)
def test_each_example_gets_its_own_backward_unless_that_is_linear(name, style):
    function, shapes = function_with(BACKWARDS[name], style), []

    def example(w, row):
        shapes.append(torch.func.debug_unwrap(h := function(w)).shape)
        return (h * row).sin().sum()

    w, x = torch.tensor([0.5, -2, 1.5], requires_grad=True), 3 * torch.randn(2, 2, 3)
    want = torch.autograd.grad(loop(lambda row: example(w, row), x.flatten(0, 1)).sum(), w)[0]
    for mode, is_nested in itertools.product(["strict", "auto"], [False, True]):

        def total(w, mode=mode, is_nested=is_nested):
            mapped = treevmap.vmap(example, (None, 0), mode=mode, chunk_size=3)
            if is_nested:
                return treevmap.vmap(mapped, (None, 0), mode=mode)(w, x).sum()
            return mapped(w, x.flatten(0, 1)).sum()

        shapes.clear()
        assert_close(treevmap.grad(total)(w), want)
        if style != "classic" or mode == "auto":  # strict mode refuses it without our grad
            assert_close(torch.autograd.grad(total(w), w)[0], want)
        assert name not in LINEAR or {*shapes} == {w.shape}


def test_the_trial_of_a_backward_leaves_no_trace():
    def change(g, w):
        calls.add_(1)
        return g + torch.rand_like(g)

    calls, state = torch.zeros(()), torch.get_rng_state()
    w = torch.ones(3, requires_grad=True)
    for backward in (change, lambda g, w: g * torch.rand(3)):
        function = function_with(backward, "generated")
        treevmap.vmap(lambda row, function=function: function(w) * row)(torch.ones(2, 3))
    assert calls == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_a_write_in_place_with_a_backward_that_is_not_linear_raises():
    class Clip(Function):
        forward = staticmethod(lambda w: w.mul_(2))
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.mark_dirty(output))
        backward = staticmethod(lambda ctx, g: g.clamp(-1, 1))
        vmap = staticmethod(lambda info, dims, w: (Clip.apply(w), dims[0]))

    w = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="Clip writes to a tensor that all examples share"):
        treevmap.vmap(lambda row: Clip.apply(w * 1) * row)(torch.ones(2, 3))
