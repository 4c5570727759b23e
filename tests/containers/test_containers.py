import collections
import collections.abc
import dataclasses
import functools
import gc
import logging
import types
import typing
import weakref

import attrs
import optree
import pydantic
import pytest
import torch
import transformers
from oracle import loop
from support import counted, identity, needs_torchscript
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import treevmap
from treevmap import register, stack, unstack, vmap

Pair = collections.namedtuple("Pair", "x unit")


class Typed(typing.NamedTuple):
    x: torch.Tensor
    unit: str


class Shifted(Pair):
    def __new__(cls, x, unit):
        return super().__new__(cls, x + 0, unit + "")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    unit: str


@attrs.frozen
class Attrs:
    x: torch.Tensor
    unit: str


class Model(pydantic.BaseModel, arbitrary_types_allowed=True, frozen=True):
    x: torch.Tensor
    unit: str


class Plain:
    def __init__(self, x, unit):
        self.x, self.unit = x, unit


class Slots:
    __slots__ = ("__unit", "unset", "x")

    def __init__(self, x, unit):
        self.x, self.__unit = x, unit

    unit = property(lambda self: self.__unit)


class TorchNode(Plain):
    pass


class OptreeNode(Plain):
    pass


@dataclasses.dataclass
class TorchDataclass:
    x: torch.Tensor
    unit: str


pytree.register_pytree_node(TorchNode, lambda n: ([n.x], n.unit), lambda c, u: TorchNode(*c, u))
pytree.register_dataclass(TorchDataclass)
optree.register_pytree_node(
    OptreeNode, lambda n: ([n.x], n.unit), lambda u, c: OptreeNode(*c, u), namespace="torch"
)


class Tagged(dict):
    def __init__(self, x, unit):
        super().__init__(x=x)
        self.unit = unit


class AttrDict(dict):
    def __init__(self, x, unit):
        super().__init__(x=x, unit=unit)
        self.__dict__ = self


class ReadOnly(collections.abc.Mapping):
    def __init__(self, x, unit):
        self._items, self.unit = {"x": x}, unit

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Series(list):
    def __init__(self, x, unit):
        super().__init__([x])
        self.unit = unit


def by_attribute(value):
    return value.x, value.unit


def by_key(value):
    return value["x"], value["unit"]


OBJECTS = [Pair, Typed, Shifted, Frozen, Attrs, Model, Plain, Slots, AttrDict]
OBJECTS += [types.SimpleNamespace, TorchNode, OptreeNode, TorchDataclass]
KINDS = {cls.__name__: (cls, by_attribute) for cls in OBJECTS} | {
    "OrderedDict": (collections.OrderedDict, by_key),
    "UserDict": (collections.UserDict, by_key),
    "defaultdict": (functools.partial(collections.defaultdict, list), by_key),
    "ChainMap": (lambda x, unit: collections.ChainMap({"x": x}, {"unit": unit}), by_key),
    "mappingproxy": (lambda **items: types.MappingProxyType(items), by_key),
    "deque": (lambda x, unit: collections.deque([x, unit], 2), tuple),
    "UserList": (lambda x, unit: collections.UserList([x, unit]), tuple),
    "Tagged": (Tagged, lambda v: (v["x"], v.unit)),
    "ReadOnly": (ReadOnly, lambda v: (v["x"], v.unit)),
    "Series": (Series, lambda v: (v[0], v.unit)),
    "return_types": (lambda x, unit: torch.return_types.max((x, unit)), tuple),
}


@pytest.mark.parametrize("kind", KINDS)
def test_in_and_out(kind, chunk_size, mode):
    make, read = KINDS[kind]
    x = torch.randn(3, 5)
    value = make(x=x, unit="m")

    def func(example):
        assert type(example) is type(value)
        row, unit = read(example)
        return make(x=row.cumsum(0), unit=unit + "/s")

    got = vmap(func, 1, chunk_size=chunk_size, mode=mode)(value)
    assert type(got) is type(value) and read(got)[1] == "m/s"
    assert_close(read(got)[0], loop(lambda r: r.cumsum(0), x, in_dims=1))


@pytest.mark.parametrize("kind", KINDS)
def test_stack_and_unstack(kind):
    make, read = KINDS[kind]
    x = torch.randn(3, 5)
    rows = unstack(make(x=x, unit="m"), -1)
    assert_close([read(row)[0] for row in rows], list(x.unbind(1)))
    whole = stack(rows)
    assert type(whole) is type(rows[0]) and read(whole)[1] == "m"
    assert_close(read(whole)[0], x.T)


def test_stack_errors():
    with pytest.raises(ValueError, match="nothing to stack"):
        stack([])
    with pytest.raises(ValueError, match=r"stack: tree\.x differs"):
        stack([Plain(torch.ones(1), "m"), Plain(torch.ones(2), "m")])


@pytest.mark.parametrize("kind", ["Tagged", "ReadOnly", "UserDict", "Model", "Attrs", "AttrDict"])
def test_dims_by_key_need_only_the_visible_keys(kind):
    make, read = KINDS[kind]
    dims = {"x": 1} if kind in ("Tagged", "ReadOnly") else {"x": 1, "unit": None}
    x = torch.randn(2, 3)
    assert_close(vmap(lambda v: read(v)[0], (dims,))(make(x=x, unit="m")), x.T)


def test_settings_of_collections_survive():
    x = torch.ones(2)
    table, queue = vmap(identity)((collections.defaultdict(list, a=x), collections.deque([x], 3)))
    assert table.default_factory is list and queue.maxlen == 3


def test_init_does_not_run_again_and_caches_are_dropped(chunk_size):
    @dataclasses.dataclass
    class Doubled:
        x: torch.Tensor

        def __post_init__(self):
            self.x = self.x * 2
            self.extra = self.x + 1

        @functools.cached_property
        def total(self):
            return self.x.sum(0)

    value = Doubled(torch.randn(3, 3))
    assert value.total.shape == (3,)
    got, total = vmap(lambda d: (d, d.total), chunk_size=chunk_size)(value)
    assert_close((got.x, got.extra, total), (value.x, value.extra, value.x.sum(1)))


def test_dataclass_that_is_also_a_dict():
    @dataclasses.dataclass
    class Result(collections.OrderedDict):
        scores: torch.Tensor = None
        cache: torch.Tensor = None

        def __post_init__(self):
            self["scores"] = self.scores

    got = vmap(Result, chunk_size=2)(torch.arange(3))
    assert got.scores is got["scores"] and got.cache is None and list(got) == ["scores"]
    assert got.scores.tolist() == [0, 1, 2]


def test_tensor_free_objects_are_leaves():
    config = Plain(1, "m")
    config.itself, config.log = config, logging.Logger("quiet")
    assert vmap(identity, chunk_size=1)(Plain(torch.ones(2), config)).unit is config


def test_chunks_may_order_keys_differently_and_make_their_own_objects():
    orders = iter(["ab", "ba", "ab"])

    def func(x):
        local = collections.namedtuple("local", "x")

        class Box:
            pass

        box = Box()
        box.items = collections.OrderedDict((k, x + ord(k)) for k in next(orders))
        return box, Plain(1, "m"), float("nan"), local(x)

    x = torch.arange(5)
    items = vmap(func, chunk_size=2)(x)[0].items
    assert_close((items["a"], items["b"]), (x + 97, x + 98))


def test_registry_wins_and_nearest_base_counts():
    class Base(TorchNode):
        pass

    class Child(Base):
        pass

    class Grandchild(Child):
        pass

    def teach(cls, label):
        register(cls, lambda v: ([v.x], type(v)), lambda c, own: own(c[0], label))

    value = Grandchild(torch.ones(2), "plain")
    assert vmap(identity)(value).unit == "plain"
    teach(Child, "child")
    teach(Base, "base")
    got = vmap(identity)(value)
    assert type(got) is Grandchild and got.unit == "child"


def test_late_pytree_registration_counts():
    class Late(Plain):
        pass

    value = Late(torch.ones(2), torch.ones(7))
    with pytest.raises(ValueError, match="sizes differ"):
        vmap(identity)(value)
    pytree.register_pytree_node(Late, lambda v: ([v.x], v.unit), lambda c, u: Late(*c, u))
    assert vmap(identity, chunk_size=1)(value).unit is value.unit


def test_batch_hooks_get_the_full_size_once():
    class Grid:
        def __init__(self, x, shape):
            self.x, self.shape = x, shape

    inserted = []

    def insert(shape, dim, size):
        inserted.append((dim, size))
        return (*shape[:dim], size, *shape[dim:])

    register(
        Grid,
        lambda g: ([g.x], g.shape),
        lambda c, shape: Grid(c[0], shape),
        batch_shape=identity,
        remove_dim=lambda shape, dim: shape[:dim] + shape[dim + 1 :],
        insert_dim=insert,
    )
    x = torch.randn(2, 5, 3)
    got, shape = vmap(lambda g: (g, str(g.shape)), -1, chunk_size=2)(Grid(x, (2, 5)))
    assert (got.shape, shape, inserted) == ((5, 2), "(2,)", [(0, 5)])
    assert_close(got.x, x.transpose(0, 1))


def test_shared_packed_sequence(chunk_size):
    rows, x = [torch.ones(3), torch.ones(2)], torch.randn(4)
    with torch.device("cpu"):  # for its lengths
        packed = pack_sequence(rows)
    got = vmap(lambda r, p: r * p.data.sum() + p.batch_sizes[0], (0, None), chunk_size=chunk_size)
    assert_close(got(x, packed), x * 5 + 2)


def test_hugging_face_encoding_and_output(chunk_size):
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.BertModel(config).eval()
    ids = torch.randint(20, (3, 1, 5))

    def encode(encoding):
        assert type(encoding) is transformers.BatchEncoding
        return model(encoding.input_ids, output_hidden_states=True)

    got = vmap(encode, chunk_size=chunk_size)(transformers.BatchEncoding({"input_ids": ids}))
    want = [model(row, output_hidden_states=True) for row in ids]
    assert type(got) is type(want[0]) and got.attentions is None
    assert_close(got.last_hidden_state, torch.stack([w.last_hidden_state for w in want]))
    assert_close(got["hidden_states"][0], torch.stack([w.hidden_states[0] for w in want]))
    assert_close(vmap(lambda out: out.pooler_output)(got), got.pooler_output)


class Store:
    pass


class Graph:
    def __init__(self, x, refer):
        self.store, self.empty = Store(), Store()
        self.store.x, self.store.parent, self.empty.parent = x, refer(self), refer(self)


@pytest.mark.parametrize("refer", [weakref.ref, weakref.proxy])
def test_weak_references_follow_the_rebuilt_parent(refer, chunk_size, mode):
    def store_of(parent):
        return (parent() if refer is weakref.ref else parent).store

    def func(graph):
        assert store_of(graph.store.parent) is store_of(graph.empty.parent) is graph.store
        return Graph(graph.store.x * 2, refer)

    x = torch.randn(5, 2)
    got = vmap(func, chunk_size=chunk_size, mode=mode)(Graph(x, refer))
    assert store_of(got.store.parent) is store_of(got.empty.parent) is got.store
    assert_close(got.store.x, x * 2)


class Owner(torch.nn.Module):
    def __init__(self, refer):
        super().__init__()
        self.head = torch.nn.Linear(2, 2)
        vars(self.head)["owner"], self.scale = refer(self), torch.nn.Parameter(torch.randn(2))

    def forward(self, x):
        owner = self.head.owner
        return self.head(x) * (owner() if type(owner) is weakref.ref else owner).scale


@pytest.mark.parametrize("refer", [weakref.ref, weakref.proxy])
def test_weak_references_follow_the_example_of_a_member(refer, chunk_size, mode):
    members, x = torch.nn.ModuleList(Owner(refer) for _ in range(5)), torch.randn(2)
    got = vmap(lambda member: member(x), chunk_size=chunk_size, mode=mode)(members)
    assert_close(got, torch.stack([member(x) for member in members]))


@needs_torchscript
def test_torch_geometric_data(chunk_size, mode):
    from torch_geometric.data import Data

    def func(graph):
        assert graph.num_nodes == 3 and graph.stores[0]._parent() is graph
        return Data(x=graph.x[graph.edge_index[0]], y=graph.x.sum())

    x, edges = torch.randn(5, 3, 2), torch.randint(3, (5, 2, 4))
    got = vmap(func, chunk_size=chunk_size, mode=mode)(Data(x=x, edge_index=edges))
    assert got.stores[0]._parent() is got
    assert_close((got.x, got.y), (loop(lambda r, e: r[e[0]], x, edges), x.sum((1, 2))))


def test_a_class_of_the_user_may_be_called_tensor():
    cls = type("Tensor", (), {"__init__": lambda self, v: setattr(self, "v", v)})
    treevmap.register(cls, lambda t: ((t.v,), None), lambda children, _: cls(*children))
    assert vmap(lambda t: t.v * 2)(cls(torch.ones(2))).tolist() == [2, 2]


def test_refusing_a_deep_tree_searches_it_only_a_few_times(monkeypatch):
    link, tree = dataclasses.make_dataclass("Link", ["next"]), torch.ones(2)
    for _ in range(5000):
        tree = link(tree)
    monkeypatch.setattr(gc, "get_referents", look := counted(gc.get_referents))
    with pytest.raises(ValueError, match="nested too deeply"):
        vmap(lambda t: t)(tree)
    assert look.calls < 20 * 5000
