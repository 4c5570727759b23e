"""Strict mode gives the loop's answer where the function could tell a batch from an example."""

import contextlib
import sys

import pytest
import torch
from oracle import loop
from support import auto, counted, may_loop
from tensordict import TensorDict, lazy_stack
from torch import nn
from torch.testing import assert_close

from treevmap import cond, map_over, vmap
from treevmap.watch.traits import traits_of

pytestmark = may_loop
M = torch.tensor([4.0, -1, 9]).view(3, 1, 1)


def root(m):
    return torch.linalg.cholesky(m).sum()


def with_except(m):
    try:
        return root(m)
    except RuntimeError:
        return m.sum() * 0


def with_bare_except(m):
    try:
        return m.sum() if m.sum() > 0 else -m.sum()
    except:  # noqa: E722
        return m.sum() * 0


def with_suppress(m):
    found = m.sum() * 0
    with contextlib.suppress(IndexError):
        found = torch.arange(5.0)[m.sum().long()]
    return found


class Forgiving:
    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        return kind is not None


@contextlib.contextmanager
def forgiving():
    try:
        yield
    except torch.linalg.LinAlgError:
        return


def within(manager):
    def func(m):
        found = m.sum() * 0
        with manager():
            found = root(m)
        return found

    return func


def translated(m):
    def inner():
        try:
            return root(m)
        except RuntimeError as error:
            raise ValueError("not definite") from error

    try:
        return inner()
    except ValueError:
        return m.sum() * 0


def validated(m):
    try:
        return torch.distributions.Normal(0.0, m.sum(), True).log_prob(torch.ones(()))
    except ValueError:
        return torch.tensor(-torch.inf)


class Layer(nn.Module):
    def forward(self, m):
        return with_except(m)


CATCHERS = [with_except, with_bare_except, with_suppress, within(Forgiving), within(forgiving)]
CATCHERS += [translated, validated, nn.Sequential(Layer())]
CATCHERS += [lambda m: cond(m.sum() < 5, with_except, torch.sum, m)]


@pytest.mark.parametrize("func", CATCHERS)
def test_only_the_failing_example_takes_the_except_branch(func, chunk_size, mode):
    mapped = vmap(func, chunk_size=chunk_size, mode=mode)
    for m in (M.abs() % 5, M.abs() % 5, M.abs() % 5, M, M):  # at first, nothing fails
        assert_close(mapped(m), loop(func, m))
    assert_close(map_over(func, M), [*loop(func, M)])


def test_nested_maps():
    m = torch.stack([M, M.flip(0).abs(), M.roll(1)])
    assert_close(vmap(vmap(with_except))(m), loop(lambda m: loop(with_except, m), m))


def test_a_function_that_only_a_later_call_reaches():
    def func(m, is_careful):
        return with_except(m) if is_careful else m.sum()

    mapped = vmap(func, (0, None))
    mapped(M, False), mapped(M, False)
    assert_close(mapped(M, True), loop(with_except, M))


def test_a_function_as_an_argument():
    mapped = vmap(lambda m, func: func(m), (0, None))
    mapped(M, torch.sum), mapped(M, torch.sum)
    assert_close(mapped(M, with_except), loop(with_except, M))


def test_pythons_own_errors_cost_no_second_run():
    @counted
    def func(m):
        for fail in (lambda: [][0], lambda: {}[0], lambda: int("x"), lambda: 1 / 0):
            with contextlib.suppress(Exception):
                fail()
        return m.add_(1)

    assert_close(vmap(func)(M.clone()), M + 1)
    assert func.calls == 1


def test_only_functions_that_can_catch_stay_traced():
    def tracing(m):
        with torch.no_grad():
            try:
                return m * (sys.gettrace() is not before)
            except KeyError:
                return m

    def catching(m):
        with contextlib.suppress(RuntimeError):
            return m * (sys.gettrace() is not before)

    before = sys.gettrace()
    assert [bool(vmap(tracing)(M).any()) for _ in range(3)] == [True, False, False]
    assert [bool(vmap(catching)(M).any()) for _ in range(3)] == [True, True, True]
    assert sys.gettrace() is before


def test_a_debugger_keeps_its_events():
    lines = []

    def debugger(frame, event, value):
        lines.extend([event] * (frame.f_code is with_except.__code__))
        return debugger

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        got = vmap(with_except)(M)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert lines[:4] == ["call", "line", "line", "exception"]
    assert_close(got, loop(with_except, M))


def test_a_run_that_cannot_be_repeated_is_refused():
    with pytest.raises(RuntimeError, match=r'catches an error.*its inputs. Use mode="auto"'):
        vmap(lambda m: with_except(m.mul_(2)))(M.clone())
    with pytest.raises(RuntimeError, match="biased"):
        vmap(lambda m: with_except(m * torch.rand(())), randomness="different")(M)


@pytest.mark.parametrize("options", [{"seed": 0}, {"randomness": "same"}])
def test_the_second_run_draws_the_same_numbers(options):
    def run(**mode):
        torch.manual_seed(0)
        return vmap(lambda m: with_except(m * torch.rand(())), **options, **mode)(M), torch.rand(())

    assert_close(run(), run(mode="loop"))


@pytest.mark.parametrize(
    "func",
    [
        lambda x: x * x.requires_grad,
        lambda x: x * (x.detach().requires_grad + 2 * (x * 2).requires_grad),
        lambda x: x * (x.sin().grad_fn is None),
        lambda x: x * x.sin().is_leaf,
    ],
)
@pytest.mark.parametrize("has_graph", [True, False])
def test_autograd_attributes(func, has_graph):
    x = M.clone().requires_grad_(has_graph)
    for _ in range(3):
        assert_close(vmap(func)(x), loop(func, x))
    assert (
        "requires_grad" not in vars(torch.Tensor)
        or vars(torch.Tensor)["requires_grad"] is (vars(torch.Tensor.__base__)["requires_grad"])
    )


def test_a_hook_on_a_shared_value_gets_each_examples_gradient():
    def func(m):
        (shared := w * 1).register_hook(lambda g: g.clamp(max=1))
        return m.sum() * shared

    w = torch.ones((), requires_grad=True)
    assert_close(*[torch.autograd.grad(y.sum(), w) for y in (vmap(func)(M), loop(func, M))])


def test_members_that_differ_in_their_autograd_state():
    layers = nn.ModuleList(nn.Linear(1, 1) for _ in "abc")
    layers[0](M[0]).backward()
    layers[1].requires_grad_(False)

    def func(layer):
        weight = layer.weight
        flags = weight.grad is None, weight.requires_grad, isinstance(weight, nn.Parameter)
        return torch.tensor(flags)

    for _ in range(2):
        assert_close(vmap(func)(layers), torch.stack([*map(func, layers)]))


def test_a_members_weight_is_a_parameter():
    layers = nn.ModuleList(nn.Linear(1, 1) for _ in "ab")
    assert vmap(lambda m: torch.tensor(isinstance(m.weight, nn.Parameter)))(layers).all()


def test_a_key_or_a_value_that_only_some_members_have():
    members = [TensorDict(a=torch.ones(()), b=torch.ones(())), TensorDict(a=torch.ones(()))] * 2
    got = vmap(lambda t: t["a"] * ("b" in t.keys()))(lazy_stack(members))  # noqa: SIM118
    assert got.tolist() == [1, 0, 1, 0]
    members = [TensorDict(a=torch.ones(()), b=b) for b in (None, "text")]
    assert vmap(lambda t: t["a"] * (t["b"] is None))(lazy_stack(members)).tolist() == [1, 0]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook", "backward_hook"])
def test_a_modules_backward_hook_is_not_skipped(kind):
    model, calls, x = nn.Linear(1, 1), [], M.clone().requires_grad_()
    getattr(model, f"register_{kind}")(lambda *_: calls.append(1))
    y = vmap(model)(x)
    assert_close(y, model(M))
    with pytest.raises(RuntimeError, match="Linear has backward hooks"):
        y.sum().backward()
    auto(model)(x).sum().backward()
    assert len(calls) == len(x)


def _factor_or_zeros(matrix):
    try:
        return torch.linalg.cholesky(matrix)
    except RuntimeError:
        return matrix * 0


def _with_one_bad_matrix():
    return torch.stack([torch.eye(2), -torch.eye(2), 4 * torch.eye(2)])


def test_an_except_in_a_method_that_only_a_later_call_reaches():
    class Model(torch.nn.Module):
        def factor(self, matrix):
            return _factor_or_zeros(matrix)

        def forward(self, matrix):
            return matrix if self.training else self.factor(matrix)

    model, matrices = Model(), _with_one_bad_matrix()
    mapped = vmap(model)
    mapped(matrices)
    model.eval()
    assert_close(mapped(matrices), torch.stack([*map(model, matrices)]))


def test_maps_of_the_same_code_whose_variables_hold_other_functions():
    class Holder:
        def __init__(self, function):
            self.function = function

    def callers(function):
        holder, listed = Holder(function), [function]
        return lambda x: holder.function(x), lambda x: listed[0](x)

    matrices = _with_one_bad_matrix()
    for function in (torch.neg, _factor_or_zeros):
        for caller in callers(function):
            expected = torch.stack([*map(function, matrices)])
            assert_close(vmap(caller)(matrices), expected)


def test_an_except_under_inference_mode():
    def scaled(x):
        try:
            return x * float(x.sum())
        except RuntimeError:
            return x

    with torch.inference_mode():
        xs = torch.arange(6.0).view(3, 2)
        assert_close(vmap(scaled)(xs), xs * xs.sum(1, keepdim=True))


def test_requires_grad_that_is_read_by_getattr():
    weight, xs = torch.ones(2, requires_grad=True), torch.ones(3, 2)
    mapped = vmap(lambda x: x * 2 if getattr(x * weight, "requires_grad", False) else x)
    assert_close(mapped(xs), xs * 2)


def test_nested_maps_of_different_functions_are_told_apart():
    m = torch.stack([M, M.flip(0).abs(), M.roll(1)])
    traits_of.cache_clear()
    for func in (torch.sum, with_except):
        assert_close(vmap(vmap(func))(m), loop(lambda m, func=func: loop(func, m), m))
