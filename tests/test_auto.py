import contextlib
import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from oracle import DEVICE, counted, loop, new_generator
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from treevmap import LoopFallbackWarning, OutputMismatchError, vmap
from treevmap.compat.generators import default_generator

auto = functools.partial(vmap, mode="auto")
BIAS = torch.tensor([1.0, 2.0, 3.0])
may_loop = pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")


def fill(x):
    m = torch.eye(2)
    m[0, 0] = 3.0
    m[0, 1] = x[0].sin()
    return m * x[1]


def accumulate(x):
    total = torch.zeros(())
    for item in x:
        total += item**2
    return total


def derived(x):
    total = BIAS * 2
    total *= x
    return total.sin()


def guard(x):
    if x.isnan().any() or not torch.allclose(x, x) or 99 in x:
        raise ValueError
    return x**3


def through_views(x):
    m = torch.zeros(2, 3)
    row = m[0]
    m[0] += x
    m[1][2] = x[0] ** 2
    return m + row


ONE_RUN = {
    "copy": lambda x: torch.zeros(3).copy_(x) ** 3,
    "fill": fill,
    "accumulate": accumulate,
    "derived": derived,
    "scatter": lambda x: torch.zeros(2).index_add_(0, torch.tensor([0, 1, 0]), x**3),
    "guard": guard,
    "tensor": lambda x: torch.tensor([[x[0], -x[1]], [1, 0.5]]) * x[2] ** 2,
}


@pytest.mark.parametrize("transform", [lambda f: f, jacrev, jacfwd, hessian])
@pytest.mark.parametrize("name", [*ONE_RUN, "views"])
def test_stays_vectorized(name, transform):
    func, x = counted(ONE_RUN.get(name, through_views)), torch.randn(20, 3)
    got = auto(transform(func))(x)
    assert func.calls == (1 if name in ONE_RUN else 2)
    assert_close(got, loop(transform(func), x))


def test_filled_tensors_pass_gradients_and_nest():
    x = torch.randn(4, 5, 3, requires_grad=True)
    for func in (fill, through_views):
        got, want = auto(auto(func))(x), loop(functools.partial(loop, func), x)
        assert_close(got, want)
        assert_close(*[torch.autograd.grad(y.sum(), x) for y in (got, want)])


def test_a_cache_filled_inside_holds_a_plain_tensor():
    mask = functools.cache(lambda: torch.ones(2, 2).tril())
    auto(lambda x: mask() * fill(x))(torch.randn(4, 3))
    assert mask().tolist() == [[1, 0], [1, 1]]


def test_rsample_draws_for_each_example():
    func = counted(lambda loc: torch.distributions.Normal(loc, 1.0).rsample())
    assert len(auto(func, randomness="different")(torch.zeros(9, 2)).unique(dim=0)) == 9
    assert func.calls == 1


def test_data_is_detached_and_lookups_need_no_split():
    x = torch.randn(9, 3, requires_grad=True)
    func = counted(lambda r: r * r.data * BIAS[r.argmax()])
    slope = torch.autograd.grad(auto(func)(x).sum(), x)[0]
    assert func.calls == 1
    assert_close(slope, x * BIAS[x.argmax(1), None])
    assert_close(auto(grad(lambda r: r @ r.data))(x), x)


def test_assigning_data_is_a_clear_error():
    def func(x):
        x.data = x * 2

    with pytest.raises(RuntimeError, match=r"assigning to \.data"):
        auto(func)(torch.ones(2))


RECURRENT = {
    "lstm": lambda: nn.LSTM(3, 4),
    "deep lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, bias=False, bidirectional=True),
    "rnn": lambda: nn.RNN(3, 4, 2),
    "relu rnn": lambda: nn.RNN(3, 4, nonlinearity="relu"),
    "lstm cell": lambda: nn.LSTMCell(3, 4),
    "gru cell": lambda: nn.GRUCell(3, 4),
    "rnn cell": lambda: nn.RNNCell(3, 4),
    "relu cell": lambda: nn.RNNCell(3, 4, False, "relu"),
}


@pytest.mark.parametrize("ensemble", [False, True])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers(name, ensemble):
    nets = nn.ModuleList(RECURRENT[name]() for _ in range(3))
    x = torch.randn((3, 5, 3) if "cell" in name else (3, 5, 2, 3), requires_grad=True)
    func = counted(lambda net, r: net(r))
    got = auto(func, (0 if ensemble else None, 0))(nets if ensemble else nets[0], x)
    want = loop(lambda i, r: nets[i if ensemble else 0](r), torch.arange(3), x)
    assert func.calls == 1
    assert_close(got, want)
    inputs = [x, *nets[0].parameters()]
    assert_close(*[torch.autograd.grad(y[0].sum(), inputs) for y in (got, want)])


def newton(a):
    x = a
    while (x * x - a).abs() > 1e-3 * a:
        x = (x + a / x) / 2
    return x


SPLITS = {
    "if": lambda v: v.sqrt() if v > 20 else -v,
    "while": newton,
    "int": lambda v: v * [1, 5, 7][int(v % 3)],
    "index": lambda v: v * [1, 5, 7][v.long() % 3],
    "item": lambda v: v * (v > 9).item(),
    "tolist": lambda v: v * sum((v > BIAS * 9).tolist()),
    "slice": lambda v: v * BIAS[: v.long() % 3].sum(),
    "size": lambda v: v * torch.ones(v.long() % 3).sum(),
    "equal": lambda v: v if torch.equal(v > 9, torch.tensor(True)) else v**2,
    "bare except": lambda v: swallow(lambda: v if v > 9 else v**2),
}


def swallow(func):
    with contextlib.suppress(BaseException):
        return func()
    return torch.zeros(())


@pytest.mark.parametrize("name", SPLITS)
def test_splits(name):
    func, x = counted(SPLITS[name]), (torch.rand(200) * 40 + 1).requires_grad_()
    got = auto(func)(x)
    assert 3 <= func.calls <= 14
    want = loop(func, x)
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in (got, want)])
    x = x.detach()
    assert_close(auto(grad(func))(x), loop(grad(func), x))
    assert_close(grad(auto(func, reduce="sum"))(x), loop(grad(func), x))


@may_loop
@pytest.mark.parametrize("shape", [(2, 9), (30, 3)])
def test_splits_under_nested_maps(shape):
    def inner(a, b):
        return (a + b if a > 0 else a * b) if b > 0 else (a if a > b else b)

    x, y = torch.randn(shape), torch.randn(shape[0])
    want = loop(lambda row, b: loop(lambda a: inner(a, b), row), x, y)
    assert_close(auto(auto(inner, (0, None)))(x, y), want)
    outer_only = auto(vmap(lambda a, b: a if b > 0 else -a, (0, None)))
    assert_close(outer_only(x, y), x * y.sign()[:, None])


def test_wasted_runs_are_bounded():
    @counted
    def func(n):
        steps = 0
        while n > steps:
            steps += 1
        return n * steps

    x = torch.arange(100)
    with pytest.warns(LoopFallbackWarning, match="too few examples"):
        assert_close(auto(func)(x), x * x)
    assert func.calls <= 120


class OldCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


def tensor_hook(x):
    y = x * 2
    y.register_hook(lambda g: g / g.norm())
    return y


def caught(x):
    try:
        return torch.linalg.cholesky(x[:1, None]).sum()
    except RuntimeError:
        return x.sum()


def write_through_index(x):
    m = x.repeat(3, 1)
    m[x.argmax()].mul_(2)
    return m


def hooked_module(x):
    net = nn.Tanh()
    net.register_full_backward_hook(lambda module, grad_in, grad_out: (grad_in[0] / 2,))
    return net(x)


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return nn.functional.linear(x, torch.eye(3), BIAS)


LOOPS = {
    "item": lambda x: x - x.min().item(),
    "numpy": lambda x: x * torch.as_tensor(np.sort(x.detach().cpu().numpy())),
    "tensor hook": tensor_hook,
    "module hook": hooked_module,
    "checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "as strided": lambda x: (x * 2).as_strided((2,), (1,), 1),
    "resize": lambda x: x.detach().clone().resize_(2) * x[0],
}
FEW_RUNS = {
    "mask": lambda x: x[x > 0].sum(),
    "old function": lambda x: OldCube.apply(x),
    "autograd": lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
    "out=": lambda x: x * torch.add(x.detach(), 1, out=torch.empty(3)),
    "autocast": under_autocast,
    "caught error": caught,
}


@pytest.mark.parametrize("name", FEW_RUNS)
def test_needs_few_runs(name):
    func, x = counted(FEW_RUNS[name]), torch.randn(24, 3, requires_grad=True)
    got = auto(func)(x)
    assert func.calls <= 5
    want = loop(func, x)
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in (got, want)])


@pytest.mark.parametrize("name", LOOPS)
def test_loops_warns_once_and_remembers(name):
    func, x = counted(LOOPS[name]), torch.randn(24, 3, requires_grad=True)
    mapped = auto(func, chunk_size=8)
    with pytest.warns(LoopFallbackWarning, match=r"test_auto\.py:\d+: \w+") as caught:
        got = mapped(x)
        # The run that gave up does not count, as its graph holds the other rows too.
        assert func.calls == 25
        mapped(x)
    assert sum(w.category is LoopFallbackWarning for w in caught) == 1
    want = loop(func, x)
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in (got, want)])


def test_requires_grad_reads_as_in_the_loop():
    mapped = auto(lambda x: x * 2 if x.requires_grad else x)
    assert mapped(torch.ones(2, requires_grad=True)).tolist() == [2, 2]
    assert mapped(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_writes_before_and_after_a_branch_happen_once(chunk_size, grad_mode):
    def func(n):
        n.add_(1)
        return n.mul_(10) if n > 2 else n

    with grad_mode():
        n = torch.arange(5.0)
        got = auto(func, chunk_size=chunk_size)(n)
    assert n.tolist() == got.tolist() == [1, 2, 30, 40, 50]


@may_loop
def test_shared_state_changes_as_in_the_loop(chunk_size):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)
            self.register_buffer("rebound", torch.zeros(()))
            self.register_buffer("hits", torch.zeros(()))

        def forward(self, x, part):
            if part == "norm":
                return self.norm(x)
            if part == "rebound":
                self.rebound = self.rebound + 1
            elif x.sum() > 0:
                self.hits.add_(1)
            return x * self.hits + self.rebound

    x, net = torch.randn(6, 4, 3), Net()
    twin = copy.deepcopy(net)
    for part in ("norm", "rebound", "hits"):
        got = auto(net, chunk_size=chunk_size)(x, part=part)
        assert_close(got, loop(functools.partial(twin, part=part), x))
        assert_close(net.state_dict(), twin.state_dict())


@may_loop
def test_aliased_and_differentiable_writes():
    def sweep(x):
        return lambda r: r.add_(x.sum())

    x, twin = torch.ones(4), torch.ones(4)
    assert_close(auto(sweep(x))(x), loop(sweep(twin), twin))

    def func(r):
        r.mul_(3)
        return r + 1 if r > 0 else r + 2

    leaf = torch.randn(5, requires_grad=True)
    y = leaf * 1
    assert torch.autograd.grad((auto(func)(y) + y).sum(), leaf)[0].tolist() == [6] * 5


@may_loop
@pytest.mark.parametrize("own_generator", [False, True])
def test_an_abandoned_attempt_leaves_no_trace_in_the_rng(own_generator):
    generator = new_generator() if own_generator else default_generator(torch.device(DEVICE))

    def func(x):
        draw = torch.rand(
            (), generator=generator if isinstance(generator, torch.Generator) else None
        )
        return x + draw if draw > 0.5 else x

    results = []
    for run in (auto(func, randomness="different"), functools.partial(loop, func)):
        generator.manual_seed(3)
        results.append((run(torch.zeros(9)), generator.get_state()))
    assert_close(*results)


def test_groups_draw_alike_or_apart():
    def func(x):
        draw = torch.rand(())
        return draw if x > 0 else draw * 1

    x = torch.tensor([1.0, -1.0] * 4)
    assert len(auto(func, randomness="same")(x).unique()) == 1
    assert len(auto(func, randomness="different")(x).unique()) == 8


def test_errors_are_not_hidden():
    def checked(x):
        if x > 2:
            raise KeyError("mine")
        return x

    x = torch.arange(5.0)
    with pytest.raises(KeyError, match="mine"):
        auto(checked)(x)
    with pytest.raises(RuntimeError, match="randomness"):
        auto(lambda v: torch.as_tensor(v.cpu().numpy()) + torch.rand(()))(x)
    with pytest.raises(RuntimeError, match="randomness"):
        auto(lambda v: torch.as_tensor(v.cpu().numpy()) + (torch.rand(()) if v == 2 else 0))(x)


@pytest.mark.parametrize("mode", ["auto", "loop"])
def test_outputs_that_differ_name_the_path_and_both_shapes(mode):
    x = torch.tensor([[1.0, -1.0], [1.0, 1.0]])
    for func in (lambda r: {"y": r[r > 0]}, lambda r: {"y": r if r[1] > 0 else r[:1]}):
        with pytest.raises(OutputMismatchError, match=r"output\['y'\].*shape \[1\].*shape \[2\]"):
            vmap(func, mode=mode)(x)
    with pytest.raises(OutputMismatchError, match="output differs"):
        vmap(lambda r: r.sum().item(), mode=mode)(x)
    with pytest.raises(ValueError, match="output d"):
        vmap(torch.sum, out_dims=None, mode=mode)(x)


STEPS = {
    "write input": lambda s: s["x"].add_(1),
    "write item": lambda s: s["x"].__setitem__(0, s["y"][1]),
    "write fresh": lambda s: s["fresh"].add_(s["x"]),
    "write view": lambda s: s["fresh"][1:].copy_(s["y"][:2] * 1),
    "write shared": lambda s: s["shared"].add_(1),
    "alias": lambda s: s.update(y=s["fresh"]),
    "compute": lambda s: s.update(y=s["y"] + s["x"].flip(0) - s["shared"]),
    "item": lambda s: s.update(y=s["y"] * (int(s["x"][0]) % 2)),
    "mask": lambda s: s.update(y=s["y"] + s["x"][s["x"] > 0].sum()),
}
programs = st.recursive(
    st.lists(st.sampled_from(list(STEPS)), max_size=3),
    lambda body: st.lists(
        st.one_of(
            st.sampled_from(list(STEPS)),
            st.tuples(st.sampled_from(["if", "while"]), st.sampled_from("xy"), body, body),
        ),
        max_size=4,
    ),
    max_leaves=6,
)


def interpret(program, state):
    for step in program:
        if isinstance(step, str):
            STEPS[step](state)
        elif step[0] == "if":
            interpret(step[2] if state[step[1]].sum() > 0 else step[3], state)
        else:
            count = state[step[1]][0].clamp(max=2).clone()
            while count > 0:
                count -= 1
                interpret(step[2], state)


@may_loop
@given(programs, st.integers(0, 99), st.sampled_from([None, 3]))
def test_generated_programs(program, seed, chunk):
    def func(x, shared):
        state = {"x": x, "y": x * 1, "fresh": torch.zeros(3, dtype=x.dtype), "shared": shared}
        interpret(program, state)
        return state["y"] + state["fresh"]

    x = torch.randint(-3, 4, (7, 3), generator=new_generator().manual_seed(seed))
    ours, theirs = [(x.clone(), torch.zeros(3, dtype=x.dtype)) for _ in range(2)]
    got = auto(func, (0, None), chunk_size=chunk)(*ours)
    assert_close((got, ours), (loop(func, *theirs, in_dims=(0, None)), theirs))


def test_per_sample_gradients_of_a_padded_transformer():
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=8,
    )
    model = transformers.BertModel(config).eval()
    params = {name: p.detach() for name, p in model.named_parameters()}
    ids, mask = (
        torch.randint(1, 20, (8, 6)),
        torch.arange(6) < torch.tensor([6, 3, 4, 6] * 2)[:, None],
    )

    @counted
    def loss(params, ids, mask):
        output = functional_call(model, params, (ids[None], mask[None].long()))
        return output.pooler_output.square().sum()

    got = auto(grad(loss), (None, 0, 0))(params, ids, mask)
    assert loss.calls <= 3
    assert_close(got, loop(grad(loss), params, ids, mask, in_dims=(None, 0, 0)))


def histogram(x):
    counts = torch.zeros(3)
    counts[x.argmax()] += 1
    return counts


def masked_write(x):
    y = x.clone()
    y[y < 0] = 0
    return y


def augmented_data(x):
    y = x.clone()
    y.data += x
    return y


def tagged_total(x):
    total = torch.zeros(3)
    total.tag = 3
    total += x
    return total * total.tag


WITHOUT_A_LOOP = {
    "histogram": histogram,
    "negative fill": lambda x: x.index_fill(0, -x.argmax()[None], 7.0),
    "write through index": write_through_index,
    "masked write": masked_write,
    "augmented data": augmented_data,
    "attribute": tagged_total,
    "tensor of a tensor": lambda x: torch.tensor(x),
    "full": lambda x: torch.full((2,), x[0]) + x.new_full((2,), x[1]),
    "one hot": lambda x: nn.functional.one_hot(x.argmax() * 0 + 1) + x[0],
    "separated indices": lambda x: (x * BIAS[:, None]).expand(3, 3, 3)[x.argmax(), :, [0, 1]],
    "greater": lambda x: torch.greater(x * 0 + 0.1, x.double().sum() * 0 + 0.1),
    "where": lambda x: torch.where(x > 0, x, x.double().sum()),
    "clamp": lambda x: x.clamp(min=x.double().mean()),
    "compare": lambda x: (x * 0 + 0.1) == (x.double().sum() * 0 + 0.1),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", WITHOUT_A_LOOP)
def test_idioms_match_the_loop_without_looping(name):
    x = torch.randn(20, 3)
    assert_close(auto(WITHOUT_A_LOOP[name])(x), loop(WITHOUT_A_LOOP[name], x))


def test_a_restart_batches_only_the_tensor_that_needs_it():
    table = functools.cache(lambda: torch.arange(3.0))
    x = torch.randn(4, 3)
    got = auto(lambda r: (through_views(r) * table(), BIAS * 2), out_dims=(0, None))(x)
    assert_close(got, (loop(through_views, x) * torch.arange(3.0), BIAS * 2))
    assert table().tolist() == [0, 1, 2]


def test_a_write_under_no_grad_keeps_the_history():
    w, x = torch.randn(3, requires_grad=True), torch.randn(4, 3)

    def func(r):
        total = w * 2
        with torch.no_grad():
            total += r
        return total * r

    assert_close(torch.autograd.grad(auto(func)(x).sum(), w)[0], 2 * x.sum(0))


def test_embeddings_and_bounds_checks():
    tables = nn.ModuleList(nn.Embedding(3, 1, padding_idx=0) for _ in range(2))
    mapped = auto(lambda table, ids: table(ids))
    mapped(tables, torch.tensor([[0, 1], [0, 2]])).sum().backward()
    assert [t.weight.grad.flatten().tolist() for t in tables] == [[0, 1, 0], [0, 0, 1]]
    with pytest.raises(IndexError):
        mapped(tables, torch.tensor([[3], [0]]))
    with pytest.raises(RuntimeError, match="smaller than num_classes" if DEVICE == "cpu" else None):
        auto(lambda i: nn.functional.one_hot(i, 3))(torch.tensor([1, 3]))


@may_loop
def test_a_group_does_not_alias_where_the_loop_copies():
    def func(r):
        if r[0, 0] > 0:
            r.contiguous().add_(1)
        return r.sum()

    assert auto(func)(torch.stack([torch.ones(2, 2), -torch.ones(2, 2)]).mT).tolist() == [4, -4]


def test_recurrent_dropout_differs_on_a_shared_input():
    net, x = nn.GRU(2, 8, 2, dropout=0.5), torch.randn(5, 2)
    assert len(auto(lambda: net(x)[0], batch_size=4, randomness="different")().unique(dim=0)) == 4


@may_loop
@pytest.mark.parametrize(
    "options", [{"mode": "auto"}, {"chunk_size": "auto"}, {"checkpoint": True}]
)
def test_cond_and_compiled_functions_while_being_watched(options):
    x = torch.randn(6, 3)
    for func in (
        lambda r: torch.cond(r[0] > 0, lambda r: r * 2, lambda r: r + 1, (r,)),
        torch.compile(lambda r: r.sin() * 2, backend="eager"),
    ):
        torch.compiler.reset()
        assert_close(vmap(func, **options)(x), loop(func, x))


@may_loop
def test_members_report_their_own_autograd_state():
    members = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
    flags = auto(lambda m: torch.tensor(m.weight.requires_grad))
    with torch.no_grad():
        assert flags(members).tolist() == [True] * 3
        members[1].weight.grad = torch.full((1, 1), 5.0)
        got = auto(lambda m: m.weight * 0 if m.weight.grad is None else m.weight.grad)(members)
    assert got.flatten().tolist() == [0, 5, 0]
    members[0].requires_grad_(False)
    assert flags(members).tolist() == [False, True, True]


def test_a_cache_that_only_some_distributions_fill():
    def func(r):
        choice = torch.distributions.Categorical(logits=r)
        return choice, choice.entropy() if r[0] > 0 else r[0]

    x = torch.randn(9, 3)
    assert_close(auto(func)(x)[0].probs, x.softmax(1))
