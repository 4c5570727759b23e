"""`.grad` of a member or an example is its own gradient, and what is done to it goes back."""

import copy
import functools

import pytest
import torch
from oracle import loop
from support import counted, host_only, may_loop
from torch import nn
from torch.testing import assert_close

import treevmap
from treevmap import vmap

KINDS = pytest.mark.parametrize("kind", [treevmap.stack, nn.ModuleList])


def trained(kind):
    """An ensemble with gradients, and plain twins of its members with the same ones."""
    members, x = [nn.Linear(3, 2) for _ in range(3)], torch.randn(4, 3)
    ensemble = kind(copy.deepcopy(members))
    vmap(lambda member: member(x).sin().sum())(ensemble).sum().backward()
    for member in members:
        member(x).sin().sum().backward()
    return ensemble, members, x


def column(ensemble, name, read):
    if isinstance(ensemble, (list, nn.ModuleList)):
        values = [read(getattr(member, name)) for member in ensemble]
        return None if values == [None] * len(values) else torch.stack(values)
    return read(getattr(ensemble, name))


def assert_alike(ensemble, members):
    for name in ("weight", "bias"):
        for read in (torch.detach, lambda weight: weight.grad):
            assert_close(column(ensemble, name, read), column(members, name, read))


def clip(member, x):
    return nn.utils.clip_grad_norm_(member.parameters(), 0.5)


def clip_values(member, x):
    nn.utils.clip_grad_value_(member.parameters(), 0.1)
    return member.bias.grad


def step(optimizer, member, x, **settings):
    optimizer(member.parameters(), lr=0.1, **settings).step()
    return member(x).detach()


def assign(member, x):
    member.weight.grad = member.weight.grad * member.bias.detach()[:, None]
    member.bias.grad = None
    return x


def forget(member, x):
    member.zero_grad()
    return x


USES = [clip, clip_values, assign, forget]
USES += [
    functools.partial(step, optimizer, foreach=foreach, weight_decay=0.1)
    for optimizer in (torch.optim.SGD, torch.optim.AdamW)
    for foreach in (False, True)
]


@may_loop
@KINDS
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("use", USES)
def test_the_gradient_of_a_member(kind, use, mode, chunk_size):
    ensemble, members, x = trained(kind)
    got = vmap(lambda member: use(member, x), mode=mode, chunk_size=chunk_size)(ensemble)
    assert_close(got, torch.stack([use(member, x) for member in members]))
    assert_alike(ensemble, members)


@KINDS
def test_clipping_is_vectorized_in_auto_mode(kind):
    ensemble, _, x = trained(kind)
    vmap(func := counted(lambda member: clip(member, x)), mode="auto")(ensemble)
    assert func.calls == 1


@may_loop
@KINDS
@pytest.mark.parametrize("mode", ["auto", "loop"])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_whole_training_step(kind, mode, has_gradients):
    def train(member):
        member(x).square().sum().backward()
        norm = clip(member, x)
        step(torch.optim.SGD, member, x)
        return norm

    ensemble, members, x = trained(kind)
    for model in () if has_gradients else (ensemble, *members):
        model.zero_grad()
    assert_close(vmap(train, mode=mode)(ensemble), torch.stack([*map(train, members)]))
    assert_alike(ensemble, members)


def test_the_gradient_of_an_example(mode, chunk_size):
    x = torch.randn(2, 3, requires_grad=True)
    x.grad = before = torch.randn(2, 3)
    want = before.T * 2
    assert_close(vmap(lambda r: r.grad.mul_(2), 1, mode=mode, chunk_size=chunk_size)(x), want)
    assert x.grad is before and x.grad.equal(want.T)


def test_a_first_gradient_is_assigned(mode, chunk_size):
    def func(r):
        r.grad = r.detach() * 2
        return r

    x = torch.randn(3, 2, requires_grad=True)
    vmap(func, mode=mode, chunk_size=chunk_size)(x)
    assert_close(x.grad, x * 2)


def test_a_gradient_that_appears_between_calls():
    mapped, x = vmap(lambda r: r if r.grad is None else r.grad), torch.zeros(3)
    assert mapped(x).sum() == mapped(x).sum() == 0
    x.grad = torch.ones(3)
    assert mapped(x).sum() == 3


FOREACH = [
    lambda a, b: torch._foreach_add(a, b, alpha=2),
    lambda a, b: torch._foreach_mul(a, [2.0, 3.0]),
    lambda a, b: torch._foreach_div(a, b[0][0]),
    lambda a, b: torch._foreach_addcmul(a, b, b, 0.5),
    lambda a, b: torch._foreach_addcdiv(a, a, b, torch.tensor([1.0, 2.0], device="cpu")),
    lambda a, b: torch._foreach_lerp(a, b, 0.3),
    lambda a, b: torch._foreach_norm(a, 1, torch.float64),
    lambda a, b: torch._foreach_maximum(a, 0.5),
    lambda a, b: torch._foreach_pow(2.0, a),
    lambda a, b: torch._foreach_max(a),
    lambda a, b: (torch._foreach_minimum_(a, b), torch._foreach_sqrt_(a), a)[2],
    lambda a, b: (torch._foreach_copy_(a, b), torch._foreach_zero_(b), a + b)[2],
]


@pytest.mark.parametrize("op", FOREACH)
def test_ops_on_lists(op):
    def func(x, y):
        return [*op([x * 1, x[:2] * 2], [y * 1, y[1:] * 3])]

    x, y = torch.rand(2, 4, 3) + 0.1
    assert_close(vmap(func)(x, y), loop(func, x, y))


@may_loop
@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_autograd_grad_leaves_the_gradients_alone(mode):
    def slope(weight):
        return torch.autograd.grad(weight.sin().sum(), weight, create_graph=True)[0]

    ensemble, members, _ = trained(treevmap.stack)
    vmap(lambda member: slope(member.weight), mode=mode)(ensemble)
    assert_alike(ensemble, members)
    x = torch.ones(2, 2, requires_grad=True)
    vmap(slope, mode=mode)(x).sum().backward()
    assert_close(x.grad, -x.sin())


@may_loop
@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_retain_grad_gives_the_new_gradient(mode):
    def func(r):
        r.retain_grad()
        r.square().sum().backward()
        return r.grad

    x = torch.ones(2, 2, requires_grad=True)
    assert [vmap(func, mode=mode)(x).sum() for _ in range(2)] == [8, 8] and x.grad.sum() == 16


@may_loop
@pytest.mark.parametrize("has_gradient", [False, True])
def test_an_update_by_hand(mode, has_gradient):
    x = torch.ones(2, 2, requires_grad=True)
    x.grad = torch.ones(2, 2) if has_gradient else None
    with torch.no_grad():
        vmap(lambda r: r.mul_(0.5).sum(), mode=mode)(x)
    assert x.sum() == 2 and (x.grad is not None) == has_gradient


@may_loop
def test_gradients_that_are_arguments_too(mode):
    weights = [torch.ones(2, requires_grad=True) for _ in range(3)]
    for weight in weights:
        weight.grad = torch.ones(2)
    treevmap.map_over(
        lambda w, g: g.add_(w.detach()), weights, [w.grad for w in weights], mode=mode
    )
    assert [weight.grad.sum() for weight in weights] == [4] * 3


@may_loop
@pytest.mark.parametrize("inner", ["strict", "auto"])
def test_in_a_nested_map_and_in_a_branch(mode, inner):
    def clipped(r):
        return nn.utils.clip_grad_norm_([r], 1.0)

    x = torch.ones(2, 2, 4, requires_grad=True)
    x.grad = torch.ones(2, 2, 4)
    assert_close(vmap(vmap(clipped, mode=inner), mode=mode)(x), torch.full((2, 2), 2.0))
    x.grad.fill_(1)
    some = vmap(lambda r, p: treevmap.cond(p, clipped, lambda _: 0.0, r), mode=mode)
    assert_close(some(x, torch.tensor([True, False])), torch.tensor([8**0.5, 0]))
    assert_close(x.grad[:, 0, 0], torch.tensor([8**-0.5, 1]))


@host_only
def test_sparse_gradients():
    members = nn.ModuleList(nn.Embedding(3, 2, sparse=True) for _ in range(2))
    for row, member in enumerate(members):
        member(torch.tensor(row)).sum().backward()
    assert vmap(lambda m: m.weight.grad[:, 0])(members).tolist() == [[1, 0, 0], [0, 1, 0]]
