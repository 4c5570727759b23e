"""`mode="auto"` and the program around it: runs finish, and nothing of ours stays behind."""

import functools
import gc
import random
import threading
import weakref

import numpy as np
import programs
import pytest
import torch
from oracle import counted, loop, new_generator, not_simulated
from tensordict import NonTensorStack, TensorDict
from torch import nn
from torch.func import grad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from treevmap import LoopDifferenceWarning, LoopFallbackWarning, vmap

auto = functools.partial(vmap, mode="auto")
may_loop = pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
SIGNS = torch.tensor([[1.0], [-1.0], [2.0], [-2.0], [3.0], [-3.0]])
STOPS = {
    "branch": lambda x: x if x > 0 else -x,
    "numpy": lambda x: torch.as_tensor(np.abs(x.cpu().numpy())),
    "view": lambda x: (m := torch.zeros(2, 1), m[0], m.add_(x))[1].abs(),
    "under grad": lambda x: grad(lambda v: (v * v if v > 0 else -v * v).sum() / 2)(x),
}


@may_loop
@pytest.mark.parametrize("name", STOPS)
def test_cleanup_lines_run(name, chunk_size):
    layer, lock = nn.Identity(), threading.Lock()

    def func(x):
        assert lock.acquire(timeout=2)
        handle = layer.eval().register_forward_hook(lambda module, given, y: y + 100)
        torch.set_grad_enabled(False)
        y = layer(STOPS[name](x))
        torch.set_grad_enabled(True)
        handle.remove()
        layer.train()
        lock.release()
        return y

    assert_close(auto(func, chunk_size=chunk_size)(SIGNS), SIGNS.abs() + 100)
    assert layer.training and torch.is_grad_enabled()


@may_loop
def test_a_run_that_reads_a_string_finishes():
    opened = []

    def func(td):
        opened.append(1)
        y = td["x"] * len(td["s"]) + (td["s"] == "b")
        opened.pop()
        return y

    td = TensorDict(x=torch.ones(3), s=NonTensorStack("aa", "b", "ccc"), batch_size=[3])
    assert auto(func)(td).tolist() == [2, 2, 3] and not opened


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_ready, self.w = False, nn.Parameter(torch.ones(()))

    def forward(self, x):
        if not self.is_ready:
            self.is_ready = True
            with torch.no_grad():
                self.w.fill_(3)
        return x * self.w


@pytest.mark.parametrize("where", ["start", "branch"])
def test_a_lazy_set_up_is_finished_and_the_rest_vectorized(where):
    net, x = Lazy(), SIGNS.repeat(10, 1)
    func = counted(net if where == "start" else lambda v: net(v) if v < 0 else v * 3)
    assert_close(auto(func)(x), x * 3)
    assert func.calls <= 5


def test_a_lazy_constant_stays_usable(chunk_size):
    class Ramp(nn.Module):
        ramp = None

        def forward(self, x):
            if self.ramp is None:
                self.ramp = x.new_ones(len(x)).cumsum(0)
            return x * self.ramp

    net, x = Ramp(), torch.ones(4, 2)
    assert auto(net, chunk_size=chunk_size)(x).tolist() == [[1, 2]] * 4
    assert net(x[0]).tolist() == [1, 2]


@pytest.mark.parametrize(
    "keep",
    [lambda x: x * 10, lambda x: x, lambda x: x * 10 if x > 0 else x * 5, grad(lambda x: x @ x)],
)
def test_a_kept_tensor_is_the_last_examples(keep):
    seen, mapped = {}, auto(lambda x: seen.update(last=keep(x)) or x * 1)
    with pytest.warns(
        LoopDifferenceWarning, match=r"(state\.py:\d+|arguments) that differs"
    ) as caught:
        mapped(SIGNS)
        count = len(caught)
        mapped(SIGNS)
    assert len(caught) == count
    assert_close(seen["last"] + 0, keep(SIGNS[-1]))


@pytest.mark.filterwarnings("ignore::treevmap.LoopDifferenceWarning")
def test_kept_tensors_of_nested_maps_and_their_gradients():
    seen, x = {}, torch.randn(3, 4, requires_grad=True)
    auto(auto(lambda v: seen.update(last=v * 10) or v))(x)
    assert_close(torch.autograd.grad(seen["last"], x)[0], torch.autograd.grad(x[-1, -1] * 10, x)[0])


def test_strict_mode_explains_an_escaped_tensor():
    kept = []
    vmap(vmap(lambda v: kept.append(v) or v))(torch.ones(2, 2))
    with pytest.raises(RuntimeError) as error:
        vmap(lambda v: v * kept[0])(torch.ones(3))
    assert "kept from an earlier run" in error.value.__notes__[0]


@may_loop
@pytest.mark.parametrize("name", STOPS)
def test_tensors_are_freed_without_the_collector(name):
    made = []

    def func(x):
        made.append(weakref.ref(y := x * 2))
        return STOPS[name](y) + 0

    auto(func)(SIGNS)
    gc.collect()
    gc.disable()
    try:
        made.append(weakref.ref(x := SIGNS.clone()))
        auto(func)(x)
        del x
        assert not any(reference() is not None for reference in made)
    finally:
        gc.enable()


@pytest.mark.parametrize("randomness", ["error", "same", "different"])
@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_other_threads_draw_undisturbed(mode, randomness):
    draws = []

    def func(x):
        thread = threading.Thread(target=lambda: draws.append(torch.randint(2**62, ()).item()))
        thread.start()
        thread.join()
        return x if x > 0 else -x

    assert_close(vmap(func, 0, 0, randomness, mode=mode, chunk_size=4)(SIGNS), SIGNS.abs())
    assert len(set(draws)) == len(draws)


def test_torch_is_left_as_it_was_found():
    def names():
        hooks = nn.modules.module._global_buffer_registration_hooks
        return [type(hooks), [*hooks.values()], torch.autograd.function.custom_function_call]

    before = names()
    auto(STOPS["branch"])(SIGNS)
    assert names() == before and not before[1]


OWN_PYTHON, OWN_NUMPY = random.Random(0), np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: OWN_PYTHON.random(), lambda: OWN_NUMPY.random()]
)
def test_python_and_numpy_draws_differ(draw):
    with pytest.warns(LoopFallbackWarning, match="Python's or NumPy's"):
        assert len(auto(lambda v: v + draw())(torch.zeros(20)).unique()) == 20


@may_loop
@pytest.mark.parametrize(
    "func",
    [
        lambda seed: torch.randn(3, generator=new_generator().manual_seed(int(seed))),
        lambda seed: torch.randn(3, generator=new_generator().manual_seed(5)) + seed,
        lambda seed: (torch.manual_seed(0), torch.randn(3) + seed)[1],
    ],
)
def test_seeds_set_inside(func):
    seeds = torch.tensor([7, 7, 7, 8, 8, 8])
    assert_close(auto(func, randomness="different")(seeds), loop(func, seeds))


def row_then_write(x):
    i, m = (x[0] > 0).long(), torch.zeros(2, 1)
    row = m[i]
    m[i] = x
    return row


def write_through_an_expanded_view(x):
    x.expand(2, 1).fill_(5.0) if x > 0 else x.mul_(2)
    return x * 1


def source_on_one_line(x):
    ramp, m = torch.arange(3.0), torch.zeros(2, 3)
    row = m[0]
    m[0] += x
    return m + row, ramp


@getattr(torch.jit, "script", lambda func: func)  # torch 2.16 has none
def scripted(x):
    return x * 2 if bool(x.sum() > 0) else x


class OldDouble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def swallowing(call):
    def func(x):
        try:
            return call(x)
        except RuntimeError:
            return x * 0

    return func


@pytest.mark.parametrize(
    "func",
    [
        row_then_write,
        write_through_an_expanded_view,
        source_on_one_line,
        swallowing(scripted),
        swallowing(OldDouble.apply),
        lambda x: x if (x * TwoTensor(torch.ones(1), torch.ones(1))).sum() > 0 else -x,
    ],
)
def test_no_silent_difference(func, chunk_size):
    ours, theirs = SIGNS.clone(), SIGNS.clone()
    assert_close((auto(func, chunk_size=chunk_size)(ours), ours), (loop(func, theirs), theirs))


@may_loop
@not_simulated
def test_a_write_to_a_shared_sparse_tensor():
    shared = torch.eye(2).to_sparse()
    got = auto(lambda x: x + shared.mul_(2).to_dense()[0, 0])(torch.zeros(3))
    assert got.tolist() == [2, 4, 8]


def step_on(x):
    i = x.argmin()
    first = x[i]
    i += 1
    return first + x[i]


def clamp_data(x):
    h = x.tanh()
    h.data.clamp_(max=2)
    return h.sum()


@pytest.mark.parametrize("func", [step_on, clamp_data])
def test_backward_after_harmless_writes(func):
    x = torch.tensor([[1.0, 2.0, 3.0], [5.0, 4.0, 6.0]], requires_grad=True)
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in (auto(func)(x), loop(func, x))])


@may_loop
def test_arguments_that_share_memory_are_looped(chunk_size):
    y = torch.zeros(4, 3, requires_grad=True) * 1
    got = auto(lambda a, b: (a.add_(1), b * 2)[1], chunk_size=chunk_size)(y, y[:, :2])
    assert got.eq(2).all() and y.eq(1).all()


def test_generated_programs():
    """`make programs` runs 20,000."""
    found = {seed: programs.verdict(seed) for seed in range(400)}
    assert {s: text for s, text in found.items() if text.startswith(("differs", "raises"))} == {}
    assert list(found.values()).count("same") > 280
