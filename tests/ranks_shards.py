"""Scenarios for sharded batches, which `ranks_worker` runs on each of three ranks."""

import copy
import functools
import itertools
import random
import types

import pytest
import torch
import torch.distributed as dist
from oracle import loop
from support import DEVICE, IS_OLD_TORCH, counted, identity, stepwise
from tensordict import NonTensorStack, TensorDict
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import treevmap
from treevmap import vmap

SCENARIOS = {}
MODES = ("strict", "auto", "loop")


def scenario(func):
    if DEVICE != "sim":  # DTensor's own collectives have no backend there
        SCENARIOS[f"shards_{func.__name__}"] = func
    return func


@functools.cache
def mesh():
    return init_device_mesh(torch.get_default_device().type, (3,))


def placed(tensor, dim=None):
    """A new leaf that is sharded along `dim`, or replicated."""
    placement = Replicate() if dim is None else Shard(dim)
    spread = distribute_tensor(tensor.detach().clone(), mesh(), [placement], src_data_rank=None)
    return spread.requires_grad_(tensor.requires_grad)


def placed_module(module, dim=None):
    module = copy.deepcopy(module)
    for part in module.modules():
        for name, value in part.named_parameters(recurse=False):
            setattr(part, name, nn.Parameter(placed(value, dim), value.requires_grad))
        for name, value in part.named_buffers(recurse=False):
            setattr(part, name, placed(value, dim))
    return module


def check(got, want, placement=None):
    assert type(got) is DTensor and placement in (None, *got.placements), got
    assert_close(got.full_tensor(), want, equal_nan=True)


def summed(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor


BY_TORCH = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
    "min": lambda rows: rows.amin(0),
    "logsumexp": lambda rows: rows.logsumexp(0),
    "var": lambda rows: rows.var(0),
    "argmax": lambda rows: rows.argmax(0),
    "argmin": lambda rows: rows.argmin(0),
    "topk": lambda rows: rows.topk(2, 0),
}


def random_case(seed):
    pick = random.Random(seed).choice
    size, dim, mode = pick([1, 2, 3, 4, 5, 7, 9]), pick([0, 1, 2]), pick(MODES)
    reduce = pick([None] * 4 + [name for name in BY_TORCH if size > 1 or name not in "var topk"])
    out_dim = 0 if reduce else pick([0, 1, -1])
    options = {"mode": mode, "chunk_size": pick([None, 1, 2, "auto"]), "out_dims": out_dim}
    options["reduce"] = treevmap.topk(2) if reduce == "topk" else reduce
    options["checkpoint"] = pick([False, False, True])
    whole = {
        "x": torch.randn(size, 2, 3, dtype=torch.float64).movedim(0, dim).contiguous(),
        "y": torch.randn(size, dtype=torch.float64),
        **{name: torch.randn(3, dtype=torch.float64) for name in ("passed", "captured", "rare")},
    }
    whole["plain"] = torch.randn(3, dtype=torch.float64)
    for tensor in whole.values():
        tensor.requires_grad_(pick([True, True, False]))
    dims = {"x": dim, "passed": None, "captured": None, "rare": None}
    dims |= pick([{}, {"y": 0}, {"y": None}])
    spread = {
        name: placed(t, dims[name]) if name in dims else t.detach().requires_grad_(t.requires_grad)
        for name, t in whole.items()
    }

    def function_of(tensors):
        def func(batch, passed):
            hidden = (batch["x"] * passed + tensors["captured"]).sin() * tensors["plain"]
            if mode != "strict" and batch["y"] > 0.5:  # on some ranks only
                hidden = hidden * tensors["rare"]
            return hidden + batch["y"]

        return func, {"x": tensors["x"], "y": tensors["y"]}, tensors["passed"]

    in_dims = ({"x": pick([dim, dim - 3]), "y": 0}, None)
    want = loop(*function_of(whole), in_dims=in_dims, out_dims=out_dim, size=size)
    func, *args = function_of(spread)
    got = vmap(func, in_dims, **options)(*args)
    want = BY_TORCH[reduce](want) if reduce else want
    if reduce == "topk":
        check(got.indices, want.indices, Replicate())
        got, want = got.values, want.values
    check(got, want, Replicate() if reduce else Shard(out_dim % 3))
    if not want.requires_grad:
        return
    want.square().sum().backward()
    got.square().sum().backward()
    for name, tensor in spread.items():
        slope, expected = tensor.grad, whole[name].grad
        if name not in dims:  # a plain tensor has its rank's part
            slope = summed(torch.zeros_like(tensor) if slope is None else slope)
        elif slope is not None:
            slope = slope.full_tensor()
        zeros = torch.zeros_like(whole[name])
        assert_close(*[zeros if t is None else t for t in (slope, expected)], msg=name)


@scenario
def random_cases():
    for seed in range(48):
        try:
            random_case(seed)
        except Exception as error:
            error.add_note(f"in random_case({seed})")
            raise


@scenario
def each_rank_runs_its_own_rows_once():
    seen, x = [], placed(torch.arange(7), 0)
    vmap(lambda r: seen.append(r.item()) or r, mode="loop")(x)
    assert seen == [[0, 1, 2], [3, 4, 5], [6]][dist.get_rank()]
    func = counted(torch.neg)
    check(vmap(func, mode="auto")(x), -torch.arange(7), Shard(0))
    assert func.calls == 1
    with torch.inference_mode():
        check(vmap(torch.mul, (0, None))(x, placed(torch.tensor(2))), torch.arange(7) * 2)


@scenario
def empty_batches_and_idle_ranks():
    x = placed(torch.ones(0, 2, requires_grad=True), 0)
    rows, total = vmap(lambda r: (r * 2, r), reduce=(None, "sum"))(x)
    assert rows.shape == (0, 2) and total.full_tensor().tolist() == [0, 0]
    total.sum().backward()
    assert x.grad.shape == (0, 2)
    # No made-up example would pass this, and DDP would wait for a missing gradient.
    weight, x = torch.ones(3, requires_grad=True), placed(torch.tensor([12, 11]), 0)
    vmap(lambda i: weight[i - 10], reduce="max")(x).backward()
    assert weight.grad.tolist() == [[0, 0, 0.5], [0, 0.5, 0], [0, 0, 0]][dist.get_rank()]


@scenario
def containers():
    for size in (2, 5):
        x, names = torch.randn(size, 2), [*"vwxyz"][:size]
        batch = TensorDict(a=placed(x, 0), b=x, s=NonTensorStack(*names), batch_size=[size])
        got = vmap(lambda td: td.set("c", td["a"] + td["b"]), chunk_size=1)(batch)
        assert (got.batch_size, got["s"]) == ((size,), names)
        check(got["c"], x * 2, Shard(0))
        point = types.SimpleNamespace(x=placed(x, 0), unit="m")
        weight = placed(torch.ones(2))
        got = vmap(lambda p, weight=weight: (p, weight, 1), reduce=(None, None, "sum"))(point)
        assert (got[0].unit, got[2]) == ("m", size)
        check(got[0].x, x, Shard(0))
        check(got[1], torch.ones(size, 2), Shard(0))
        members = nn.ModuleList(nn.Linear(2, 1) for _ in range(size))
        want = torch.stack([member(row) for member, row in zip(members, x, strict=True)])
        for mode in MODES:
            check(vmap(lambda m, r: m(r), mode=mode)(members, placed(x, 0)), want)


@scenario
def an_ensemble_trains_as_its_members_do():
    data = torch.randn(6, 2)
    for size, options in (
        (2, {}),
        (5, {"chunk_size": 1}),
        (4, {"mode": "loop"}),
        (4, {"checkpoint": True}),
    ):
        members = [nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)) for _ in range(size)]
        ensemble = placed_module(treevmap.stack(members), 0)
        ours = torch.optim.Adam(ensemble.parameters(), 0.1)
        theirs = torch.optim.Adam(nn.ModuleList(members).parameters(), 0.1)

        def loss(member):
            return (member(data) - data).square().mean()

        for _ in range(2):
            ours.zero_grad(set_to_none=False), theirs.zero_grad()
            vmap(loss, reduce="sum", **options)(ensemble).backward()
            sum(map(loss, members)).backward()
            ours.step(), theirs.step()
        check(next(ensemble.parameters()), torch.stack([m[0].weight for m in members]), Shard(0))


@scenario
def writes_reach_shards_and_are_never_lost():
    for mode in MODES:
        x, data = placed(torch.zeros(4), 0), torch.randn(5, 2)
        vmap(lambda r: r.add_(1), mode=mode, chunk_size=1)(x)
        check(x, torch.ones(4))
        members = [nn.BatchNorm1d(2) for _ in range(4)]
        ensemble = placed_module(treevmap.stack(members), 0)
        vmap(lambda m, data=data: m(data), mode=mode)(ensemble)
        members[0](data)
        check(ensemble.running_mean, members[0].running_mean.expand(4, 2))
        with torch.no_grad():
            vmap(lambda m: m.weight.mul_(2).sum(), chunk_size=1)(ensemble)
        check(ensemble.weight, torch.full((4, 2), 2.0))
        with pytest.raises(RuntimeError, match="b is changed by the function"):
            vmap(lambda a, b: b.add_(a), mode=mode)(x, torch.zeros(4))
    x = placed(torch.ones(5), 0)
    saved = x * placed(torch.ones(5, requires_grad=True), 0)
    vmap(torch.zero_)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@scenario
def clipped_gradients_of_a_replicated_model():
    net, x = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1)), torch.randn(7, 40)
    spread = placed_module(net)

    def clip(slopes):
        norm = sum(slope.square().sum() for slope in slopes.values()).sqrt()
        return {name: slope / norm.clamp(min=1) for name, slope in slopes.items()}

    def clipped(net, row):
        return clip(treevmap.grad(lambda net: net(row).square().sum())(net))

    names, weights = zip(*net.named_parameters(), strict=True)
    rows = [torch.autograd.grad(net(row).square().sum(), weights) for row in x]
    rows = [clip(dict(zip(names, row, strict=True))) for row in rows]
    for mode in MODES:
        options = {"reduce": "sum", "mode": mode, "chunk_size": 2}
        with torch.no_grad():
            passed = vmap(clipped, (None, 0), **options)(spread, placed(x, 0))
        captured = vmap(lambda row: clipped(spread, row), **options)(placed(x, 0))
        for name in names:
            check(passed[name], sum(row[name] for row in rows), Replicate())
            check(captured[name], sum(row[name] for row in rows), Replicate())
    slope = torch.func.grad(lambda p, r: (r @ p["w"]).sin())
    got = vmap(slope, (None, 0), reduce="sum")({"w": placed(x[0])}, placed(x, 0))
    check(got["w"], (x @ x[0]).cos() @ x)


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, grad: grad * 2)


@scenario
def captured_weights_in_flow_inner_maps_and_compiled_code():
    uses = [
        lambda r, w: r * Doubled.apply(w),
        lambda r, w: vmap(lambda v: v * r.sum())(w + 1),
        lambda r, w: treevmap.cond(r[0] > 0, lambda: r * w, lambda: r.sin()),
        lambda r, w: torch.cat([r, w]).cumsum(0),
    ]
    x, w = torch.randn(8, 2), torch.randn(2, requires_grad=True)
    for use in uses:
        want = torch.stack([use(row, w) for row in x])
        for options in ({}, {"mode": "auto"}, {"compile": stepwise}):
            spread = placed(w)
            got = vmap(functools.partial(use, w=spread), **options)(placed(x, 0))
            check(got, want, Shard(0))
            got.sum().backward()
            check(spread.grad, *torch.autograd.grad(want.sum(), w, retain_graph=True))


@scenario
def a_replicated_ensemble_gathers_gradients_over_two_steps():
    x, whole = torch.randn(4, 2), treevmap.stack([nn.Linear(2, 1) for _ in range(4)])
    spread = placed_module(whole)
    for _ in range(2):  # the second call finds partial sums in .grad
        for net, rows in ((whole, x), (spread, placed(x, 0))):
            pairs = vmap(lambda m, r: m(r))(net, rows)
            table = vmap(lambda r, net=net: vmap(lambda m: m(r))(net))(rows)
            (pairs.square().sum() + table.square().sum()).backward()
        assert pairs.placements == table.placements == (Shard(0),)
        check(spread.weight.grad, whole.weight.grad)


@scenario
def draws():
    def draw(r):
        return r + torch.randn(())

    for size in (2, 7):
        x, seeds = torch.zeros(size), torch.arange(size) * 5
        alone = torch.cat([vmap(draw, seed=seeds[[i]])(x[:1]) for i in range(size)])
        for mode in MODES:
            check(vmap(draw, seed=seeds, mode=mode, chunk_size=2)(placed(x, 0)), alone)
            check(vmap(draw, seed=4, mode=mode)(placed(x, 0)), vmap(draw, seed=4)(x))
        check(vmap(draw, seed=placed(seeds, 0))(placed(x, 0)), alone)
        assert len(vmap(draw, randomness="different")(placed(x, 0)).full_tensor().unique()) == size
    torch.manual_seed(dist.get_rank())
    assert len(vmap(draw, randomness="same")(placed(x, 0)).full_tensor().unique()) == 1


@scenario
def out():
    x = torch.randn(4, 2)
    targets = {"b": placed(torch.empty(2)), "a": placed(torch.empty(4, 2), 0), "c": x * 0}
    reduce = {"a": None, "b": "sum", "c": None}
    assert (
        vmap(lambda r: dict.fromkeys("abc", r), reduce=reduce, out=targets)(placed(x, 0)) is targets
    )
    check(targets["a"], x, Shard(0))
    check(targets["b"], x.sum(0))
    assert_close(targets["c"], x)
    for target, text in (
        (torch.empty(4, 2 + (dist.get_rank() == 1)), "out has shape"),
        ([x], "must have the structure"),
    ):
        with pytest.raises(ValueError, match=text):
            vmap(identity, out=target)(placed(x, 0))
    with pytest.raises(RuntimeError, match="out requires grad"):
        vmap(identity, out=x.clone().requires_grad_())(placed(x, 0))
    with pytest.raises(RuntimeError, match="would lose gradients"):
        vmap(identity, out=x.clone())(placed(x, 0).requires_grad_())
    with pytest.raises(ValueError, match=r"out\[1\] overlaps out\[0\]"):
        vmap(lambda r: (r, -r), out=(targets["a"],) * 2)(placed(x, 0))


@scenario
def an_error_on_one_rank_raises_on_all():
    x = placed(torch.arange(6.0), 0)
    with pytest.raises(ZeroDivisionError, match="rank 1"):
        vmap(lambda r: r * (1 / (r.item() - 3)), mode="loop")(x)
    matrices = torch.eye(2).repeat(7, 1, 1)
    matrices[4] = -1
    for mode in MODES:
        with pytest.raises(RuntimeError, match=r"example 4\b"):
            vmap(torch.linalg.cholesky, mode=mode)(placed(matrices, 0))
    with pytest.raises(ValueError, match="rank 2"):
        vmap(torch.add)(x, torch.ones(6 + (dist.get_rank() == 2)))
    with pytest.raises(ValueError, match=r"output differs.*\(rank 1\)"):
        vmap(lambda r: r.expand(dist.get_rank() + 1))(x)
    rows = torch.ones(dist.get_rank() + 1)
    with pytest.raises(ValueError, match=r"\[3, 6, 9\].*pass shape and stride"):
        vmap(identity)(DTensor.from_local(rows, mesh(), [Shard(0)]))
    with pytest.raises(ValueError, match=r"as torch\.chunk does"):
        vmap(identity)(DTensor.from_local(rows, mesh(), [Shard(0)], shape=(6,), stride=(1,)))


@scenario
def weights_that_only_some_ranks_use():
    x, weights = placed(torch.arange(3), 0), [placed(torch.ones(()) * i) for i in (1, 2, 3)]
    for weight in weights:
        weight.requires_grad_()
    vmap(lambda i: weights[i] * (i + 1), mode="loop", reduce="sum")(x).backward()
    assert [weight.grad.full_tensor().item() for weight in weights] == [1, 2, 3]
    log, last = weights[: dist.get_rank()], weights[2]  # so the search finds different ones
    check(vmap(lambda i: (log, last * i)[1])(x), torch.arange(3) * 3.0)
    hidden = types.ModuleType("hidden")  # which the search for weights does not open
    hidden.weights = weights
    with pytest.raises(ValueError, match="Pass the weights or their module as an argument"):
        vmap(lambda i: hidden.weights[i] * 2, mode="loop")(x)


@scenario
def second_derivatives():
    x, w = torch.randn(5), torch.randn((), requires_grad=True)

    def curvature(total, w):
        (slope,) = torch.autograd.grad(total.square(), w, create_graph=True)
        return torch.autograd.grad(slope, w)[0]

    spread = placed(w)
    rows = vmap(lambda r: (r * spread).sin())(placed(x, 0))
    check(curvature(rows.sum(), spread), curvature((x * w).sin().sum(), w))
    with pytest.raises(RuntimeError, match="second derivative through reduce="):
        curvature(vmap(lambda r: (r * spread).sin(), reduce="sum")(placed(x, 0)), spread)


def assert_refused(func, batch, text, **options):
    """All ranks raise, and none runs an example again, except eagerly after a failed recording."""
    func = counted(func)
    with pytest.raises(RuntimeError, match=text) as caught:
        vmap(func, **options)(batch)
    assert 'mode="auto"' not in str(getattr(caught.value, "__notes__", ""))  # it would not help
    runs = len(batch.to_local()) if options.get("mode") == "loop" else 1 + ("compile" in options)
    assert func.calls <= runs, (text, options, func.calls)


@scenario
def what_needs_more_than_a_shard_is_refused():
    x, w = placed(torch.arange(15.0).view(5, 3), 0), torch.randn(3, requires_grad=True)
    whole, cut = placed(w), placed(w, 0)
    cases = [
        (lambda r: r * cut, r"captured DTensor with placements \(Shard.*Pass it as an argument"),
        (lambda r: r.to_local(), r"uses DTensor\.to_local.*outside the function"),
        (lambda r: r * whole.redistribute(placements=[Shard(0)]), "redistributes|captured DTensor"),
        (lambda r: r * whole.grad, r"uses a \.grad"),
        (lambda r: torch.func.grad(lambda w: (r * w).sum())(whole), "to a transform.*Pass it"),
    ]
    for func, text in cases:
        for options in ({}, {"mode": "auto"}, {"mode": "loop"}, {"compile": stepwise}):
            assert_refused(func, x, text, **options)
    assert_refused(lambda r: r * Doubled.apply(whole), x, r"autograd\.Function", mode="loop")
    assert_refused(lambda r: (r, whole * 2), x, r"output\[1\] requires grad", out_dims=(0, None))
    assert_refused(lambda r: r * cut if r[0] == 12 else r, x, "captured DTensor", mode="loop")


@scenario
def captured_weights_work_once_they_are_passed():
    x, w = torch.randn(5, 3), torch.randn(3, requires_grad=True)
    uses = [
        (None, lambda r, w: r * Doubled.apply(w)),
        (None, lambda r, w: r * torch.func.grad(lambda w: w.square().sum())(w)),
        (0, lambda r, w: r * w.redistribute(placements=[Replicate()]) * 2),
    ]
    for dim, use in uses:
        spread = placed(w, dim)
        check(got := vmap(use, (0, None), mode="loop")(placed(x, 0), spread), x * w * 2)
        got.sum().backward()
        check(spread.grad, x.sum(0) * 2)


@scenario
def writes_to_what_the_examples_share_are_refused():
    x, text = placed(torch.ones(4), 0), "is changed by the function.*Return the new value"
    for mode, make in itertools.product(MODES, (placed, identity)):
        count = make(torch.zeros(()))
        with pytest.raises(RuntimeError, match=text):
            vmap(lambda a: a + count.add_(1), mode=mode)(x)  # noqa: B023
        with pytest.raises(RuntimeError, match=text):
            vmap(lambda a, n: a + n.add_(1), (0, None), mode=mode)(x, count)
    ensemble = placed_module(treevmap.stack([nn.Linear(1, 1) for _ in range(4)]), 0)
    with pytest.raises(RuntimeError, match=text):
        vmap(lambda m: setattr(m.bias, "grad", m.bias.detach()) or m.bias)(ensemble)


@scenario
def other_placements_are_left_to_dtensor():
    x, w = torch.randn(6, 3), torch.randn(3, 3)
    columns = placed(w, 1)
    check(vmap(torch.sin, mode="loop")(placed(x, 1)), x.sin())
    check(vmap(torch.sin, mode="loop")(placed(x)), x.sin())
    check(vmap(torch.matmul, (0, None), mode="loop")(placed(x, 0), columns), x @ w)
    with pytest.raises(RuntimeError, match=r"not run shard by shard, as b has placements"):
        vmap(lambda a, b, c: a + b + c)(placed(x, 0), placed(x, 1), x)
    with pytest.raises(ValueError, match=r"r is a sharded DTensor.*Leave out group="):
        vmap(lambda r: r, group=mesh())(placed(x, 0))
    with pytest.raises(ValueError, match="out is sharded along its rows"):
        vmap(torch.sin, out=placed(x, 0))(placed(x, 1))
    grid = init_device_mesh(mesh().device_type, (3, 1))
    for options in ({}, {"chunk_size": 4}, {"mode": "loop"}):
        rows = distribute_tensor(x.clone(), grid, [Shard(0), Replicate()])
        check(vmap(lambda r: r.add_(1).sum(), **options)(rows), (x + 1).sum(1))
        check(rows, x + 1)


OPTIONS = ({}, {"chunk_size": 1}, {"mode": "auto"}, {"mode": "loop"})


@scenario
def shards_that_are_still_arriving():
    def arriving(tensor, placement):
        parts = DTensor.from_local(tensor / 3, mesh(), [Partial()])
        return parts.redistribute(mesh(), [placement], async_op=True)

    def func(row):
        kinds.add(type(row))
        return (row * scale).sum()

    x, w, kinds = torch.randn(6, 3, requires_grad=True), torch.randn(3), set()
    for options in OPTIONS:
        batch, scale = arriving(x, Shard(0)), arriving(w, Replicate())
        check(got := vmap(func, **options)(batch), x @ w, Shard(0))
        check(torch.autograd.grad(got.sum(), batch)[0], w.expand(6, 3))
        vmap(lambda r: r.add_(1), **options)(batch := arriving(x.detach(), Shard(0)))
        check(batch, x + 1)
    assert kinds == {torch.Tensor}


@scenario
def shards_of_a_wrapper_subclass():
    x = torch.randn(2, 3)
    batch = DTensor.from_local(TwoTensor(x, x + 1), mesh(), [Shard(0)])
    got = vmap(torch.sin)(batch).to_local()
    assert_close((got.a, got.b), (x.sin(), (x + 1).sin()))


@scenario
def writes_to_any_sharded_dim_arrive_or_are_refused():
    x = torch.randn(2, 2, 3, 2)
    layouts = [lambda: placed(x, 2).view(2, 6, 2), lambda: placed(x.view(2, 6, 2), 1)]
    layouts = layouts[1:] if IS_OLD_TORCH else layouts  # it refuses that view
    for make, options in itertools.product(layouts, OPTIONS):
        for dim in (0, 1):
            vmap(lambda r: r.add_(1), dim, **options)(batch := make())
            check(batch, x.view(2, 6, 2) + 1)
        check(vmap(vmap(torch.sin, **options))(make()), x.view(2, 6, 2).sin())
        nested, batch = vmap(vmap(lambda r: r.add_(1), **options)), make()
        if options:
            with pytest.raises(RuntimeError, match="r is sharded along the dim of an inner map"):
                nested(batch)
        else:
            nested(batch)
            check(batch, x.view(2, 6, 2) + 1)


def fsdp_and_plain_model():
    plain = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3))
    model = copy.deepcopy(plain)
    fully_shard(model[0], mesh=mesh())
    return fully_shard(model, mesh=mesh()), plain


def check_training(call, model, plain, x):
    for func, net in ((call, model), (plain, plain)):
        net.zero_grad()
        func(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        check(ours.grad, theirs.grad)


@scenario
def fsdp_runs_on_plain_batches():
    x, (model, plain) = torch.randn(6, 3), fsdp_and_plain_model()
    for options in (*OPTIONS, {"mode": "auto", "compile": stepwise}):
        if IS_OLD_TORCH and "mode" not in options:
            with pytest.raises(RuntimeError, match="cannot run its backward pass"):
                vmap(model, **options)(x)
        else:
            check_training(vmap(model, **options), model, plain, x)
    with torch.no_grad():  # auto mode would undo a run, and with it the gathering of parameters
        got = vmap(lambda r: y if (y := model(r))[0] > r[0] else -y, mode="auto")(x)
        assert_close(got, loop(lambda r: y if (y := plain(r))[0] > r[0] else -y, x))
    slopes = vmap(treevmap.grad(lambda r: model(r).sum()), mode="loop")(x)
    assert_close(slopes, torch.func.grad(lambda x: plain(x).sum())(x))


@scenario
def fsdp_is_refused_with_the_model_intact():
    x, grad = torch.randn(6, 3), treevmap.grad
    calls = [
        *[lambda m, options=options: vmap(m, **options)(placed(x, 0)) for options in OPTIONS],
        lambda m: vmap(m)(placed(x, 1)),
        lambda m: vmap(lambda net, r: net(r), (None, 0))(m, placed(x, 0)),
        lambda m: vmap(m, chunk_size=2, checkpoint=True)(x),
        lambda m: vmap(m)(x[:0]),
        lambda m: vmap(grad(lambda r: m(r).sum()))(x),
        lambda m: vmap(lambda r: treevmap.cond(r[0] > x[:, 0].mean(), m, torch.neg, r))(x),
        lambda m: grad(lambda net: net(x).sum())(m),
        lambda m: grad(lambda last: m(x).sum())(m[2]),
        lambda m: treevmap.jacfwd(lambda net: net(x))(m),
        lambda m: vmap(lambda r: grad(lambda net: net(r).sum())(m))(x),
        lambda m: vmap(lambda r: grad(lambda net: net(r).sum())(m))(placed(x, 0)),
    ]
    for call in calls:
        model, plain = fsdp_and_plain_model()
        for _ in ("before its first pass", "after it"):
            with pytest.raises(RuntimeError, match=r"sharded by FSDP|captured DTensor"):
                call(model)
            check_training(model, model, plain, x)
