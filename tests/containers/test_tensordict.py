import itertools

import pytest
import torch
from support import DEVICE, identity
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    UnbatchedTensor,
    is_tensor_collection,
    is_tensorclass,
    lazy_stack,
    tensorclass,
)
from tensordict.nn import TensorDictParams
from torch import nn
from torch.func import jacrev
from torch.testing import assert_close

from treevmap import PerExampleValueError, stack, unstack, vmap


@tensorclass
class Data:
    a: torch.Tensor
    b: torch.Tensor = None
    unit: str = None


class Frozen(TensorClass["frozen"]):
    a: torch.Tensor


class OnlyTensors(TensorClass["tensor_only"]):
    a: torch.Tensor


class Outer(TensorClass):
    a: torch.Tensor
    inner: Data


class Typed(TypedTensorDict):
    a: torch.Tensor


class Subclass(TensorDict):
    pass


def dense(shape, **more):
    return TensorDict({"a": torch.randn(*shape, 2), **more}, shape)


def lazy(shape, dim, make=dense):
    members = [make(shape[:dim] + shape[dim + 1 :]) for _ in range(shape[dim])]
    return lazy_stack(members, dim) if members else None


def data(shape):
    return Data(torch.randn(*shape, 2), unit="m", batch_size=shape)


def strings(shape):
    if 0 in shape:
        return None
    return NonTensorStack.from_list([[f"{i}{j}" for j in range(shape[1])] for i in range(shape[0])])


def with_entry(shape, entry):
    return None if entry is None else dense(shape, e=entry)


KINDS = {
    "dense": dense,
    "no entries": lambda s: TensorDict({}, s),
    "named": lambda s: dense(s, e=dense(s)).refine_names("x", "y"),
    "device": lambda s: dense(s).to(DEVICE),
    "locked": lambda s: dense(s, e=dense(s)).lock_(),
    "deeper child": lambda s: dense(s, e=dense((*s, 4))),
    "subclass": lambda s: Subclass({"a": torch.randn(*s, 2)}, s),
    "memmap": lambda s: dense(s).memmap() if 0 not in s else None,
    "consolidated": lambda s: dense(s, e=dense(s)).consolidate() if 0 not in s else None,
    "sub-tensordict": lambda s: dense((2, *s))._get_sub_tensordict(1),
    "tensorclass": data,
    "frozen": lambda s: Frozen(torch.randn(*s, 2), batch_size=s),
    "tensor_only": lambda s: OnlyTensors(torch.randn(*s, 2), batch_size=s),
    "nested tensorclass": lambda s: Outer(torch.randn(*s, 2), data(s), batch_size=s),
    "typed": lambda s: Typed(a=torch.randn(*s, 2), batch_size=s),
    "params": lambda s: TensorDictParams(dense(s)),
    "lazy 0": lambda s: lazy(s, 0),
    "lazy 1": lambda s: lazy(s, 1),
    "lazy of lazy": lambda s: lazy(s, 0, lambda rest: lazy(rest, 0)) if 0 not in s else None,
    "lazy locked": lambda s: lazy(s, 0).lock_() if s[0] else None,
    "lazy tensorclass": lambda s: lazy(s, 0, data),
    "lazy child": lambda s: with_entry(s, lazy(s, 0)),
    "string": lambda s: dense(s, e="text"),
    "list data": lambda s: dense(s, e=NonTensorData([1, torch.ones(7)], batch_size=s)),
    "metadata": lambda s: dense(s, e=MetaData("text", batch_size=s)),
    "strings": lambda s: with_entry(s, strings(s)),
    "unbatched": lambda s: dense(s, e=UnbatchedTensor(torch.randn(7))),
}


def entries(td):
    return dict((td._tensordict if is_tensorclass(td) else td).items())


def contents(value):
    """The keys, batch sizes, devices and values of one example, as plain Python."""
    if isinstance(value, (NonTensorData, MetaData, NonTensorStack)):
        return repr(value.tolist())
    if is_tensor_collection(value):
        items = {key: contents(entry) for key, entry in entries(value).items()}
        return tuple(value.batch_size), value.device, items
    return isinstance(value, UnbatchedTensor), value.dtype, value.tolist()


def row_of(td, dim, row):
    return td[(slice(None),) * (dim % td.ndim) + (row,)]


def expected_class(td):
    return TensorDict if type(td).__name__ in ("TensorDictParams", "_SubTensorDict") else type(td)


def check_rows(got, source, out_dim, rows):
    assert type(got) is expected_class(source)
    assert got.batch_size[out_dim] == len(rows)
    for number, row in enumerate(rows):
        assert contents(row_of(got, out_dim, number)) == contents(row)


def double(td):
    copy = td.clone(False).unlock_()
    return copy.set("a", td.get("a") * 2) if "a" in entries(td) else copy


@pytest.mark.parametrize("size", [0, 1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_grid_as_input_and_output(kind, size, mode):
    funcs = [identity] if kind in ("frozen", "params", "sub-tensordict") else [identity, double]
    for in_dim, out_dim, chunk, func in itertools.product((0, 1, -1), (0, 1, -1), (None, 2), funcs):
        shape = (size, 2) if in_dim == 0 else (2, size)
        if (td := KINDS[kind](shape)) is None:
            continue
        before, names = contents(td), [n for d, n in enumerate(td.names) if d != in_dim % 2]
        lazily = isinstance(td, LazyStackedTensorDict) and td.stack_dim == in_dim % 2

        def checked(example, func=func, td=td, names=names, lazily=lazily):
            assert type(example) is (type(td.tensordicts[0]) if lazily else expected_class(td))
            assert example.batch_size == (2,) and list(example.names) == names
            assert example.is_locked == td.is_locked
            return func(example)

        got = vmap(checked, in_dim, out_dim, chunk_size=chunk, mode=mode)(td)
        check_rows(got, td, out_dim, [func(row_of(td, in_dim, row)) for row in range(size)])
        assert got.batch_size == ((size, 2) if out_dim == 0 else (2, size))
        assert list(got.names) == ([None, *names] if out_dim == 0 else [*names, None])
        assert got.is_locked == (td.is_locked and func is identity)
        assert contents(td) == before


@pytest.mark.parametrize("size", [0, 1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_grid_shared_and_captured(kind, size):
    td, x = KINDS[kind]((2, 3)), torch.zeros(size)
    before = contents(td)
    for out_dim, chunk in itertools.product((0, 1, -1, None), (None, 2)):
        shared = vmap(lambda r, t: t, (0, None), out_dim, chunk_size=chunk)(x, td)
        captured = vmap(lambda r: td, 0, out_dim, chunk_size=chunk)(x)
        for got in (shared, captured):
            if out_dim is None:
                assert contents(got) == before
            else:
                check_rows(got, td, out_dim, [td] * size)
        assert contents(td) == before


@pytest.mark.parametrize("kind", KINDS)
def test_unstack_then_stack(kind):
    td = KINDS[kind]((3, 2))
    rows = unstack(td, 1)
    assert [contents(row) for row in rows] == [contents(td[:, i]) for i in range(2)]
    assert contents(stack(rows, 1)) == contents(td)


@pytest.mark.parametrize("chunk", range(1, 12))
def test_headline_example(chunk):
    value = Data(torch.randn(10, 3), torch.randn(10, 3), "m", batch_size=[10])
    assert_close(vmap(lambda d: d.a + d.b, chunk_size=chunk)(value), value.a + value.b)
    got = vmap(identity, chunk_size=chunk)(value)
    assert (type(got), got.batch_size, got.unit) == (Data, (10,), "m")


def test_negative_out_dim_counts_within_the_batch():
    td = TensorDict(a=torch.arange(4.0).view(2, 2), batch_size=[2])
    assert_close(vmap(identity, out_dims=-1)(td)["a"], td["a"])
    with pytest.raises(IndexError, match="batch shape"):
        vmap(identity, out_dims=1)(td)
    with pytest.raises(ValueError, match="dim -2 is out of range"):
        vmap(identity, -2)(td)


def test_in_dim_past_the_batch_maps_the_leaves():
    td = TensorDict(a=torch.randn(3, 4), batch_size=[3])
    got = vmap(identity, 1)(td)
    assert got.batch_size == (4, 3)
    assert_close(got["a"], td["a"].T)
    slopes = vmap(lambda t: jacrev(lambda s: s["a"].sin())(t)["a"])(td)
    assert_close(slopes, td["a"].cos().diag_embed())


def test_dims_by_key(chunk_size):
    a, b = torch.randn(2, 3, 3)
    for value in (Data(a, b, batch_size=[3]), TensorDict(a=a, b=b, batch_size=[3])):
        mapped = vmap(
            lambda t: t.get("b") @ t.get("a"), ({"b": None, ...: 0},), chunk_size=chunk_size
        )
        assert_close(mapped(value), a @ b.T)
    got = vmap(lambda r: TensorDict(a=r, b=b), out_dims={"a": 0, "b": None})(a)
    assert got.batch_size == () and got["b"] is b
    assert vmap(identity, ({"a": 0, "b": 0, "unit": 0},))(data((3,))).batch_size == (3,)


def test_post_init_runs_once():
    @tensorclass
    class Shifted:
        a: torch.Tensor

        def __post_init__(self):
            self.a = self.a + 1

    assert vmap(identity, chunk_size=1)(Shifted(torch.zeros(2), batch_size=[2])).a.tolist() == [
        1,
        1,
    ]


def test_shared_tensordict_is_a_fresh_unlocked_copy(mode):
    shared = dense(()).lock_()

    def func(x, td):
        assert list(td.keys()) == ["a"]
        return td.set("y", x)["y"]

    assert vmap(func, (0, None), chunk_size=1, mode=mode)(torch.ones(2), shared).tolist() == [1, 1]
    assert list(shared.keys()) == ["a"] and shared.is_locked


@pytest.mark.parametrize(
    "kind", ["dense", "lazy 0", "lazy 1", "tensorclass", "memmap", "lazy of lazy"]
)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_writes_reach_the_caller_and_new_keys_do_not(kind, chunk_size, mode, grad_mode):
    def func(t):
        t.set_("a", t.get("a") + 1)
        return t.get("a") if t.is_locked else t.set("b", t.get("a")).get("b")

    with grad_mode():
        td = KINDS[kind]((3, 2))
        before = td.get("a").clone()
        got = vmap(func, chunk_size=chunk_size, mode=mode)(td)
    assert_close((got, td.get("a")), (before + 1, before + 1), check_stride=False)
    assert "b" not in entries(td) and "b" not in entries(td[0])


def test_gradients_flow_after_a_no_grad_call(chunk_size):
    leaves = [torch.randn(2, requires_grad=True) for _ in range(3)]
    whole = torch.randn(3, 2, requires_grad=True)
    params = TensorDictParams(dense((3,)))
    for td, inputs in (
        (TensorDict(a=whole, batch_size=[3]).lock_(), [whole]),
        (params, [params["a"]]),
        (lazy_stack([TensorDict(a=leaf) for leaf in leaves]).lock_(), leaves),
    ):
        mapped = vmap(lambda t: t["a"].sum() * 2, chunk_size=chunk_size)
        with torch.no_grad():
            mapped(td)
        grads = torch.autograd.grad(mapped(td).sum(), inputs)
        assert all((grad == 2).all() for grad in grads)


@pytest.mark.parametrize(
    ("func", "want"),
    [
        (lambda t: t * 2, [0, 2, 4]),
        (lambda t: t.apply(lambda v: v + 1), [1, 2, 3]),
        (lambda t: t.clone(), [0, 1, 2]),
        (lambda t: t.select("a"), [0, 1, 2]),
    ],
)
def test_lazy_stack_of_scalars(func, want, chunk_size, mode):
    td = lazy_stack([TensorDict(a=torch.tensor(float(i)), b=torch.ones(2)) for i in range(3)])
    got = vmap(func, chunk_size=chunk_size, mode=mode)(td)
    assert type(got) is LazyStackedTensorDict and got["a"].tolist() == want
    assert type(vmap(lambda t: TensorDict(c=t["a"]))(td)) is TensorDict


def ragged():
    members = [TensorDict(a=torch.tensor(i), log=torch.ones(i + 1), tag=f"t{i}") for i in range(3)]
    members[1]["only"] = torch.ones(2)
    return lazy_stack(members)


@pytest.mark.parametrize("func", [identity, lambda t: t.clone(), lambda t: t.exclude("x")])
def test_ragged_and_member_only_keys_pass_through(func, chunk_size, mode):
    got = vmap(func, chunk_size=chunk_size, mode=mode)(ragged())
    assert [contents(m) for m in got.tensordicts] == [contents(m) for m in ragged().tensordicts]


@pytest.mark.parametrize(
    ("func", "key"),
    [
        (lambda t: t["log"].sum(), "log"),
        (lambda t: t["a"] + len(t["log"]), "log"),
        (lambda t: t["a"] + t["log"].shape[0], "log"),
        (lambda t: t * 2, "log"),
        (lambda t: t["a"] + len(t["tag"]), "tag"),
        (lambda t: t["a"] + (t["tag"] == "t0"), "tag"),
        (lambda t: t["a"] + {"t0": 1}.get(t["tag"], 0), "tag"),
        (lambda t: t["a"] + t["tag"].count("1"), "tag"),
        (lambda t: t["a"] + len(f"{t['tag']}"), "tag"),
    ],
)
def test_using_a_per_example_value_names_it(func, key, chunk_size):
    with pytest.raises(PerExampleValueError, match=rf"t\['{key}'\]"):
        vmap(func, chunk_size=chunk_size)(ragged().exclude("only"))


def tagged():
    return TensorDict(a=torch.zeros(3), s=NonTensorStack("x", "yy", "zzzz"), batch_size=[3])


@pytest.mark.parametrize(
    "func",
    [identity, lambda t: t.clone(), lambda t: t.select("s"), lambda t: TensorDict(s=t["s"])],
)
def test_strings_survive(func, chunk_size, mode):
    got = vmap(func, chunk_size=chunk_size, mode=mode)(tagged())
    assert type(got) is TensorDict and got["s"] == ["x", "yy", "zzzz"]


def test_strings_survive_nested_maps(chunk_size):
    td = dense((3, 2), s=strings((3, 2)))
    assert vmap(vmap(identity, chunk_size=chunk_size))(td)["s"] == td["s"]


def test_strings_are_readable_in_a_loop():
    def func(t):
        return t["a"] + len(t["s"])

    with pytest.raises(PerExampleValueError, match=r"t\['s'\]"):
        vmap(func)(tagged())
    assert vmap(func, mode="loop")(tagged()).tolist() == [1, 2, 4]
    with pytest.warns(UserWarning, match=r"t\['s'\]"):
        assert vmap(func, mode="auto")(tagged()).tolist() == [1, 2, 4]
    with pytest.raises(ValueError, match="output differs between examples"):
        vmap(lambda t: t["s"])(tagged())


def test_equal_strings_of_a_stack_are_readable():
    td = torch.stack([Data(torch.ones(()), unit="mm") for _ in range(3)])
    got, length = vmap(lambda d: (d, d.a * len(d.unit)))(td)
    assert got.unit == td.unit and length.tolist() == [2, 2, 2]


def test_non_tensors_as_whole_arguments(chunk_size, mode):
    mapped = vmap(identity, chunk_size=chunk_size, mode=mode)
    assert mapped(NonTensorStack("a", "b", "c")).tolist() == ["a", "b", "c"]
    got = mapped(MetaData("a", batch_size=[3]))
    assert (type(got), got.data, got.batch_size) == (MetaData, "a", (3,))


def test_unbatched_tensor(chunk_size, mode):
    a, u = torch.randn(4, 3, requires_grad=True), torch.randn(3)
    td = TensorDict(a=a, u=UnbatchedTensor(u), batch_size=[4])
    options = {"chunk_size": chunk_size, "mode": mode}
    for got in (
        vmap(lambda t: t["a"] * t["u"], **options)(td),
        vmap(lambda t: t.set("y", t["a"] * t["u"]), **options)(td)["y"],
        vmap(torch.mul, **options)(a, UnbatchedTensor(u)),
        vmap(lambda r: r * td["u"], **options)(a),
    ):
        assert type(got) is torch.Tensor
        assert_close(got, a * u)
        assert torch.autograd.grad(got.sum(), a)[0].tolist() == [u.tolist()] * 4
    for func in (identity, lambda t: t.clone()):
        got = vmap(func, **options)(td)["u"]
        assert type(got) is UnbatchedTensor and got.tolist() == u.tolist()


def test_from_modules(chunk_size):
    nets, x = [nn.Linear(3, 2) for _ in range(3)], torch.randn(3)

    def run(params):
        with params.to_module(nets[0]):
            return nets[0](x)

    for options in ({}, {"as_module": True}, {"lazy_stack": True}):
        got = vmap(run, chunk_size=chunk_size)(TensorDict.from_modules(*nets, **options))
        assert_close(got, torch.stack([net(x) for net in nets]))


def test_equal_rows_stay_separate_rows(chunk_size, mode):
    options = {"chunk_size": chunk_size, "mode": mode}

    def doubled(z):
        return vmap(lambda t: t * 2, **options)(lazy_stack([TensorDict(a=v) for v in z]))["a"]

    z = torch.ones(3, requires_grad=True)
    assert torch.autograd.grad(doubled(z).sum(), z)[0].tolist() == [2, 2, 2]
    x = torch.randn(2, 3)
    assert_close(vmap(doubled)(x), x * 2)
    assert vmap(identity, **options)(NonTensorStack("x", "x", "x")).tolist() == ["x"] * 3


def test_auto_sees_which_members_have_a_key_or_none():
    td = lazy_stack([TensorDict(a=torch.ones(()), b=torch.ones(())), TensorDict(a=torch.ones(()))])
    assert vmap(lambda t: t["a"] + ("b" in t), mode="auto")(td).tolist() == [2, 1]
    td = TensorDict(a=torch.ones(2), s=NonTensorStack("u", None), batch_size=[2])
    assert vmap(lambda t: t["a"] + (t["s"] is None), mode="auto")(td).tolist() == [1, 2]
    assert vmap(lambda t: t["a"] + isinstance(t["s"], str))(tagged()).tolist() == [1, 1, 1]


def test_members_may_differ_in_their_locks():
    td = lazy_stack([dense(()).lock_(), dense(())])
    assert_close(vmap(lambda t: t["a"])(td), td["a"])


def test_mapped_tensors_cannot_hide_in_non_tensor_data():
    with pytest.raises(ValueError, match=r"output\.unit keeps a mapped tensor"):
        vmap(lambda r: Data(r, unit=NonTensorData((r, "m"))))(torch.ones(2))


def test_locked_views_are_not_cached():
    a = torch.ones(2, 3, requires_grad=True)
    td, mapped = TensorDict(a=a, batch_size=[2, 3]).lock_(), vmap(identity, 1)
    with torch.no_grad():
        first = mapped(td)
    second = mapped(td)
    assert second is not first and torch.autograd.grad(second["a"].sum(), a)[0].all()


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_auto_sees_types_and_swallowed_errors():
    td = TensorDict(a=torch.ones(2), k=NonTensorStack(1, 2), batch_size=[2])
    assert vmap(lambda t: t["a"] * isinstance(t["k"], int), mode="auto")(td).tolist() == [1, 1]

    def length(t):
        try:
            return t["a"] + len(t["s"])
        except Exception:
            return t["a"]

    assert vmap(length, mode="auto")(tagged()).tolist() == [1, 2, 4]


def test_which_outputs_are_lazy(chunk_size, mode):
    def keyed(*keys):
        return TensorDict(dict.fromkeys(keys, torch.ones(3)), [3])

    def func(dense, member):
        derived = [dense * 2, member * 2, member.select("own"), member.select("both")]
        return dense, member, *derived

    members = lazy_stack(keyed("both", "own").unbind(0))
    got = vmap(func, chunk_size=chunk_size, mode=mode)(keyed("both", "other"), members)
    assert [type(td) is LazyStackedTensorDict for td in got] == [0, 1, 0, 1, 1, 0]


def test_a_loop_copies_the_rows_of_a_lazy_result():
    buffer, td = torch.zeros(()), lazy_stack([TensorDict(a=a) for a in torch.arange(3.0)])
    got = vmap(lambda t: t.set("b", buffer.copy_(t["a"])), mode="loop")(td)
    assert got["b"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*which writes to a buffer")
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_statistics_under_any_name_reach_the_members(compiler):
    def func(t):
        return nn.functional.batch_norm(t["x"], t["mu"], t["var"], training=True)

    x = torch.randn(4, 5, 2)
    td = lazy_stack([TensorDict(x=row, mu=torch.zeros(2), var=torch.ones(2)) for row in x])
    compiled = compiler is not None and (lambda f: torch.compile(f, backend=compiler))
    vmap(func, chunk_size=2, compile=compiled)(td)
    assert_close(td["mu"], x.mean(1) / 10)


def test_a_nested_example_of_a_locked_tensordict_cannot_be_unlocked_alone():
    def func(td):
        with pytest.raises(RuntimeError, match="locked graph"):
            td["a", "b"].unlock_()
        return td.unlock_().set(("a", "b", "y"), td["a", "b", "x"])

    td = TensorDict({"a": {"b": {"x": torch.ones(2)}}}, [2]).lock_()
    assert vmap(func)(td)["a", "b", "y"].tolist() == [1, 1] and td["a", "b"].is_locked
