"""A function that saves, restores or seeds a generator."""

import contextlib
import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import loop
from support import auto, counted, host_only, may_loop, new_generator, stepwise
from torch import nn
from torch.autograd import Function
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.random import fork_rng
from torch.testing import assert_close

import treevmap
from treevmap import cond, scan, vmap

pytestmark = host_only
CPU = torch.default_generator
DIFFERENT = {"randomness": "different"}


def forked(draw):
    with fork_rng():
        first = draw()
    return first, draw()


def restored(save, restore):
    def twice(draw):
        state, first = save(), draw()
        restore(state)
        return first, draw()

    return twice


def seeded_twice(draw):
    torch.manual_seed(3)
    first = draw()
    torch.manual_seed(3)
    return first, draw()


REPEATS = {
    "fork_rng": forked,
    "get_rng_state": restored(torch.get_rng_state, torch.set_rng_state),
    "a copy": restored(lambda: torch.get_rng_state().clone(), torch.set_rng_state),
    "methods": restored(lambda: CPU.get_state(), lambda state: CPU.set_state(state)),
    "manual_seed": seeded_twice,
}


@pytest.mark.parametrize("name", REPEATS)
def test_a_stream_follows_a_restored_state(name, mode):
    func = counted(lambda x: (torch.rand(2), *REPEATS[name](lambda: torch.randn(3)), torch.rand(2)))
    before, first, second, after = vmap(func, seed=0, mode=mode, chunk_size=3)(torch.zeros(4))
    assert func.calls == (4 if mode == "loop" else 2)
    want = vmap(lambda: (torch.rand(2), torch.randn(3), torch.rand(2)), seed=0, batch_size=4)()
    assert_close((before, first, after), want)
    assert first.equal(second)


STEPS = st.lists(st.sampled_from(["draw", "draw", "save", "restore", "branch", "scan"]), max_size=7)


@may_loop
@settings(max_examples=40)
@given(STEPS, st.sampled_from([None, 2]), st.sampled_from(["strict", "auto", "loop", "compiled"]))
def test_any_program_draws_as_if_the_undone_steps_were_left_out(steps, chunk_size, way):
    def run(steps, x):
        states = []
        for step in [*steps, "draw"]:
            if step == "save":
                states.append(torch.get_rng_state())
            elif step == "restore" and states:
                torch.set_rng_state(states.pop())
            elif step == "branch":
                cond(x > 0, lambda: torch.sub(*forked(lambda: torch.rand(()))), lambda: x)
            elif step == "scan":
                scan(lambda c, _: (c + torch.rand(()), None), x, length=2)
            elif step == "draw":
                last = torch.rand(3)
        return last

    kept, lengths = [], []
    for step in steps:
        if step == "save":
            lengths.append(len(kept))
        elif step == "restore":
            del kept[lengths.pop() if lengths else len(kept) :]
        else:
            kept.append(step)
    x = torch.tensor([1.0, -1, 2])
    options = {"compile": stepwise} if way == "compiled" else {"mode": way}
    got = vmap(lambda x: run(steps, x), seed=1, chunk_size=chunk_size, **options)(x)
    assert got.equal(vmap(lambda x: run(kept, x), seed=1, mode="loop")(x))


def recomputing(save=torch.get_rng_state, restore=torch.set_rng_state, around=fork_rng):
    """Multiplies by noise, which backward draws again."""

    class Recomputed(Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x, states):
            states(save())
            return x * torch.rand_like(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.states = inputs[1].__self__

        @staticmethod
        def backward(ctx, grad):
            with around():
                restore(ctx.states[0])
                return grad * torch.rand_like(grad), None

    return lambda x: Recomputed.apply(x, [].append)


PLACES = {
    "alone": lambda f: f,
    "twice": lambda f: lambda x: f(f(x)),
    "scan": lambda f: lambda x: scan(lambda c, _: (f(c), None), x, length=2)[0],
    "cond": lambda f: lambda x: cond(torch.rand(()) < 0.5, f, lambda x: f(f(x)), x),
}


@may_loop
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("around", [fork_rng, contextlib.nullcontext])
def test_a_backward_that_draws_again(place, around, mode):
    func, x = PLACES[place](recomputing(around=around)), torch.ones(5, 6, requires_grad=True)
    y = vmap(func, seed=0, mode=mode)(x)
    state = torch.get_rng_state()
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.get_rng_state().equal(state)
    torch.rand(1)  # the stream has ended with the backward pass
    assert not torch.get_rng_state().equal(state)
    if (place, mode) != ("cond", "strict"):  # there, even the Function's forward cannot draw
        assert_close(vmap(treevmap.grad(lambda x: func(x).sum()), seed=0, mode=mode)(x.detach()), y)


@may_loop
@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_the_composable_checkpoint(mode):
    net = composable_checkpoint(nn.Sequential(nn.Dropout(0.5), nn.ReLU()))
    x = torch.ones(3, 20, requires_grad=True)
    (y := vmap(net, seed=0, mode=mode)(x)).sum().backward()
    assert x.grad.equal(y)


def test_a_backward_that_sets_a_seed_again():
    func = recomputing(lambda: torch.manual_seed(77), lambda _: torch.manual_seed(77))
    x = torch.ones(3, 6, requires_grad=True)
    y = vmap(func, seed=0, mode="loop")(x)
    assert_close(vmap(treevmap.grad(lambda x: func(x).sum()), seed=0)(x.detach()), y)
    with pytest.raises(RuntimeError, match="cannot tell which draws"):
        y.sum().backward()
    assert_close(torch.autograd.grad((y := func(x)).sum(), x)[0], y)


def test_a_state_is_refused_where_its_examples_are_not_running():
    states = []

    def save(x):
        states.append(torch.get_rng_state())
        return x

    def func(x):
        cond(x > 0, save, torch.neg, x)
        torch.set_rng_state(states[0])

    with pytest.raises(RuntimeError, match="while other examples were running"):
        vmap(func, seed=0)(torch.tensor([1.0, -1]))
    with pytest.raises(RuntimeError, match="within that map"):
        torch.set_rng_state(states[0])


def test_another_thread_is_left_alone():
    def func(x):
        thread = threading.Thread(target=seeded_in_fork, args=(0,))
        first = torch.rand(())
        thread.start()
        thread.join()
        return first - torch.rand(())

    assert vmap(func, seed=0)(torch.zeros(3)).all()
    assert vmap(func, **DIFFERENT)(torch.zeros(3)).all()


# ---------------------------------------------------------------- without seed=


def within_fork(x):
    with fork_rng():
        return x + torch.rand(3)


def branch_within_fork(x):
    with fork_rng():
        return x + (torch.rand(3) if torch.rand(()) < 0.5 else -torch.rand(3))


def own_generator_set_back(x):
    state, noise = OWN.get_state(), torch.rand(3, generator=OWN)
    OWN.set_state(state)
    return x + noise


def seeded_in_fork(x):
    with fork_rng():
        torch.manual_seed(1)
        return x + torch.rand(3)


OWN, SAVED = torch.Generator().manual_seed(2), torch.Generator().manual_seed(9).get_state()
ALIKE = {
    "manual_seed": lambda x: (torch.manual_seed(0), x + torch.randn(3))[1],
    "a seed at the end": lambda x: (x + torch.rand(3), torch.manual_seed(0))[0],
    "its method": lambda x: (CPU.manual_seed(0), x + torch.randn(3))[1],
    "a new generator": lambda x: x + torch.randn(3, generator=new_generator().manual_seed(5)),
    "an older state": lambda x: (torch.set_rng_state(SAVED), x + torch.randn(3))[1],
    "a clone": lambda x: x + torch.rand(3, generator=OWN.clone_state()),
    "a deepcopy": lambda x: x + torch.rand(3, generator=copy.deepcopy(OWN)),
    "within a fork": within_fork,
    "seeded in a fork": seeded_in_fork,
    "its own set back": own_generator_set_back,
    "in a branch": lambda x: cond(x > 0, seeded_in_fork, lambda x: x.expand(3), x),
    "in an inner map": lambda x: vmap(seeded_in_fork, mode="loop", **DIFFERENT)(x.expand(2)),
}


@may_loop
@pytest.mark.parametrize("name", ALIKE)
def test_draws_that_a_loop_would_repeat(name):
    func, x = ALIKE[name], torch.tensor([1.0, 2, -1, 3])
    strict = vmap(func, **DIFFERENT)
    for _ in range(2):  # the second call goes by the plan of the first
        with pytest.raises(RuntimeError, match=r'seeds a generator.*mode="auto"'):
            strict(x)
    results = []
    for run in (auto(func, **DIFFERENT), lambda x: loop(func, x)):
        torch.manual_seed(4)
        results.append(run(x))
    assert_close(*results)


@may_loop
def test_a_branch_on_a_draw_within_a_fork():
    x = torch.zeros(40)
    assert_close(auto(branch_within_fork, **DIFFERENT)(x), loop(branch_within_fork, x))


def seeded_at_random(x):
    seed, first = torch.seed(), torch.rand(3)
    torch.manual_seed(seed)
    return first, torch.rand(3)


APART = {
    **{name: lambda x, name=name: REPEATS[name](lambda: torch.randn(3)) for name in [*REPEATS][:4]},
    "a random seed": seeded_at_random,
    "an unused seed": lambda x: (new_generator().manual_seed(0), *[torch.rand(3)] * 2)[1:],
    "a look at its own": lambda x: (*[torch.rand(3, generator=OWN)] * 2, OWN.get_state())[:2],
}


@pytest.mark.parametrize("name", APART)
def test_draws_that_differ_in_a_loop_too(name):
    first, second = vmap(APART[name], **DIFFERENT)(torch.zeros(4))
    assert first.equal(second) and len(first.unique()) == 12


def test_seeds_that_need_no_refusal():
    x = torch.arange(3.0)
    assert vmap(lambda x: (torch.manual_seed(0), x)[1], **DIFFERENT)(x).equal(x)
    each = treevmap.kernel(lambda x: torch.rand(2, generator=new_generator().manual_seed(int(x))))
    assert_close(vmap(each, **DIFFERENT)(x), loop(each, x))
    assert_close(vmap(seeded_in_fork, randomness="same")(x), loop(seeded_in_fork, x))
    assert_close(vmap(seeded_in_fork, chunk_size=1, **DIFFERENT)(x), loop(seeded_in_fork, x))


@may_loop
@pytest.mark.parametrize("size", [8, 64])
def test_auto_mode_obeys_a_fork(size):
    def func(x):
        x = x + 1 if torch.rand(()) < 0.5 else x
        return forked(lambda: torch.rand(3))

    first, second = auto(func, **DIFFERENT)(torch.zeros(size))
    assert first.equal(second) and len(first.unique(dim=0)) == size


@may_loop
def test_a_state_that_is_restored_after_the_examples_part():
    def func(x):
        state, first = torch.get_rng_state(), torch.randn(3)
        x = x.item()
        torch.set_rng_state(state)
        return first == torch.randn(3)

    assert auto(func, **DIFFERENT)(torch.arange(20.0)).all()


@may_loop
def test_a_compiled_branch_obeys_a_fork():
    def func(x):
        return cond(x > 0, lambda: torch.sub(*forked(lambda: torch.rand(()))), lambda: x * 0)

    assert not vmap(func, compile=stepwise, **DIFFERENT)(torch.tensor([1.0, -1, 2])).any()


def test_a_lazy_set_up_with_a_seed_stays_vectorized():
    table = []

    @counted
    def func(x):
        if not table:
            table.append(torch.rand(3, generator=new_generator().manual_seed(1)))
        return F.relu(x * table[0])

    x = torch.arange(9.0)
    got = auto(func, **DIFFERENT)(x)
    assert func.calls == 2
    assert_close(got, x[:, None] * torch.rand(3, generator=new_generator().manual_seed(1)))
