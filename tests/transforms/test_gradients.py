"""grad and the Jacobians give torch.func's results, for any container."""

from dataclasses import dataclass

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import treevmap
from treevmap import vmap

JACOBIANS = ["jacrev", "jacfwd", "hessian"]


@dataclass
class Spring:
    length: torch.Tensor
    stiffness: torch.Tensor
    coils: torch.Tensor
    name: str = "steel"


def energy(spring):
    return (spring.stiffness * spring.length**3).sum() * spring.coils


def spring():
    return Spring(torch.tensor([1.0, 2.0]), torch.tensor(3.0), torch.tensor(2))


@pytest.mark.parametrize("argnums", [0, 1, -1, (0,), (1, 0)])
@pytest.mark.parametrize("name", ["grad", "grad_and_value", *JACOBIANS])
def test_results_are_those_of_torch_func(name, argnums):
    def func(tree, scale, shift=0):
        value = (tree["a"].sin() * tree["b"][0]).sum() * scale.exp().sum() + shift
        return value if "grad" in name else {"value": value, "a": tree["a"] * scale[0]}

    args = {"a": torch.randn(2, 3), "b": (torch.randn(3),)}, torch.randn(2)
    theirs = getattr(torch.func, name)(func, 1 if argnums == -1 else argnums)  # its jacfwd gives 0
    assert_close(getattr(treevmap, name)(func, argnums)(*args), theirs(*args))


@pytest.mark.parametrize("name", ["grad", "grad_and_value", "jacrev", "jacfwd"])
def test_aux_is_handed_back(name):
    def func(x):
        return x.sin().sum(), {"twice": 2 * x}

    x = torch.randn(3)
    assert_close(*[getattr(lib, name)(func, has_aux=True)(x) for lib in (treevmap, torch.func)])


@pytest.mark.parametrize("size", [1, 4, "auto", "1MiB"])
@pytest.mark.parametrize("name", JACOBIANS)
def test_chunks_do_not_change_a_jacobian(name, size):
    def func(a, b):
        return (a @ b).tanh(), a.sum() * b

    args = torch.randn(2, 3), torch.randn(3)
    ours = getattr(treevmap, name)(func, (0, 1), chunk_size=size)(*args)
    assert_close(ours, getattr(torch.func, name)(func, (0, 1))(*args))


@pytest.mark.parametrize("name", ["grad", "jacrev", "jacfwd"])
def test_a_derivative_has_the_class_of_its_container(name):
    got = getattr(treevmap, name)(energy)(spring())
    assert (type(got), got.coils, got.name) == (Spring, None, "steel")
    assert (got.length.tolist(), got.stiffness.item()) == ([18, 72], 18)


def test_the_hessian_of_a_dataclass():
    got = treevmap.hessian(energy)(spring())
    assert got.length.length.tolist() == [[36, 0], [0, 72]]
    assert got.length.stiffness.tolist() == got.stiffness.length.tolist() == [6, 24]


def test_the_gradient_of_a_tensordict_under_vmap():
    data = TensorDict(a=torch.randn(4, 3), batch_size=[4])
    got = vmap(treevmap.grad(lambda row: row["a"].square().sum()))(data)
    assert got.batch_size == (4,)
    assert_close(got["a"], 2 * data["a"])


def tied_model():
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    return model


def loss(model, x):
    return model(x).sin().sum()


def by_autograd(model, x):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss(model, x), [*named.values()]), strict=True))


def stacked(rows):
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("options", [{}, {"chunk_size": "auto"}, {"mode": "auto"}])
def test_a_module_gives_its_trainable_parameters_and_stays_untouched(options):
    model, xs = tied_model(), torch.randn(5, 32)
    before = [*model.parameters()]
    got = vmap(treevmap.grad(loss), (None, 0), **options)(model, xs)
    assert [*got] == ["0.weight", "2.bias"]
    assert_close(got, stacked([by_autograd(model, x) for x in xs]))
    assert all(a is b and a.grad is None for a, b in zip(before, model.parameters(), strict=True))


def test_a_member_of_an_ensemble():
    members, x = nn.ModuleList(tied_model() for _ in range(3)), torch.randn(32)
    got = vmap(treevmap.grad(loss), (0, None))(members, x)
    assert_close(got, stacked([by_autograd(member, x) for member in members]))


@pytest.mark.parametrize("argnums", [2, (0, 0), (), "x"])
def test_bad_argnums_are_named(argnums):
    with pytest.raises(RuntimeError, match="argnums"):
        treevmap.grad(torch.sum, argnums)(torch.ones(2))


@pytest.mark.parametrize("library", [treevmap, torch.func])
@pytest.mark.parametrize("name", ["grad", "jacrev", "hessian"])
def test_checkpoint_around_a_transform_reaches_captured_parameters(name, library):
    net, xs = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(7, 2)

    def residual(x):
        return getattr(library, name)(lambda x: net(x)[0])(x).square().sum()

    mapped = vmap(residual, chunk_size=3, reduce="sum", checkpoint=True)
    want = torch.autograd.grad(sum(map(residual, xs)), net[0].weight)[0]
    assert_close(torch.autograd.grad(mapped(xs), net[0].weight)[0], want)
    mapped(xs).backward()
    assert_close(net[0].weight.grad, want)


def test_a_layer_with_two_names_keeps_its_parameters():
    layer, x = nn.Linear(3, 3), torch.randn(3)
    model, weight = nn.Sequential(layer, nn.Tanh(), layer), layer.weight
    got = treevmap.grad(loss)(model, x)
    assert layer.weight is weight
    assert_close(got, by_autograd(model, x))


def test_a_weight_that_two_modules_share_has_its_whole_gradient_in_both():
    a, b, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(3)
    b.weight = a.weight
    got = treevmap.grad(lambda pair: loss(nn.Sequential(*pair), x))([a, b])
    want = by_autograd(nn.Sequential(a, b), x)["0.weight"]
    assert_close([got[0]["weight"], got[1]["weight"]], [want, want])


def test_derivatives_under_inference_mode():
    x = torch.randn(3)
    with torch.inference_mode():
        assert_close(treevmap.grad(lambda v: v.sin().sum())(x), x.cos())
        assert_close(treevmap.jvp(torch.sin, (x,), (torch.ones(3),))[1], x.cos())
        for jacobian in (treevmap.jacrev, treevmap.jacfwd):
            assert_close(jacobian(torch.sin)(x), x.cos().diag())
