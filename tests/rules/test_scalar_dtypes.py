"""A scalar for each example promotes as a scalar does, and not as the vector of all of them."""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import loop
from support import host_only
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from treevmap import grad, vmap

DTYPES = torch.half, torch.bfloat16, torch.float, torch.double, torch.uint8, torch.int32, torch.long
OPS = {
    **{
        name: getattr(torch, name)
        for name in ["add", "mul", "div", "floor_divide", "atan2", "copysign"]
    },
    **{name: getattr(torch, name) for name in ["xlogy", "gt", "eq", "maximum", "clamp_min"]},
    **{name: lambda a, b, n=name: getattr(a.clone(), n)(b) for name in ("mul_", "div_", "gcd_")},
    "where": lambda a, b: torch.where(a > 1, a, b),
    "div_floor": lambda a, b: a.div(b, rounding_mode="floor"),
}


def operand(values, dtype):
    values = torch.tensor(values)
    return values.to(dtype) if dtype.is_floating_point else values.ceil().long().to(dtype)


@pytest.mark.parametrize("name", OPS)
def test_every_pair_of_dtypes(name):
    compared = 0
    for left, right, is_scalar in itertools.product(DTYPES, DTYPES, (False, True)):
        a, b = operand([[1e-3, 0.1], [3.0, 2e-3]], left), operand([70001.0, 0.1], right)
        a = a[:, 0] if is_scalar else a
        for args, dims in [((a, b), (0, 0)), ((a[0], b), (None, 0)), ((a, b[0]), (0, None))]:
            try:
                want = loop(OPS[name], *args, in_dims=dims)
            except RuntimeError:
                continue
            if not (name.endswith("_") and dims[0] is None):
                got, compared = vmap(OPS[name], dims)(*args), compared + 1
                assert_close(got, want, equal_nan=True, msg=f"{left} {right} {is_scalar} {dims}")
    assert compared > 30


@pytest.mark.parametrize(
    ("func", "x"),
    [
        (lambda s: s * 1e5, torch.full((2,), 1e-3).half()),
        (lambda s: s.clone().bitwise_and_(6), torch.tensor([3, 5])),
        (lambda s: s.copysign(-1) + torch.xlogy(2, s), torch.tensor([3.0, 5])),
        (lambda s: s / 256, torch.tensor([128, 64], dtype=torch.uint8)),
    ],
)
def test_python_numbers_are_not_narrowed(func, x, mode):
    assert_close(vmap(func, mode=mode)(x), loop(func, x))


def test_a_scaled_gradient():
    h, s = torch.full((2, 3), 1e-3).half(), torch.full((2,), 1e5)
    want = loop(torch.func.grad(lambda s, h: (h * s).sum()), s, h)
    assert_close(vmap(grad(lambda s, h: (h * s).sum()))(s, h), want)


def test_the_users_code_in_a_backward_pass():
    class Scaling(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda h, s: h * 1)
        setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(inputs[1]))
        backward = staticmethod(lambda ctx, g: (g * 1e-3 * ctx.saved_tensors[0], None))

    def recomputed(h, s):
        return checkpoint(lambda h: (h * s / 100).square(), h, use_reentrant=False)

    h, s = torch.full((2, 3), 1e-3).half(), torch.full((2,), 1e5)
    for func in (Scaling.apply, recomputed):
        slope = grad(lambda h, s, func=func: (func(h, s) / 2).sum())
        assert_close(vmap(slope)(h, s), loop(slope, h, s))


@dataclasses.dataclass
class Settings:
    table: torch.Tensor


def many_ops(s):
    """Enough of them for the rules to be worth leaving off. It gives 1."""
    return math.prod([s / s] * 12)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.full((3,), 1e-3))

    def forward(self, s):
        return self.table * s * many_ops(s)


TABLE = {}


def _through_global(s):
    return TABLE["now"] * s * many_ops(s)


@pytest.mark.parametrize("way", ["closure", "attribute", "global", "argument", "flag", "module"])
def test_a_dtype_that_appears_in_a_later_call(way):
    """The rules are left off only while nothing that the function can reach needs them."""
    table, settings, s = torch.full((3,), 1e-3), Settings(None), torch.full((2,), 1e5)
    halves, model = False, torch.nn.Sequential(Scaled())
    func = {
        "closure": lambda s: table * s * many_ops(s),
        "attribute": lambda s: settings.table * s * many_ops(s),
        "module": model,
        "global": _through_global,
        "argument": lambda s, table: table * s * many_ops(s),
        "flag": lambda s: (
            (torch.full((3,), 1e-3).half() if halves else torch.ones(3)) * s * many_ops(s)
        ),
    }[way]
    dims = (0, None) if way == "argument" else (0,)
    mapped = vmap(func, dims)
    for dtype in (torch.float, torch.float, torch.float, torch.half):
        table = settings.table = TABLE["now"] = table.to(dtype)
        model.to(dtype)
        halves, args = dtype is torch.half, (s, table)[: len(dims)]
        assert_close(mapped(*args), loop(func, *args, in_dims=dims))


X = torch.arange(9.0).view(3, 3) / 7


def _enters_autocast(r):
    with torch.autocast("cpu"):
        inside = F.linear(r, X, X[0])
    return inside, F.linear(r, X, X[0])


@pytest.mark.parametrize(
    "func",
    [
        lambda r: F.linear(r, X, X[0]),
        lambda r: r.dot(r),
        lambda r: X.mv(r),
        lambda r: torch.einsum("i,ij->j", r, X),
        lambda r: F.mse_loss(r @ X, r),
        lambda r: torch.stack([r @ X, r]),
        lambda r: grad(lambda r: torch.einsum("i,ij->j", r, X).float().square().sum())(r),
        lambda r: torch.is_autocast_enabled("cpu") * r,
        _enters_autocast,
    ],
)
@pytest.mark.parametrize("is_on", [True, False])
@host_only
def test_autocast_sees_one_example(func, is_on, mode):
    with torch.autocast("cpu", enabled=is_on):
        assert_close(vmap(func, mode=mode)(X.cpu()), loop(func, X.cpu()))


@pytest.mark.parametrize("name", ["bitwise_and_", "bitwise_or_", "__ixor__"])
def test_a_bitwise_write_to_a_narrow_scalar_is_kept(name):
    def write(flags):
        return getattr(flags.clone(), name)(torch.tensor(6))

    flags = torch.tensor([5, 9], dtype=torch.int32)
    assert_close(vmap(write)(flags), torch.stack([*map(write, flags)]))
