"""Code that auto mode runs for all rows at once."""

import functools

import pytest
import torch
import transformers
from auto_helpers import check, through_views
from oracle import loop
from support import DEVICE, auto, counted, may_loop, may_loop_in_torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev
from torch.testing import assert_close

from treevmap import vmap

BIAS = torch.tensor([1.0, 2.0, 3.0])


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
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")  # in the plain loop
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


def test_data_is_detached_and_lookups_need_no_split():
    x = torch.randn(9, 3, requires_grad=True)
    func = counted(lambda r: r * r.data * BIAS[r.argmax()])
    slope = torch.autograd.grad(auto(func)(x).sum(), x)[0]
    assert func.calls == 1
    assert_close(slope, x * BIAS[x.argmax(1), None])
    assert_close(auto(grad(lambda r: r @ r.data))(x), x)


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
@pytest.mark.filterwarnings("ignore:LSTM with projections")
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


class OldCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


def caught(x):
    try:
        return torch.linalg.cholesky(x[:1, None]).sum()
    except RuntimeError:
        return x.sum()


def write_through_index(x):
    m = x.repeat(3, 1)
    m[x.argmax()].mul_(2)
    return m


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return nn.functional.linear(x, torch.eye(3), BIAS)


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


def test_a_cache_that_only_some_distributions_fill():
    def func(r):
        choice = torch.distributions.Categorical(logits=r)
        return choice, choice.entropy() if r[0] > 0 else r[0]

    x = torch.randn(9, 3)
    assert_close(auto(func)(x)[0].probs, x.softmax(1))


def test_whatever_strict_mode_runs():
    pull = torch.func.vjp(lambda x: x.tanh().cumsum(0), torch.randn(9))[1]
    check(lambda v: pull(v)[0], torch.eye(9))
    y = (x := torch.randn(9, requires_grad=True)).sin().cumsum(0)
    check(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0], torch.eye(9))
    check(lambda r: torch.cond(r.sum() > 0, torch.sin, torch.cos, (r,)), torch.randn(9, 3))
    check(lambda r: torch.func.vjp(torch.sin, r)[1](r)[0], torch.randn(9, 3))


def network():
    return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale=1):
        ctx.save_for_backward(x)
        return torch.as_tensor(x.detach().cpu().numpy() ** 3 * scale)

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2, None


cube = Cube.apply  # bound before any call, as in a library


@may_loop_in_torch
def test_one_call_loops_alone():
    net, x = network(), torch.randn(20, 2).double()
    check(lambda r: net(cube(r.sin(), 1)) * cube(net[2].bias, 1), x, weights=[*net.parameters()])
    check(lambda r: torch.add(r, 1, alpha=r[0]) + r.histogram(2).hist, x)
    check(lambda r: nn.functional.gaussian_nll_loss(r, r * 2, r.exp()), x)


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("name", ["mixed", "gpt2", "bert"])
def test_autocast(name, where):
    if name == "mixed":
        net, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)), torch.randn(5, 4)

        def run(r):
            return net(r), r @ r, torch.mv(net[0].weight, r), nn.functional.mse_loss(net(r), r)
    else:
        sizes = {
            "vocab_size": 9,
            "hidden_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = transformers.AutoConfig.for_model(name, **sizes, use_cache=False)
        net, x = transformers.AutoModel.from_config(config).eval(), torch.randint(9, (5, 1, 6))

        def run(r):
            return net(r).last_hidden_state

    def func(r):
        with torch.autocast("cpu", torch.bfloat16, enabled=True):
            return run(r)

    with torch.autocast("cpu", torch.bfloat16, enabled=where == "outside"):
        check(run if where == "outside" else func, x, rtol=0.05, atol=0.05)


def test_half_precision_scaled_by_keyword():
    def func(r, c):
        return torch.mul(r, other=c)

    x, scales = torch.full((2, 3), 0.01).half(), torch.tensor([1e5, 2e5])
    assert_close(auto(func)(x, scales), loop(func, x, scales))
