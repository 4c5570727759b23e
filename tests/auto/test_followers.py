"""When a few examples leave the common path under `grad`, that path still runs only once."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import loop
from support import auto, counted, may_loop
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treevmap
from treevmap.core.events import listening

COUNT = 16


def net(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)).double()


def batch(*rare, width=4):
    """Positive examples, but for the `rare` ones."""
    x = torch.rand(COUNT, width, dtype=torch.double) + 0.1
    x[[*rare]] *= -1
    return x


def by_autograd(loss, model, x):
    names, weights = zip(*model.named_parameters(), strict=True)
    slopes = torch.autograd.grad(loss(model, x), weights, materialize_grads=True)
    return dict(zip(names, slopes, strict=True))


def check(loss, model, x, **options):
    """Compare with a loop, and give the number of runs."""
    loss = counted(loss)
    with torch.no_grad():
        got = auto(treevmap.grad(loss), (None, 0), **options)(model, x)
    runs, want = loss.calls, loop(functools.partial(by_autograd, loss, model), x)
    if reduce := options.get("reduce"):
        want = {name: getattr(rows, reduce)(0) for name, rows in want.items()}
    assert_close(got, want)
    return runs


def branching(model, x):
    h = model[0](x)
    return model[1](h.sin() if x[0] > 0 else h.exp()).square().sum()


@pytest.mark.parametrize("reduce", [None, "sum", "mean"])
@pytest.mark.parametrize("rare", [(5,), (COUNT - 1,), (1, 2, 9, 10)])
def test_each_path_runs_once(rare, reduce):
    assert check(branching, net(), batch(*rare), reduce=reduce) == 2


@pytest.mark.parametrize("rare", [(0,), range(1, COUNT, 2)], ids=["first", "half"])
def test_other_splits_take_at_most_one_more_run(rare):
    assert check(branching, net(), batch(*rare)) <= 3


def test_gradients_stay_factored():
    events = []
    with listening(events.append):
        check(branching, net(48), batch(5, width=48), reduce="sum")
    assert [event.kind for event in events] == ["chunk", "run", "split", "run", "call"]
    assert [*events[-2].examples] == [5]


ONLY_FOR_POSITIVE = {
    "index": lambda h, x: h[torch.where(x[0] > 0, 1, 99)] * h,
    "embedding": lambda h, x: F.embedding(torch.where(x > 0, 1, 99), h[:, None])[:, 0],
    "root": lambda h, x: h * x.sqrt(),
    "inner map": lambda h, x: treevmap.vmap(torch.sin)(h) * x.sqrt(),
    "cholesky": lambda h, x: torch.linalg.cholesky(x.diag()) @ h,
}


@pytest.mark.parametrize("reduce", [None, "sum"])
@pytest.mark.parametrize("name", ONLY_FOR_POSITIVE)
def test_a_path_that_a_follower_could_not_take(name, reduce):
    def loss(model, x):
        h = model[0](x)
        return model[1](ONLY_FOR_POSITIVE[name](h, x) if x[0] > 0 else h).square().sum()

    assert check(loss, net(48), batch(5, width=48), reduce=reduce) == 2


def test_a_nan_that_a_follower_made_before_the_branch():
    def loss(model, x):
        root = (model[0](x).exp() * x).sqrt()
        return model[1](root if x[0] > 0 else x).square().sum()

    assert check(loss, net(48), batch(5, width=48), reduce="sum") == 2


def test_training_on_the_gradients():
    def loss(model, x):
        return model[1](model[0](x.sqrt() if x[0] > 0 else x)).sin().sum()

    def plain(x):
        return torch.autograd.grad(loss(model, x), model[0].weight, create_graph=True)[0]

    model, x = net(), batch(5)
    got = auto(lambda x: treevmap.grad(loss)(model, x)["0.weight"])(x)
    assert_close(
        *[torch.autograd.grad(y.square().sum(), model[1].weight) for y in (got, loop(plain, x))]
    )


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_branch_and_a_checkpoint(is_inside):
    def loss(model, x):
        h, factor = model[0](x), 1 if is_inside or x[0] > 0 else 2

        def block(h):
            h = h.sin() * factor
            return model[1](h.exp() if is_inside and x[0] < 0 else h)

        return checkpoint(block, h, use_reentrant=False).square().sum()

    assert check(loss, net(), batch(5)) == 2


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_write_to_an_input_happens_once_for_each_example(when):
    def step(x, tally):
        if when == "before":
            tally.add_(1)
        slopes = treevmap.grad(branching)(model, x)
        if when == "after" and x[0] > 0:
            tally.add_(1)
        return slopes

    model, x, tally = net(), batch(5), torch.zeros(COUNT)
    with torch.no_grad():
        auto(step)(x, tally)
    assert tally.tolist() == [when == "before" or row != 5 for row in range(COUNT)]


@may_loop
def test_a_write_to_a_shared_tensor_keeps_the_order_of_a_loop():
    def step(x):
        slopes = treevmap.grad(branching)(model, x)
        return total.mul_(0.5).add_(slopes["1.bias"]).clone()

    model, x, total = net(), batch(5), torch.zeros(4, dtype=torch.double)
    with torch.no_grad():
        got = auto(step)(x)
        total.zero_()
        assert_close(got, loop(step, x))


def test_python_keeps_the_tensor_of_the_last_example_on_the_path():
    def step(x):
        slopes = treevmap.grad(branching)(model, x)
        if x[0] > 0:
            kept["x"] = x * 2
        return slopes

    model, kept, x = net(), {}, batch(COUNT - 1)
    with torch.no_grad(), pytest.warns(treevmap.LoopDifferenceWarning, match="keeps a tensor"):
        auto(step)(x)
    assert_close(kept["x"], x[-2] * 2)


def test_an_error_on_the_rare_path_is_raised():
    def loss(model, x):
        if x[0] < 0:
            raise KeyError("rare")
        return model(x).sum()

    with torch.no_grad(), pytest.raises(KeyError, match="rare"):
        auto(treevmap.grad(loss), (None, 0))(net(), batch(5))


def test_each_example_has_its_own_dropout():
    @counted
    def loss(weight, x):
        early = F.dropout(weight[0], 0.5)
        late = F.dropout(weight[1] if x[0] > 0 else -weight[1], 0.5)
        return (early + late).sum()

    x, mapped = batch(5), auto(treevmap.grad_and_value(loss), (None, 0), randomness="different")
    with torch.no_grad():
        slopes, values = mapped(torch.ones(2, 64), x)
    assert loss.calls == 2
    assert_close(slopes.sum((1, 2)), values)
    assert slopes[:, 1].sum(1).sign().tolist() == x[:, 0].sign().tolist()
    assert len({tuple(mask) for mask in slopes.abs().flatten(0, 1).tolist()}) == 2 * COUNT


def scaled_in_place(model, h, x):
    h = h.clone()
    h[1:].mul_(x[1:])
    return h


def scaled_through_an_older_view(model, h, x):
    h = h.clone()
    view = h[:2]
    if x[2] > 0:
        view.mul_(2)
    return h


STEPS = [
    lambda model, h, x: model[1](h).tanh(),
    lambda model, h, x: h + model[0](x),
    lambda model, h, x: h * x.flip(0),
    lambda model, h, x: h + h[x.argmax()[None]],
    lambda model, h, x: F.layer_norm(h, h.shape, model[0].bias),
    lambda model, h, x: checkpoint(model[1], h.sin(), use_reentrant=False),
    lambda model, h, x: h * x[1].sqrt() if x[1] > 0 else h.cos(),
    lambda model, h, x: treevmap.cond(x[3] > 0.5, lambda: h * x, lambda: h.sin()),
    lambda model, h, x: h + treevmap.vmap(torch.mul, (0, None))(x, h[0]),
    scaled_in_place,
    scaled_through_an_older_view,
]


def random_program(choose):
    """Each line takes one of two steps, by the sign of an entry of the example."""
    lines = [(choose.randrange(3), *choose.sample(STEPS, 2)) for _ in range(choose.randint(2, 4))]
    first = choose.choice(STEPS)

    def loss(model, x):
        h = first(model, model[0](x), x)
        for entry, common, rare in lines:
            h = (common if x[entry] > 0 else rare)(model, h, x)
        return h.sin().sum()

    return loss


@pytest.mark.filterwarnings("ignore:.*too few examples")  # in a small chunk with many paths
@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed):
    choose, width = random.Random(seed), 40 if seed % 2 else 4  # wide layers keep factors
    loss, model, x = random_program(choose), net(width), batch(width=width)
    for _ in range(choose.randint(1, 3)):
        x[choose.randrange(COUNT), choose.randrange(3)] *= -1
    for chunk_size in (None, 5, 8):
        for reduce in (None, choose.choice(["sum", "mean"])):
            check(loss, model, x, chunk_size=chunk_size, reduce=reduce)
