"""Runs on each of three ranks. It writes the outcome of every scenario to a file of its own.

Its arguments are a folder, the rank, and optionally the names of the scenarios to run.
"""

import datetime
import gc
import json
import sys
import traceback
import weakref
from pathlib import Path

import pytest
import ranks_shards
import torch
import torch.distributed as dist
from oracle import assert_same, loop
from support import chunk_length, counted, identity, new_generator, use_test_device
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.func import grad
from torch.testing import assert_close

import treevmap

SCENARIOS = dict(ranks_shards.SCENARIOS)


def scenario(func):
    SCENARIOS[func.__name__] = func
    return func


def vmap(*args, **options):
    return treevmap.vmap(*args, group=dist.group.WORLD, **options)


def same_on_all_ranks(value):
    values = [None] * 3
    with torch.device("cpu"):
        dist.all_gather_object(values, value.tolist())
    return values[0] == values[1] == values[2]


@scenario
def uneven_shares_and_containers():
    def func(r):
        keys = "abcd" if dist.get_rank() else "dcba"
        values = {"a": r.sin(), "b": r > 0, "c": r.sum().bfloat16(), "d": (r.short(), "m", None)}
        return {key: values[key] for key in keys}

    for size in (1, 2, 7):
        x = torch.randn(size, 3)
        for chunk in (None, 2, "auto"):
            assert_same(vmap(func, out_dims=-1, chunk_size=chunk)(x), loop(func, x, out_dims=-1))
    assert vmap(torch.sin)(torch.ones(0, 3)).shape == (0, 3)


@scenario
def reductions():
    names = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
    for name, whole in (names | {"logsumexp": torch.logsumexp}).items():
        for size in (2, 7):
            x = torch.randn(size, 3)
            x[-1, 0] = torch.nan
            got = vmap(identity, reduce=name, chunk_size=2)(x)
            assert_close(got, whole(x, 0), equal_nan=True)
    for size in (2, 7):
        assert vmap(lambda r: (1, 0.5), reduce=("sum", "mean"))(torch.ones(size)) == (size, 0.5)
    assert vmap(identity, reduce="sum")(torch.ones(0, 2)).tolist() == [0, 0]


@scenario
def variances_and_rankings():
    for size in (2, 4, 11):  # with 2, one rank has no example
        x = torch.randint(3, (size, 6)).double() + 1e8  # with many ties
        x[-1, 0] = torch.nan
        for chunk in (None, 2):
            how = ("var", "argmax", "argmin", treevmap.topk(2), treevmap.topk(2, largest=False))
            got = vmap(lambda r: (r,) * 5, reduce=how, chunk_size=chunk)(x)
            assert_close(got[:3], (x.var(0), x.argmax(0), x.argmin(0)), equal_nan=True)
            for best, descends in zip(got[3:], (True, False), strict=True):
                values, positions = x.sort(dim=0, descending=descends, stable=True)
                assert_close((*best,), (values[:2], positions[:2]), rtol=0, atol=0, equal_nan=True)
    with pytest.raises(RuntimeError, match="too few"):
        vmap(identity, reduce=treevmap.topk(3))(torch.ones(2))
    with pytest.raises(IndexError):
        vmap(identity, reduce="argmax")(torch.ones(0))
    assert vmap(identity, reduce="var")(torch.ones(1)).isnan()


@scenario
def each_rank_sees_only_its_share():
    seen, x = [], torch.arange(7)
    vmap(lambda r: seen.append(r.item()) or r, mode="loop")(x)
    assert seen == [[0, 1, 2], [3, 4], [5, 6]][dist.get_rank()]
    path = Path(sys.argv[1]) / f"memmap{dist.get_rank()}"
    with torch.device("cpu"):
        source = TensorDict(a=x.cpu(), batch_size=[7]).memmap(path)
        source["a"][[i for i in range(7) if i not in seen]] = -1
    assert_close(vmap(identity, chunk_size=2)(source)["a"], x.cpu())


@scenario
def traffic_with_reduce_does_not_grow():
    sent, originals = [], (dist.all_reduce, dist.all_gather)
    dist.all_reduce = lambda t, *a: sent.append(t.nbytes) or originals[0](t, *a)
    dist.all_gather = lambda out, t, *a: sent.append(t.nbytes) or originals[1](out, t, *a)
    try:
        for size in (10, 1000):
            vmap(lambda r: (r, r), reduce=("mean", "max"))(torch.ones(size, 5))
    finally:
        dist.all_reduce, dist.all_gather = originals
    assert sent == [20] * 4


@scenario
def tensordicts():
    td = TensorDict(a=torch.randn(4, 2), s=NonTensorStack(*"wxyz"), u="m", batch_size=[4])
    got = vmap(identity)(td)
    assert (got.batch_size, got["s"], got["u"]) == ((4,), list("wxyz"), "m")
    got = vmap(lambda t: t.select("a") * 2)(lazy_stack(td.unbind(0)))
    assert_close(got["a"], td["a"] * 2)
    assert vmap(identity)(lazy_stack([TensorDict(a=torch.ones(())) for _ in range(3)])).shape == (
        3,
    )


@scenario
def ragged_examples_run_in_groups():
    rows = [torch.ones(1 + number % 2) for number in range(24)]
    func = counted(lambda td: td["x"].sum())
    got = vmap(func, mode="auto")(lazy_stack([TensorDict(x=row) for row in rows]))
    assert got.tolist() == [1, 2] * 12 and func.calls <= 3


@scenario
def other_options():
    x, out = torch.randn(7), torch.empty(7)
    assert_close(
        vmap(lambda v: v if v > 0 else -v, mode="auto", out=out, progress=True)(x), x.abs()
    )
    compiler = lambda f: torch.compile(f, backend="eager")  # noqa: E731
    assert_close(vmap(torch.sin, compile=compiler, chunk_size=2)(x), x.sin())
    assert vmap(lambda: torch.ones(()), batch_size=5, reduce="sum")() == 5
    mesh = init_device_mesh("cpu", (3,))
    assert treevmap.vmap(lambda r: r * chunk_length(r), group=mesh)(torch.ones(4)).tolist() == [
        2,
        2,
        1,
        1,
    ]


@scenario
def per_sample_gradients():
    x, w = torch.randn(7, 3), torch.randn(3)
    slope = grad(lambda w, r: (r @ w).sin())
    assert_close(vmap(slope, (None, 0), reduce="sum")(w, x), (x @ w).cos() @ x)


@scenario
def randomness():
    x, own = torch.zeros(6), new_generator().manual_seed(5)
    for generator in (None, own):
        for chunk in (None, 1):

            def draw(r, generator=generator):
                return r + torch.rand((), generator=generator)

            different = vmap(draw, randomness="different", chunk_size=chunk)
            assert len(torch.cat([different(x), different(x)]).unique()) == 12
            assert same_on_all_ranks(torch.rand(1, generator=generator))
            assert len(vmap(draw, randomness="same", chunk_size=chunk)(x).unique()) == 1
    torch.manual_seed(dist.get_rank())
    assert len(vmap(lambda r: r + torch.rand(()), randomness="same")(x).unique()) == 1
    own.manual_seed(dist.get_rank())
    with pytest.raises(RuntimeError, match="Seed it alike"):
        vmap(lambda r: r + torch.rand((), generator=own), randomness="same")(x)


@scenario
def seeded_streams_do_not_depend_on_the_rank():
    def draw(r):
        return r + torch.randn(2)

    for size, mode, chunk in ((2, "strict", None), (7, "auto", 2), (7, "loop", None)):
        x, seeds = torch.zeros(size), torch.arange(size) * 7
        alone = [treevmap.vmap(draw, seed=seeds[[i]])(x[:1])[0] for i in range(size)]
        assert_close(vmap(draw, seed=seeds, mode=mode, chunk_size=chunk)(x), torch.stack(alone))
        assert_close(vmap(draw, seed=3, mode=mode)(x), treevmap.vmap(draw, seed=3)(x))


@scenario
def an_error_on_one_rank_raises_on_all():
    def func(r):
        if dist.get_rank() == 1:
            raise ZeroDivisionError("only here")
        return r

    with pytest.raises(ZeroDivisionError, match=r"(?s)rank 1.*only here|only here.*rank 1"):
        vmap(func)(torch.ones(6))
    with pytest.raises(ValueError, match=r"\[6, 7, 8\]"):
        vmap(identity)(torch.ones(6 + dist.get_rank()))
    with pytest.raises(ValueError, match="rank 2"):
        vmap(identity)(torch.ones(6) if dist.get_rank() < 2 else [1, 2])
    with pytest.raises(ValueError, match=r"output differs.*\(rank 1\)"):
        vmap(lambda r: r.expand(dist.get_rank() + 1))(torch.ones(6))
    with pytest.raises(ValueError, match=r"output\[1\] differs"):
        vmap(lambda r: (r, dist.get_rank()))(torch.ones(6))
    with pytest.raises(ValueError, match=r"output\[1\] differs"):
        vmap(lambda r: (r, torch.tensor(dist.get_rank())), out_dims=(0, None))(torch.ones(6))
    with pytest.raises(ValueError, match=r"a tuple \(rank 0\).*a list \(rank 1\)"):
        vmap(lambda r: [r] if dist.get_rank() else (r,))(torch.ones(6))
    with pytest.raises(ValueError, match=r"output\['b'\] differs.*nothing \(rank 0\)"):
        vmap(lambda r: dict.fromkeys("ab" if dist.get_rank() else "a", r))(torch.ones(6))
    with pytest.raises(ValueError, match="by 'max'"):
        vmap(identity, reduce="max" if dist.get_rank() else "min")(torch.ones(6))
    with pytest.raises(ValueError, match="out has shape"):
        vmap(identity, out=torch.ones(6 + (dist.get_rank() == 1)))(torch.ones(6))


@scenario
def autograd_and_writes_are_refused():
    with pytest.raises(RuntimeError, match="autograd cannot cross ranks"):
        vmap(torch.sin)(torch.ones(6, requires_grad=True))
    with pytest.raises(ValueError, match="inside another vmap"):
        grad(vmap(torch.sin, reduce="sum"))(torch.ones(6))
    with pytest.raises(ValueError, match="checkpoint cannot be combined with group"):
        vmap(torch.sin, checkpoint=True)
    for mode in ("strict", "auto", "loop"):
        x = torch.zeros(6)
        with pytest.raises(RuntimeError, match="r is changed by the function"):
            vmap(lambda r: r.add_(1), mode=mode)(x)
        assert not x.any()
        with pytest.raises(RuntimeError, match="other ranks would miss"):
            vmap(lambda r, n: r + n.add_(1), (0, None), mode=mode)(x, torch.zeros(()))
        members = nn.ModuleList(nn.BatchNorm1d(2) for _ in range(3))
        with torch.no_grad(), pytest.raises(RuntimeError, match="other ranks would miss"):
            vmap(lambda m: m(torch.eye(2)), mode=mode)(members)


@scenario
def a_mapped_function_lets_its_group_go():
    group = dist.new_group()
    mapped, alive = treevmap.vmap(torch.sin, group=group), weakref.ref(group)
    assert mapped(torch.zeros(6)).tolist() == [0] * 6
    dist.destroy_process_group(group)
    del group
    assert alive() is None
    with pytest.raises(ValueError, match="process group was destroyed"):
        mapped(torch.zeros(6))


@scenario
def factored_gradients():
    net, x = nn.Linear(40, 40), torch.randn(7, 40)

    def clipped(row):
        slope = treevmap.grad(lambda net: net(row).tanh().sum())(net)["weight"]
        return slope / slope.norm()

    slopes = [torch.autograd.grad(net(row).tanh().sum(), net.weight)[0] for row in x]
    with torch.no_grad():
        got = vmap(clipped, reduce="sum")(x)
    assert_close(got, sum(slope / slope.norm() for slope in slopes))


def main():
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    use_test_device()
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), world_size=3, rank=rank
    )
    outcomes = {}
    for name in sys.argv[3:] or SCENARIOS:
        torch.manual_seed(0)
        try:
            SCENARIOS[name]()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    ranks_shards.mesh.cache_clear()
    gc.collect()  # caught errors hold the group, whose threads must end before Python does
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
