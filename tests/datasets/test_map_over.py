import collections.abc
import copy
import functools
import itertools
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same
from support import counted, host_only, identity, may_loop_in_torch, needs_torchscript
from tensordict import TensorDict, lazy_stack
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import treevmap
from treevmap import LoopDifferenceWarning, LoopFallbackWarning, map_over, vmap

SIZES = (2, 4, 2, 3, 4, 2)


def ragged(**options):
    return [torch.randn(size, 3, **options) for size in SIZES]


def centred(x):
    return x - x.mean(0)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from("ab"), st.booleans()), max_size=12),
    st.sampled_from([None, 1, 2, "auto"]),
    st.sampled_from(["strict", "auto", "loop"]),
    st.sampled_from([list, iter]),
)
def test_any_list_or_stream_gives_the_comprehension(kinds, chunk_size, mode, source):
    rows = [
        {"x": torch.randn(size, 2, dtype=torch.double if wide else torch.float), "tag": tag}
        for size, tag, wide in kinds
    ]
    scales = [torch.randn(()) for _ in rows]

    def f(row, scale):
        y = row["x"].cumsum(0) * scale
        return {"y": y, "size": len(y)} if row["tag"] == "a" else (y.T, row["tag"], None)

    got = map_over(f, source(rows), source(scales), chunk_size=chunk_size, mode=mode)
    assert_same(got, [f(*row) for row in zip(rows, scales, strict=True)])


def test_each_group_is_one_run_and_a_lone_example_is_a_plain_call():
    f = counted(lambda x: x.tolist() if len(x) == 3 else x * 2)
    rows = ragged()
    got = map_over(f, rows)
    assert f.calls == 3
    assert_same(got, [*map(f, rows)])


@pytest.mark.parametrize("values", [(1, 1.0, True, 1), (0.0, -0.0, 0.0), (-1, -2, -1)])
def test_values_that_only_look_equal_do_not_run_together(values):
    got = map_over(lambda x, value: repr(value), [torch.ones(1) for _ in values], values)
    assert got == [*map(repr, values)]


@needs_torchscript
def test_graphs(mode):
    from torch_geometric.data import Data

    net = nn.Linear(3, 2)

    def f(graph):
        source, target = graph.edge_index
        graph.h = torch.zeros(graph.num_nodes, 2).index_add(0, target, net(graph.x)[source])
        return graph

    graphs = [Data(x=x, edge_index=torch.randint(len(x), (2, 5)), name="g") for x in ragged()]
    twins, f = copy.deepcopy(graphs), counted(f)
    got = map_over(f, graphs, mode=mode)
    assert f.calls == (6 if mode == "loop" else 3)
    for ours, given_, theirs in zip(got, graphs, map(f, twins), strict=True):
        assert type(ours) is Data
        assert_same(ours.to_dict(), theirs.to_dict())
        assert_close(given_.h, theirs.h)


@pytest.mark.parametrize("make", [dict, lambda **fields: TensorDict(fields)])
def test_writes_assignments_and_removals_reach_the_examples(make, mode, chunk_size):
    def f(row):
        row["x"].mul_(2)
        row["total"] = row["x"].sum() + row.pop("old")

    rows = [make(x=x, old=torch.randn(())) for x in ragged()]
    twins = copy.deepcopy(rows)
    assert map_over(f, rows, mode=mode, chunk_size=chunk_size) == [*map(f, twins)]
    assert_same([dict(row) for row in rows], [dict(row) for row in twins])


def test_a_write_to_a_tensor_that_several_examples_hold():
    def f(x, total):
        total += x.sum()
        return total.clone()

    rows, total = ragged(), torch.zeros(())
    with pytest.raises(RuntimeError, match='mode="auto"'):
        map_over(f, rows, [total] * 6)
    assert total == 0
    with pytest.warns(LoopFallbackWarning):
        got = map_over(f, rows, [total] * 6, mode="auto")
    assert_close(got, [*itertools.accumulate(x.sum() for x in rows)])


def test_a_write_to_memory_that_two_groups_hold_warns():
    a, b, c = (torch.zeros(2) for _ in range(3))
    with pytest.warns(LoopDifferenceWarning, match="several examples hold"):
        map_over(lambda total, _: total.add_(1), [b, a, c, a], [1, 2, 2, 1])


def test_auto_loops_over_writes_to_examples_that_overlap():
    series = torch.zeros(4)
    map_over(lambda part: part.add_(1), [series[i : i + 2] for i in range(3)], mode="auto")
    assert series.tolist() == [1, 2, 2, 1]


def test_a_generator_that_the_examples_hold_draws_for_each():
    rng = np.random.default_rng(0)
    rows = [{"x": torch.ones(()), "rng": rng} for _ in range(3)]
    with pytest.warns(LoopFallbackWarning):
        got = map_over(
            lambda row: row["x"] * row["rng"].random(), rows, mode="auto", randomness="different"
        )
    assert len({*map(float, got)}) == 3


def test_each_example_gets_its_own_array():
    first, second = map_over(lambda x: np.zeros(1), [torch.ones(1), torch.ones(1)])
    assert first is not second


def test_auto_keeps_the_order_of_writes_to_a_captured_tensor():
    rows, total = ragged(), torch.zeros(())
    with pytest.warns(LoopFallbackWarning):
        got = map_over(lambda x: total.add_(x.sum()).clone(), rows, mode="auto")
    assert_close(got, [*itertools.accumulate(x.sum() for x in rows)])


def test_auto_warns_if_a_later_group_shows_that_the_order_mattered():
    total = torch.zeros(())

    def f(x):
        return total.add_(1).clone() if len(x) == 4 else x.sum() + total

    with pytest.warns(LoopFallbackWarning), pytest.warns(LoopDifferenceWarning, match="turn"):
        map_over(f, ragged(), mode="auto")
    assert total == 2


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("reduce", [None, "mean"])
def test_gradients_reach_the_examples_and_the_model(checkpoint, reduce, mode):
    net, rows = nn.Linear(3, 1), ragged(requires_grad=True)

    def f(x):
        return net(x).sin().sum()

    got = map_over(f, rows, reduce=reduce, checkpoint=checkpoint, mode=mode, chunk_size=2)
    got, want = got if reduce else sum(got) / 6, sum(map(f, rows)) / 6
    inputs = [*rows, net.weight]
    assert_close(torch.autograd.grad(got, inputs), torch.autograd.grad(want, inputs))


def test_a_reduction_beside_rows_keeps_their_order(mode):
    rows = ragged()
    got = map_over(lambda x: (x.sum(0), x[0], len(x)), rows, reduce=("max", None, "sum"), mode=mode)
    sums, firsts = torch.stack([x.sum(0) for x in rows]), torch.stack([x[0] for x in rows])
    assert_same(got, (sums.amax(0), firsts, sum(SIZES)))


def test_per_example_gradients_are_summed_over_groups():
    w, rows = torch.randn(3, 8), ragged()
    f = functools.partial(treevmap.grad(lambda w, x: (x @ w).sin().sum()), w)
    assert_close(map_over(f, rows, reduce="sum"), sum(map(f, rows)))


def test_it_nests_in_a_map_and_under_grad():
    def f(over, w):
        return sum(over(centred, [w * x for x in rows])[i].square().sum() for i in range(6))

    rows, ws = ragged(), torch.randn(4, 3)
    ours, theirs = (
        torch.func.grad(functools.partial(f, over))
        for over in (map_over, lambda g, xs: [*map(g, xs)])
    )
    assert_close(vmap(ours)(ws), torch.stack([*map(theirs, ws)]))


# ---------------------------------------------------------------- streams


@pytest.mark.parametrize("batched", [False, True])
def test_memory_stays_flat_on_a_stream(batched):
    def most_alive(length):
        alive, most = weakref.WeakSet(), [0]

        def stream():
            for number in range(length):
                alive.add(x := torch.ones(1 + number % 2))
                most[0] = max(most[0], len(alive))
                yield x

        assert map_over(torch.sum, stream(), reduce="sum", batched=batched) == length * 1.5
        return most[0]

    length = 20 if batched else 1200
    assert most_alive(10 * length) <= most_alive(length) < length


def test_a_window_of_large_examples_is_short():
    read, seen = [], []
    stream = (read.append(1) or torch.empty(1 << 22) for _ in range(12))
    map_over(lambda x: seen.append(len(read)), stream)
    assert seen == [4, 8, 12]


def refilled(values):
    buffer = torch.zeros(2)
    return (buffer.fill_(value) for value in values)


def refilled_array(values):
    buffer = np.zeros(2, np.float32)
    return (buffer.fill(value) or torch.from_numpy(buffer) for value in values)


def refilled_dict(values):
    row = {}
    return (row.update(x=value) or row for value in values)


def after_a_copy(values):
    return itertools.chain([torch.ones(2)], refilled(values))


def through_data(values):
    buffer = torch.zeros(2)
    return ([buffer.data.fill_(value), buffer][1] for value in values)


def checkpoints(values):
    net = nn.Linear(1, 1, bias=False)
    return ([nn.init.constant_(net.weight, value), net][1] for value in values)


class Cursor:
    pass


def moved_cursor(values):
    cursor = Cursor()
    return (setattr(cursor, "x", value) or cursor for value in values)


def growing_set(values):
    seen = set()
    return (seen.add(value) or seen for value in values)


@pytest.mark.parametrize("values", [[1], [1, 2, 3, 1], [1, 1, 2, 1]])
@pytest.mark.parametrize(
    ("stream", "f"),
    [
        *[(stream, torch.sum) for stream in (refilled, refilled_array, after_a_copy, through_data)],
        (refilled_dict, lambda row: row["x"]),
        (checkpoints, lambda net: net(torch.ones(1))),
        (moved_cursor, lambda cursor: cursor.x),
        (growing_set, len),
        (itertools.groupby, lambda pair: sum(pair[1])),
    ],
)
def test_a_stream_that_changes_what_it_has_yielded(stream, f, values, mode):
    assert_same(map_over(f, stream(values), mode=mode), [*map(f, stream(values))])


def test_writes_reach_what_a_stream_does_not_reuse():
    totals = [torch.zeros(2) for _ in range(3)]
    map_over(lambda pair: pair[0].add_(pair[1]), zip(totals, refilled([1, 2, 3]), strict=True))
    assert [total[0] for total in totals] == [1, 2, 3]


def test_loop_mode_does_not_read_ahead():
    read = []
    stream = (read.append(number) or torch.ones(1) for number in range(3))
    assert map_over(lambda x: len(read), stream, mode="loop") == [1, 2, 3]


def test_a_repeated_argument_stays_one_object():
    net, rows = nn.Linear(3, 2), ragged()
    f = counted(lambda x, net: net(x))
    assert_close(map_over(f, iter(rows), itertools.repeat(net, 6)), [*map(net, rows)])
    assert f.calls == 3


class Squares(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.tensor(index**2)


class Stream(IterableDataset):
    def __iter__(self):
        return map(Squares().__getitem__, range(5))


@pytest.mark.parametrize("examples", [Squares(), Stream(), torch.arange(5) ** 2])
def test_datasets_and_tensors(examples):
    assert map_over(lambda x: x + 1, examples) == [1, 2, 5, 10, 17]


def test_no_examples():
    assert map_over(identity, []) == []
    for options in ({"reduce": "sum"}, {"batched": True}):
        with pytest.raises(ValueError, match="no examples"):
            map_over(identity, [], **options)


# ---------------------------------------------------------------- batches


def test_batches_are_concatenated_and_a_mean_weights_examples_alike(mode, chunk_size):
    x, y = torch.randn(7, 3), torch.randn(7)
    loader = DataLoader(TensorDataset(x, y), batch_size=3)
    options = {"batched": True, "mode": mode, "chunk_size": chunk_size}
    assert_close(map_over(lambda row: row[0] * row[1], loader, **options), x * y[:, None])
    assert_close(map_over(lambda row: row[1], loader, reduce="mean", **options), y.mean())


@pytest.mark.parametrize("batch_size", [1, 7, 8])
def test_strings_in_a_batch_are_per_example(batch_size, mode):
    names = ["web", "web", "web", "book", "web", "book", "web", "news"]
    rows = [{"x": torch.randn(2), "source": name} for name in names]

    def f(row):
        return row["x"] * len(row["source"]), row["source"]

    got = map_over(f, DataLoader(rows, batch_size=batch_size), batched=True, mode=mode)
    assert_same(got, (torch.stack([f(row)[0] for row in rows]), names))


@pytest.mark.parametrize("labels", [np.array(["a", "b"]), [b"a", b"b"], [None, "a"]])
def test_other_kinds_of_string(labels):
    batch = {"x": torch.ones(8), "label": [*labels] * 4}
    got = map_over(lambda row: row["x"] * (row["label"] == labels[0]), [batch], batched=True)
    assert got.tolist() == [1, 0] * 4


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(torch.ones(3, 3), 3, collate_fn=list),
        DataLoader(torch.ones(4, 3), 2, collate_fn=identity),
    ],
)
def test_batches_without_a_dim_of_examples_are_refused(loader):
    with pytest.raises(ValueError, match="Pass its dataset"):
        map_over(sum, loader, batched=True)


@needs_torchscript
def test_concatenated_graphs_are_refused():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    with pytest.raises(ValueError, match="Pass its dataset"):
        map_over(sum, GraphLoader([Data(x=x) for x in ragged()], 2), batched=True)


def test_other_lists_of_strings_are_shared():
    batch = {"x": torch.ones(3), "classes": ["cat", "dog"]}
    got = map_over(lambda row: row["x"] * len(row["classes"]), [batch], batched=True)
    assert got.tolist() == [2, 2, 2]


# ---------------------------------------------------------------- options and errors


@pytest.mark.parametrize("batched", [False, True])
def test_randomness(batched, mode):
    def draws(**options):
        got = map_over(lambda x: torch.rand(()), ragged(), batched=batched, mode=mode, **options)
        return [float(draw) for draw in got]

    same = draws(randomness="same")
    assert len({*same}) == 1 and same != draws(randomness="same")
    different = draws(randomness="different")
    assert len({*different}) == len(different)
    with pytest.raises(RuntimeError, match="randomness"):
        draws()


def test_progress_counts_examples(capsys):
    map_over(centred, ragged(), progress="graphs")
    assert "graphs: 100%" in (text := capsys.readouterr().err) and "6/6" in text
    map_over(identity, DataLoader(torch.ones(7), batch_size=3), batched=True, progress=True)
    assert "7/7" in capsys.readouterr().err


def test_a_second_call_does_not_compile_again():
    graphs, rows = [], ragged()
    compiler = functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g)
    counts = []
    for _ in range(2):
        assert_close(map_over(lambda x: x.sin(), rows, compile=compiler), [x.sin() for x in rows])
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0


def test_inside_a_compiled_function():
    rows = ragged()
    got = torch.compile(lambda rows: map_over(centred, rows), backend="eager")(rows)
    assert_close(got, [*map(centred, rows)])


@pytest.mark.parametrize("name", ["in_dims", "out_dims", "batch_size", "out", "group", "chunks"])
def test_other_options_are_refused_by_name(name):
    with pytest.raises(TypeError, match=rf"map_over\(centred\): it has no option {name}\."):
        map_over(centred, ragged(), **{name: 0})


def test_iterables_of_different_lengths():
    with pytest.raises(ValueError, match="shorter"):
        map_over(torch.add, ragged(), ragged()[1:])


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("guilty", [0, 5])
def test_an_error_names_the_example(batch_size, guilty, mode, chunk_size):
    rows = [torch.eye(2) * (-1 if number == guilty else 1) for number in range(7)]
    examples = DataLoader(rows, batch_size=batch_size)
    options = {"batched": batch_size is not None, "mode": mode, "chunk_size": chunk_size}
    with pytest.raises(torch.linalg.LinAlgError) as raised:
        map_over(torch.linalg.cholesky, examples, **options)
    assert raised.value.__notes__ == [f"treevmap: raised for example {guilty}."]


@pytest.mark.parametrize(
    "examples",
    [
        [{"pos": torch.ones(3 + number % 11, 3)} for number in range(300)],
        DataLoader(torch.ones(4, 2)),
        Squares(),
        TensorDataset(torch.ones(4, 2), torch.ones(4)),
        (x for x in torch.ones(4, 2)),
    ],
    ids=lambda examples: type(examples).__name__,
)
def test_vmap_points_to_map_over(examples):
    with pytest.raises((ValueError, TypeError), match="map_over") as raised:
        vmap(lambda example: example[0])(examples)
    assert len(str(raised.value)) < 500


def test_a_dataset_can_be_shared_mapped_by_field_or_be_an_example():
    x = torch.randn(4, 2)
    dataset = TensorDataset(x)
    assert_close(vmap(lambda r, d: r + d[0][0], (0, None))(x, dataset), x + x[0])
    assert_close(vmap(lambda d: d.tensors[0], ({"tensors": 0},))(dataset), x)
    assert_close(map_over(lambda d: d[1][0], [dataset, TensorDataset(-x)])[1], -x[1])


# ---------------------------------------------------------------- ragged batches in vmap


def test_auto_groups_a_jagged_tensor(chunk_size):
    rows, f = ragged(), counted(centred)
    batch = torch.nested.nested_tensor(rows, layout=torch.jagged)
    got = vmap(f, mode="auto", chunk_size=chunk_size)(batch)
    assert f.calls == (3 if chunk_size in (None, 100) else 6)
    assert_close([*got.unbind()], [*map(centred, rows)])


def test_auto_groups_a_ragged_lazy_stack():
    rows = ragged(requires_grad=True) * 5
    f = counted(lambda row: centred(row["x"]).square().sum(0))
    got = vmap(f, mode="auto")(lazy_stack([TensorDict(x=x) for x in rows]))
    assert f.calls <= 4
    want = torch.stack([f({"x": x}) for x in rows])
    assert_close(got, want)
    assert_close(torch.autograd.grad(got.sum(), rows), torch.autograd.grad(want.sum(), rows))


class Refilling(torch.utils.data.Dataset):
    def __init__(self):
        self.buffer = torch.zeros(2)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.buffer.fill_(index)


class RefillingSequence(collections.abc.Sequence):
    __init__, __len__ = Refilling.__init__, Refilling.__len__

    def __getitem__(self, index):
        return self.buffer.fill_(range(3)[index])


def windows_of_an_array():
    buffer = np.zeros(4, "f")
    for number in range(3):
        buffer[:] = number
        yield torch.from_numpy(buffer[number : number + 2])


def cleared_afterwards():
    for number in range(3):
        buffer = np.full(2, number, "f")
        yield torch.from_numpy(buffer)
        buffer[:] = 0


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "make", [Refilling, RefillingSequence, windows_of_an_array, cleared_afterwards]
)
def test_writes_of_a_stream_that_torch_does_not_count(make, context, mode):
    with context():
        assert [*map(float, map_over(torch.sum, make(), mode=mode))] == [0, 2, 4]


@host_only
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@may_loop_in_torch
def test_a_stream_that_repeats_a_sparse_tensor(layout):
    if layout is torch.sparse_coo and torch.__version__ >= "2.16":
        pytest.skip("to_dense fails there under any vmap")

    def stream():
        matrix = torch.eye(2).to_sparse(layout=layout)
        for factor in (1, 1, 2):
            matrix.values().mul_(factor)
            yield matrix

    assert [*map(float, map_over(lambda m: m.to_dense().sum(), stream()))] == [2, 2, 4]
