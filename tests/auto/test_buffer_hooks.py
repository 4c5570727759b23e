"""torch's table of buffer hooks, for which auto mode puts a stand-in."""

import gc

import pytest
import torch
from support import auto, counted
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook


@pytest.mark.parametrize("is_registered_inside", [False, True])
@pytest.mark.parametrize("is_removed_inside", [False, True])
def test_a_hook_can_be_removed(is_registered_inside, is_removed_inside):
    names, handles = [], []

    def run(action, is_inside):
        auto(lambda x: (action(), x)[1])(torch.zeros(2)) if is_inside else action()

    def register():
        hook = register_module_buffer_registration_hook(lambda _, name, __: names.append(name))
        handles.append(hook)

    run(register, is_registered_inside)
    gc.collect()
    nn.Module().register_buffer("before", None)
    run(handles[0].remove, is_removed_inside)
    nn.Module().register_buffer("after", None)
    assert names == ["before"]


def test_assigning_a_buffer_its_own_value_stays_vectorized():
    module = nn.Module()
    module.register_buffer("cache", None)

    @counted
    def func(x):
        module.cache = None
        return x + 1

    assert auto(func)(torch.arange(4)).tolist() == [1, 2, 3, 4]
    assert func.calls == 1
