import array
import dataclasses
import itertools
import types

import numpy as np
import pytest
import torch
from support import identity
from torch import nn

from treevmap import OutputMismatchError, register, stack, vmap

X = torch.zeros(4, 3)


@dataclasses.dataclass
class State:
    pos: torch.Tensor
    gravity: torch.Tensor


def step(state, action=None):
    return state


def test_size_error_groups_paths_by_size():
    state = State(torch.zeros(8, 3), torch.zeros(3))
    with pytest.raises(ValueError) as error:
        vmap(step)(state, torch.zeros(8))
    assert str(error.value).splitlines() == [
        "vmap(step): the mapped sizes differ.",
        "  8: state.pos (dim 0), action (dim 0)",
        "  3: state.gravity (dim 0)",
        "Make them agree, or give None in in_dims to what all examples share.",
    ]
    assert vmap(step, ({"gravity": None, ...: 0}, 0))(state, torch.zeros(8)).gravity.shape == (8, 3)


@pytest.mark.parametrize(
    ("in_dims", "args", "message"),
    [
        (2, [{"a": [X]}], r"state\['a'\]\[0\] has 2 dims, so dim 2 is out of range"),
        (-3, [X], "dim -3 is out of range"),
        (0, [State(X, torch.tensor(1.0))], r"state\.gravity has 0 dims"),
        ((0, 0), [X], "2 entries, but the call has 1"),
        (({"typo": 0, ...: 0},), [State(X, X)], "no key 'typo'.*'pos', 'gravity'"),
        (({"pos": 0},), [State(X, X)], "key 'gravity', which in_dims leaves out"),
        (([0, 0, 0],), [[X, X]], "state has 2 items"),
        (((0, 0),), [[X, X]], "state is a list"),
        (((0, 0),), [{"a": X, "b": X}], "a dict of dims by key"),
        (((0, 0),), [X], "state is a single Tensor"),
        (0, [X, {"a": np.zeros(4)}], r"action\['a'\] is a NumPy array.*as_tensor"),
        (0, [X, types.SimpleNamespace(a=np.zeros(4))], r"action\.a is a NumPy array"),
        (0, [X, [1, 2, 3, 4]], "action is a list of numbers"),
        ((0, 0), [X, 3], "action is a int with no tensor"),
        ((0, 0), [X, "abcd"], "no tensor to map"),
        ((0, 0), [X, object()], "no tensor to map"),
        (0, [X, nn.Linear(4, 4)], "action is a single Linear module.*ModuleList"),
        (0, [X, nn.ReLU()], "single ReLU module"),
        ((0, 1), [X, stack([nn.Linear(4, 4) for _ in X])], "stack, and its only dim is 0"),
        (0, [X, {"a": {X}}], r"action\['a'\] is a set whose tensors cannot be reached"),
        (0, [X, iter([X])], "cannot be reached"),
        (0, [X, range(4)], "action is a range of numbers"),
        (0, [X, {"ids": [[1], [2]]}], "action is a dict of numbers"),
        (0, [X, [nn.ReLU(), nn.Tanh()]], "ModuleList"),
        (0, [X, array.array("f", [1, 2])], "another library's array"),
        (({"x": 0, "n": 0},), [{"x": X, "n": [1, 2]}], r"state\['n'\] is a list of numbers"),
        (0, [], "no argument holds a tensor"),
        (None, [X], "batch_size"),
        ({"action": 0, "typo": 0}, [X], "'typo', but the parameters are: state, action"),
        ({"state": 0}, [], "'state', which this call does not pass"),
    ],
)
def test_bad_input(in_dims, args, message):
    with pytest.raises(ValueError, match=message):
        vmap(step, in_dims)(*args)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"in_dims": [0]}, ValueError),
        ({"in_dims": "0"}, ValueError),
        ({"in_dims": (0.5,)}, ValueError),
        ({"out_dims": "sum"}, ValueError),
        ({"out_dims": 3}, IndexError),
        ({"out_dims": (0, 0)}, ValueError),
        ({"out_dims": None}, ValueError),
        ({"randomness": "sometimes"}, RuntimeError),
        ({"chunk_size": 0}, ValueError),
        ({"chunk_size": 1.5}, TypeError),
    ],
)
def test_refuses_with_the_same_type_as_torch(options, kind):
    with pytest.raises(kind):
        torch.vmap(identity, **options)(X)
    with pytest.raises(kind, match=next(iter(options))):
        vmap(identity, **options)(X)


@pytest.mark.parametrize(
    "options",
    [
        {"chunk_size": "lots"},
        {"chunk_size": "12"},
        {"chunk_size": "0MB"},
        {"batch_size": -1},
        {"reduce": "median"},
        {"reduce": {"a": 1}},
        {"mode": "fast"},
        {"checkpoint": "yes"},
        {"progress": 1},
        {"compile": "inductor"},
        {"group": 3},
    ],
)
def test_bad_option_is_refused_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        vmap(identity, **options)


def test_batch_size_must_agree():
    with pytest.raises(ValueError, match="5: batch_size"):
        vmap(identity, batch_size=5)(X)


@pytest.mark.parametrize("in_dims", [0, ({"x": 0, "loop": None},)])
def test_cycle(in_dims):
    tree = {"x": X, "loop": []}
    tree["loop"].append(tree["loop"])
    with pytest.raises(ValueError, match=r"state\['loop'\]\[0\] refers back"):
        vmap(step, in_dims)(tree)


def test_cycle_through_objects():
    node = types.SimpleNamespace(x=X)
    node.parent = types.SimpleNamespace(child=node)
    with pytest.raises(ValueError, match=r"state\.parent\.child refers back"):
        vmap(step)(node)
    with pytest.raises(ValueError, match=r"output\.parent\.child refers back"):
        vmap(lambda x: node)(X)


@pytest.mark.parametrize("wrap", [lambda t: [t], lambda t: State(t, None)])
def test_nesting_limit(wrap, mode):
    def nested(depth):
        tree = X
        for _ in range(depth):
            tree = wrap(tree)
        return tree

    got = vmap(identity, chunk_size=3, mode=mode)(nested(200))
    for _ in range(200):
        got = got[0] if isinstance(got, list) else got.pos
    assert got.shape == X.shape
    with pytest.raises(ValueError, match="the limit is 200 levels"):
        vmap(identity, mode=mode)(nested(3000))


def test_jagged_tensor_cannot_be_chunked():
    jagged = torch.nested.nested_tensor([torch.ones(n) for n in (1, 2, 3)], layout=torch.jagged)
    with pytest.raises(ValueError, match=r"state\['j'\] is a jagged"):
        vmap(step, chunk_size=2)({"j": jagged})


@pytest.mark.parametrize(
    ("second", "path"),
    [
        (lambda x: {"a": x[:1], "n": 1}, r"output\['a'\].*shape \[3\].*shape \[1\]"),
        (lambda x: {"a": x.double(), "n": 1}, r"output\['a'\].*float32.*float64"),
        (lambda x: {"a": x, "n": 2}, r"output\['n'\].*1 for one, 2 for another"),
        (lambda x: {"a": x, "n": True}, r"output\['n'\]"),
        (lambda x: {"b": x, "n": 1}, r"output\['a'\].*nothing"),
        (lambda x: [x, 1], "a dict for one, a list for another"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"reduce": "sum"}, {"mode": "loop"}])
@pytest.mark.parametrize("grad", [False, True])
def test_chunks_must_agree(second, path, options, grad):
    funcs = itertools.chain([lambda x: {"a": x, "n": 1}], itertools.repeat(second))
    if "reduce" in options and "'n'" in path:  # numbers that differ are what a reduction is for
        total = vmap(lambda x: next(funcs)(x), chunk_size=2, **options)(X)
        assert total["n"] == 2 + 2 * second(X)["n"]
        return
    with pytest.raises(OutputMismatchError, match=path):
        vmap(lambda x: next(funcs)(x), chunk_size=2, **options)(X.clone().requires_grad_(grad))


def test_batched_output_under_none_is_found_inside_objects():
    with pytest.raises(ValueError, match=r"output\[1\] depends on the mapped inputs"):
        vmap(lambda x: (x, State(x, None)), out_dims=(0, None))(X)


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_next_call_works_after_an_exception(kind, chunk_size, mode):
    def fail(x):
        raise kind

    with pytest.raises(kind):
        vmap(vmap(fail, mode=mode), chunk_size=chunk_size, mode=mode)(X)
    assert vmap(torch.sum)(X + 1).tolist() == [3] * 4


@pytest.mark.parametrize(
    ("func", "note"),
    [
        (lambda x: x if x.sum() > 0 else -x, 'mode="auto"'),
        (lambda x: torch.zeros(3).copy_(x), 'mode="auto"'),
        (lambda x: x.sum().item(), 'mode="auto"'),
        (lambda x: x.cpu().numpy(), "treevmap.kernel"),
        (lambda x: torch.rand(1), 'randomness="different"'),
    ],
)
def test_strict_keeps_torchs_exception_and_adds_one_note(func, note):
    with pytest.raises(RuntimeError) as theirs:
        torch.vmap(func)(X)
    with pytest.raises(RuntimeError) as ours:
        vmap(vmap(func))(X[None])
    assert str(ours.value) == str(theirs.value)
    assert len(ours.value.__notes__) == 1 and note in ours.value.__notes__[0]


def test_bad_registration():
    class Box:
        pass

    with pytest.raises(ValueError, match="together"):
        register(Box, identity, identity, batch_shape=identity)
    with pytest.raises(ValueError, match="built in"):
        register(dict, identity, identity)
    register(Box, lambda box: [X], identity)
    with pytest.raises(TypeError, match=r"state is a Box.*\(children, meta\)"):
        vmap(step)(Box())


def test_callables_cannot_carry_the_batch_in_or_a_mapped_tensor_out():
    class Model:
        def __init__(self, w):
            self.w, self.total = w, self.sum

        def sum(self):
            return self.w.sum()

    with pytest.raises(
        ValueError, match=r"m\.total is a callable that is bound to the whole batch"
    ):
        vmap(lambda m: m.total())(Model(X))
    with pytest.raises(ValueError, match="output is a callable that holds a mapped tensor"):
        vmap(lambda x: lambda: x)(X)


def test_a_write_that_a_copy_would_hide_from_an_alias():
    y = torch.zeros(4, 3, requires_grad=True) * 1
    with pytest.raises(ValueError, match="a shares memory with another argument"):
        vmap(lambda a, b: (a.add_(1), b * 2), chunk_size=2)(y, y[:, :2])
    assert not y.any()


def test_unmapped_output_that_differs_under_an_outer_map():
    factors = itertools.count()
    with pytest.raises(OutputMismatchError):
        vmap(lambda r: vmap(lambda v: r * next(factors), out_dims=None, chunk_size=1)(r))(X + 1)


@pytest.mark.parametrize("text", ["my vmap settings file is missing", "it must have storage"])
def test_the_users_own_error_gets_no_advice(text, mode):
    def func(x):
        raise RuntimeError(text)

    with pytest.raises(RuntimeError) as error:
        vmap(func, mode=mode)(X)
    assert str(error.value) == text and not hasattr(error.value, "__notes__")
