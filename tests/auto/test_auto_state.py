"""What auto mode leaves of Python's state, and of torch's."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from support import auto, counted, may_loop
from tensordict import NonTensorStack, TensorDict
from torch import nn
from torch.func import grad
from torch.testing import assert_close

from treevmap import LoopDifferenceWarning, vmap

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


def test_torch_is_left_as_it_was_found():
    def names():
        hooks = nn.modules.module._global_buffer_registration_hooks
        return [type(hooks), [*hooks.values()], torch.autograd.function.custom_function_call]

    before = names()
    auto(STOPS["branch"])(SIGNS)
    assert names() == before and not before[1]
