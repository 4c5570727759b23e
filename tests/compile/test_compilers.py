import collections
import dataclasses
import functools

import pytest
import torch
from oracle import loop
from support import not_simulated
from tensordict import TensorDict, lazy_stack, tensorclass
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from treevmap import vmap

traced = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@dataclasses.dataclass(frozen=True)
class Point:
    x: torch.Tensor
    unit: str


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


@tensorclass
class Sample:
    x: torch.Tensor
    unit: str


CONTAINERS = {
    "tensor": (lambda x, size: x, lambda v: v),
    "dict": (lambda x, size: {"x": [x], "unit": "m"}, lambda v: v["x"][0]),
    "dataclass": (lambda x, size: Point(x, "m"), lambda v: v.x),
    "slots": (lambda x, size: Slotted(x), lambda v: v.x),
    "collections": (
        lambda x, size: collections.defaultdict(list, x=collections.deque([x])),
        lambda v: v["x"][0],
    ),
    "tensordict": (lambda x, size: TensorDict(n={"x": x}, batch_size=size), lambda v: v["n", "x"]),
    "tensorclass": (lambda x, size: Sample(x, "m", batch_size=size), lambda v: v.x),
}


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("where", ["outside", "inside"])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_and_gradients(kind, where, chunk):
    make, read = CONTAINERS[kind]

    def func(value):
        return value, read(value).sin(), torch.ones(2)

    x = torch.randn(5, 3, requires_grad=True)
    if where == "outside":
        mapped = traced(vmap(func, chunk_size=chunk))
    else:
        mapped = vmap(func, chunk_size=chunk, compile=traced)
    same, sine, constant = mapped(value := make(x, [5]))
    assert type(same) is type(value) and getattr(same, "batch_size", (5,)) == (5,)
    assert_close((read(same), sine, constant), (x, x.sin(), torch.ones(5, 2)))
    assert_close(torch.autograd.grad(sine.sum(), x)[0], x.cos())


def test_vmap_called_inside_a_trace():
    def total(x, w):
        return vmap(lambda d: d["x"] @ d["w"], ({"w": None, ...: 0},), chunk_size=2, reduce="sum")(
            {"x": x, "w": w}
        )

    x, w = torch.randn(5, 3), torch.randn(3)
    assert_close(traced(total)(x, w), (x @ w).sum())


def test_export():
    class Net(nn.Module):
        def forward(self, x):
            return vmap(lambda d: d["x"].sum(), chunk_size=2)({"x": x})

    x = torch.randn(5, 3)
    assert_close(torch.export.export(Net(), (x,)).module()(x * 2), x.sum(1) * 2)


def test_dynamic_batch_under_an_outer_compile():
    graphs = []
    mapped = torch.compile(vmap(torch.sum), backend=counting(graphs), dynamic=True, fullgraph=True)
    for size in (4, 5, 6):
        assert mapped(torch.ones(size, 3)).tolist() == [3] * size
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_options_that_need_real_values_run_eagerly_under_compile():
    x, count = torch.randn(5), torch.zeros(())
    for func, options in (
        (lambda v: v if v > 0 else -v, {"mode": "auto"}),
        (lambda v: (count.add_(1), v.abs())[1], {"mode": "auto"}),
        (torch.abs, {"chunk_size": "1MB"}),
    ):
        torch.compiler.reset()
        assert_close(torch.compile(vmap(func, **options), backend="eager")(x), x.abs())
    assert count == 5


def test_mapping_a_compiled_function():
    mapped = torch.compile(vmap(torch.compile(lambda r: r.sum(), backend="eager")), backend="eager")
    assert mapped(torch.ones(2, 3)).tolist() == [3, 3]


def counting(graphs):
    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    return backend


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("reduce", [None, "mean"])
@pytest.mark.parametrize("kind", ["dict", "tensordict"])
@pytest.mark.parametrize("grad", [False, True])
def test_compiles_at_most_three_times(dim, reduce, kind, grad):
    (make, read), graphs = CONTAINERS[kind], []
    compiler = functools.partial(torch.compile, backend=counting(graphs), fullgraph=True)
    mapped = vmap(lambda v: read(v).sin(), dim, chunk_size=4, reduce=reduce, compile=compiler)
    for size in (258, *range(9, 19)):
        x = torch.randn(size, 3).movedim(0, dim).contiguous().requires_grad_(grad)
        want = loop(torch.sin, x, in_dims=dim)
        assert_close(mapped(make(x, x.shape[: dim + 1])), want.mean(0) if reduce else want)
        assert 1 <= len(graphs) <= (2 if size == 258 else 3)


def test_many_mapped_functions_do_not_share_a_recompile_limit():
    graphs = []
    compiler = functools.partial(torch.compile, backend=counting(graphs), fullgraph=True)
    for power in range(12):
        assert vmap(lambda r, p=power: r**p, compile=compiler)(torch.full((2,), 2))[0] == 2**power
    assert len(graphs) == 12


@pytest.mark.parametrize("reduce", [None, "sum"])
def test_outputs_are_copied_before_the_next_chunk(reduce):
    def reusing(graph, example_inputs):
        buffers = []

        def run(*args):
            outputs = graph(*args)
            buffers[:] = buffers or [torch.empty_like(output) for output in outputs]
            return [buffer.copy_(new) for buffer, new in zip(buffers, outputs, strict=True)]

        return run

    x = torch.randn(1, 3).expand(6, 3) + torch.randn(6, 1)
    mapped = vmap(
        torch.sin, chunk_size=2, reduce=reduce, compile=functools.partial(traced, backend=reusing)
    )
    first, _ = mapped(x), mapped(x * 2)
    assert_close(first, x.sin().sum(0) if reduce else x.sin())


@pytest.mark.filterwarnings("ignore:.*a tensor that examples or steps share")
@pytest.mark.parametrize("has_buffer", [False, True])
def test_with_checkpoint(has_buffer):
    net, count, graphs = nn.Linear(3, 3), torch.zeros(()), []

    def func(r):
        if has_buffer:
            count.add_(1)
        return nn.functional.dropout(net(r)).sin()

    x, grads, compiler = torch.randn(6, 3), [], functools.partial(traced, backend=counting(graphs))
    for options in ({}, {"checkpoint": True, "compile": compiler}):
        mapped = vmap(func, seed=0, chunk_size=2, **options)
        grads.append(torch.autograd.grad(mapped(x).sum(), net.weight))
    assert_close(*grads)
    assert count == 6 * has_buffer and bool(graphs) != has_buffer


def test_stacks_of_members():
    members, x = nn.ModuleList(nn.Linear(3, 2) for _ in range(4)), torch.randn(3)
    compiler = functools.partial(traced, fullgraph=torch.__version__ >= "2.13")
    got = vmap(lambda m, x: m(x), (0, None), chunk_size=2, compile=compiler)(members, x)
    assert_close(got, torch.stack([member(x) for member in members]))
    td = lazy_stack([TensorDict(a=torch.ones(()) * i) for i in range(4)])
    assert vmap(lambda t: t * 2, chunk_size=2, compile=compiler)(td)["a"].tolist() == [0, 2, 4, 6]


def test_a_graph_break_in_the_body_runs_eagerly():
    def func(t):
        torch._dynamo.graph_break()
        return t * 2

    td = TensorDict(a=torch.arange(4), batch_size=[4])
    mapped = vmap(func, chunk_size=2, compile=functools.partial(torch.compile, backend="eager"))
    assert mapped(td)["a"].tolist() == [0, 2, 4, 6]


@not_simulated
def test_default_compiler_with_expanded_input():
    x, w = torch.randn(3).expand(8, 3), torch.randn(3)
    got = vmap(lambda r, w: (r * w).exp(), (0, None), chunk_size=4, reduce="sum", compile=True)(
        x, w
    )
    assert_close(got, (x * w).exp().sum(0))


def test_under_eager_transforms_and_dual_tensors():
    x, mapped = torch.randn(2, 4, requires_grad=True), vmap(torch.sin, chunk_size=2, compile=traced)
    assert_close(torch.autograd.grad(vmap(mapped)(x).sum(), x)[0], x.cos())
    assert_close(torch.func.jvp(mapped, (x,), (torch.ones(2, 4),))[1], x.cos())
    with forward_ad.dual_level():
        dual = mapped(forward_ad.make_dual(x.detach(), torch.ones(2, 4)))
        assert_close(forward_ad.unpack_dual(dual).tangent, x.cos())


@pytest.mark.parametrize(
    "options", [{"mode": "auto"}, *[{"reduce": name} for name in ("mean", "max", "logsumexp")]]
)
def test_the_batch_size_stays_dynamic(options):
    class Net(nn.Module):
        def forward(self, x):
            return vmap(torch.sin, **options)(x)

    shapes, graphs = ({0: torch.export.Dim("rows", min=2)},), []
    exported = torch.export.export(Net(), (torch.ones(6, 3),), dynamic_shapes=shapes).module()
    compiled = torch.compile(Net(), backend=counting(graphs), dynamic=True, fullgraph=True)
    for x in (torch.randn(size, 3) for size in (4, 5, 9)):
        assert_close((exported(x), compiled(x)), (Net()(x),) * 2)
    assert len(graphs) == 1
